//! What an error in each column of a matrix costs in the original model, which a budget needs
//! before any type is chosen.

use serde::{Deserialize, Serialize};

use super::hessian::Hessian;
use super::stops::{self, Stop};
use crate::engine::base::error::Result;
use crate::engine::math::Quantizing;
use crate::engine::model::{Batch, Runner, Sequences, batch_tokens};
use crate::engine::spec::{Layer, Value};

/// What the survey found of one input.
#[derive(Clone, Serialize, Deserialize)]
pub struct Surveyed {
    /// The sum of the squares of all its values.
    pub energy: f32,
    /// The share of that which an error in each column costs.
    pub importance: Vec<f32>,
}

/// For each input of a representative weight, in order.
pub fn survey<M: Quantizing>(runner: &Runner<M>, text: &Sequences) -> Result<Vec<Surveyed>> {
    let spec = runner.model.spec();
    let mut batches = Batch::of_text(text, batch_tokens(text.tokens.len()));
    let mut found = Vec::new();
    for layer in &spec.body {
        survey_layer(runner, layer, &mut batches, &mut found)?;
        runner.count(layer, text.tokens.len());
    }
    let mut sum = Sum::new(runner.math, spec.last_input(), spec.head_input, 0)?;
    batches.iter().try_for_each(|batch| sum.add(runner.math, batch))?;
    found.push(sum.importance(runner)?);
    found.sort_by_key(|(input, _)| *input);
    Ok(found.into_iter().map(|(_, surveyed)| surveyed).collect())
}

/// The Hessian of one input, while the batches pass.
struct Sum<T> {
    input: usize,
    value: Value,
    step: usize,
    matrix: T,
}

impl<T> Sum<T> {
    fn new(
        math: &impl Quantizing<Matrix = T>,
        input: usize,
        value: Value,
        step: usize,
    ) -> Result<Self> {
        Ok(Self { input, value, step, matrix: math.zeros(value.width, value.width)? })
    }

    fn add(&mut self, math: &impl Quantizing<Matrix = T>, batch: &Batch<T>) -> Result<()> {
        math.add_hessian(&mut self.matrix, batch.get(self.value))
    }

    fn importance(self, runner: &Runner<impl Quantizing<Matrix = T>>) -> Result<(usize, Surveyed)> {
        let hessian = Hessian::new(runner, self.input, self.matrix)?;
        let importance = hessian.factor(false)?.importance;
        Ok((self.input, Surveyed { energy: hessian.energy(), importance }))
    }
}

fn survey_layer<M: Quantizing>(
    runner: &Runner<M>,
    layer: &Layer,
    batches: &mut [Batch<M::Matrix>],
    found: &mut Vec<(usize, Surveyed)>,
) -> Result<()> {
    let (math, loaded) = (runner.math, runner.load(layer)?);
    let mut sums = Vec::new();
    let mut first = 0;
    // `None` stands for the layer's end.
    for stop in stops::of(runner.model.spec(), layer).into_iter().map(Some).chain([None]) {
        let (end, mixture) = match stop {
            Some(Stop::Input(input)) => {
                sums.push(Sum::new(math, input.number, input.value, input.step)?);
                continue;
            }
            Some(Stop::Experts { step, mixture, .. }) => (step, Some(mixture)),
            None => (layer.steps.len(), None),
        };
        for batch in batches.iter_mut() {
            let mut next = first;
            for sum in &mut sums {
                runner.advance(&loaded, next..sum.step, batch)?;
                sum.add(math, batch)?;
                next = sum.step;
            }
            runner.advance(&loaded, next..end, batch)?;
        }
        for sum in sums.drain(..) {
            found.push(sum.importance(runner)?);
        }
        let Some(mixture) = mixture else { break };
        // The first expert stands for all, so it is shown every token.
        let expert = &mixture.experts[0];
        let copy =
            |batch: &Batch<_>| Ok(Batch::of_expert(expert, math.copy(batch.get(mixture.input))?));
        let mut shown = batches.iter().map(copy).collect::<Result<Vec<_>>>()?;
        survey_layer(runner, &expert.layer, &mut shown, found)?;
        drop(shown);
        first = end + 1;
        runner.run_steps(&loaded, end..first, batches, None)?;
    }
    Ok(())
}

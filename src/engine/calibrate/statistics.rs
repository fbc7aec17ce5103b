//! What an error in each column of a matrix costs in the original model, which a budget needs
//! before any type is chosen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::hessian::Hessian;
use super::stops::{self, Stop};
use crate::engine::base::error::Result;
use crate::engine::math::Quantizing;
use crate::engine::model::{Batch, Runner, Sequences, batch_tokens};
use crate::engine::spec::Layer;

#[derive(Clone, Serialize, Deserialize)]
pub struct InputStatistics {
    /// The sum of the squares of all its values.
    pub energy: f32,
    /// The share of the energy that an error in each column costs.
    pub importance: Vec<f32>,
}

/// Measures each input of a representative weight, in the spec's order.
pub fn measure<M: Quantizing>(
    runner: &Runner<M>,
    text: &Sequences,
) -> Result<Vec<InputStatistics>> {
    let (math, spec) = (runner.math, runner.model.spec());
    let mut batches = Batch::of_text(text, batch_tokens(text.tokens.len()));
    let mut found = BTreeMap::new();
    for layer in &spec.body {
        measure_layer(runner, layer, &mut batches, &mut found)?;
        runner.count(layer, text.tokens.len());
    }
    let value = spec.head_input;
    let mut hessian = math.zeros(value.width, value.width)?;
    batches.iter().try_for_each(|batch| math.add_hessian(&mut hessian, batch.get(value)))?;
    found.insert(spec.last_input(), vec![summarize(runner, spec.last_input(), hessian)?]);
    Ok(found.values().map(|passes| mean(passes)).collect())
}

/// Averages an input's figures over the passes of a repeated layer.
fn mean(passes: &[InputStatistics]) -> InputStatistics {
    let mean = |figure: &dyn Fn(&InputStatistics) -> f32| {
        passes.iter().map(figure).sum::<f32>() / passes.len() as f32
    };
    let columns = 0..passes[0].importance.len();
    let importance = columns.map(|column| mean(&|pass| pass.importance[column])).collect();
    InputStatistics { energy: mean(&|pass| pass.energy), importance }
}

fn summarize<M: Quantizing>(
    runner: &Runner<M>,
    input: usize,
    hessian: M::Matrix,
) -> Result<InputStatistics> {
    let hessian = Hessian::new(runner.math, runner.model.first_weight_name(input), hessian)?;
    let importance = hessian.factor(false, runner.progress)?.importance;
    Ok(InputStatistics { energy: hessian.energy(), importance })
}

fn measure_layer<M: Quantizing>(
    runner: &Runner<M>,
    layer: &Layer,
    batches: &mut [Batch<M::Matrix>],
    found: &mut BTreeMap<usize, Vec<InputStatistics>>,
) -> Result<()> {
    let math = runner.math;
    let loaded = runner.load(layer)?;
    let mut hessians = Vec::new();
    let mut first = 0;
    // `None` stands for the layer's end.
    for stop in stops::of(runner.model.spec(), layer).into_iter().map(Some).chain([None]) {
        let (end, mixture) = match stop {
            Some(Stop::Input(input)) => {
                hessians.push((math.zeros(input.value.width, input.value.width)?, input));
                continue;
            }
            Some(Stop::Experts(stop)) => (stop.step, Some(stop.mixture)),
            None => (layer.steps.len(), None),
        };
        for batch in batches.iter_mut() {
            let mut next = first;
            for (hessian, input) in &mut hessians {
                runner.advance(&loaded, next..input.step, batch)?;
                math.add_hessian(hessian, batch.get(input.value))?;
                next = input.step;
            }
            runner.advance(&loaded, next..end, batch)?;
        }
        for (hessian, input) in hessians.drain(..) {
            found.entry(input.number).or_default().push(summarize(runner, input.number, hessian)?);
        }
        let Some(mixture) = mixture else { break };
        // The first expert stands for all, so it is shown every token.
        let expert = &mixture.experts[0];
        let copy =
            |batch: &Batch<_>| Ok(Batch::of_expert(expert, math.copy(batch.get(mixture.input))?));
        let mut shown = batches.iter().map(copy).collect::<Result<Vec<_>>>()?;
        measure_layer(runner, &expert.layer, &mut shown, found)?;
        drop(shown);
        first = end + 1;
        runner.run_steps(&loaded, end..first, batches, None)?;
    }
    Ok(())
}

//! The Hessian of each linear layer's squared error: `XᵀX` of its inputs on the calibration text.

use std::collections::BTreeMap;

use crate::engine::base::error::{Fault, Result};
use crate::engine::math::Math;
use crate::engine::model::{BATCH_TOKENS, Batch, Observer, Runner, Sequences};

/// A short text shows chance ties between inputs. So each input's energy is raised by this share of
/// itself, and of the median's. The mean would not do: one input can outweigh all the others.
const DAMPING: f32 = 0.05;
/// A head that is also the embedding is read row by row too, where errors cannot cancel. This share
/// of the mean energy stands for that use.
const LOOKUP_DAMPING: f32 = 0.25;

/// Of one input, which one or more matrices read.
pub struct Hessian<T> {
    /// Its number in the spec.
    pub input: usize,
    pub is_representative: bool,
    first_reader: String,
    matrix: T,
    /// Its diagonal.
    energies: Vec<f32>,
    is_lookup: bool,
}

/// A damped Hessian, ready for GPTQ.
pub struct Factored<T> {
    /// The columns, from the quietest to the loudest.
    pub order: Vec<u32>,
    /// See [`Math::cholesky`].
    pub cholesky: T,
    /// The share of the input's energy that an error in each column costs, once the quieter
    /// columns have made up for what they can.
    pub importance: Vec<f32>,
    /// The same without a tied head's use as the embedding, which a budget weighs by itself.
    pub product_importance: Vec<f32>,
}

/// Sums the Hessians as the text passes.
struct Survey<'a, M: Math, F> {
    runner: &'a Runner<'a, M>,
    /// By the numbers of their inputs.
    open: BTreeMap<usize, M::Matrix>,
    visit: F,
}

/// Runs the text, and gives `visit` each Hessian. Another stream of the device may use that.
pub fn survey<M: Math>(
    runner: &Runner<M>,
    text: &Sequences,
    visit: impl FnMut(Hessian<M::Matrix>) -> Result<()>,
) -> Result<()> {
    let spec = runner.model.spec();
    let mut survey = Survey { runner, open: BTreeMap::new(), visit };
    let mut batches = Batch::of_text(text, BATCH_TOKENS);
    for layer in &spec.body {
        runner.run(&runner.load(layer)?, &mut batches, None, &mut survey)?;
        survey.close_all()?;
        runner.count(text.tokens.len());
    }
    for batch in batches {
        survey.input(spec.last_input(), batch.get(spec.head_input))?;
    }
    survey.close_all()
}

impl<M: Math, F: FnMut(Hessian<M::Matrix>) -> Result<()>> Survey<'_, M, F> {
    fn close_all(&mut self) -> Result<()> {
        let Runner { math, model, .. } = self.runner;
        let spec = model.spec();
        while let Some((input, matrix)) = self.open.pop_first() {
            let reader = &spec.weights[spec.inputs[input].readers[0]];
            (self.visit)(Hessian {
                input,
                is_representative: reader.is_representative(),
                first_reader: reader.name.clone(),
                energies: math.diagonal(&matrix)?,
                matrix,
                is_lookup: model.is_tied && input == spec.last_input(),
            })?;
        }
        Ok(())
    }
}

impl<M: Math, F: FnMut(Hessian<M::Matrix>) -> Result<()>> Observer<M::Matrix> for Survey<'_, M, F> {
    fn input(&mut self, number: usize, rows: &M::Matrix) -> Result<()> {
        let Runner { math, model, .. } = self.runner;
        let width = model.spec().inputs[number].width;
        let mut sum = self.open.remove(&number).map_or_else(|| math.zeros(width, width), Ok)?;
        math.add_hessian(&mut sum, rows)?;
        self.open.insert(number, sum);
        Ok(())
    }
}

impl<T> Hessian<T> {
    pub fn factor(self, math: &impl Math<Matrix = T>) -> Result<Factored<T>> {
        let Self { first_reader, matrix: hessian, energies, is_lookup, .. } = self;
        let mut order: Vec<_> = (0..energies.len() as u32).collect();
        order.sort_by(|&a, &b| energies[a as usize].total_cmp(&energies[b as usize]));
        let total = energies.iter().sum::<f32>() + 1e-10;
        let median = energies[order[order.len() / 2] as usize].max(total * 1e-9);
        let weigh = |lookup: f32| -> Result<(T, Vec<f32>)> {
            let damp = |energy: &f32| energy + DAMPING * (energy + median) + lookup;
            let damped: Vec<_> = energies.iter().map(damp).collect();
            let factor = total.is_finite().then(|| math.cholesky(&hessian, &order, &damped));
            let factor = factor.transpose()?.flatten().ok_or_else(|| {
                Fault::NonFiniteWeights.because(format!(
                    "the model computes NaN or infinity before it reaches `{first_reader}`; repair the checkpoint"
                ))
            })?;
            let mut importance = vec![0.0; order.len()];
            for (&column, pivot) in order.iter().zip(math.diagonal(&factor)?) {
                importance[column as usize] = pivot * pivot / total;
            }
            Ok((factor, importance))
        };
        let (mut factor, mut importance) = weigh(0.0)?;
        let product_importance = importance.clone();
        if is_lookup {
            drop(factor);
            (factor, importance) = weigh(LOOKUP_DAMPING * total / order.len() as f32)?;
        }
        Ok(Factored { order, cholesky: factor, importance, product_importance })
    }
}

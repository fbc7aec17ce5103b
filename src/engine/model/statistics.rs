//! What the inputs of each matrix look like, on the calibration text.

use super::{HEAD, Runner, Sequences};
use crate::engine::base::error::{Fault, Result};
use crate::engine::math::Math;

/// Tokens that pass a layer at once.
pub const BATCH_TOKENS: usize = 2048;
/// A short text shows chance ties between inputs. So each input's energy is raised by this share of
/// itself, and of the median's. The mean would not do: one input can outweigh all the others.
const DAMPING: f32 = 0.05;
/// A head that is also the embedding is read row by row too, where errors cannot cancel. This share
/// of the mean energy stands for that use.
const LOOKUP_DAMPING: f32 = 0.25;

/// One input, which one or more matrices read.
pub struct Input<T> {
    /// Its place in [`super::Model::readers`].
    pub number: usize,
    pub readers: Vec<String>,
    /// The summed products of each pair of its columns, and of each with itself.
    hessian: T,
    energies: Vec<f32>,
    is_lookup: bool,
}

pub struct Statistics<T> {
    /// The columns, from the quietest to the loudest.
    pub order: Vec<u32>,
    /// See [`Math::cholesky`].
    pub factor: T,
    /// The share of the input's energy that an error in each column costs, once the quieter
    /// columns have made up for what they can.
    pub importance: Vec<f32>,
    /// The same without a tied head's use as the embedding, which a budget weighs by itself.
    pub product_importance: Vec<f32>,
}

impl<M: Math> Runner<'_, M> {
    /// Runs the text, and gives `visit` each input. Another stream of the device may use that.
    pub fn survey(
        &self,
        text: &Sequences,
        mut visit: impl FnMut(Input<M::Matrix>) -> Result<()>,
    ) -> Result<()> {
        let (math, mut inputs) = (self.math, self.model.readers().into_iter().enumerate());
        let mut show = |hessian: M::Matrix| {
            let (number, readers) = inputs.next().unwrap_or_default();
            let is_lookup = self.model.is_tied && readers == [HEAD];
            visit(Input { number, readers, energies: math.diagonal(&hessian)?, hessian, is_lookup })
        };
        let mut batches = self.embed(text, BATCH_TOKENS)?;
        for layer in 0..self.model.layers {
            let hessians = self.model.input_widths().map(|width| math.zeros(width, width));
            let mut hessians = hessians.into_iter().collect::<Result<Vec<_>>>()?;
            let layer = self.layer(layer)?;
            for batch in &mut batches {
                let mut tap =
                    |input: usize, values: &_| math.add_hessian(&mut hessians[input], values);
                *batch = self.apply(&layer, batch, None, &mut tap)?;
            }
            drop(layer);
            hessians.into_iter().try_for_each(&mut show)?;
            self.count(text.tokens.len());
        }
        let (head, mut hessian) = (self.head()?, math.zeros(self.model.hidden, self.model.hidden)?);
        for batch in batches {
            math.add_hessian(&mut hessian, &self.head_input(&head, &batch)?)?;
        }
        drop(head);
        show(hessian)
    }
}

impl<T> Input<T> {
    pub fn statistics(self, math: &impl Math<Matrix = T>) -> Result<Statistics<T>> {
        let Self { readers, hessian, energies, is_lookup, .. } = self;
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
                    "the model computes NaN or infinity before it reaches `{}`; repair the checkpoint",
                    readers[0]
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
        Ok(Statistics { order, factor, importance, product_importance })
    }
}

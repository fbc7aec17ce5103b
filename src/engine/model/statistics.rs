//! What the inputs of each matrix look like, on the calibration text.

use super::{Runner, Sequences};
use crate::engine::error::{Fault, Result};
use crate::engine::kernels::math::Math;

/// Tokens that pass a layer at once.
pub const BATCH_TOKENS: usize = 2048;
/// A short text shows chance ties between inputs. So each input's energy is raised by a share of
/// itself, and of the median's. The mean would not do: one input can outweigh all the others.
const OWN_DAMPING: f32 = 0.05;
const COMMON_DAMPING: f32 = 0.05;

pub fn knob(name: &str, default: f32) -> f32 {
    std::env::var(name).ok().map_or(default, |v| v.parse().unwrap())
}

/// Of one input, which one or more matrices read.
pub struct Statistics<T> {
    /// The columns, from the quietest to the loudest.
    pub order: Vec<u32>,
    /// See [`Math::factor`].
    pub factor: T,
    /// The share of the input's energy that an error in each column costs, once the quieter
    /// columns have made up for what they can.
    pub importance: Vec<f32>,
}

impl<M: Math> Runner<'_, M> {
    /// Runs the text, and shows `visit` the statistics of each of [`super::Model::readers`].
    pub fn survey(
        &self,
        text: &Sequences,
        mut visit: impl FnMut(&[String], Statistics<M::Matrix>) -> Result<()>,
    ) -> Result<()> {
        let (math, mut readers) = (self.math, self.model.readers().into_iter());
        let mut show = |gram: M::Matrix| {
            let names = readers.next().unwrap_or_default();
            let statistics = self.statistics(gram)?.ok_or_else(|| {
                Fault::NonFiniteWeights.because(format!(
                    "the model computes NaN or infinity before it reaches `{}`; repair the checkpoint",
                    names[0]
                ))
            })?;
            visit(&names, statistics)
        };
        let mut batches = self.embed(text, BATCH_TOKENS)?;
        for layer in 0..self.model.layers {
            let grams = self.model.input_widths().map(|width| math.zeros(width, width));
            let (mut grams, layer) =
                (grams.into_iter().collect::<Result<Vec<_>>>()?, self.layer(layer)?);
            for batch in &mut batches {
                let mut tap = |input: usize, values: &_| math.add_gram(&mut grams[input], values);
                *batch = self.apply(&layer, batch, None, &mut tap)?;
            }
            drop(layer);
            grams.into_iter().try_for_each(&mut show)?;
            self.count(text.tokens.len());
        }
        let (head, mut gram) = (self.head()?, math.zeros(self.model.hidden, self.model.hidden)?);
        for batch in batches {
            math.add_gram(&mut gram, &self.head_input(&head, &batch)?)?;
        }
        drop(head);
        show(gram)
    }

    /// `None` if the inputs were not finite.
    fn statistics(&self, gram: M::Matrix) -> Result<Option<Statistics<M::Matrix>>> {
        let energies = self.math.diagonal(&gram)?;
        let total = energies.iter().sum::<f32>();
        if !total.is_finite() {
            return Ok(None);
        }
        let mut order: Vec<_> = (0..energies.len() as u32).collect();
        order.sort_by(|&a, &b| energies[a as usize].total_cmp(&energies[b as usize]));
        let floor = (total * 1e-9).max(1e-20);
        let median = energies[order[order.len() / 2] as usize].max(floor);
        let damp = |energy: &f32| {
            energy * (1.0 + knob("OWN", OWN_DAMPING)) + median * knob("COMMON", COMMON_DAMPING)
        };
        let damped: Vec<_> = energies.iter().map(damp).collect();
        let Some(factor) = self.math.factor(&gram, &order, &damped)? else { return Ok(None) };
        let mut importance = vec![0.0; order.len()];
        let mix = knob("MIX", 0.0);
        for (&column, pivot) in order.iter().zip(self.math.diagonal(&factor)?) {
            importance[column as usize] = (pivot * pivot).powf(1.0 - mix)
                * damped[column as usize].powf(mix)
                / total.max(floor);
        }
        Ok(Some(Statistics { order, factor, importance }))
    }
}

//! GPTQ (Frantar et al., 2022): rounds a matrix column by column, and moves the columns that remain
//! so as to undo what each error does to the layer's output.
//!
//! Ours differs from the paper's in two ways. Scales are searched first, with each column's error
//! weighted by what it will still cost afterwards. And the columns go in order of activation, while
//! the groups stay where the format has them.

use std::sync::Arc;

use rayon::prelude::*;

use super::finished::Calibrated;
use super::fisher::Fisher;
use super::helpers::in_order;
use super::hessian::Factored;
use super::sequential::Pass;
use super::slab::{Shift, Slab};
use super::yaqa::{self, Block};
use crate::engine::base::error::{Fault, Result};
use crate::engine::encode::{Fit, Pending, Pool};
use crate::engine::io::Span;
use crate::engine::math::Math;
use crate::engine::spec::WeightId;
use crate::engine::tensor::Tensor;

/// Scales the importance to a mean of 1, so that the kernels' sums stay in the range of F32.
pub fn relative(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().sum::<f32>() / importance.len() as f32;
    importance.iter().map(|share| share / mean).collect()
}

pub struct Rounding<'a, 'p> {
    pub pool: &'a Pool<'p>,
    pub calibrated: &'a Calibrated<'a>,
    /// With it, errors are passed on from row to row too.
    pub fisher: Option<&'a Fisher>,
}

impl Rounding<'_, '_> {
    /// Rounds the readers of an input. Returns their weights as rounded, unless that is the head's.
    pub fn readers<M: Math>(
        &self,
        pass: &Pass<M>,
        input: usize,
        hessian: &Factored<M::Matrix>,
        shift: &Shift<M::Matrix>,
    ) -> Result<Vec<(WeightId, Tensor)>> {
        let mut slabs = Vec::new();
        for reader in self.calibrated.readers(input) {
            slabs.extend(Slab::all(
                reader,
                self.calibrated.coder(reader.tensor)?,
                hessian.order.len(),
            ));
        }
        let is_head = input == pass.runner.model.spec().last_input();
        let (mut weights, mut values) = (Vec::new(), Vec::new());
        let round = |math: &M, slab: &Slab| self.round(math, slab, hessian, shift);
        in_order(pass.runner.math, pass.helpers, &slabs, round, |slab, rounded| {
            if !is_head {
                values.extend(rounded);
            }
            if slab.rows.end == slab.reader.rows.end {
                self.calibrated.finish(slab.reader, &slab.coder)?;
                if !is_head {
                    weights.extend(slab.reader.weights_of(std::mem::take(&mut values))?);
                }
            }
            Ok(())
        })?;
        Ok(weights)
    }

    /// Returns the slab's new values, as they are stored.
    fn round<M: Math>(
        &self,
        math: &M,
        slab: &Slab,
        hessian: &Factored<M::Matrix>,
        shift: &Shift<M::Matrix>,
    ) -> Result<Vec<f32>> {
        let Slab { reader, ref coder, inputs, .. } = *slab;
        let progress = self.calibrated.progress;
        progress.check()?;
        let target = slab.shifted(math, shift)?;
        let fits = self.fit(slab, math.download(&target)?, &hessian.importance)?;
        let grid = slab.grid(&fits);
        let blocks =
            self.fisher.map(|fisher| Block::all(math, fisher, &slab.rows_of_weights()?, progress));
        let blocks = blocks.transpose()?.unwrap_or_default();
        let indices = if blocks.iter().map(Block::len).sum::<usize>() == slab.outputs().len() {
            yaqa::round(math, &target, &blocks, hessian, &grid, progress)?
        } else {
            math.gptq(&target, &hessian.cholesky, &hessian.order, &grid, progress)?
        };
        let indices = reader.columns.as_stored(indices, inputs);
        let mut values = vec![0.0; indices.len()];
        let spans = slab.spans();
        let each = spans[0].elements();
        let parts =
            fits.into_par_iter().zip(indices.par_chunks(each)).zip(values.par_chunks_mut(each));
        let chunks = parts.map(|((fit, indices), values)| coder.finish(fit, indices, values));
        for (span, chunk) in spans.iter().zip(chunks.collect::<Result<Vec<_>>>()?) {
            self.calibrated.hold(reader.tensor, span.row, chunk)?;
        }
        Ok(values)
    }

    /// Searches the scales of each span.
    fn fit(&self, slab: &Slab, target: Vec<f32>, importance: &[f32]) -> Result<Vec<Fit>> {
        let columns = &slab.reader.columns;
        if !target.iter().fold(true, |all, weight| all & weight.is_finite()) {
            let name = self.calibrated.name(slab.reader.tensor);
            return Err(Fault::NonFiniteWeights.because(format!(
                "tensor `{name}` has or computes values that are NaN or infinite; repair the checkpoint"
            )));
        }
        let target = Arc::new(columns.as_stored(target, slab.inputs));
        let importance = Arc::new(columns.stored(&relative(importance)));
        let fit = |span: Span| {
            let (coder, target, importance) =
                (slab.coder.clone(), target.clone(), importance.clone());
            let first = ((span.row - slab.rows.start) * span.cols) as usize;
            self.pool.submit(move |lane| {
                coder.fit(lane, span, &target[first..][..span.elements()], &importance)
            })
        };
        let fits = Vec::from_iter(slab.spans().into_iter().map(fit));
        fits.into_iter().map(Pending::wait).collect()
    }
}

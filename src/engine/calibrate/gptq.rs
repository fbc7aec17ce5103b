//! GPTQ (Frantar et al., 2022): rounds a matrix column by column, and moves the columns that remain
//! so as to undo what each error does to the layer's output.
//!
//! Ours differs from the paper's in two ways. Scales are searched first, with each column's error
//! weighted by what it will still cost afterwards. And the columns go in order of activation, while
//! the groups stay where the format has them.

use rayon::prelude::*;

use super::finished::Calibrated;
use super::fisher::Fisher;
use super::helpers::in_order;
use super::hessian::Factored;
use super::sequential::Pass;
use super::slab::{Shift, Slab};
use super::yaqa::{self, Block};
use crate::engine::base::error::{Fault, Result};
use crate::engine::encode::Fit;
use crate::engine::math::{Quantizing, Rounded, Unary};
use crate::engine::plan::Columns;
use crate::engine::spec::WeightId;

/// Scales the importance to a mean of 1, so that the kernels' sums stay in the range of F32.
pub fn relative(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().sum::<f32>() / importance.len() as f32;
    importance.iter().map(|share| share / mean).collect()
}

pub struct Rounding<'a> {
    pub calibrated: &'a Calibrated<'a>,
    /// With it, errors are passed on from row to row too.
    pub fisher: Option<&'a Fisher>,
}

impl Rounding<'_> {
    /// Rounds the readers of an input. Returns their weights as rounded, unless that is the head's.
    pub fn readers<M: Quantizing>(
        &self,
        pass: &Pass<M>,
        input: usize,
        hessian: &Factored<M::Matrix>,
        shift: &Shift<M::Matrix>,
    ) -> Result<Vec<(WeightId, M::Weights)>> {
        let (math, inputs) = (pass.runner.math, hessian.order.len());
        let mut slabs = Vec::new();
        for reader in self.calibrated.readers(input) {
            slabs.extend(Slab::all(reader, self.calibrated.coder(reader.tensor)?, inputs));
        }
        let is_head = input == pass.runner.model.spec().last_input();
        let (mut weights, mut gathered) = (Vec::new(), None);
        let round = |math: &M, slab: &Slab| {
            self.calibrated.progress.check()?;
            let target = slab.shifted(math, shift, pass.safeguards.checks_shifts)?;
            self.round(math, slab, target, hessian)
        };
        in_order(math, pass.helpers, &slabs, round, |slab, values| {
            let Slab { reader, coder, .. } = slab;
            if !is_head {
                let blank = || math.zeros(reader.height(inputs), inputs);
                let mut whole = gathered.take().map_or_else(blank, Ok)?;
                math.set_rows(&mut whole, slab.outputs().start as usize, &values)?;
                // The values are a helper's, which may use their memory once they are dropped.
                math.wait()?;
                gathered = Some(whole);
            }
            if slab.rows.end == reader.rows.end {
                self.calibrated.finish(reader, coder)?;
                if let Some(whole) = gathered.take() {
                    for (weight, rows) in reader.outputs()? {
                        weights.push((weight, math.to_weights(math.select_rows(&whole, &rows)?)?));
                    }
                }
            }
            Ok(())
        })?;
        Ok(weights)
    }

    /// Returns the slab's new values, with a row for each output.
    fn round<M: Quantizing>(
        &self,
        math: &M,
        slab: &Slab,
        target: M::Matrix,
        hessian: &Factored<M::Matrix>,
    ) -> Result<M::Matrix> {
        let Slab { reader, ref coder, inputs, .. } = *slab;
        let progress = self.calibrated.progress;
        self.check_finite(math, slab, &target)?;
        let fits = fit(math, slab, &target, &hessian.importance)?;
        let grid = slab.grid(&fits);
        let blocks =
            self.fisher.map(|fisher| Block::all(math, fisher, &slab.rows_of_weights()?, progress));
        let blocks = blocks.transpose()?.unwrap_or_default();
        let Rounded { indices, values } =
            if blocks.iter().map(Block::len).sum::<usize>() == slab.outputs().len() {
                yaqa::round(math, &target, &blocks, hessian, &grid, progress)?
            } else {
                math.gptq(&target, &hessian.cholesky, &hessian.order, &grid, progress)?
            };
        let indices = reader.columns.as_stored(indices, inputs);
        let spans = slab.spans();
        let parts = fits.into_par_iter().zip(indices.par_chunks(spans[0].elements()));
        let chunks = parts.map(|(fit, indices)| coder.finish(fit, indices));
        for (span, chunk) in spans.iter().zip(chunks.collect::<Result<Vec<_>>>()?) {
            self.calibrated.hold(reader.tensor, span.row, chunk)?;
        }
        Ok(values)
    }

    fn check_finite<M: Quantizing>(&self, math: &M, slab: &Slab, target: &M::Matrix) -> Result<()> {
        // An infinite weight makes its row's factor 0, and a NaN makes it NaN.
        let factors = math.download(&math.inverse_rms(target, slab.inputs, 1.0)?)?;
        if factors.iter().all(|&factor| factor > 0.0) {
            return Ok(());
        }
        let name = self.calibrated.name(slab.reader.tensor);
        Err(Fault::NonFiniteWeights.because(format!(
            "tensor `{name}` has or computes values that are NaN or infinite; repair the checkpoint"
        )))
    }
}

/// Searches the scales of each span.
fn fit<M: Quantizing>(
    math: &M,
    slab: &Slab,
    target: &M::Matrix,
    importance: &[f32],
) -> Result<Vec<Fit>> {
    let Slab { reader, ref coder, inputs, .. } = *slab;
    let mut stored = match &reader.columns {
        Columns::Same => math.copy(target)?,
        columns => math
            .upload(columns.as_stored(math.download(target)?, inputs), coder.tiles.cols as usize)?,
    };
    // The global scale was made for the original weights.
    if let Some(reach) = coder.reach() {
        stored = math.elementwise(stored, Unary::AtMost(reach), None)?;
        stored = math.elementwise(stored, Unary::AtLeast(-reach), None)?;
    }
    let importance = reader.columns.stored(&relative(importance));
    let spans = slab.spans();
    math.map_in_lanes(&stored, spans[0].elements(), |number, lane| {
        coder.fit(lane, spans[number], &importance)
    })
}

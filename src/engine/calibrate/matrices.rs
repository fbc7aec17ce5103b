//! Quantizes the matrices that share an input, given that input's Hessian from whatever source.
//!
//! Scales are searched first, with each column's error weighted by what it will still cost after
//! error feedback. A [`RoundingMethod`] then chooses the levels.

use rayon::prelude::*;

use super::finished::FinishedTensors;
use super::hessian::Factorization;
use super::rounding::{RoundingMethod, RoundingTask};
use super::slab::{Shift, Slab};
use super::streams::map_in_order;
use crate::engine::base::error::{Fault, Result};
use crate::engine::encode::{FittedScales, with_unit_mean};
use crate::engine::math::{Quantizing, Rounded, Unary};
use crate::engine::plan::{CalibratedMatrix, Columns};
use crate::engine::spec::WeightId;

pub struct MatrixQuantizer<'a, M: Quantizing> {
    pub math: &'a M,
    /// These streams of the device round slabs side by side. Without any, `math` rounds them all.
    pub streams: &'a [M],
    pub method: &'a dyn RoundingMethod<M>,
    pub finished: &'a FinishedTensors<'a>,
    /// Whether a shift is limited to a share of the matrix's norm.
    pub bounds_shifts: bool,
}

impl<M: Quantizing> MatrixQuantizer<'_, M> {
    /// Stores the `matrices` as finished. If it `returns_weights`, it also gathers their rounded
    /// values on the device, for the quantized model to run on.
    pub fn quantize(
        &self,
        matrices: &[CalibratedMatrix],
        hessian: &Factorization<M::Matrix>,
        shift: &Shift<M::Matrix>,
        returns_weights: bool,
    ) -> Result<Vec<(WeightId, M::Weights)>> {
        let Self { math, finished, .. } = *self;
        let inputs = hessian.order.len();
        let mut slabs = Vec::new();
        for matrix in matrices {
            slabs.extend(Slab::all(matrix, finished.encoder(matrix.tensor)?, inputs));
        }
        let mut weights = Vec::new();
        let mut gathered = None;
        let round = |math: &M, slab: &Slab| {
            finished.progress.check()?;
            self.round(math, slab, slab.shifted(math, shift, self.bounds_shifts)?, hessian)
        };
        map_in_order(math, self.streams, &slabs, round, |slab, values| {
            let Slab { matrix, encoder, .. } = slab;
            if returns_weights {
                let blank = || math.zeros(matrix.height(inputs), inputs);
                let mut whole = gathered.take().map_or_else(blank, Ok)?;
                math.set_rows(&mut whole, slab.outputs().start as usize, &values)?;
                // The values belong to another stream, which may reuse their memory once they are dropped.
                math.wait()?;
                gathered = Some(whole);
            }
            if slab.rows.end == matrix.rows.end {
                finished.finish(matrix, encoder)?;
                if let Some(whole) = gathered.take() {
                    for (weight, rows) in matrix.outputs()? {
                        weights.push((weight, math.to_weights(math.select_rows(&whole, &rows)?)?));
                    }
                }
            }
            Ok(())
        })?;
        Ok(weights)
    }

    /// Returns the slab's new values, with a row for each output.
    fn round(
        &self,
        math: &M,
        slab: &Slab,
        target: M::Matrix,
        hessian: &Factorization<M::Matrix>,
    ) -> Result<M::Matrix> {
        self.check_finite(math, slab, &target)?;
        let fits = fit_scales(math, slab, &target, &hessian.importance)?;
        let task = RoundingTask {
            target: &target,
            hessian,
            grid: &slab.grid(&fits),
            row_places: &|| slab.row_places(),
            progress: self.finished.progress,
        };
        let Rounded { indices, values } = self.method.round(math, &task)?;
        let indices = slab.matrix.columns.as_stored(indices, slab.inputs);
        let spans = slab.spans();
        let parts = fits.into_par_iter().zip(indices.par_chunks(spans[0].elements()));
        let chunks = parts.map(|(fit, indices)| slab.encoder.finish(fit, indices));
        for (span, chunk) in spans.iter().zip(chunks.collect::<Result<Vec<_>>>()?) {
            self.finished.add_chunk(slab.matrix.tensor, span.row, chunk)?;
        }
        Ok(values)
    }

    fn check_finite(&self, math: &M, slab: &Slab, target: &M::Matrix) -> Result<()> {
        // An infinite weight makes its row's factor 0, and a NaN makes it NaN.
        let factors = math.download(&math.inverse_rms(target, slab.inputs, 1.0)?)?;
        if factors.iter().all(|&factor| factor > 0.0) {
            return Ok(());
        }
        let name = self.finished.name(slab.matrix.tensor);
        Err(Fault::NonFiniteWeights.because(format!(
            "tensor `{name}` has or computes values that are NaN or infinite; repair the checkpoint"
        )))
    }
}

/// Searches the scales of each of the slab's spans.
fn fit_scales<M: Quantizing>(
    math: &M,
    slab: &Slab,
    target: &M::Matrix,
    importance: &[f32],
) -> Result<Vec<FittedScales>> {
    let Slab { matrix, ref encoder, inputs, .. } = *slab;
    let mut stored = match &matrix.columns {
        Columns::Same => math.copy(target)?,
        columns => {
            let values = columns.as_stored(math.download(target)?, inputs);
            math.upload(values, encoder.tiles.cols as usize)?
        }
    };
    // The global scale was made for the original weights.
    if let Some(peak) = encoder.global_peak() {
        stored = math.elementwise(stored, Unary::AtMost(peak), None)?;
        stored = math.elementwise(stored, Unary::AtLeast(-peak), None)?;
    }
    let importance = matrix.columns.stored(&with_unit_mean(importance));
    let spans = slab.spans();
    math.map_in_lanes(&stored, spans[0].elements(), |number, lane| {
        encoder.fit(lane, spans[number], &importance)
    })
}

//! GPTQ (Frantar et al., 2022): rounds a matrix column by column, and moves the columns that remain
//! so as to undo what each error does to the layer's output.
//!
//! Ours differs from the paper's in two ways. Scales are searched first, with each column's error
//! weighted by what it will still cost afterwards. And the columns go in order of activation, while
//! the groups stay where the format has them.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::finished::{Calibrated, SPAN_WEIGHTS};
use super::helpers::in_order;
use super::hessian::Factored;
use super::sequential::Pass;
use crate::engine::base::error::{Fault, Result};
use crate::engine::encode::{Coder, Fit, Pending, Pool};
use crate::engine::io::Span;
use crate::engine::math::{Grid, Math};
use crate::engine::model::{SLAB_ROWS, SLAB_WEIGHTS};
use crate::engine::plan::{Columns, Reader};
use crate::engine::spec::WeightId;
use crate::engine::tensor::Tensor;

/// Scales the importance to a mean of 1, so that the kernels' sums stay in the range of F32.
pub fn relative(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().sum::<f32>() / importance.len() as f32;
    importance.iter().map(|share| share / mean).collect()
}

/// How the matrix that is rounded differs from the original `W`.
pub enum Shift<T> {
    None,
    /// It is `W + W S`.
    OfInputs(T),
    /// It is `W + S`, for the one weight that reads the input.
    Added(T),
}

pub struct Rounding<'a, 'p> {
    pub pool: &'a Pool<'p>,
    pub calibrated: &'a Calibrated<'a>,
}

/// Whole rows of a reader that are rounded at once.
struct Slab<'a> {
    reader: &'a Reader,
    coder: Arc<Coder>,
    /// As they are stored.
    rows: Range<u64>,
    inputs: usize,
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
        let indices = math.gptq(&target, &hessian.cholesky, &hessian.order, &grid, progress)?;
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

impl<'a> Slab<'a> {
    /// A transposed matrix needs all of its `inputs` rows.
    fn all(reader: &'a Reader, coder: Arc<Coder>, inputs: usize) -> impl Iterator<Item = Self> {
        let height = match reader.columns {
            Columns::Transposed => inputs,
            _ => ((SLAB_WEIGHTS / inputs / SLAB_ROWS).max(1) * SLAB_ROWS)
                .next_multiple_of(coder.tiles.block_rows as usize),
        };
        reader.rows.clone().step_by(height).map(move |first| {
            let rows = first..reader.rows.end.min(first + height as u64);
            Self { reader, coder: coder.clone(), rows, inputs }
        })
    }

    fn spans(&self) -> Vec<Span> {
        let tiles = self.coder.tiles;
        let multiples = (tiles.block_rows, tiles.cols);
        Span::covering(self.rows.clone(), tiles.cols, multiples, SPAN_WEIGHTS).collect()
    }

    fn elements(&self) -> Range<u64> {
        self.rows.start * self.coder.tiles.cols..self.rows.end * self.coder.tiles.cols
    }

    /// Which of the reader's outputs it makes.
    fn outputs(&self) -> Range<u32> {
        let before = self.reader.rows.start * self.coder.tiles.cols;
        let output = |element: u64| ((element - before) / self.inputs as u64) as u32;
        output(self.elements().start)..output(self.elements().end)
    }

    /// With a row for each output.
    fn shifted<M: Math>(&self, math: &M, shift: &Shift<M::Matrix>) -> Result<M::Matrix> {
        let source = self.coder.reader();
        let mut matrix = if self.reader.columns == Columns::Same {
            math.load(source, self.rows.start as usize..self.rows.end as usize, self.inputs)?
        } else {
            let stored = source.read_f32(self.elements(), &mut Default::default())?.to_vec();
            math.upload(self.reader.columns.by_output(stored, self.inputs), self.inputs)?
        };
        match shift {
            Shift::None => {}
            Shift::OfInputs(shift) => {
                let original = math.copy(&matrix)?;
                math.add_product(&mut matrix, [&original, shift])?;
            }
            Shift::Added(shift) => {
                let own = self.outputs();
                let outputs = (0..).zip(self.reader.outputs()?.remove(0).1);
                let (rows, places): (Vec<u32>, Vec<u32>) = outputs
                    .filter(|(_, output)| own.contains(output))
                    .map(|(row, output)| (row, output - own.start))
                    .unzip();
                if !rows.is_empty() {
                    let terms = math.select_rows(shift, &rows)?;
                    math.add_rows(&mut matrix, &places, &vec![1.0; rows.len()], &terms)?;
                }
            }
        }
        Ok(matrix)
    }

    /// Where the stored groups are no runs of the inputs, each weight gets a line of its own.
    fn grid(&self, fits: &[Fit]) -> Grid {
        let grid = self.coder.grid(fits.iter().flat_map(|fit| &fit.lines).copied().collect());
        if self.reader.columns == Columns::Same {
            return grid;
        }
        let cols = self.coder.tiles.cols as usize;
        let rows = grid.lines.chunks(cols.div_ceil(grid.group));
        let each = rows.flat_map(|lines| (0..cols).map(|col| lines[col / grid.group])).collect();
        Grid {
            lines: self.reader.columns.by_output(each, self.inputs),
            group: 1,
            levels: grid.levels,
        }
    }
}

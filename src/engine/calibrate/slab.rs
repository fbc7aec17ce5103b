//! The part of a stored tensor that is rounded at once, seen as a matrix of outputs by inputs.

use std::ops::Range;
use std::sync::Arc;

use super::finished::SPAN_WEIGHTS;
use super::rounding::RowPlaces;
use super::token_weights::row_rms;
use crate::engine::base::error::Result;
use crate::engine::encode::{FittedScales, GridEncoder};
use crate::engine::io::Span;
use crate::engine::math::{Binary, Grid, Math, Unary};
use crate::engine::model::{SLAB_ROWS, SLAB_WEIGHTS};
use crate::engine::plan::{CalibratedMatrix, Columns};

/// The most that a shift may change a slab by, as a share of the slab's size. Rounding errors grow with
/// the weights, so a larger one would cost more than it mends.
const MAX_SHIFT: f64 = 0.75;

/// How the matrix that is rounded differs from the original `W`.
pub enum Shift<T> {
    None,
    /// The target is `W + W S`.
    OfInputs(T),
    /// The target is `W + S`, for the one weight that multiplies the input.
    Added(T),
}

pub struct Slab<'a> {
    pub matrix: &'a CalibratedMatrix,
    pub encoder: Arc<GridEncoder>,
    /// These are rows of the stored tensor.
    pub rows: Range<u64>,
    pub inputs: usize,
}

impl<'a> Slab<'a> {
    /// A transposed matrix needs all of its `inputs` rows.
    pub fn all(
        matrix: &'a CalibratedMatrix,
        encoder: Arc<GridEncoder>,
        inputs: usize,
    ) -> impl Iterator<Item = Self> {
        let height = match matrix.columns {
            Columns::Transposed => inputs,
            _ => ((SLAB_WEIGHTS / inputs / SLAB_ROWS).max(1) * SLAB_ROWS)
                .next_multiple_of(encoder.tiles.block_rows as usize),
        };
        matrix.rows.clone().step_by(height).map(move |first| {
            let rows = first..matrix.rows.end.min(first + height as u64);
            Self { matrix, encoder: encoder.clone(), rows, inputs }
        })
    }

    pub fn spans(&self) -> Vec<Span> {
        let tiles = self.encoder.tiles;
        let multiples = (tiles.block_rows, tiles.cols);
        Span::covering(self.rows.clone(), tiles.cols, multiples, SPAN_WEIGHTS).collect()
    }

    fn elements(&self) -> Range<u64> {
        self.rows.start * self.encoder.tiles.cols..self.rows.end * self.encoder.tiles.cols
    }

    /// Which of the matrix's outputs the slab computes.
    pub fn outputs(&self) -> Range<u32> {
        let before = self.matrix.rows.start * self.encoder.tiles.cols;
        let output = |element: u64| ((element - before) / self.inputs as u64) as u32;
        output(self.elements().start)..output(self.elements().end)
    }

    pub fn row_places(&self) -> Result<RowPlaces> {
        let own = self.outputs();
        let place = |output| own.contains(&output).then(|| output - own.start);
        let weights = self.matrix.outputs()?.into_iter();
        Ok(weights.map(|(id, outputs)| (id, outputs.into_iter().map(place).collect())).collect())
    }

    /// Returns the target to round, with a row for each output. Unless it `is_bounded`, it takes
    /// the whole shift.
    pub fn shifted<M: Math>(
        &self,
        math: &M,
        shift: &Shift<M::Matrix>,
        is_bounded: bool,
    ) -> Result<M::Matrix> {
        let source = self.encoder.reader();
        let weights = if self.matrix.columns == Columns::Same {
            math.load(source, self.rows.start as usize..self.rows.end as usize, self.inputs)?
        } else {
            let stored = source.read_f32(self.elements(), &mut Default::default())?.to_vec();
            math.upload(self.matrix.columns.by_output(stored, self.inputs), self.inputs)?
        };
        let Some(change) = self.change(math, &weights, shift)? else { return Ok(weights) };
        let ratio = energy(math, &weights, self.inputs)? / energy(math, &change, self.inputs)?;
        let factor = if is_bounded { (MAX_SHIFT * ratio.sqrt()).min(1.0) } else { 1.0 };
        math.elementwise(change, Unary::Scale(factor as f32), Some((Binary::Add, &weights)))
    }

    /// Returns what the shift adds to the slab's `weights`.
    fn change<M: Math>(
        &self,
        math: &M,
        weights: &M::Matrix,
        shift: &Shift<M::Matrix>,
    ) -> Result<Option<M::Matrix>> {
        let blank = || math.zeros(self.outputs().len(), self.inputs);
        match shift {
            Shift::None => Ok(None),
            Shift::OfInputs(shift) => {
                let mut change = blank()?;
                math.add_product(&mut change, [weights, shift]).map(|()| Some(change))
            }
            Shift::Added(shift) => {
                let places = (0..).zip(self.row_places()?.remove(0).1);
                let (rows, places): (Vec<u32>, Vec<u32>) =
                    places.filter_map(|(row, place)| Some((row, place?))).unzip();
                if rows.is_empty() {
                    return Ok(None);
                }
                let (mut change, terms) = (blank()?, math.select_rows(shift, &rows)?);
                math.add_rows(&mut change, &places, &vec![1.0; rows.len()], &terms)?;
                Ok(Some(change))
            }
        }
    }

    /// Where the stored groups are not runs of the inputs, each weight gets a scale of its own.
    pub fn grid(&self, fits: &[FittedScales]) -> Grid {
        let grid = self.encoder.grid(fits.iter().flat_map(|fit| &fit.scales).copied().collect());
        if self.matrix.columns == Columns::Same {
            return grid;
        }
        let cols = self.encoder.tiles.cols as usize;
        let rows = grid.scales.chunks(cols.div_ceil(grid.group));
        let each = rows.flat_map(|scales| (0..cols).map(|col| scales[col / grid.group])).collect();
        Grid { scales: self.matrix.columns.by_output(each, self.inputs), group: 1, ..grid }
    }
}

/// The sum of the squares of all values, divided by the width.
fn energy<M: Math>(math: &M, matrix: &M::Matrix, width: usize) -> Result<f64> {
    Ok(row_rms(math, matrix, width)?.into_iter().map(|size| f64::from(size).powi(2)).sum())
}

//! Matrix products: of integers where speed may cost digits, and otherwise of floats, by candle.

use std::sync::OnceLock;

use candle_core::Tensor;
use rayon::prelude::*;

use super::integers::{self, Entries, Left, Right, Tiles};
use super::vectors::add_multiple;
use super::{CpuMath, TASK, matrix, with_values, with_values_mut};
use crate::engine::base::error::Result;
use crate::engine::math::Segment;

/// For fewer rows, rounding the weights takes a noticeable share of a product's time. That is the case
/// in sampling, which multiplies by the same weights again and again.
const FEW_ROWS: usize = 512;

pub struct CpuWeights {
    pub(super) floats: Tensor,
    /// The first product of few rows leaves the rounded weights here.
    integers: OnceLock<Right>,
}

impl From<Tensor> for CpuWeights {
    fn from(floats: Tensor) -> Self {
        Self { floats, integers: OnceLock::new() }
    }
}

/// One side of a product, as the lines whose dot products with the other side's are wanted.
#[derive(Clone, Copy)]
pub enum Lines<'a> {
    Rows(&'a Tensor),
    Columns(&'a Tensor),
}

impl Lines<'_> {
    fn left(self) -> Result<Left> {
        let Self::Rows(matrix) = self else { return Ok(self.right()?.to_left()) };
        let cols = matrix.dim(1)?;
        with_values([matrix], |[values]| Left::of_rows(values, cols))
    }

    fn right(self) -> Result<Right> {
        let Self::Columns(matrix) = self else { return Ok(self.left()?.to_right()) };
        let cols = matrix.dim(1)?;
        with_values([matrix], |[values]| Right::of_columns(values, cols))
    }

    fn as_rows(self) -> Result<Tensor> {
        match self {
            Self::Rows(matrix) => Ok(matrix.clone()),
            Self::Columns(matrix) => Ok(matrix.t()?),
        }
    }
}

fn of_integers(tiles: Tiles, left: &Left, right: &Right) -> Result<Tensor> {
    let mut sums = vec![0.0; left.lines() * right.lines()];
    integers::add_product(tiles, &mut sums, left, right, Entries::All);
    matrix(sums, right.lines())
}

impl CpuMath {
    pub(super) fn product(&self, [left, right]: [Lines; 2]) -> Result<Tensor> {
        match self.tiles() {
            Some(tiles) => of_integers(tiles, &left.left()?, &right.right()?),
            None => Ok(left.as_rows()?.matmul(&right.as_rows()?.t()?)?),
        }
    }

    pub(super) fn project(&self, inputs: &Tensor, weights: &CpuWeights) -> Result<Tensor> {
        let factors @ [left, right] = [Lines::Rows(inputs), Lines::Rows(&weights.floats)];
        let rows = inputs.dim(0)?;
        let Some(tiles) = self.tiles().filter(|_| rows <= FEW_ROWS) else {
            return self.product(factors);
        };
        // Rounding runs on the pool, whose threads must not wait for it inside of `get_or_init`.
        let rounded = match weights.integers.get() {
            Some(rounded) => rounded,
            None => {
                let rounded = right.right()?;
                weights.integers.get_or_init(|| rounded)
            }
        };
        of_integers(tiles, &left.left()?, rounded)
    }

    pub(super) fn accumulate(&self, sum: &mut Tensor, factors: [Lines; 2]) -> Result<()> {
        if let Some(tiles) = self.tiles() {
            let (left, right) = (factors[0].left()?, factors[1].right()?);
            return with_values_mut(sum, |sums| {
                integers::add_product(tiles, sums, &left, &right, Entries::All)
            });
        }
        with_values([&self.product(factors)?], |[terms]| {
            with_values_mut(sum, |sums| {
                let tasks = sums.par_chunks_mut(TASK).zip(terms.par_chunks(TASK));
                tasks.for_each(|(sums, terms)| add_multiple(sums, 1.0, terms));
            })
        })?
    }

    pub(super) fn add_lower_half(&self, hessian: &mut Tensor, inputs: &Tensor) -> Result<()> {
        let columns = Lines::Columns(inputs);
        let Some(tiles) = self.tiles() else { return self.accumulate(hessian, [columns; 2]) };
        let right = columns.right()?;
        with_values_mut(hessian, |sums| {
            integers::add_product(tiles, sums, &right.to_left(), &right, Entries::LowerHalf)
        })
    }
}

/// Calls `multiply` with each segment's rows and weights, and stacks the results.
pub fn by_segment(
    rows: &Tensor,
    segments: &[Segment<CpuWeights>],
    multiply: impl Fn(&Tensor, &CpuWeights) -> Result<Tensor> + Sync,
) -> Result<Tensor> {
    let mut end = 0;
    let parts = Vec::from_iter(segments.iter().map(|segment| {
        end += segment.rows;
        (end - segment.rows, segment)
    }));
    let products = parts
        .into_par_iter()
        .map(|(first, segment)| multiply(&rows.narrow(0, first, segment.rows)?, segment.weights));
    Ok(Tensor::cat(&products.collect::<Result<Vec<_>>>()?, 0)?)
}

//! GPTQ's rounding, which the Cholesky factor of the Hessian steers.
//!
//! With the Hessian `L Lᵀ` and errors `e`, a row's output error is the sum over the columns `k`
//! of `(Σ e[j] L[j][k])²`, for `j` from `k` on. So once the later columns are rounded, the best value
//! for column `k` is the one nearest to `w[k] + Σ e[j] L[j][k] / L[k][k]`, for `j` after `k`.
//! That chooses the same levels as the published form, without inverting the Hessian.
//!
//! A codebook rounds a vector's columns at once, as block LDLQ does (Tseng et al., 2024). The same
//! rule gives the values that would cost nothing, and an error against those in column `j` is
//! weighted by `Σ L[j][k]²` over the vector's own columns. How errors within a vector interact is
//! left out.

use std::array::from_fn;
use std::ops::Range;

use candle_core::Tensor;
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use super::vectors::add_multiple;
use super::{matrix, with_values};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::kernels::cpu::CpuKernels;
use crate::engine::math::{GPTQ_BLOCK, Grid};
use crate::engine::scheme::{Codebook, VECTOR};

const ROWS_PER_TASK: usize = 64;

pub fn round(
    weights: &Tensor,
    factor: &Tensor,
    order: &[u32],
    grid: &Grid,
    progress: &Progress,
) -> Result<Vec<u8>> {
    let (cols, groups) = (order.len(), order.len().div_ceil(grid.group));
    let mut indices = vec![0; weights.elem_count()];
    with_values([weights, factor], |[weights, lower]| {
        let tasks = weights.par_chunks(ROWS_PER_TASK * cols);
        let tasks = tasks.zip(indices.par_chunks_mut(ROWS_PER_TASK * cols));
        tasks.zip(grid.scales.par_chunks(ROWS_PER_TASK * groups)).try_for_each(
            |((weights, indices), scales)| {
                let pulls = vec![0.0; weights.len()];
                RowTask { weights, scales, grid, order, lower, pulls, indices }
                    .round(factor, progress)
            },
        )
    })??;
    Ok(indices)
}

struct RowTask<'a> {
    weights: &'a [f32],
    scales: &'a [[f32; 2]],
    grid: &'a Grid,
    order: &'a [u32],
    /// The values of the factor.
    lower: &'a [f32],
    /// For each place `k` of each row, `Σ e[j] L[j][k]` over the columns that are rounded.
    pulls: Vec<f32>,
    indices: &'a mut [u8],
}

impl RowTask<'_> {
    fn round(mut self, factor: &Tensor, progress: &Progress) -> Result<()> {
        let cols = self.order.len();
        for left in (0..cols).step_by(GPTQ_BLOCK).rev() {
            progress.check()?;
            let width = GPTQ_BLOCK.min(cols - left);
            let mut errors = vec![0.0; self.weights.len() / cols * width];
            match self.grid.codebook {
                Some(book) => self.round_vectors(book, left..left + width, &mut errors),
                None => {
                    dispatch!(Level::new(), _simd => self.round_columns(left..left + width, &mut errors))
                }
            }
            if left > 0 {
                let couplings = factor.narrow(0, left, width)?.narrow(1, 0, left)?;
                with_values([&matrix(errors, width)?.matmul(&couplings)?], |[more]| {
                    let rows = self.pulls.chunks_mut(cols).zip(more.chunks(left));
                    rows.for_each(|(pulls, more)| add_multiple(pulls, 1.0, more));
                })?;
            }
        }
        Ok(())
    }

    fn scale(&self, row: usize, col: usize) -> [f32; 2] {
        self.scales[row * self.order.len().div_ceil(self.grid.group) + col / self.grid.group]
    }

    /// `errors` has a column for each of the `places`.
    #[inline(always)]
    fn round_columns(&mut self, places: Range<usize>, errors: &mut [f32]) {
        let (cols, left) = (self.order.len(), places.start);
        for place in places.clone().rev() {
            let col = self.order[place] as usize;
            let couplings = &self.lower[place * cols..][left..=place];
            for (row, errors) in errors.chunks_mut(places.len()).enumerate() {
                let (weight, scale) = (self.weights[row * cols + col], self.scale(row, col));
                let pulls = &mut self.pulls[row * cols..];
                let (index, value) =
                    self.grid.nearest(weight + pulls[place] / couplings[place - left], scale);
                self.indices[row * cols + col] = index;
                errors[place - left] = weight - value;
                add_multiple(&mut pulls[left..place], weight - value, couplings);
            }
        }
    }

    fn round_vectors(&mut self, book: &Codebook, places: Range<usize>, errors: &mut [f32]) {
        let (cols, left, kernels) = (self.order.len(), places.start, CpuKernels::default());
        let rows = 0..self.weights.len() / cols;
        for first in places.clone().step_by(VECTOR).rev() {
            let col = self.order[first] as usize;
            let lower = self.lower;
            let own_couplings = |at: usize| &lower[(first + at) * cols + first..][..=at];
            let costless = |row: usize| {
                let mut pulls: [f32; VECTOR] = from_fn(|at| self.pulls[row * cols + first + at]);
                let mut values = [0.0; VECTOR];
                for at in (0..VECTOR).rev() {
                    let shift = pulls[at] / own_couplings(at)[at];
                    values[at] = self.weights[row * cols + col + at] + shift;
                    add_multiple(&mut pulls[..at], -shift, own_couplings(at));
                }
                values
            };
            let wanted = Vec::from_iter(rows.clone().map(costless));
            let steps = Vec::from_iter(rows.clone().map(|row| self.scale(row, col)[0]));
            let costs =
                from_fn(|at| own_couplings(at).iter().map(|coupling| coupling * coupling).sum());
            let found = kernels.round_vectors(book, &wanted, &steps, costs);
            for (row, errors) in errors.chunks_mut(places.len()).enumerate() {
                for (at, level) in found[row].map(f32::from).into_iter().enumerate() {
                    let index = self.grid.levels.partition_point(|&other| other < level);
                    let error = self.weights[row * cols + col + at] - steps[row] * level;
                    self.indices[row * cols + col + at] = index as u8;
                    errors[first - left + at] = error;
                    let couplings = &lower[(first + at) * cols + left..];
                    add_multiple(&mut self.pulls[row * cols..][left..first], error, couplings);
                }
            }
        }
    }
}

//! GPTQ's rounding, which the Cholesky factor of the Hessian steers.
//!
//! With the Hessian `L Lᵀ` and errors `e`, a row's output error is the sum over the columns `k`
//! of `(Σ e[j] L[j][k])²`, for `j` from `k` on. So once the later columns are rounded, the best value
//! for column `k` is the one nearest to `w[k] + Σ e[j] L[j][k] / L[k][k]`, for `j` after `k`.
//! That chooses the same levels as the published form, without inverting the Hessian.

use candle_core::Tensor;
use rayon::prelude::*;

use super::vectors::add_multiple;
use super::{matrix, with_values};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::math::{GPTQ_BLOCK, Grid};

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
        tasks.zip(grid.lines.par_chunks(ROWS_PER_TASK * groups)).try_for_each(
            |((weights, indices), lines)| {
                Rows { weights, lines, grid, order, progress }.round(factor, lower, indices)
            },
        )
    })??;
    Ok(indices)
}

struct Rows<'a> {
    weights: &'a [f32],
    lines: &'a [[f32; 2]],
    grid: &'a Grid,
    order: &'a [u32],
    progress: &'a Progress,
}

impl Rows<'_> {
    /// `lower` are the values of `factor`.
    fn round(&self, factor: &Tensor, lower: &[f32], indices: &mut [u8]) -> Result<()> {
        let Self { weights, lines, grid, order, progress } = *self;
        let (cols, groups) = (order.len(), order.len().div_ceil(grid.group));
        let mut pulls = vec![0.0; weights.len()];
        for left in (0..cols).step_by(GPTQ_BLOCK).rev() {
            progress.check()?;
            let width = GPTQ_BLOCK.min(cols - left);
            let mut errors = vec![0.0; weights.len() / cols * width];
            for place in (left..left + width).rev() {
                let (col, ties) = (order[place] as usize, &lower[place * cols..][left..=place]);
                for (row, pulls) in pulls.chunks_mut(cols).enumerate() {
                    let weight = weights[row * cols + col];
                    let wanted = weight + pulls[place] / ties[place - left];
                    let (index, value) =
                        grid.nearest(wanted, lines[row * groups + col / grid.group]);
                    indices[row * cols + col] = index;
                    errors[row * width + place - left] = weight - value;
                    add_multiple(&mut pulls[left..place], weight - value, ties);
                }
            }
            if left > 0 {
                let ties = factor.narrow(0, left, width)?.narrow(1, 0, left)?;
                with_values([&matrix(errors, width)?.matmul(&ties)?], |[more]| {
                    let rows = pulls.chunks_mut(cols).zip(more.chunks(left));
                    rows.for_each(|(pulls, more)| add_multiple(pulls, 1.0, more));
                })?;
            }
        }
        Ok(())
    }
}

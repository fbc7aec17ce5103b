//! GPTQ's rounding, and the Cholesky factor of the Hessian that steers it.
//!
//! With the Hessian `L Lᵀ` and errors `e`, a row's output error is the sum over the columns `k`
//! of `(Σ e[j] L[j][k])²`, for `j` from `k` on. So once the later columns are rounded, the best value
//! for column `k` is the one nearest to `w[k] + Σ e[j] L[j][k] / L[k][k]`, for `j` after `k`.
//! That chooses the same levels as the published form, without inverting the Hessian.

use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::vectors::{add_multiple, dot};
use super::{matrix, with_values};
use crate::engine::base::error::Result;
use crate::engine::math::{GPTQ_BLOCK, Grid};

const PANEL_COLUMNS: usize = 64;
const ROWS_PER_TASK: usize = 64;

pub fn cholesky(hessian: &Tensor, order: &[u32], diagonal: &[f32]) -> Result<Option<Tensor>> {
    let size = order.len();
    let factor = Tensor::zeros((size, size), DType::F32, &Device::Cpu)?;
    for left in (0..size).step_by(PANEL_COLUMNS) {
        let width = PANEL_COLUMNS.min(size - left);
        let mut panel = vec![0.0; (size - left) * width];
        if left > 0 {
            let done = factor.narrow(0, left, size - left)?.narrow(1, 0, left)?;
            panel = done.matmul(&done.narrow(0, 0, width)?.t()?)?.flatten_all()?.to_vec1()?;
        }
        with_values([hessian], |[hessian]| {
            panel.par_chunks_mut(width).zip(&order[left..]).for_each(|(entries, &row)| {
                let row = row as usize;
                for (entry, col) in entries.iter_mut().zip(&order[left..]) {
                    let col = *col as usize;
                    *entry =
                        if row == col { diagonal[row] } else { hessian[row * size + col] } - *entry;
                }
            });
        })?;
        if !factor_panel(&mut panel, width) {
            return Ok(None);
        }
        factor.slice_set(&matrix(panel, width)?.pad_with_zeros(0, left, 0)?, 1, left)?;
    }
    Ok(Some(factor))
}

/// Returns whether every pivot was positive.
fn factor_panel(panel: &mut [f32], width: usize) -> bool {
    let solve = |finished: &[f32], row: &mut [f32]| {
        for (col, above) in finished.chunks(width).enumerate() {
            row[col] = (row[col] - dot(&row[..col], &above[..col])) / above[col];
        }
    };
    for col in 0..width {
        let (finished, row) = panel.split_at_mut(col * width);
        solve(finished, row);
        row[col] = (row[col] - dot(&row[..col], &row[..col])).sqrt();
        if !row[col].is_normal() {
            return false;
        }
    }
    let (square, below) = panel.split_at_mut(width * width);
    below.par_chunks_mut(width).for_each(|row| solve(square, row));
    true
}

pub fn round(weights: &Tensor, factor: &Tensor, order: &[u32], grid: &Grid) -> Result<Vec<u8>> {
    let (cols, groups) = (order.len(), order.len().div_ceil(grid.group));
    let mut indices = vec![0; weights.elem_count()];
    with_values([weights, factor], |[weights, lower]| {
        let tasks = weights.par_chunks(ROWS_PER_TASK * cols);
        let tasks = tasks.zip(indices.par_chunks_mut(ROWS_PER_TASK * cols));
        tasks.zip(grid.lines.par_chunks(ROWS_PER_TASK * groups)).try_for_each(
            |((weights, indices), lines)| {
                Rows { weights, lines, grid, order }.round(factor, lower, indices)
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
}

impl Rows<'_> {
    /// `lower` are the values of `factor`.
    fn round(&self, factor: &Tensor, lower: &[f32], indices: &mut [u8]) -> Result<()> {
        let Self { weights, lines, grid, order } = *self;
        let (cols, groups) = (order.len(), order.len().div_ceil(grid.group));
        let mut pulls = vec![0.0; weights.len()];
        for left in (0..cols).step_by(GPTQ_BLOCK).rev() {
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

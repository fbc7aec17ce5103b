//! The Cholesky factorization `L Lᵀ`, and solving with it, a panel of columns at a time.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::vectors::{add_multiple, dot};
use super::{matrix, with_values};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;

const PANEL_COLUMNS: usize = 64;

pub fn factor(
    hessian: &Tensor,
    order: &[u32],
    diagonal: &[f32],
    progress: &Progress,
) -> Result<Option<Tensor>> {
    let size = order.len();
    let factor = Tensor::zeros((size, size), DType::F32, &Device::Cpu)?;
    for left in (0..size).step_by(PANEL_COLUMNS) {
        progress.check()?;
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
                    let lower = row.max(col) * size + row.min(col);
                    *entry = if row == col { diagonal[row] } else { hessian[lower] } - *entry;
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

/// Overwrites `rows` with `Y` of `Y Lᵀ = rows`, and then with `X` of `X L = Y`.
pub fn solve(rows: Tensor, factor: &Tensor, progress: &Progress) -> Result<Tensor> {
    let size = factor.dim(0)?;
    let panels =
        || (0..size).step_by(PANEL_COLUMNS).map(|left| left..size.min(left + PANEL_COLUMNS));
    let part = |down: &Range<usize>, across: &Range<usize>| {
        factor.narrow(0, down.start, down.len())?.narrow(1, across.start, across.len())
    };
    for panel in panels() {
        progress.check()?;
        let solved = 0..panel.start;
        let couplings = part(&panel, &solved)?.t()?;
        substitute(&rows, factor, [panel, solved], &couplings, |row, col, lower| {
            row[col] = (row[col] - dot(&row[..col], &lower[..col])) / lower[col];
        })?;
    }
    for panel in panels().rev() {
        progress.check()?;
        let solved = panel.end..size;
        let couplings = part(&solved, &panel)?;
        substitute(&rows, factor, [panel, solved], &couplings, |row, col, lower| {
            row[col] /= lower[col];
            let found = row[col];
            add_multiple(&mut row[..col], -found, lower);
        })?;
    }
    Ok(rows)
}

/// Solves for a panel's columns, moving away from those that are `solved`. `couplings` is what each of
/// those adds to the panel. `step` takes a row of the panel, a column of it, and that column's row
/// of the factor.
fn substitute(
    rows: &Tensor,
    factor: &Tensor,
    [panel, solved]: [Range<usize>; 2],
    couplings: &Tensor,
    step: impl Fn(&mut [f32], usize, &[f32]) + Sync,
) -> Result<()> {
    let (size, width) = (factor.dim(0)?, panel.len());
    let mut rest = rows.narrow(1, panel.start, width)?;
    if !solved.is_empty() {
        rest = rest.sub(&rows.narrow(1, solved.start, solved.len())?.matmul(couplings)?)?;
    }
    let mut rest = rest.flatten_all()?.to_vec1()?;
    let goes_forward = solved.end <= panel.start;
    with_values([factor], |[lower]| {
        rest.par_chunks_mut(width).for_each(|row| {
            for turn in 0..width {
                let col = if goes_forward { turn } else { width - 1 - turn };
                step(row, col, &lower[(panel.start + col) * size + panel.start..]);
            }
        });
    })?;
    Ok(rows.slice_set(&matrix(rest, width)?, 1, panel.start)?)
}

//! YAQA (Tseng et al., 2025): passes rounding errors on from row to row, as GPTQ does from column to
//! column.
//!
//! With errors `E`, the Hessian `H` and the Fisher information `F`, the model's KL divergence is
//! about `tr(Eᵀ F E H)`. The rows are rounded by GPTQ in order of descending energy, and each is
//! first moved so as to undo the errors of those before it. The paper does so one row at a time. We
//! take them in a few groups, so that a device rounds many rows at once.

use std::iter::repeat_n;
use std::ops::Range;

use super::gptq::Gptq;
use super::{RoundingMethod, RoundingTask};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::calibrate::fisher::{self, Fisher};
use crate::engine::calibrate::hessian::Factorization;
use crate::engine::calibrate::token_weights::median;
use crate::engine::math::{Grid, Quantizing, Rounded};
use crate::engine::model::FISHER_BLOCK;

/// No error is passed on within a group. Most is to be gained among the rows of the most energy, so
/// their groups are the smallest.
const GROUPS: usize = 16;
/// A row that makes huge activations has huge steps and errors, and even a chance correlation would
/// then push the other rows off their grids. So a row passes on no more than it would if its steps
/// were so many times the median.
const LARGE_STEP: f32 = 3.0;

pub struct Yaqa<'a> {
    pub fisher: &'a Fisher,
}

impl<M: Quantizing> RoundingMethod<M> for Yaqa<'_> {
    /// A matrix that no gradient has reached, such as a tied head, gets plain GPTQ.
    fn round(&self, math: &M, task: &RoundingTask<M::Matrix>) -> Result<Rounded<M::Matrix>> {
        let rows = math.elements(task.target) / task.hessian.order.len();
        let restraints = restraints(task.grid, rows);
        let mut blocks = Vec::new();
        for (weight, places) in (task.row_places)()? {
            for (number, places) in places.chunks(FISHER_BLOCK).enumerate() {
                let own = Vec::from_iter((0..places.len()).filter(|&at| places[at].is_some()));
                if !own.is_empty()
                    && let Some(whole) = self.fisher.block(weight, number)?
                {
                    let line = |&row: &usize| own.iter().map(move |&col| row * places.len() + col);
                    let part = match own.len() == places.len() {
                        true => whole,
                        false => own.iter().flat_map(line).map(|at| whole[at]).collect(),
                    };
                    let rows = places.iter().flatten().copied().collect();
                    blocks.push(RowBlock::new(math, rows, part, &restraints, task.progress)?);
                }
            }
        }
        match blocks.iter().map(RowBlock::len).sum::<usize>() == rows {
            true => round_in_groups(math, task, &blocks),
            false => Gptq.round(math, task),
        }
    }
}

/// Returns the part of its error that each row passes on.
fn restraints(grid: &Grid, rows: usize) -> Vec<f32> {
    let size = |scales: &[[f32; 2]]| scales.iter().map(|[step, _]| step * step).sum::<f32>().sqrt();
    let steps = Vec::from_iter(grid.scales.chunks(grid.scales.len() / rows).map(size));
    let limit = LARGE_STEP * median(&steps);
    steps.into_iter().map(|step| if step > limit { limit / step } else { 1.0 }).collect()
}

/// The rows of a target that lie in one block of the Fisher information.
struct RowBlock {
    /// The rows are in order of ascending energy, so the last group is rounded first.
    rows: Vec<u32>,
    /// For each of the rows, the share of its error that is added to each row of an earlier group.
    shares: Vec<f32>,
}

impl RowBlock {
    /// With `F = L Lᵀ`, a group `B` best answers the errors of the later rows `A` with
    /// `L[B, B]⁻ᵀ L[A, B]ᵀ E[A]`.
    fn new(
        math: &impl Quantizing,
        rows: Vec<u32>,
        block: Vec<f32>,
        restraints: &[f32],
        progress: &Progress,
    ) -> Result<Self> {
        let size = rows.len();
        let Factorization { order, cholesky, .. } = fisher::factor(math, block, size, progress)?;
        let lower = math.download(&cholesky)?;
        let groups = (0..GROUPS).map(|number| group(size, number));
        let starts = Vec::from_iter(groups.flat_map(|rows| repeat_n(rows.start, rows.len())));
        let mut shares = vec![0.0; size * size];
        for (row, shares) in shares.chunks_mut(size).enumerate() {
            let earlier = starts[row];
            shares[..earlier].copy_from_slice(&lower[row * size..][..earlier]);
            for col in (0..earlier).rev() {
                let factor_row = &lower[col * size..];
                shares[col] /= factor_row[col];
                let (first, share) = (starts[col], shares[col]);
                shares[first..col]
                    .iter_mut()
                    .zip(&factor_row[first..])
                    .for_each(|(other, entry)| *other -= share * entry);
            }
        }
        let rows = Vec::from_iter(order.iter().map(|&at| rows[at as usize]));
        for (shares, &row) in shares.chunks_mut(size).zip(&rows) {
            shares.iter_mut().for_each(|share| *share *= restraints[row as usize]);
        }
        Ok(Self { rows, shares })
    }

    fn len(&self) -> usize {
        self.rows.len()
    }
}

/// The places of one group among so many rows. It may be empty.
fn group(rows: usize, number: usize) -> Range<usize> {
    let start = |number: usize| rows - rows * (GROUPS - number).pow(2) / GROUPS.pow(2);
    start(number)..start(number + 1)
}

/// Every row of the target has to be in one of the `blocks`.
fn round_in_groups<M: Quantizing>(
    math: &M,
    task: &RoundingTask<M::Matrix>,
    blocks: &[RowBlock],
) -> Result<Rounded<M::Matrix>> {
    let RoundingTask { target, hessian, grid, progress, .. } = *task;
    let cols = hessian.order.len();
    let mut indices = vec![0; math.elements(target)];
    let mut values = math.zeros(indices.len() / cols, cols)?;
    let moved = blocks.iter().map(|block| math.select_rows(target, &block.rows));
    let mut moved = moved.collect::<Result<Vec<_>>>()?;
    for number in (0..GROUPS).rev() {
        let rows = Vec::from_iter(
            blocks.iter().flat_map(|block| &block.rows[group(block.len(), number)]).copied(),
        );
        if rows.is_empty() {
            continue;
        }
        let mut parts = Vec::new();
        let mut wanted = math.zeros(rows.len(), cols)?;
        let mut first = 0;
        for (block, moved) in blocks.iter().zip(&mut moved) {
            let group = group(block.len(), number);
            if !group.is_empty() {
                let places = Vec::from_iter(group.start as u32..group.end as u32);
                math.set_rows(&mut wanted, first, &math.select_rows(moved, &places)?)?;
                parts.push((block, moved));
                first += group.len();
            }
        }
        let grid = grid.of_rows(&rows, cols);
        let found = math.gptq(&wanted, &hessian.cholesky, &hessian.order, &grid, progress)?;
        math.add_rows(&mut values, &rows, &vec![1.0; rows.len()], &found.values)?;
        for (&row, found) in rows.iter().zip(found.indices.chunks(cols)) {
            indices[row as usize * cols..][..cols].copy_from_slice(found);
        }
        for (block, moved) in parts {
            let group = group(block.len(), number);
            let rounded = math.select_rows(&values, &block.rows[group.clone()])?;
            let aimed = math.select_rows(target, &block.rows[group.clone()])?;
            let errors = math.subtract(&aimed, rounded)?;
            let shares = block.shares[group.start * block.len()..group.end * block.len()].to_vec();
            math.add_transposed_product(moved, [&math.upload(shares, block.len())?, &errors])?;
        }
    }
    Ok(Rounded { indices, values })
}

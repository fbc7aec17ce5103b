//! YAQA (Tseng et al., 2025): passes rounding errors on from row to row, as GPTQ does from column to
//! column.
//!
//! With errors `E`, the Hessian `H` and the Fisher information `F`, the model's KL divergence is about
//! `tr(Eᵀ F E H)`. The rows are rounded by GPTQ from the loudest to the quietest, and each is first
//! moved so as to undo the errors of those before it. The paper does so one row at a time. We take
//! them in a few groups, so that a device rounds many rows at once.

use super::fisher::Fisher;
use super::hessian::{Energies, Factored};
use crate::engine::base::Progress;
use crate::engine::base::error::{Fault, Result};
use crate::engine::math::{Grid, Quantizing, Rounded};
use crate::engine::model::FISHER_BLOCK;
use crate::engine::spec::WeightId;

/// No error is passed on within a group, which loses about one part in so many of the gain.
const GROUPS: usize = 32;
/// See [`Energies::damped`].
const DAMPING: f32 = 0.075;

/// Of one block of the Fisher information. Its importance is the share of the block's energy that an
/// error in each row costs.
fn factor<M: Quantizing>(
    math: &M,
    fisher: Vec<f32>,
    size: usize,
    progress: &Progress,
) -> Result<Factored<M::Matrix>> {
    let not_finite = || {
        Fault::NonFiniteWeights
            .because("the model's gradients are NaN or infinite; repair the checkpoint")
    };
    let energies = Energies::new(fisher.iter().step_by(size + 1).copied().collect());
    let energies = energies.ok_or_else(not_finite)?;
    let damped = energies.damped(DAMPING, 0.0);
    let cholesky =
        math.cholesky(&math.upload(fisher, size)?, &energies.order, &damped, progress)?;
    energies.factored(math, cholesky.ok_or_else(not_finite)?)
}

/// The mean Fisher information of a weight's `rows`, once the quieter ones have made up for what they
/// can. `None` if no gradient reached the weight.
pub fn mean_row_cost(
    math: &impl Quantizing,
    fisher: &Fisher,
    weight: WeightId,
    rows: usize,
    progress: &Progress,
) -> Result<Option<f64>> {
    let mut total = 0.0;
    for (number, first) in (0..rows).step_by(FISHER_BLOCK).enumerate() {
        let Some(block) = fisher.block(weight, number)? else { return Ok(None) };
        let size = FISHER_BLOCK.min(rows - first);
        let energy: f64 = block.iter().step_by(size + 1).map(|&entry| f64::from(entry)).sum();
        let share: f32 = factor(math, block, size, progress)?.importance.iter().sum();
        total += energy * f64::from(share);
    }
    Ok((total > 0.0).then_some(total / rows as f64))
}

/// Rows of a slab that one block of the Fisher information ties together.
pub struct Block {
    /// From the quietest to the loudest. The last group is rounded first.
    rows: Vec<u32>,
    /// For each of the rows, the share of its error that is added to each row of an earlier group.
    shares: Vec<f32>,
}

impl Block {
    /// `outputs` has, for each of a reader's weights, which row of the slab each of its rows is.
    pub fn all(
        math: &impl Quantizing,
        fisher: &Fisher,
        outputs: &[(WeightId, Vec<Option<u32>>)],
        progress: &Progress,
    ) -> Result<Vec<Self>> {
        let mut blocks = Vec::new();
        for (weight, rows) in outputs {
            for (number, rows) in rows.chunks(FISHER_BLOCK).enumerate() {
                let own = Vec::from_iter((0..rows.len()).filter(|&at| rows[at].is_some()));
                if !own.is_empty()
                    && let Some(whole) = fisher.block(*weight, number)?
                {
                    let line = |&row: &usize| own.iter().map(move |&col| row * rows.len() + col);
                    let part = own.iter().flat_map(line).map(|at| whole[at]).collect();
                    blocks.push(Self::new(
                        math,
                        Vec::from_iter(rows.iter().flatten().copied()),
                        part,
                        progress,
                    )?);
                }
            }
        }
        Ok(blocks)
    }

    /// With `F = L Lᵀ`, a group `B` best answers the errors of the later rows `A` with
    /// `L[B, B]⁻ᵀ L[A, B]ᵀ E[A]`.
    fn new(
        math: &impl Quantizing,
        rows: Vec<u32>,
        fisher: Vec<f32>,
        progress: &Progress,
    ) -> Result<Self> {
        let size = rows.len();
        let Factored { order, cholesky, .. } = factor(math, fisher, size, progress)?;
        let lower = math.download(&cholesky)?;
        let height = size.div_ceil(GROUPS);
        let mut shares = vec![0.0; size * size];
        for (row, shares) in shares.chunks_mut(size).enumerate() {
            let earlier = row / height * height;
            shares[..earlier].copy_from_slice(&lower[row * size..][..earlier]);
            for col in (0..earlier).rev() {
                let ties = &lower[col * size..];
                shares[col] /= ties[col];
                let (first, share) = (col / height * height, shares[col]);
                shares[first..col]
                    .iter_mut()
                    .zip(&ties[first..])
                    .for_each(|(other, tie)| *other -= share * tie);
            }
        }
        Ok(Self { rows: order.iter().map(|&at| rows[at as usize]).collect(), shares })
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// The places in `rows` of one group, which may be empty.
    fn group(&self, number: usize) -> std::ops::Range<usize> {
        let height = self.len().div_ceil(GROUPS);
        self.len().min(number * height)..self.len().min((number + 1) * height)
    }
}

/// As [`Quantizing::gptq`], for a `target` whose every row is in one of the `blocks`.
pub fn round<M: Quantizing>(
    math: &M,
    target: &M::Matrix,
    blocks: &[Block],
    hessian: &Factored<M::Matrix>,
    grid: &Grid,
    progress: &Progress,
) -> Result<Rounded<M::Matrix>> {
    let cols = hessian.order.len();
    let mut indices = vec![0; math.elements(target)];
    let mut values = math.zeros(indices.len() / cols, cols)?;
    let moved = blocks.iter().map(|block| math.select_rows(target, &block.rows));
    let mut moved = moved.collect::<Result<Vec<_>>>()?;
    for number in (0..GROUPS).rev() {
        let rows = Vec::from_iter(
            blocks.iter().flat_map(|block| &block.rows[block.group(number)]).copied(),
        );
        if rows.is_empty() {
            continue;
        }
        let mut parts = Vec::new();
        let mut wanted = math.zeros(rows.len(), cols)?;
        let mut first = 0;
        for (block, moved) in blocks.iter().zip(&mut moved) {
            let group = block.group(number);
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
            let group = block.group(number);
            let rounded = math.select_rows(&values, &block.rows[group.clone()])?;
            let aimed = math.select_rows(target, &block.rows[group.clone()])?;
            let errors = math.subtract(&aimed, rounded)?;
            let shares = block.shares[group.start * block.len()..group.end * block.len()].to_vec();
            math.add_transposed_product(moved, [&math.upload(shares, block.len())?, &errors])?;
        }
    }
    Ok(Rounded { indices, values })
}

//! Looks up what attention's softmax is given besides the products of queries and keys.

use candle_core::Tensor;

use super::vectors::dot;
use super::{or_empty, with_values};
use crate::engine::base::error::Result;
use crate::engine::math::ScoreTerms;

/// A slot is one query head of one token. A term that the model lacks is empty.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    sinks: &'a [f32],
    mixes: &'a [f32],
    table: &'a [f32],
    rank: usize,
}

pub fn with_terms<T>(
    terms: ScoreTerms<&Tensor>,
    visit: impl FnOnce(Terms) -> Result<T>,
) -> Result<T> {
    let mixes = or_empty(terms.by_distance.map(|bias| bias.mixes))?;
    let table = or_empty(terms.by_distance.map(|bias| bias.table))?;
    let rank = table.dim(1)?;
    with_values([&or_empty(terms.sinks)?, &mixes, &table], |[sinks, mixes, table]| {
        visit(Terms { sinks, mixes, table, rank })
    })?
}

impl Terms<'_> {
    #[inline(always)]
    pub fn sink(&self, slot: usize) -> f32 {
        slot.checked_rem(self.sinks.len()).map_or(f32::NEG_INFINITY, |at| self.sinks[at])
    }

    /// The last of the `scores` is that of the token's own key.
    #[inline(always)]
    pub fn add_bias(&self, slot: usize, scores: &mut [f32]) {
        for (score, row) in scores.iter_mut().rev().zip(self.table.chunks_exact(self.rank)) {
            *score += dot(&self.mixes[slot * self.rank..][..self.rank], row);
        }
    }
}

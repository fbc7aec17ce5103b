//! Compares the values of tensors, mostly by samples, to tell whether a merge has changed them.

use std::ops::Range;

use super::parts::Parts;
use super::weights::Changes;
use crate::engine::base::error::Result;
use crate::engine::base::supervisor;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::tensor::{FloatReader, Tensor};

const SAMPLE_ELEMENTS: u64 = 1 << 14;
const MAX_SAMPLED_TOKENS: usize = 64;

pub fn read(tensor: &Tensor, range: Range<u64>) -> Result<Vec<f32>> {
    let reader = FloatReader::new(tensor)?;
    supervisor::streaming(|| Ok(reader.read_f32(range, &mut Default::default())?.to_vec()))
}

fn differ_in(a: &Tensor, b: &Tensor, range: Range<u64>) -> Result<bool> {
    let pairs = read(a, range.clone())?.into_iter().zip(read(b, range)?);
    // An untrained DoRA moves a weight by a rounding error.
    Ok(pairs.into_iter().any(|(a, b)| (a - b).abs() > 1e-5 * a.abs() || a.is_nan() != b.is_nan()))
}

/// Compares two tensors at both ends, and in the rows of some of the `tokens`.
pub fn differ(a: &Tensor, b: &Tensor, tokens: &[u32]) -> Result<bool> {
    if a.shape != b.shape || !a.is_float() || !b.is_float() {
        return Ok(true);
    }
    let all = a.elements();
    let width = all / a.shape.first().map_or(1, |&rows| rows.max(1));
    let rows = tokens.iter().rev().take(MAX_SAMPLED_TOKENS).map(|&it| u64::from(it) * width);
    let rows =
        rows.map(|start| start..start + width.min(SAMPLE_ELEMENTS)).filter(|row| row.end <= all);
    for range in [0..all.min(SAMPLE_ELEMENTS), all.saturating_sub(SAMPLE_ELEMENTS)..all]
        .into_iter()
        .chain(rows)
    {
        if differ_in(a, b, range)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Compares two float tensors of one shape until they differ.
pub fn differ_anywhere(a: &Tensor, b: &Tensor) -> Result<bool> {
    let (all, step) = (a.elements(), 16 * SAMPLE_ELEMENTS);
    for start in (0..all).step_by(step as usize) {
        if differ_in(a, b, start..all.min(start + step))? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn changes_anything(checkpoint: &Checkpoint, changes: &Changes, parts: &Parts) -> Result<bool> {
    if parts.added_head > 0 {
        return Ok(true);
    }
    let tokens = Vec::from_iter(changes.tokens.iter().copied());
    for (&position, before) in &changes.before {
        if differ(before, &checkpoint.tensors[position], &tokens)? {
            return Ok(true);
        }
    }
    // Training changes only the embeddings of the tokens that it has seen, which may be any.
    let tables = changes.tables.iter().flat_map(|tables| &tables.all);
    for (position, before) in tables.filter_map(|at| changes.before.get_key_value(at)) {
        if differ_anywhere(before, &checkpoint.tensors[*position])? {
            return Ok(true);
        }
    }
    Ok(false)
}

//! Reads a little of the weights, to tell what their names and settings cannot.

use std::ops::Range;

use super::parts::Parts;
use super::slots::{Changes, Rows};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::supervisor;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::io::Floats;
use crate::engine::tensor::{FloatReader, LowRank, Tensor, Transform};

/// So many weights are compared at a time.
const SAMPLE: u64 = 1 << 14;
const MAX_SAMPLED_TOKENS: usize = 64;
const WEIGHED_MATRICES: usize = 24;
const WEIGHED_WEIGHTS: u64 = 1 << 18;
/// How many standard errors tell one verdict from the other.
const CERTAINTY: f64 = 4.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The adapter was merged into these weights before.
    Holds,
    Lacks,
    Unclear,
    /// Only the files' headers are there.
    Unread,
}

/// Matrices of the base, each with the product that the adapter adds to it.
#[derive(Default)]
pub struct Evidence(Vec<(Tensor, LowRank)>);

fn read(tensor: &Tensor, range: Range<u64>) -> Result<Vec<f32>> {
    let reader = FloatReader::new(tensor)?;
    supervisor::streaming(|| Ok(reader.read_f32(range, &mut Default::default())?.to_vec()))
}

impl Evidence {
    pub fn note(&mut self, base: &Tensor, LowRank { left, right, scale, .. }: &LowRank) {
        let (left, right, scale) = (left.clone(), right.clone(), *scale);
        self.0.push((base.clone(), LowRank { left, right, scale, magnitudes: None }));
    }

    /// Measures how much of its update each matrix has in it, which is the weights' projection on the
    /// update over the update's length. A merge raises that by exactly 1. Without one it scatters
    /// around 0, and the more widely the smaller the update is.
    pub fn weigh(self) -> Result<Verdict> {
        let step = self.0.len().div_ceil(WEIGHED_MATRICES).max(1);
        let mut shares = Vec::new();
        for (base, update) in self.0.into_iter().step_by(step) {
            shares.extend(share_held(&base, update)?);
        }
        let total: f64 = shares.iter().map(|it| it.weight).sum();
        let mean = shares.iter().map(|it| it.weight * it.held).sum::<f64>() / total;
        let scatter = shares.iter().map(|it| it.weight * (it.held - mean).powi(2)).sum::<f64>();
        // Training aligns an update with the weights more than chance would, as the scatter shows.
        let error = ((scatter / (shares.len() as f64 - 1.0).max(1.0)).max(1.0) / total).sqrt();
        Ok(match mean {
            0.6..1.4 if mean > CERTAINTY * error => Verdict::Holds,
            _ if mean < 0.4 && 1.0 - mean > CERTAINTY * error => Verdict::Lacks,
            _ => Verdict::Unclear,
        })
    }
}

struct Share {
    held: f64,
    /// The inverse of the variance that chance gives `held`.
    weight: f64,
}

fn share_held(base: &Tensor, update: LowRank) -> Result<Option<Share>> {
    let (height, width) = (base.shape[0], base.elements() / base.shape[0]);
    let count = (WEIGHED_WEIGHTS / width).min(height);
    if count == 0 {
        return Ok(None);
    }
    let rank = update.left.elements() / height;
    let left = update.left.transformed(&[Transform::Reshape(vec![height, rank])])?;
    let left = Rows { first: 0, step: 1, count }.of(&left)?;
    let zeros = Tensor::of_floats(vec![count, width], Floats(vec![0.0; (count * width) as usize]));
    let added = read(&zeros.with_low_rank(LowRank { left, ..update })?, 0..count * width)?;
    if added.iter().any(|value| !value.is_finite()) {
        return Err(Fault::AdapterMismatch.because(format!(
            "the adapter's update of `{}` is NaN or infinite, so its training has diverged; send one from an earlier step",
            base.name
        )));
    }
    let weights = read(base, 0..count * width)?;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let (length, variance) = (dot(&added, &added), dot(&weights, &weights) / weights.len() as f64);
    let share = Share { held: dot(&weights, &added) / length, weight: length / variance };
    Ok((share.held.is_finite() && share.weight.is_finite()).then_some(share))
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
    let rows = rows.map(|start| start..start + width.min(SAMPLE)).filter(|row| row.end <= all);
    for range in [0..all.min(SAMPLE), all.saturating_sub(SAMPLE)..all].into_iter().chain(rows) {
        if differ_in(a, b, range)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Compares two float tensors of one shape until they differ.
pub fn differ_anywhere(a: &Tensor, b: &Tensor) -> Result<bool> {
    let (all, step) = (a.elements(), 16 * SAMPLE);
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

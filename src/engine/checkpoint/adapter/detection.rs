//! Detects whether an adapter was merged before, by projecting the weights on its updates.

use super::diff::read;
use super::weights::Rows;
use crate::engine::base::error::{Fault, Result};
use crate::engine::io::Floats;
use crate::engine::tensor::{LowRank, Tensor, Transform};

const SAMPLED_MATRICES: usize = 24;
const SAMPLED_ELEMENTS: u64 = 1 << 18;
/// The mean has to lie this many standard errors from the state that it rules out.
const MIN_STANDARD_ERRORS: f64 = 4.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MergeState {
    /// The adapter was merged into these weights before.
    Merged,
    Unmerged,
    Unclear,
    /// The plan has only the files' headers.
    Unread,
}

/// Collects matrices of the base, each with the product that the adapter adds to it.
#[derive(Default)]
pub struct MergeDetector(Vec<(Tensor, LowRank)>);

impl MergeDetector {
    pub fn add(&mut self, base: &Tensor, LowRank { left, right, scale, .. }: &LowRank) {
        let (left, right, scale) = (left.clone(), right.clone(), *scale);
        self.0.push((base.clone(), LowRank { left, right, scale, magnitudes: None }));
    }

    /// Measures how much of its update each matrix has in it, which is the weights' projection on the
    /// update over the update's length. A merge raises that by exactly 1. Without one it scatters
    /// around 0, and the more widely the smaller the update is.
    pub fn detect(self) -> Result<MergeState> {
        let step = self.0.len().div_ceil(SAMPLED_MATRICES).max(1);
        let mut estimates = Vec::new();
        for (base, update) in self.0.into_iter().step_by(step) {
            estimates.extend(estimate(&base, update)?);
        }
        let total: f64 = estimates.iter().map(|it| it.precision).sum();
        let mean = estimates.iter().map(|it| it.precision * it.coefficient).sum::<f64>() / total;
        let scatter =
            estimates.iter().map(|it| it.precision * (it.coefficient - mean).powi(2)).sum::<f64>();
        // Training aligns an update with the weights more than chance would, as the scatter shows.
        let error = ((scatter / (estimates.len() as f64 - 1.0).max(1.0)).max(1.0) / total).sqrt();
        Ok(match mean {
            0.6..1.4 if mean > MIN_STANDARD_ERRORS * error => MergeState::Merged,
            _ if mean < 0.4 && 1.0 - mean > MIN_STANDARD_ERRORS * error => MergeState::Unmerged,
            _ => MergeState::Unclear,
        })
    }
}

struct Estimate {
    coefficient: f64,
    /// The inverse of the variance that chance gives `coefficient`.
    precision: f64,
}

fn estimate(base: &Tensor, update: LowRank) -> Result<Option<Estimate>> {
    let (height, width) = (base.shape[0], base.elements() / base.shape[0]);
    let count = (SAMPLED_ELEMENTS / width).min(height);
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
    let squared_norm = dot(&added, &added);
    let coefficient = dot(&weights, &added) / squared_norm;
    let precision = squared_norm / (dot(&weights, &weights) / weights.len() as f64);
    let is_finite = coefficient.is_finite() && precision.is_finite();
    Ok(is_finite.then_some(Estimate { coefficient, precision }))
}

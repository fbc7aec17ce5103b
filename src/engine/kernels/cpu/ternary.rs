//! Ternary thresholds, all found by counting and summing the magnitudes above trial thresholds.
//! `cuda/ternary.cuh` does the same, operation for operation.

use fearless_simd::Simd;

use super::block::{self, Block, Tally};
use crate::engine::kernels::BlockScale;
use crate::engine::scheme::Threshold;

/// How often the search may halve an interval: an F32 threshold has no more bits to settle.
const MAX_DEPTH: usize = 24;

#[inline(always)]
pub fn choose<S: Simd>(
    simd: S,
    block: &mut impl Block,
    peak: f32,
    rule: Threshold,
    parameter: f32,
) -> BlockScale {
    let (norm, count) = (block::normalizer(peak), block.count());
    let denormalize = |value: f64| (value / f64::from(norm)) as f32;
    let threshold = match rule {
        Threshold::Manual => parameter,
        Threshold::AbsMax => parameter * peak,
        Threshold::AbsMean => {
            parameter * denormalize(above(simd, block, 0.0, norm).sum / count as f64)
        }
        Threshold::MeanStd => {
            let mean = above(simd, block, 0.0, norm).sum / count as f64;
            denormalize(mean + f64::from(parameter) * block::variance(block, mean, norm).sqrt())
        }
        Threshold::Percentile => {
            percentile(|at| above(simd, block, at, norm), peak, count, parameter)
        }
        Threshold::Optimal => optimal(|at| above(simd, block, at, norm), peak, norm),
    };
    let kept = above(simd, block, threshold, norm);
    let scale = if kept.count == 0 { 1.0 } else { denormalize(kept.sum / kept.count as f64) };
    BlockScale { stored: scale, step: scale, threshold, ..BlockScale::default() }
}

/// One shared copy of the pass, which the rules call from many places.
#[inline(never)]
fn above<S: Simd>(simd: S, block: &mut impl Block, threshold: f32, norm: f32) -> Tally {
    simd.vectorize(
        #[inline(always)]
        || block::tally(simd, block, threshold, norm),
    )
}

/// Bisects on the bits of the threshold until as many magnitudes lie above it as above the one at
/// this percentile. The rank is computed in F32 because unsloth-rs does so.
fn percentile(mut above: impl FnMut(f32) -> Tally, peak: f32, count: u64, percent: f32) -> f32 {
    let rank = ((percent / 100.0 * (count - 1) as f32) as u64).min(count - 1);
    let wanted = count - 1 - rank;
    let (mut low, mut high) = (0, peak.to_bits());
    while low < high {
        let middle = low + (high - low) / 2;
        match above(f32::from_bits(middle)).count.cmp(&wanted) {
            std::cmp::Ordering::Equal => return f32::from_bits(middle),
            std::cmp::Ordering::Greater => low = middle + 1,
            std::cmp::Ordering::Less => high = middle,
        }
    }
    f32::from_bits(low)
}

/// Keeping `count` magnitudes that add up to `sum` removes `sum^2 / count` of the squared error.
fn gain(sum: f64, count: u64) -> f64 {
    if count == 0 { 0.0 } else { sum * sum / count as f64 }
}

/// Maximizes the gain by branch and bound, sweeping thresholds from 0 up to half the peak.
fn optimal(mut above: impl FnMut(f32) -> Tally, peak: f32, norm: f32) -> f32 {
    let mut left = above(0.0);
    let mut rights = [Tally::default(); MAX_DEPTH];
    rights[0] = above(peak * 0.5);
    let (mut best, mut best_gain) = (0.0, gain(left.sum, left.count));
    let (mut newest, mut depth) = (rights[0], 1);
    while depth > 0 {
        if gain(newest.sum, newest.count) > best_gain {
            (best, best_gain) = (newest.threshold, gain(newest.sum, newest.count));
        }
        let right = rights[depth - 1];
        if depth < MAX_DEPTH && may_hold_better(left, right, best_gain, norm) {
            newest = above(left.threshold * 0.5 + right.threshold * 0.5);
            rights[depth] = newest;
            depth += 1;
        } else {
            left = right;
            depth -= 1;
        }
    }
    best
}

fn may_hold_better(left: Tally, right: Tally, best_gain: f64, norm: f32) -> bool {
    let low = f64::from(left.threshold) * f64::from(norm);
    let high = f64::from(right.threshold) * f64::from(norm);
    let between = left.count - right.count;
    // The best threshold is half the mean of what it keeps, and that mean only grows with it.
    let holds_fixed_point =
        left.sum <= 2.0 * high * left.count as f64 && right.sum >= 2.0 * low * right.count as f64;
    // No set in between beats the one in which all those magnitudes are as large as they can be.
    let ceiling = gain(right.sum + between as f64 * high, left.count);
    between > 1 && holds_fixed_point && ceiling > best_gain * 1.000_000_01
}

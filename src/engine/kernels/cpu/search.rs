//! Tries several scales for a block at once, one in each vector lane.
//!
//! Errors are measured in units of 1/720 of a bound that none can pass. Their squares are added by
//! fused multiply-add to an F32 that starts at 2^23, where floats are the integers. A square never
//! lies halfway between two integers, so each step adds the same rounded square whatever came
//! before it: the sum is exact, and the same in any order.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::block::{Block, Extremes, Tile};
use super::candidates::candidate;
use super::rounding;
use crate::engine::kernels::{BlockScale, Quantizer};
use crate::engine::scheme::{CANDIDATES, Minifloat};

const SUM_BASE: f32 = 8_388_608.0;
const UNITS_PER_BOUND: f32 = 720.0;
/// 16 * 720^2 is below 2^23, so a run of this length keeps the sum among the integers.
const RUN: usize = 16;

struct Candidates<S: Simd> {
    inverse_step: f32x16<S>,
    /// Where a weight of zero lies, in steps above the minimum.
    origin: f32x16<S>,
    /// Turns an error in steps into an error in units.
    units_per_step: f32x16<S>,
    low: f32x16<S>,
    high: f32x16<S>,
}

#[inline(always)]
pub fn improve<S: Simd>(
    simd: S,
    quantizer: &Quantizer,
    block: &mut impl Block,
    extremes: Extremes,
    usual: BlockScale,
) -> BlockScale {
    let bound = ErrorBound::new(quantizer, extremes);
    if quantizer.candidates() == 1 || usual.floored || usual.saturated || !bound.holds_for(&usual) {
        return usual;
    }
    let mut tried = [usual; CANDIDATES];
    for (index, slot) in tried[..quantizer.candidates()].iter_mut().enumerate().skip(1) {
        let candidate = candidate(quantizer, index, extremes, &usual);
        if bound.holds_for(&candidate) {
            *slot = candidate;
        }
    }
    let steps = f32x16::from_fn(simd, |lane| tried[lane].step);
    let zero_points = f32x16::from_fn(simd, |lane| tried[lane].zero_point);
    let candidates = Candidates {
        inverse_step: f32x16::splat(simd, 1.0) / steps,
        origin: f32x16::from_fn(simd, |lane| -tried[lane].minimum) / steps,
        units_per_step: steps * (UNITS_PER_BOUND / bound.error),
        low: f32x16::splat(simd, bound.low) - zero_points,
        high: f32x16::splat(simd, bound.high) - zero_points,
    };
    let minifloat = quantizer.format.value.minifloat();
    if let Some(tile) = block.weighted() {
        let errors = weighted_errors(simd, tile, &candidates, minifloat).to_array();
        return tried
            [(0..CANDIDATES).min_by(|&a, &b| errors[a].total_cmp(&errors[b])).unwrap_or(0)];
    }
    let errors = squared_errors(simd, block, &candidates, minifloat);

    // Each square is off by up to half a unit, so only a win by a unit per weight is certain.
    let (mut best, mut least) = (0, errors[0].saturating_sub(block.count()));
    for (lane, &error) in errors.iter().enumerate() {
        if error < least {
            (best, least) = (lane, error);
        }
    }
    tried[best]
}

/// The largest error that a candidate may give any weight.
struct ErrorBound {
    error: f32,
    /// The codes always span zero, so no error passes the peak. Codes of over 4 bits need finer units than
    /// that bound gives, so they take an eighth of it, and candidates have to be checked against it.
    tight: bool,
    span: Extremes,
    low: f32,
    high: f32,
}

impl ErrorBound {
    #[inline(always)]
    fn new(quantizer: &Quantizer, extremes: Extremes) -> Self {
        let (peak, tight) = (extremes.peak(), quantizer.format.value.bits() > 4);
        let (low, high) = quantizer.format.value.range();
        let is_shifted = quantizer.format.zero_point || quantizer.format.minimum;
        let span = if is_shifted { extremes } else { Extremes { min: -peak, max: peak } };
        Self { error: if tight { peak * 0.125 } else { peak }, tight, span, low, high }
    }

    #[inline(always)]
    fn holds_for(&self, scale: &BlockScale) -> bool {
        let step = scale.step.abs();
        let invertible = step > 1e-30 && step < 1e30 && self.error > step * 1e-3;
        let clipped_above = self.span.max - scale.minimum - (self.high - scale.zero_point) * step;
        let clipped_below = (self.low - scale.zero_point) * step + scale.minimum - self.span.min;
        invertible && (!self.tight || step.max(clipped_above).max(clipped_below) <= self.error)
    }
}

#[inline(always)]
fn squared_errors<S: Simd>(
    simd: S,
    block: &mut impl Block,
    candidates: &Candidates<S>,
    minifloat: Option<Minifloat>,
) -> [u64; CANDIDATES] {
    let mut totals = [0u64; CANDIDATES];
    block.for_each_run(
        #[inline(always)]
        |run| {
            for run in run.chunks(RUN) {
                let sum = sum_run(simd, run, candidates, minifloat);
                for (total, bits) in totals.iter_mut().zip(sum.to_bits().to_array()) {
                    *total += u64::from(bits & 0x7f_ffff);
                }
            }
        },
    );
    totals
}

#[inline(always)]
fn sum_run<S: Simd>(
    simd: S,
    run: &[f32],
    candidates: &Candidates<S>,
    minifloat: Option<Minifloat>,
) -> f32x16<S> {
    let mut sum = f32x16::splat(simd, SUM_BASE);
    for &weight in run {
        let error = candidates.errors(weight, minifloat);
        sum = error.mul_add_precise(error, sum);
    }
    sum
}

#[inline(always)]
fn weighted_errors<S: Simd>(
    simd: S,
    tile: &Tile,
    candidates: &Candidates<S>,
    minifloat: Option<Minifloat>,
) -> f32x16<S> {
    let mut sum = f32x16::splat(simd, 0.0);
    for row in tile.weights.chunks(tile.stride).take(tile.rows) {
        for (&weight, &importance) in row[..tile.cols].iter().zip(tile.importance) {
            let error = candidates.errors(weight, minifloat);
            sum += error * error * importance;
        }
    }
    sum
}

impl<S: Simd> Candidates<S> {
    /// Returns each candidate's error, in the units that the module describes.
    #[inline(always)]
    fn errors(&self, weight: f32, minifloat: Option<Minifloat>) -> f32x16<S> {
        let scaled = self.inverse_step.mul_add_precise(weight, self.origin);
        let steps = match minifloat {
            Some(float) => {
                scaled.abs() - rounding::to_minifloat(scaled.abs(), self.high, float).value
            }
            None => scaled - rounding::to_integer(scaled, self.low, self.high).value,
        };
        steps * self.units_per_step
    }
}

//! Passes over the weights of one block, from which every scale rule is built.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

pub const LANES: usize = 16;

/// Weights that share a scale, wherever they are.
pub trait Block {
    fn count(&self) -> u64;

    /// Shows `visit` every weight once, in runs of any length and order.
    fn for_each_run(&mut self, visit: impl FnMut(&[f32]));

    /// The block, if the errors of its columns do not all count alike.
    fn weighted(&self) -> Option<&Tile<'_>> {
        None
    }
}

/// A rectangle at the start of a row-major slice.
pub struct Tile<'a> {
    pub weights: &'a [f32],
    pub stride: usize,
    pub rows: usize,
    pub cols: usize,
    pub importance: &'a [f32],
}

impl Block for Tile<'_> {
    #[inline(always)]
    fn count(&self) -> u64 {
        (self.rows * self.cols) as u64
    }

    #[inline(always)]
    fn for_each_run(&mut self, mut visit: impl FnMut(&[f32])) {
        for row in 0..self.rows {
            visit(&self.weights[row * self.stride..][..self.cols]);
        }
    }

    #[inline(always)]
    fn weighted(&self) -> Option<&Tile<'_>> {
        (!self.importance.is_empty()).then_some(self)
    }
}

/// A short tail as a whole vector. No pass is changed by extra zeros.
#[inline(always)]
pub fn padded<T: Copy + Default>(tail: &[T]) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    lanes[..tail.len()].copy_from_slice(tail);
    lanes
}

#[inline(always)]
fn for_each_vector<S: Simd>(simd: S, run: &[f32], mut visit: impl FnMut(f32x16<S>)) {
    let (whole, tail) = run.as_chunks::<LANES>();
    for lanes in whole {
        visit(f32x16::load_array_ref(simd, lanes));
    }
    if !tail.is_empty() {
        visit(f32x16::load_array(simd, padded(tail)));
    }
}

/// The span of a block's weights, widened to hold zero.
#[derive(Clone, Copy)]
pub struct Extremes {
    pub min: f32,
    pub max: f32,
}

impl Extremes {
    #[inline(always)]
    pub fn peak(self) -> f32 {
        self.max.max(-self.min).abs()
    }
}

#[inline(always)]
pub fn extremes<S: Simd>(simd: S, block: &mut impl Block) -> Extremes {
    let (mut min, mut max) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 0.0));
    block.for_each_run(
        #[inline(always)]
        |run| {
            for_each_vector(
                simd,
                run,
                #[inline(always)]
                |weights| (min, max) = (weights.min(min), weights.max(max)),
            );
        },
    );
    Extremes { min: min.reduce_min(), max: max.reduce_max() }
}

/// The power of two that brings magnitudes up to `peak` below 4.
#[inline(always)]
pub fn normalizer(peak: f32) -> f32 {
    f32::from_bits((255 - (peak.to_bits() >> 23)).clamp(1, 254) << 23)
}

/// The magnitudes above a threshold.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub threshold: f32,
    pub count: u64,
    /// The sum is in the units of [`normalizer`].
    pub sum: f64,
}

/// Adding these rounds to a multiple of 2^-20 and of 2^-42, which the low mantissa bits then hold.
const COARSE_SHIFT: f32 = 8.0;
const FINE_SHIFT: f32 = 1.5 / 524_288.0;
/// A magnitude is at most 2^22 coarse units, so a lane can add 256 of them in an `i32`.
const TALLY_RUN: usize = 256 * LANES;

/// Sums each magnitude as two integers, which together keep 44 bits below the block's peak.
#[inline(always)]
pub fn tally<S: Simd>(simd: S, block: &mut impl Block, threshold: f32, norm: f32) -> Tally {
    let mut totals = [0i64; 3];
    block.for_each_run(
        #[inline(always)]
        |run| {
            for run in run.chunks(TALLY_RUN) {
                for (total, lanes) in totals.iter_mut().zip(tally_run(simd, run, threshold, norm)) {
                    *total += lanes.to_array().into_iter().map(i64::from).sum::<i64>();
                }
            }
        },
    );
    let [count, coarse, fine] = totals;
    let sum = (coarse as f64 + fine as f64 / 4_194_304.0) / 1_048_576.0;
    Tally { threshold, count: count as u64, sum }
}

#[inline(always)]
fn tally_run<S: Simd>(simd: S, run: &[f32], threshold: f32, norm: f32) -> [i32x16<S>; 3] {
    let [mut count, mut coarse, mut fine] = [i32x16::splat(simd, 0); 3];
    for_each_vector(
        simd,
        run,
        #[inline(always)]
        |weights| {
            let above = weights.abs().simd_gt(threshold);
            let magnitude = above.select(weights.abs() * norm, f32x16::splat(simd, 0.0));
            let shifted = magnitude + COARSE_SHIFT;
            let rest = magnitude - (shifted - COARSE_SHIFT) + FINE_SHIFT;
            count = above.select(count + 1, count);
            coarse += shifted.bitcast::<i32x16<S>>() - COARSE_SHIFT.to_bits() as i32;
            fine += rest.bitcast::<i32x16<S>>() - FINE_SHIFT.to_bits() as i32;
        },
    );
    [count, coarse, fine]
}

/// The variance of the normalized magnitudes around `mean`, summed in units of 2^-58.
#[inline(always)]
pub fn variance(block: &mut impl Block, mean: f64, norm: f32) -> f64 {
    const UNIT: f64 = (1u64 << 58) as f64;
    let (mut high, mut low) = (0u64, 0u64);
    block.for_each_run(|run| {
        for weight in run {
            let distance = f64::from(weight.abs()) * f64::from(norm) - mean;
            let square = (distance * distance * UNIT) as u64;
            high = high.wrapping_add(square >> 31);
            low = low.wrapping_add(square & 0x7fff_ffff);
        }
    });
    (high as f64 * 2_147_483_648.0 + low as f64) / UNIT / block.count() as f64
}

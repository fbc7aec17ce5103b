//! Chooses the steps and offsets of a tile's groups.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::tile::GroupTile;
use crate::engine::kernels::blocks::LEAST_POWER;
use crate::engine::scheme::{Group, Levels};

const TERNARY_ROUNDS: usize = 4;
/// The largest F32 under a half. Adding a half itself would round that value up too.
const ALMOST_HALF: f32 = 0.499_999_97;

/// The fields of [`Group`], for a whole tile.
#[derive(Clone, Copy)]
struct Choice<S: Simd> {
    d: f32x16<S>,
    dmin: f32x16<S>,
    scale: f32x16<S>,
    min: f32x16<S>,
}

/// A weight is about `step * level + base`. The higher the gain, the lower the weighted error.
#[derive(Clone, Copy)]
struct Line<S: Simd> {
    step: f32x16<S>,
    base: f32x16<S>,
    gain: f32x16<S>,
}

pub fn larger_magnitude(first: f32, second: f32) -> f32 {
    if second.abs() > first.abs() { second } else { first }
}

impl<S: Simd> Choice<S> {
    #[inline(always)]
    fn unscaled(tile: &GroupTile<S>, step: f32x16<S>, base: f32x16<S>) -> Self {
        let dmin =
            if tile.shape.levels == Levels::Shifted { -tile.to_f16(base) } else { tile.splat(0.0) };
        Self { d: tile.to_f16(step), dmin, scale: tile.splat(1.0), min: tile.splat(1.0) }
    }

    #[inline(always)]
    fn store(self, groups: &mut [Group]) {
        for (lane, group) in groups.iter_mut().enumerate() {
            *group = Group {
                d: self.d[lane],
                dmin: self.dmin[lane],
                scale: self.scale[lane],
                min: self.min[lane],
            };
        }
    }

    #[inline(always)]
    fn error(self, tile: &GroupTile<S>) -> f32x16<S> {
        let (step, offset) = (self.d * self.scale, self.dmin * self.min);
        let (inverse, mut sum) = (tile.inverse(step), tile.splat(0.0));
        for (&value, &weight) in tile.weighted() {
            let shifted = value + offset;
            let error = shifted - step * tile.nearest_level(shifted * inverse);
            sum += weight * error * error;
        }
        sum
    }
}

/// llama.cpp's rounding, to the bit. It takes the levels from the step before that is narrowed.
#[inline(always)]
pub fn round_plainly<S: Simd>(tile: &GroupTile<S>, levels: &mut [i8], groups: &mut [Group]) {
    let ([peak, lowest, highest], zero) = (tile.extremes(), tile.splat(0.0));
    let (low, high) = (f32::from(tile.shape.range.0), f32::from(tile.shape.range.1));
    let (step, base) = match tile.shape.levels {
        Levels::Shifted => ((highest - lowest) / high, lowest),
        _ if low == -high => (tile.across_block(peak, larger_magnitude).abs() / high, zero),
        _ => (peak / low, zero),
    };
    let inverse = tile.inverse(step);
    tile.store_levels(
        levels,
        #[inline(always)]
        |value| {
            let scaled = (value - base) * inverse;
            if low == -high {
                (scaled + tile.splat(ALMOST_HALF).copysign(scaled)).trunc()
            } else {
                ((scaled + (0.5 - low)).trunc() + low).min(high)
            }
        },
    );
    Choice::unscaled(tile, step, base).store(groups);
}

#[inline(always)]
pub fn search<S: Simd>(
    tile: &GroupTile<S>,
    reaches: &[f32],
    levels: &mut [i8],
    groups: &mut [Group],
) {
    let choice = match (tile.shape.levels, tile.shape.scale_range) {
        (Levels::Ternary, _) => Choice::unscaled(tile, ternary_step(tile), tile.splat(0.0)),
        (Levels::E2m1, _) => power_of_two(tile, reaches),
        (_, None) => {
            let line = best_line(tile, reaches);
            Choice::unscaled(tile, line.step + 0.0, line.base + 0.0)
        }
        (_, Some(range)) => scaled(tile, best_line(tile, reaches), range, reaches.len() > 1),
    };
    let (inverse, offset) = (tile.inverse(choice.d * choice.scale), choice.dmin * choice.min);
    tile.store_levels(
        levels,
        #[inline(always)]
        |value| tile.nearest_level((value + offset) * inverse),
    );
    choice.store(groups);
}

/// Weights that are MXFP4 already have no error with the first reach, and so keep their values.
#[inline(always)]
fn power_of_two<S: Simd>(tile: &GroupTile<S>, reaches: &[f32]) -> Choice<S> {
    let [peak, ..] = tile.extremes();
    let power: f32x16<S> = (peak.bitcast::<u32x16<S>>() & f32::INFINITY.to_bits()).bitcast();
    let (zero, one) = (tile.splat(0.0), tile.splat(1.0));
    let d = (power / reaches[0]).max(LEAST_POWER);
    let mut best = Choice { d, dmin: zero, scale: one, min: one };
    let mut least = best.error(tile);
    for &reach in &reaches[1..] {
        let tried = Choice { d: (power / reach).max(LEAST_POWER), ..best };
        let error = tried.error(tile);
        let wins = error.simd_lt(least);
        best.d = wins.select(tried.d, best.d);
        least = wins.select(error, least);
    }
    best
}

/// Rounds with each reach in turn, and fits a line to the levels that this gives.
#[inline(always)]
fn best_line<S: Simd>(tile: &GroupTile<S>, reaches: &[f32]) -> Line<S> {
    let ([peak, lowest, highest], zero) = (tile.extremes(), tile.splat(0.0));
    let (span, base) = match tile.shape.levels {
        Levels::Shifted if tile.shape.scale_range.is_none() => (highest - lowest, lowest),
        Levels::Shifted => (highest - lowest.min(0.0), lowest.min(0.0)),
        _ => (peak, zero),
    };
    let (per_span, mut totals) = (tile.inverse(span), [zero; 2]);
    for (&value, &weight) in tile.weighted() {
        totals = [totals[0] + weight, totals[1] + weight * value];
    }
    let mut best = Line { step: span / reaches[0], base, gain: zero };
    for &reach in reaches {
        best = better(best, fit_line(tile, per_span * reach, base, totals));
    }
    if reaches.len() > 1 {
        best = better(best, fit_line(tile, tile.inverse(best.step), best.base, totals));
    }
    best
}

#[inline(always)]
fn better<S: Simd>(old: Line<S>, new: Line<S>) -> Line<S> {
    let wins = new.gain.simd_gt(old.gain);
    Line {
        step: wins.select(new.step, old.step),
        base: wins.select(new.base, old.base),
        gain: wins.select(new.gain, old.gain),
    }
}

/// Weighted least squares. The totals are of the weights, and of the weighted values.
#[inline(always)]
fn fit_line<S: Simd>(
    tile: &GroupTile<S>,
    inverse: f32x16<S>,
    base: f32x16<S>,
    [weights, values]: [f32x16<S>; 2],
) -> Line<S> {
    let zero = tile.splat(0.0);
    let [mut levels, mut squares, mut products] = [zero; 3];
    for (&value, &weight) in tile.weighted() {
        let level = tile.nearest_level((value - base) * inverse);
        let weighted = weight * level;
        levels += weighted;
        squares += weighted * level;
        products += weighted * value;
    }
    let step = products * tile.inverse(squares);
    let through_zero = Line { step, base: zero, gain: step * products };
    if tile.shape.levels != Levels::Shifted {
        return through_zero;
    }
    let determinant = weights * squares - levels * levels;
    let step = (weights * products - values * levels) * tile.inverse(determinant);
    let base = (squares * values - levels * products) * tile.inverse(determinant);
    // With all levels alike the determinant is only rounding. The K types cannot store a positive base.
    let ceiling = if tile.shape.scale_range.is_none() { f32::INFINITY } else { 0.0 };
    let is_sound = determinant.simd_gt(weights * squares * 1e-4) & base.simd_le(ceiling);
    let gain = is_sound.select(step * products + base * values, zero);
    better(through_zero, Line { step, base, gain })
}

/// Expresses each group's line in small multiples of its block's two steps.
#[inline(always)]
fn scaled<S: Simd>(
    tile: &GroupTile<S>,
    line: Line<S>,
    range: (i8, i8),
    tries_neighbours: bool,
) -> Choice<S> {
    let end = f32::from(if range.0 < 0 { range.0 } else { range.1 });
    let d = tile.to_f16(tile.across_block(line.step, larger_magnitude) / end) + 0.0;
    let dmin = tile.to_f16(tile.across_block(line.base, larger_magnitude).abs() / end.abs());
    let scale = tile.round_within(line.step * tile.inverse(d), range);
    let min = tile.round_within(-line.base * tile.inverse(dmin), range);
    let mut best = Choice { d, dmin, scale, min };
    if !tries_neighbours {
        return best;
    }
    let mut least = tile.splat(f32::INFINITY);
    for min_change in &[0.0, -1.0, 1.0][..if tile.shape.levels == Levels::Shifted { 3 } else { 1 }]
    {
        for scale_change in [0.0, -1.0, 1.0] {
            let scale = tile.round_within(scale + scale_change, range);
            let min = tile.round_within(min + *min_change, range);
            let error = Choice { d, dmin, scale, min }.error(tile);
            let wins = error.simd_lt(least);
            (best.scale, best.min) = (wins.select(scale, best.scale), wins.select(min, best.min));
            least = wins.select(error, least);
        }
    }
    best
}

/// Takes the mean of the magnitudes over half the step, again and again. It begins where weights that
/// are ternary already have their own step.
#[inline(always)]
fn ternary_step<S: Simd>(tile: &GroupTile<S>) -> f32x16<S> {
    let mut step = tile.splat(0.0);
    for round in 0..=TERNARY_ROUNDS {
        let [mut above, mut below] = [tile.splat(0.0); 2];
        for (&value, &weight) in tile.weighted() {
            let counted = if round == 0 {
                value.abs()
            } else {
                value.abs().simd_gt(step * 0.5).select(weight, tile.splat(0.0))
            };
            above += counted * value.abs();
            below += counted;
        }
        step = tile.across_block(above, |a, b| a + b)
            * tile.inverse(tile.across_block(below, |a, b| a + b));
    }
    step
}

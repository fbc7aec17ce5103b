//! Rounding onto the values that codes can take, to nearest with ties to even.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use crate::engine::scheme::Minifloat;

/// 1.5 * 2^23: adding it rounds to an integer, which the low mantissa bits then hold.
const INTEGER_SHIFT: f32 = 12_582_912.0;
const EXPONENT_MASK: i32 = 0x7f80_0000;

/// A value on the grid, and its code in the low bits.
pub struct RoundedLanes<S: Simd> {
    pub value: f32x16<S>,
    pub code: i32x16<S>,
}

#[inline(always)]
pub fn to_integer<S: Simd>(scaled: f32x16<S>, low: f32x16<S>, high: f32x16<S>) -> RoundedLanes<S> {
    let shifted = scaled.max(low).min(high) + INTEGER_SHIFT;
    RoundedLanes { value: shifted - INTEGER_SHIFT, code: shifted.bitcast() }
}

/// Rounds magnitudes by adding the power of two whose last place is the minifloat's last place.
#[inline(always)]
pub fn to_minifloat<S: Simd>(
    magnitude: f32x16<S>,
    high: f32x16<S>,
    float: Minifloat,
) -> RoundedLanes<S> {
    let dropped_bits = 23 - float.mantissa_bits;
    let lowest = float.min_normal.to_bits() as i32;
    let magnitude = magnitude.min(high);
    let binade = (magnitude.bitcast::<i32x16<S>>() & EXPONENT_MASK).max(lowest);
    let shift = binade + (dropped_bits << 23) as i32;
    let shifted = magnitude + shift.bitcast::<f32x16<S>>();
    RoundedLanes {
        value: shifted - shift.bitcast::<f32x16<S>>(),
        code: shifted.bitcast::<i32x16<S>>() - shift + ((binade - lowest) >> dropped_bits),
    }
}

/// The value of minifloat codes of `bits` bits; NaN for the codes of NaN and infinity.
#[inline(always)]
pub fn from_minifloat<S: Simd>(simd: S, code: i32x16<S>, bits: u32, float: Minifloat) -> f32x16<S> {
    let unsigned = code & ((1 << (bits - 1)) - 1);
    let rebias = (float.min_normal.to_bits() - (1 << 23)) as i32;
    let normal: f32x16<S> = ((unsigned << (23 - float.mantissa_bits)) + rebias).bitcast();
    // The lowest binade has no implicit one. Above it, the second term is the larger.
    let magnitude = normal.min(normal * 2.0 - float.min_normal);
    let valid = unsigned.simd_le(float.max_code as i32);
    valid
        .select(magnitude, f32x16::splat(simd, f32::NAN))
        .copysign((code << (32 - bits)).bitcast::<f32x16<S>>())
}

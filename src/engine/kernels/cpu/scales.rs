//! Chooses a block's scale and zero point. `cuda/scales.cuh` does the same, operation for operation.

use fearless_simd::Simd;

use super::block::{self, Block};
use super::candidates::{spanning, with_scale};
use super::{search, ternary};
use crate::engine::kernels::{BlockScale, Quantizer};
use crate::engine::scheme::ScaleRule;

#[inline(always)]
pub fn choose<S: Simd>(simd: S, quantizer: &Quantizer, block: &mut impl Block) -> BlockScale {
    let extremes = block::extremes(simd, block);
    let peak = extremes.peak();
    if !peak.is_finite() {
        // The error sums find the weight, and the job fails.
        return BlockScale { stored: 1.0, step: 1.0, ..BlockScale::default() };
    }
    if quantizer.format.minimum {
        let usual = spanning(quantizer, extremes, [1.0; 2]);
        return search::improve(simd, quantizer, block, extremes, usual);
    }
    let value = quantizer.format.value;
    let (low, high) = value.range();
    let step = match quantizer.method.rule {
        ScaleRule::Ternary(rule, parameter) => {
            return ternary::choose(simd, block, peak, rule, parameter);
        }
        ScaleRule::MinMax if quantizer.format.zero_point => {
            (extremes.max / (high - low) - extremes.min / (high - low)).abs()
        }
        ScaleRule::MinMax => peak / value.half_range(),
        ScaleRule::SignedPeak => peak / -low,
        ScaleRule::AbsMean => {
            let norm = block::normalizer(peak);
            let sum = block::tally(simd, block, 0.0, norm).sum;
            (sum / block.count() as f64 / f64::from(norm)) as f32 / value.half_range()
        }
        ScaleRule::SharedExponent => binade(peak.to_bits() + (1 << 21)) / binade(high.to_bits()),
    };
    let negative = quantizer.method.rule == ScaleRule::SignedPeak && extremes.max > -extremes.min;
    let wanted = quantizer.global_mode.remove(step, quantizer.global);
    let rounded = quantizer.grid.round(wanted, quantizer.method.round_up);
    let usual = BlockScale {
        floored: peak > 0.0 && (rounded == 0.0 || wanted < quantizer.grid.floor),
        // A global scale puts the largest block at the very top, give or take a rounding.
        saturated: wanted * 0.999 > quantizer.grid.max,
        ..with_scale(quantizer, rounded, negative, extremes)
    };
    search::improve(simd, quantizer, block, extremes, usual)
}

/// The power of two at or below the float with these bits.
#[inline(always)]
fn binade(bits: u32) -> f32 {
    f32::from_bits(bits & 0x7f80_0000)
}

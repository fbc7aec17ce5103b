//! Makes the scales that a block may get. `cuda/scales.cuh` does the same, operation for operation.

use super::block::Extremes;
use crate::engine::kernels::{BlockScale, Quantizer};

/// One of the scales that the search tries besides the usual one.
#[inline(always)]
pub fn candidate(
    quantizer: &Quantizer,
    index: usize,
    extremes: Extremes,
    usual: &BlockScale,
) -> BlockScale {
    let factors = &quantizer.factors;
    if quantizer.format.minimum {
        let shares = [factors[index % factors.len()], factors[index / factors.len()]];
        return spanning(quantizer, extremes, shares);
    }
    let rounded = quantizer.grid.round(usual.stored.abs() * factors[index], false);
    with_scale(quantizer, rounded, usual.stored < 0.0, extremes)
}

/// The minimum and the scale whose codes reach these shares of the lowest and the highest weight.
#[inline(always)]
pub fn spanning(quantizer: &Quantizer, extremes: Extremes, [down, up]: [f32; 2]) -> BlockScale {
    let (low, high) = quantizer.format.value.range();
    let grid = &quantizer.grid;
    let depth = grid.round(extremes.min.abs() * down, false);
    let wanted = extremes.max.abs() * up / (high - low) + depth / (high - low);
    let step = grid.round(wanted, false).max(grid.floor);
    BlockScale {
        stored: step,
        step,
        zero_point: low,
        minimum: 0.0 - depth,
        floored: extremes.peak() > 0.0 && wanted < grid.floor,
        saturated: wanted.max(-extremes.min) * 0.999 > grid.max,
        ..BlockScale::default()
    }
}

/// Completes a rounded scale with its sign, and with the zero point that centres the weights.
#[inline(always)]
pub fn with_scale(
    quantizer: &Quantizer,
    rounded: f32,
    negative: bool,
    extremes: Extremes,
) -> BlockScale {
    let magnitude = if rounded == 0.0 { quantizer.grid.floor } else { rounded };
    let stored = if negative { -magnitude } else { magnitude };
    let step = quantizer.step(stored);
    let mut zero_point = 0.0;
    if quantizer.format.zero_point {
        let (low, high) = quantizer.format.value.range();
        let centre = (extremes.max * 0.5 + extremes.min * 0.5) / step;
        zero_point = ((low + high) * 0.5 - centre).round_ties_even().max(low).min(high);
    }
    BlockScale { stored, step, zero_point, ..BlockScale::default() }
}

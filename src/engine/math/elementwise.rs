//! The functions that are applied to each value by itself. `elementwise.cu` mirrors them.

use std::f32::consts::FRAC_1_SQRT_2;

use candle_core::cpu::erf::erf_f32;

const ROOT_OF_2_OVER_PI: f32 = 0.797_884_6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    Identity,
    Silu,
    /// GELU in its approximation by tanh.
    Gelu,
    ReluSquared,
    Sigmoid,
    Tanh,
    Softplus,
    Exp,
    /// The root of the magnitude, which counts as at least 1e-6, with the value's sign.
    SignedSqrt,
    Scale(f32),
    Shift(f32),
    AtLeast(f32),
    AtMost(f32),
    Reciprocal,
    /// GELU by the error function.
    ExactGelu,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binary {
    Add,
    Multiply,
}

/// The exponential to within two units of the last place. Unlike the standard library's, it has no
/// branch or call, so that a loop of it is vectorized. Results under 2^-126 are 0.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    /// Adding this rounds to an integer, which the low bits of the sum then hold.
    const SHIFT: f32 = 12_582_912.0;
    /// The first part has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-88.0, 89.0);
    let shifted = bounded * std::f32::consts::LOG2_E + SHIFT;
    let power = shifted - SHIFT;
    let rest = bounded - power * LN_2[0] - power * LN_2[1];
    let high_terms = ((1.0 / 5040.0 * rest + 1.0 / 720.0) * rest + 1.0 / 120.0) * rest + 1.0 / 24.0;
    let series = (((high_terms * rest + 1.0 / 6.0) * rest + 0.5) * rest + 1.0) * rest + 1.0;
    // The exponent's field has no room for 2^128, so a positive power is applied in two steps.
    let is_large = u32::from(power > 0.0);
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127 - is_large) << 23);
    series * scale * (1 + is_large) as f32
}

impl Unary {
    /// Every function passes NaN on, so that a broken model is noticed.
    #[inline(always)]
    pub(super) fn apply(self, x: f32) -> f32 {
        match self {
            Self::Identity => x,
            Self::Silu => x / (1.0 + exp(-x)),
            Self::Gelu => {
                0.5 * x * (1.0 + (ROOT_OF_2_OVER_PI * (x + 0.044_715 * x * x * x)).tanh())
            }
            Self::ReluSquared if x < 0.0 => 0.0,
            Self::ReluSquared => x * x,
            Self::Sigmoid => 1.0 / (1.0 + exp(-x)),
            Self::Tanh => x.tanh(),
            Self::Softplus if x > 20.0 => x,
            Self::Softplus => x.exp().ln_1p(),
            Self::Exp => exp(x),
            Self::SignedSqrt if x == 0.0 => 0.0,
            Self::SignedSqrt => x.abs().max(1e-6).sqrt() * x.signum(),
            Self::Scale(factor) => x * factor,
            Self::Shift(term) => x + term,
            Self::AtLeast(limit) if x < limit => limit,
            Self::AtMost(limit) if x > limit => limit,
            Self::AtLeast(_) | Self::AtMost(_) => x,
            Self::Reciprocal => x.recip(),
            Self::ExactGelu => 0.5 * x * (1.0 + erf_f32(FRAC_1_SQRT_2 * x)),
        }
    }

    #[inline(always)]
    pub(super) fn derivative(self, x: f32) -> f32 {
        let sigmoid = || Self::Sigmoid.apply(x);
        match self {
            Self::Identity | Self::Shift(_) => 1.0,
            Self::Silu => sigmoid() * (1.0 + x * (1.0 - sigmoid())),
            Self::Gelu => {
                let tanh = (ROOT_OF_2_OVER_PI * (x + 0.044_715 * x * x * x)).tanh();
                let inner = ROOT_OF_2_OVER_PI * (1.0 + 0.134_145 * x * x);
                0.5 * (1.0 + tanh + x * (1.0 - tanh * tanh) * inner)
            }
            Self::ReluSquared => 2.0 * x.max(0.0),
            Self::Sigmoid => sigmoid() * (1.0 - sigmoid()),
            Self::Tanh => 1.0 - x.tanh().powi(2),
            Self::Softplus => sigmoid(),
            Self::Exp => exp(x),
            Self::SignedSqrt if x.abs() < 1e-6 => 0.0,
            Self::SignedSqrt => 0.5 / x.abs().sqrt(),
            Self::Scale(factor) => factor,
            Self::AtLeast(limit) => f32::from(x >= limit),
            Self::AtMost(limit) => f32::from(x <= limit),
            Self::Reciprocal => -(x * x).recip(),
            Self::ExactGelu => {
                0.5 * (1.0
                    + erf_f32(FRAC_1_SQRT_2 * x)
                    + ROOT_OF_2_OVER_PI * x * (-0.5 * x * x).exp())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_the_standard_librarys() {
        for x in (-8700..8872).map(|step| step as f32 / 100.0) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 3e-7, "{x}");
        }
        let ends = [f32::NEG_INFINITY, -200.0, 0.0, 88.8, f32::INFINITY];
        assert_eq!(ends.map(exp), ends.map(f32::exp));
        assert!(exp(f32::NAN).is_nan());
    }
}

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

impl Unary {
    /// Every function passes NaN on, so that a broken model is noticed.
    #[inline(always)]
    pub(super) fn apply(self, x: f32) -> f32 {
        match self {
            Self::Identity => x,
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::Gelu => {
                0.5 * x * (1.0 + (ROOT_OF_2_OVER_PI * (x + 0.044_715 * x * x * x)).tanh())
            }
            Self::ReluSquared if x < 0.0 => 0.0,
            Self::ReluSquared => x * x,
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Tanh => x.tanh(),
            Self::Softplus if x > 20.0 => x,
            Self::Softplus => x.exp().ln_1p(),
            Self::Exp => x.exp(),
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
            Self::Exp => x.exp(),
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

//! The types in which scales are stored, and rounding onto them.

use half::{bf16, f16};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::engine::base::names::named_enum;

/// 2^-127, the value of the lowest UE8M0 code.
const SMALLEST_POWER: f32 = f32::MIN_POSITIVE / 2.0;
const E4M3_MIN_NORMAL: f32 = 1.0 / 64.0;
const E4M3_STEP: f32 = 1.0 / 512.0;
/// What turns the top bits of an F32 into an E4M3 code: the difference of their exponent biases.
const E4M3_REBIAS: u32 = (127 - 7) << 3;

named_enum! {
    /// The stored type of a block's scale. `ue8m0` is a power of two; `ue4m3` a positive FP8.
    pub enum ScaleType {
        F32 = "f32",
        F16 = "f16",
        Bf16 = "bf16",
        Ue8m0 = "ue8m0",
        Ue4m3 = "ue4m3",
    }
}

/// How one F32 for the whole tensor combines with each block's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GlobalScale {
    None,
    Multiply,
    Divide,
}

impl GlobalScale {
    /// The step between codes in a block whose stored scale is `stored`.
    #[inline(always)]
    pub fn apply(self, stored: f32, global: f32) -> f32 {
        match self {
            Self::None => stored,
            Self::Multiply => stored * global,
            Self::Divide => stored / global,
        }
    }

    /// The scale to store, before rounding, for a wanted step.
    #[inline(always)]
    pub fn remove(self, step: f32, global: f32) -> f32 {
        match self {
            Self::None => step,
            Self::Multiply => step / global,
            Self::Divide => step * global,
        }
    }

    /// The global scale that puts the tensor's largest step at the top of `scale`'s range.
    pub fn fit(self, largest_step: f32, scale: ScaleType) -> f32 {
        let top = scale.grid().max;
        let global = match self {
            Self::None => 1.0,
            Self::Multiply => largest_step / top,
            Self::Divide if largest_step == 0.0 => 1.0,
            Self::Divide => top / largest_step,
        };
        global.clamp(f32::MIN_POSITIVE, f32::MAX)
    }
}

/// The positive values of a scale type, described as a subset of the F32 values.
#[derive(Clone, Copy, Debug)]
pub struct ScaleGrid {
    /// How many low mantissa bits of an F32 the type lacks.
    pub dropped_bits: u32,
    /// Below this the values are multiples of `floor`. Zero if the type's subnormals are F32's.
    pub min_normal: f32,
    /// What stands in for a scale that rounds to zero.
    pub floor: f32,
    pub max: f32,
}

impl ScaleGrid {
    /// Rounds a non-negative scale up, or to nearest with ties to even. The result may be zero.
    #[inline(always)]
    pub fn round(&self, scale: f32, up: bool) -> f32 {
        let scale = scale.min(self.max);
        if scale < self.min_normal {
            let steps = scale / self.floor;
            return if up { steps.ceil() } else { steps.round_ties_even() } * self.floor;
        }
        let (bits, mask) = (scale.to_bits(), (1u32 << self.dropped_bits) - 1);
        let carry = if up { mask } else { (mask >> 1) + ((bits >> self.dropped_bits) & 1 & mask) };
        f32::from_bits((bits + carry) & !mask)
    }

    /// Lowers `max` so that a code of magnitude `reach` still decodes to a finite F32.
    pub fn finite_up_to(mut self, reach: f32) -> Self {
        let limit = (f32::MAX / reach).next_down().to_bits();
        self.max = self.max.min(f32::from_bits(limit >> self.dropped_bits << self.dropped_bits));
        self
    }
}

impl ScaleType {
    /// The type of a model's floats, to which its loaders cast the scales.
    pub fn of_float(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F16 => Self::F16,
            Dtype::BF16 => Self::Bf16,
            _ => Self::F32,
        }
    }

    pub fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::F16 => Dtype::F16,
            Self::Bf16 => Dtype::BF16,
            Self::Ue8m0 => Dtype::U8,
            Self::Ue4m3 => Dtype::F8_E4M3,
        }
    }

    pub fn bits(self) -> u32 {
        self.dtype().bitsize() as u32
    }

    pub fn grid(self) -> ScaleGrid {
        let (dropped_bits, min_normal, floor, max) = match self {
            Self::F32 => (0, 0.0, f32::MIN_POSITIVE, f32::MAX),
            Self::F16 => (13, 1.0 / 16384.0, 1.0 / 16_777_216.0, 65504.0),
            Self::Bf16 => (16, 0.0, f32::MIN_POSITIVE, bf16::MAX.to_f32()),
            Self::Ue8m0 => (23, f32::MIN_POSITIVE, SMALLEST_POWER, 1.0 / SMALLEST_POWER),
            Self::Ue4m3 => (20, E4M3_MIN_NORMAL, E4M3_STEP, 448.0),
        };
        ScaleGrid { dropped_bits, min_normal, floor, max }
    }

    /// The stored bytes of scales that already lie on [`Self::grid`].
    pub fn to_bytes(self, scales: &[f32]) -> Vec<u8> {
        match self {
            Self::F32 => store_each(scales, f32::to_le_bytes),
            Self::F16 => store_each(scales, |scale| f16::from_f32(scale).to_le_bytes()),
            Self::Bf16 => store_each(scales, |scale| bf16::from_f32(scale).to_le_bytes()),
            Self::Ue8m0 => store_each(scales, |scale| [(scale.to_bits() >> 23) as u8]),
            Self::Ue4m3 => store_each(scales, |scale| [e4m3_code(scale)]),
        }
    }

    pub fn values_of(self, bytes: &[u8]) -> Vec<f32> {
        let pairs = bytes.as_chunks::<2>().0.iter().copied();
        match self {
            Self::F32 => bytes.as_chunks::<4>().0.iter().copied().map(f32::from_le_bytes).collect(),
            Self::F16 => pairs.map(|pair| f16::from_le_bytes(pair).to_f32()).collect(),
            Self::Bf16 => pairs.map(|pair| bf16::from_le_bytes(pair).to_f32()).collect(),
            Self::Ue8m0 => bytes.iter().copied().map(e8m0_value).collect(),
            Self::Ue4m3 => bytes.iter().copied().map(e4m3_value).collect(),
        }
    }
}

/// NVFP4 has a scale for every 16 weights, so this is a plain loop that can be vectorized.
#[inline(always)]
fn store_each<const SIZE: usize>(scales: &[f32], store: impl Fn(f32) -> [u8; SIZE]) -> Vec<u8> {
    let mut bytes = vec![0; scales.len() * SIZE];
    for (slot, &scale) in bytes.as_chunks_mut().0.iter_mut().zip(scales) {
        *slot = store(scale);
    }
    bytes
}

#[inline(always)]
fn e4m3_code(scale: f32) -> u8 {
    // The sum's last place is worth one step. Unlike a cast, this lets a loop over scales be vectorized.
    let subnormal = (scale.max(0.0) + E4M3_STEP / f32::EPSILON).to_bits();
    let normal = (scale.to_bits() >> 20).wrapping_sub(E4M3_REBIAS);
    (if scale < E4M3_MIN_NORMAL { subnormal } else { normal }) as u8
}

fn e4m3_value(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        0x7f => f32::NAN,
        small @ 0..8 => f32::from(small) * E4M3_STEP,
        normal => f32::from_bits((u32::from(normal) + E4M3_REBIAS) << 20),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

fn e8m0_value(code: u8) -> f32 {
    match code {
        0 => SMALLEST_POWER,
        0xff => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_gives_burns_values() {
        let cases = [
            (ScaleType::F16, 0.1, 0.100_036_62),
            (ScaleType::F16, 1e-9, 5.960_464_5e-8),
            (ScaleType::F16, 1e6, 65504.0),
            (ScaleType::Bf16, 1.01, 1.015_625),
            (ScaleType::Ue4m3, 0.001, 0.001_953_125),
            (ScaleType::Ue4m3, 1.01, 1.125),
            (ScaleType::Ue4m3, 500.0, 448.0),
            (ScaleType::Ue8m0, 1.01, 2.0),
        ];
        for (scale_type, scale, expected) in cases {
            assert_eq!(scale_type.grid().round(scale, true), expected, "{scale_type} {scale}");
        }
    }

    #[test]
    fn rounding_to_nearest_agrees_with_the_half_crate() {
        for scale in (0..0x477f_e000).step_by(0x1_1000).map(f32::from_bits) {
            assert_eq!(ScaleType::F16.grid().round(scale, false), f16::from_f32(scale).to_f32());
            assert_eq!(ScaleType::Bf16.grid().round(scale, false), bf16::from_f32(scale).to_f32());
            assert_eq!(ScaleType::F32.grid().round(scale.next_up(), false), scale.next_up());
        }
    }

    #[test]
    fn every_one_byte_scale_survives_a_round_trip() {
        for (scale_type, last) in [(ScaleType::Ue4m3, 0x7e), (ScaleType::Ue8m0, 0xfe)] {
            let codes: Vec<u8> = (0..=last).collect();
            assert_eq!(scale_type.to_bytes(&scale_type.values_of(&codes)), codes);
        }
    }
}

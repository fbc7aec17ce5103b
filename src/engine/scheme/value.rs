//! The number types of plain weights and of their codes.

use safetensors::Dtype;

use crate::engine::base::names::named_enum;

/// The float types that kernels read and write. F64 is narrowed to F32 as it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

impl FloatType {
    /// The type in which a kernel receives weights stored as `dtype`.
    pub fn for_reading(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::F64 | Dtype::F32 => Some(Self::F32),
            Dtype::F16 => Some(Self::F16),
            Dtype::BF16 => Some(Self::Bf16),
            _ => None,
        }
    }

    pub fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::F16 => Dtype::F16,
            Self::Bf16 => Dtype::BF16,
        }
    }

    pub fn bytes(self) -> usize {
        self.dtype().bitsize() / 8
    }
}

named_enum! {
    /// The type of a code: an integer with its full (`f`) or symmetric (`s`) range, or a minifloat.
    pub enum ValueType {
        Q8F = "q8f",
        Q8S = "q8s",
        Q4F = "q4f",
        Q4S = "q4s",
        Q2F = "q2f",
        Q2S = "q2s",
        E4M3 = "e4m3",
        E5M2 = "e5m2",
        E2M1 = "e2m1",
        Q6F = "q6f",
        Q5F = "q5f",
        Q3F = "q3f",
        /// From -64 to 64, in a byte. Only `onnx` has it, and not as a custom scheme.
        Q7S = "q7s",
    }
}

/// A sign bit, then exponent and mantissa, with subnormals.
#[derive(Clone, Copy, Debug)]
pub struct Minifloat {
    pub mantissa_bits: u32,
    pub min_normal: f32,
    /// Magnitude codes above this are NaN or infinity.
    pub max_code: u32,
}

impl ValueType {
    pub fn bits(self) -> u32 {
        match self {
            Self::Q8F | Self::Q8S | Self::Q7S | Self::E4M3 | Self::E5M2 => 8,
            Self::Q6F => 6,
            Self::Q5F => 5,
            Self::Q4F | Self::Q4S | Self::E2M1 => 4,
            Self::Q3F => 3,
            Self::Q2F | Self::Q2S => 2,
        }
    }

    pub fn straddles_bytes(self) -> bool {
        !self.bits().is_power_of_two()
    }

    /// The integers of this width, with their full range.
    pub fn integer_of(bits: u64) -> Option<Self> {
        let integers = [Self::Q2F, Self::Q3F, Self::Q4F, Self::Q5F, Self::Q6F, Self::Q8F];
        integers.into_iter().find(|value| u64::from(value.bits()) == bits)
    }

    pub fn range(self) -> (f32, f32) {
        match self {
            Self::Q8F => (-128.0, 127.0),
            Self::Q8S => (-127.0, 127.0),
            Self::Q7S => (-64.0, 64.0),
            Self::Q6F => (-32.0, 31.0),
            Self::Q5F => (-16.0, 15.0),
            Self::Q4F => (-8.0, 7.0),
            Self::Q4S => (-7.0, 7.0),
            Self::Q3F => (-4.0, 3.0),
            Self::Q2F => (-2.0, 1.0),
            Self::Q2S => (-1.0, 1.0),
            Self::E4M3 => (-448.0, 448.0),
            Self::E5M2 => (-57344.0, 57344.0),
            Self::E2M1 => (-6.0, 6.0),
        }
    }

    /// Min-max calibration maps a block's largest magnitude to this value.
    pub fn half_range(self) -> f32 {
        let (low, high) = self.range();
        (high - low) / 2.0
    }

    pub fn minifloat(self) -> Option<Minifloat> {
        let (mantissa_bits, min_normal, max_code) = match self {
            Self::E4M3 => (3, 1.0 / 64.0, 0x7e),
            Self::E5M2 => (2, 1.0 / 16384.0, 0x7b),
            Self::E2M1 => (1, 1.0, 0x7),
            _ => return None,
        };
        Some(Minifloat { mantissa_bits, min_normal, max_code })
    }
}

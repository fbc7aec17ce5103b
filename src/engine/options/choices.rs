//! The options that are one of a few names.

use crate::engine::base::names::named_enum;
use crate::engine::scheme::{BlockType, FloatType};

named_enum! {
    /// What weights become. `GET /schemes` describes each.
    pub enum Scheme {
        Int8 = "int8",
        Int4 = "int4",
        Int2 = "int2",
        Ternary = "ternary",
        Fp8 = "fp8",
        Fp8Block = "fp8_block",
        Nvfp4 = "nvfp4",
        Mxfp4 = "mxfp4",
        Mxfp8 = "mxfp8",
        Custom = "custom",
        F32 = "f32",
        F16 = "f16",
        Bf16 = "bf16",
        Q8_0 = "q8_0",
        Q6K = "q6_k",
        Q5KM = "q5_k_m",
        Q5KS = "q5_k_s",
        Q5_1 = "q5_1",
        Q5_0 = "q5_0",
        Q4KM = "q4_k_m",
        Q4KS = "q4_k_s",
        Q4_1 = "q4_1",
        Q4_0 = "q4_0",
        Iq4Nl = "iq4_nl",
        Iq4Xs = "iq4_xs",
        Q3KL = "q3_k_l",
        Q3KM = "q3_k_m",
        Q3KS = "q3_k_s",
        Q2K = "q2_k",
        Q2KS = "q2_k_s",
        Tq2_0 = "tq2_0",
        Tq1_0 = "tq1_0",
        Q5K = "q5_k",
        Q4K = "q4_k",
        Q3K = "q3_k",
        Int6 = "int6",
        Int5 = "int5",
        Int3 = "int3",
        Iq3M = "iq3_m",
        Iq3S = "iq3_s",
        Iq3Xs = "iq3_xs",
        Iq3Xxs = "iq3_xxs",
        Iq2M = "iq2_m",
        Iq2Xs = "iq2_xs",
        Iq2S = "iq2_s",
        Iq2Xxs = "iq2_xxs",
        Mxfp4Moe = "mxfp4_moe",
    }
}

impl Scheme {
    /// They are in order from the narrowest to the widest.
    pub const INTEGERS: [Self; 6] =
        [Self::Int2, Self::Int3, Self::Int4, Self::Int5, Self::Int6, Self::Int8];

    /// The type that this scheme dequantizes or casts to, if it does not quantize.
    pub fn float(self) -> Option<FloatType> {
        match self {
            Self::F32 => Some(FloatType::F32),
            Self::F16 => Some(FloatType::F16),
            Self::Bf16 => Some(FloatType::Bf16),
            _ => None,
        }
    }

    pub fn fits_compressed_tensors(self) -> bool {
        self.float().is_none() && !self.is_gguf() && !matches!(self, Self::Ternary | Self::Custom)
    }

    pub fn fits_mlx(self) -> bool {
        let is_minifloat = matches!(self, Self::Nvfp4 | Self::Mxfp4 | Self::Mxfp8);
        self.is_integer() || is_minifloat || self.float().is_some()
    }

    pub fn is_gguf(self) -> bool {
        self.gguf_mix().is_some()
    }

    /// Returns the type that most tensors of a GGUF mix take, and the mix's `general.file_type`.
    pub fn gguf_mix(self) -> Option<(BlockType, u32)> {
        use BlockType::*;
        Some(match self {
            Self::Q8_0 => (Q8_0, 7),
            Self::Q4_0 => (Q4_0, 2),
            Self::Q4_1 => (Q4_1, 3),
            Self::Q5_0 => (Q5_0, 8),
            Self::Q5_1 => (Q5_1, 9),
            Self::Q2K => (Q2K, 10),
            Self::Q2KS => (Q2K, 21),
            Self::Q3KS => (Q3K, 11),
            Self::Q3KM | Self::Q3K => (Q3K, 12),
            Self::Q3KL => (Q3K, 13),
            Self::Q4KS => (Q4K, 14),
            Self::Q4KM | Self::Q4K => (Q4K, 15),
            Self::Q5KS => (Q5K, 16),
            Self::Q5KM | Self::Q5K => (Q5K, 17),
            Self::Q6K => (Q6K, 18),
            Self::Iq4Nl => (Iq4Nl, 25),
            Self::Iq4Xs => (Iq4Xs, 30),
            Self::Tq1_0 => (Tq1_0, 36),
            Self::Tq2_0 => (Tq2_0, 37),
            Self::Iq3M => (Iq3S, 27),
            Self::Iq3S => (Iq3S, 26),
            Self::Iq3Xs => (Iq3S, 22),
            Self::Iq3Xxs => (Iq3Xxs, 23),
            Self::Iq2M => (Iq2S, 29),
            Self::Iq2S => (Iq2Xs, 28),
            Self::Iq2Xs => (Iq2Xs, 20),
            Self::Iq2Xxs => (Iq2Xxs, 19),
            Self::Mxfp4Moe => (Mxfp4, 38),
            _ => return None,
        })
    }

    pub fn is_integer(self) -> bool {
        Self::INTEGERS.contains(&self)
    }

    /// Integers under 8 bits have a scale for each group of a row, and may have signed scales.
    pub fn is_narrow_integer(self) -> bool {
        self.is_integer() && self != Self::Int8
    }

    /// Whether most of its weights have under 8 bits. That is unknown for `custom`.
    pub fn is_under_8_bits(self) -> bool {
        let is_narrow =
            self.is_narrow_integer() || matches!(self, Self::Nvfp4 | Self::Mxfp4 | Self::Ternary);
        is_narrow || (self.is_gguf() && self != Self::Q8_0)
    }

    /// The codes of these integers cross the borders of bytes, which not every loader takes.
    pub fn straddles_bytes(self) -> bool {
        matches!(self, Self::Int3 | Self::Int5 | Self::Int6)
    }
}

named_enum! {
    /// How hard to work for a result that is close to the original.
    pub enum Effort {
        /// Under 8 bits, `calibrated` for a model that can be run. Otherwise `search`.
        Auto = "auto",
        /// The format's usual rounding.
        Fast = "fast",
        /// Tries 16 scales for each block, and keeps the one with the least error.
        Search = "search",
        /// Runs the model, and rounds each matrix so that it gives the original model's output.
        Calibrated = "calibrated",
        /// Calibrates with a backward pass that shows which errors matter, and then distils the scales if
        /// the whole model fits on the device.
        Best = "best",
    }
}

named_enum! {
    /// Whether a server also quantizes the inputs of each layer.
    pub enum Activations {
        /// Only the weights are quantized.
        None = "none",
        /// The server finds the scales as it runs. `nvfp4` also takes one for each layer from calibration.
        Dynamic = "dynamic",
        /// This is like `dynamic`, but each `fp8` layer has one scale, from calibration.
        Static = "static",
    }
}

named_enum! {
    /// The type in which a server caches keys and values.
    pub enum KvCache {
        /// Calibration gives each layer a scale for its keys, and one for its values.
        Fp8 = "fp8",
    }
}

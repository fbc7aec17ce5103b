//! Where a result is to run, which chooses the format and the scheme that a job does not name.

use super::{Format, Scheme};
use crate::engine::base::names::named_enum;

named_enum! {
    /// What is to load the result. It chooses the format and the default scheme, and a job whose
    /// result it would reject or misread is refused.
    pub enum Runtime {
        Vllm = "vllm",
        Transformers = "transformers",
        LlamaCpp = "llama.cpp",
        Ollama = "ollama",
        Mlx = "mlx",
        Burn = "burn",
        /// Through `quantd::load`.
        Candle = "candle",
        /// Through the Python package `quantd`.
        Pytorch = "pytorch",
        /// ONNX Runtime.
        Ort = "onnxruntime",
    }
}

named_enum! {
    /// One NVIDIA card of each generation: Turing, Ampere, Ada, Hopper and Blackwell.
    pub enum Card {
        T4 = "T4",
        A100 = "A100",
        Rtx4090 = "RTX 4090",
        H100 = "H100",
        B200 = "B200",
    }
}

impl Runtime {
    /// Lists the formats that it reads, the best first. vLLM and transformers take `safetensors` only with
    /// plain floats.
    pub fn formats(self) -> &'static [Format] {
        use Format::{Burnpack, CompressedTensors, Gguf, Mlx, Onnx, Safetensors};
        match self {
            Self::Vllm | Self::Transformers => &[CompressedTensors, Safetensors],
            Self::LlamaCpp | Self::Ollama => &[Gguf],
            Self::Mlx => &[Mlx],
            Self::Burn => &[Burnpack],
            Self::Candle => &[Safetensors, Gguf, CompressedTensors, Burnpack, Mlx],
            Self::Pytorch => &[Safetensors],
            Self::Ort => &[Onnx],
        }
    }

    /// `int8` has kernels on every card, and harms no model much.
    pub fn usual_scheme(self) -> Scheme {
        match self {
            Self::LlamaCpp | Self::Ollama => Scheme::Q4KM,
            Self::Mlx => Scheme::Int4,
            _ => Scheme::Int8,
        }
    }

    /// Returns `None` if none of the runtime's formats holds the scheme.
    pub(super) fn format_for(self, scheme: Scheme) -> Option<Format> {
        self.formats().iter().copied().find(|format| scheme.formats().contains(format))
    }
}

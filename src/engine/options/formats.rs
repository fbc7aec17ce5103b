//! The output formats, and which options each of them takes.

use super::{Activations, Effort, Options, Scheme};
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::names::{Named, named_enum};
use crate::engine::containers::mlx;

const MAX_GPUS: u64 = 1024;

named_enum! {
    /// The container and layout of the result.
    pub enum Format {
        /// quantd's own layout in a safetensors file, for any model.
        Safetensors = "safetensors",
        /// A Hugging Face folder that vLLM and transformers load.
        CompressedTensors = "compressed-tensors",
        /// Burn's `.bpk`.
        Burnpack = "burnpack",
        /// One file that llama.cpp and Ollama run.
        Gguf = "gguf",
        /// A folder that mlx-lm loads.
        Mlx = "mlx",
    }
}

impl Format {
    pub(super) const DEFAULT: Self = Self::Safetensors;

    pub(super) fn has_block_types(self) -> bool {
        self == Self::Gguf
    }

    pub fn is_for_vllm(self) -> bool {
        self == Self::CompressedTensors
    }

    /// Burnpack cannot hold negative scales, MLX gains nothing by them, and GGUF's types have their own.
    pub(super) fn takes_signed_scales(self) -> bool {
        matches!(self, Self::Safetensors | Self::CompressedTensors)
    }
}

impl Scheme {
    /// Lists the formats that hold the scheme, its default first.
    pub fn formats(self) -> Vec<Format> {
        let holds = |format: &Format| match format {
            Format::Gguf => self.is_gguf() || self.float().is_some(),
            Format::CompressedTensors => self.fits_compressed_tensors(),
            Format::Mlx => self.fits_mlx(),
            Format::Safetensors => !self.is_gguf(),
            Format::Burnpack => !self.is_gguf() && !self.straddles_bytes(),
        };
        Format::ALL.iter().copied().filter(holds).collect()
    }
}

impl Options {
    pub fn quantizes_activations(&self, scheme: Scheme) -> bool {
        match scheme {
            Scheme::Fp8 | Scheme::Fp8Block => self.activations != Some(Activations::None),
            Scheme::Int8 | Scheme::Nvfp4 | Scheme::Mxfp4 | Scheme::Mxfp8 => {
                self.asks_for_activations()
            }
            _ => false,
        }
    }

    fn asks_for_activations(&self) -> bool {
        matches!(self.activations, Some(Activations::Dynamic | Activations::Static))
    }

    /// Whether the result holds scales for activations, which only running a text can give.
    pub fn stores_activation_scales(&self) -> bool {
        self.kv_cache.is_some()
            || self.activations == Some(Activations::Static)
            || (self.asks_for_activations() && self.uses(|scheme| scheme == Scheme::Nvfp4))
    }

    /// A GGUF input can be run only by a job that writes GGUF.
    pub fn writes_gguf(&self) -> bool {
        self.format == Format::Gguf
    }

    pub fn takes_imatrix(&self) -> bool {
        self.effort == Effort::Search && self.uses(Scheme::is_gguf)
    }

    pub(super) fn check_format(&self) -> Result<()> {
        if self.format == Format::Burnpack && (self.signed_scales == Some(true) || !self.symmetric)
        {
            return Err(invalid("format", "burnpack has neither zero points nor signed scales"));
        }
        let straddles = self.custom.as_ref().is_some_and(|custom| custom.value.straddles_bytes());
        if self.format == Format::Burnpack && (straddles || self.uses(Scheme::straddles_bytes)) {
            return Err(invalid("format", "burnpack has no integers of 3, 5 or 6 bits"));
        }
        if self.max_shard_bytes.is_some() && self.format == Format::Burnpack {
            return Err(invalid(
                "max_shard_bytes",
                format!("a {} result is one file", self.format),
            ));
        }
        self.check_gguf()?;
        self.check_mlx()?;
        self.check_serving()
    }

    fn check_gguf(&self) -> Result<()> {
        let is_name =
            |name: &String| name.len() <= 64 && name.chars().all(|c| c.is_ascii_graphic());
        match (self.format == Format::Gguf, &self.tokenizer_pre) {
            (true, _) if self.uses(|scheme| !scheme.formats().contains(&Format::Gguf)) => {
                Err(invalid(
                    "format",
                    "gguf holds its own schemes, such as q8_0, q4_k_m and mxfp4_moe, and f32, f16 and bf16",
                ))
            }
            (false, _) if self.uses(Scheme::is_gguf) => {
                Err(invalid("format", "schemes such as q8_0 and q4_k_m need format=gguf"))
            }
            (false, Some(_)) => Err(invalid("tokenizer_pre", "applies to format=gguf")),
            (true, Some(name)) if !is_name(name) => {
                Err(invalid("tokenizer_pre", "expected a name such as `llama-bpe`"))
            }
            _ => Ok(()),
        }
    }

    fn check_mlx(&self) -> Result<()> {
        if self.format != Format::Mlx {
            Ok(())
        } else if self.uses(|scheme| !scheme.fits_mlx()) {
            Err(invalid("format", "mlx holds the int, nvfp4 and mx schemes, and f32, f16 and bf16"))
        } else if self.group_size.is_some_and(|size| !mlx::GROUPS.contains(&size)) {
            Err(invalid("group_size", "mlx has groups of 32, 64 and 128"))
        } else if self.signed_scales == Some(true) {
            Err(invalid("signed_scales", "in mlx each group has a bias, so a sign gains nothing"))
        } else {
            Ok(())
        }
    }

    fn check_serving(&self) -> Result<()> {
        if self.format != Format::CompressedTensors {
            let given = [
                ("activations", self.activations.is_some()),
                ("kv_cache", self.kv_cache.is_some()),
                ("tensor_parallel", self.tensor_parallel.is_some()),
            ];
            let misplaced = given.into_iter().find(|(_, given)| *given);
            return misplaced.map_or(Ok(()), |(key, _)| {
                Err(invalid(key, "applies to format=compressed-tensors"))
            });
        }
        let dynamic = self.asks_for_activations();
        if !self.scheme.fits_compressed_tensors()
            || self.uses(|scheme| matches!(scheme, Scheme::Ternary | Scheme::Custom))
        {
            Err(invalid(
                "format",
                "compressed-tensors holds the int, fp8, nvfp4 and mx schemes; for any other, use format=safetensors",
            ))
        } else if self.tensor_parallel.is_some_and(|gpus| !(1..=MAX_GPUS).contains(&gpus)) {
            Err(invalid("tensor_parallel", format!("expected 1 to {MAX_GPUS} GPUs")))
        } else if self.activations == Some(Activations::Static)
            && !self.uses(|it| it == Scheme::Fp8)
        {
            Err(invalid("activations", "static applies to fp8"))
        } else if dynamic && !self.uses(|scheme| self.quantizes_activations(scheme)) {
            Err(invalid(
                "activations",
                "dynamic applies to int8, fp8, fp8_block, nvfp4, mxfp4 and mxfp8",
            ))
        } else if dynamic
            && self.uses(|scheme| scheme == Scheme::Int8)
            && (self.group_size.is_some() || !self.symmetric)
        {
            Err(invalid(
                "activations",
                "int8 with dynamic activations is symmetric, with a scale for each row",
            ))
        } else {
            Ok(())
        }
    }
}

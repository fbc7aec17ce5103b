//! The output formats, and which options each of them takes.

use super::{Activations, Effort, Options, Scheme, refuse_if};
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
        self.check_burnpack()?;
        self.check_gguf()?;
        self.check_mlx()?;
        self.check_serving()
    }

    fn check_burnpack(&self) -> Result<()> {
        if self.format != Format::Burnpack {
            return Ok(());
        }
        let problem = "burnpack has neither zero points nor signed scales";
        refuse_if(self.signed_scales == Some(true) || !self.symmetric, "format", problem)?;
        let straddles = self.custom.as_ref().is_some_and(|custom| custom.value.straddles_bytes());
        let problem = "burnpack has no integers of 3, 5 or 6 bits";
        refuse_if(straddles || self.uses(Scheme::straddles_bytes), "format", problem)?;
        let problem = "a burnpack result is one file";
        refuse_if(self.max_shard_bytes.is_some(), "max_shard_bytes", problem)
    }

    fn check_gguf(&self) -> Result<()> {
        if self.format != Format::Gguf {
            let problem = "schemes such as q8_0 and q4_k_m need format=gguf";
            refuse_if(self.uses(Scheme::is_gguf), "format", problem)?;
            let problem = "applies to format=gguf";
            return refuse_if(self.tokenizer_pre.is_some(), "tokenizer_pre", problem);
        }
        let problem =
            "gguf holds its own schemes, such as q8_0, q4_k_m and mxfp4_moe, and f32, f16 and bf16";
        refuse_if(self.uses(|it| !it.formats().contains(&Format::Gguf)), "format", problem)?;
        let name = self.tokenizer_pre.as_deref().unwrap_or_default();
        let is_name = name.len() <= 64 && name.chars().all(|c| c.is_ascii_graphic());
        refuse_if(!is_name, "tokenizer_pre", "expected a name such as `llama-bpe`")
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
            let problem = "applies to format=compressed-tensors";
            refuse_if(self.activations.is_some(), "activations", problem)?;
            refuse_if(self.kv_cache.is_some(), "kv_cache", problem)?;
            return refuse_if(self.tensor_parallel.is_some(), "tensor_parallel", problem);
        }
        let fits = self.scheme.fits_compressed_tensors()
            && !self.uses(|scheme| matches!(scheme, Scheme::Ternary | Scheme::Custom));
        let problem = "compressed-tensors holds the int, fp8, nvfp4 and mx schemes; for any other, use format=safetensors";
        refuse_if(!fits, "format", problem)?;
        let is_outside = self.tensor_parallel.is_some_and(|gpus| !(1..=MAX_GPUS).contains(&gpus));
        refuse_if(is_outside, "tensor_parallel", format!("expected 1 to {MAX_GPUS} GPUs"))?;
        if !self.asks_for_activations() {
            return Ok(());
        }
        let is_static = self.activations == Some(Activations::Static);
        let has_fp8 = self.uses(|scheme| scheme == Scheme::Fp8);
        refuse_if(is_static && !has_fp8, "activations", "static applies to fp8")?;
        let problem = "dynamic applies to int8, fp8, fp8_block, nvfp4, mxfp4 and mxfp8";
        refuse_if(!self.uses(|scheme| self.quantizes_activations(scheme)), "activations", problem)?;
        let has_int8 = self.uses(|scheme| scheme == Scheme::Int8);
        let problem = "int8 with dynamic activations is symmetric, with a scale for each row";
        refuse_if(
            has_int8 && (self.group_size.is_some() || !self.symmetric),
            "activations",
            problem,
        )
    }
}

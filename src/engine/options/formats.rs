//! The output formats, and which options each of them takes.

use super::{Activations, Effort, Limits, Options, Rule, Scheme, Treatment, refuse_if};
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
        /// The input's ONNX graph with quantized weights, which ONNX Runtime runs.
        Onnx = "onnx",
    }
}

impl Format {
    pub(super) fn has_block_types(self) -> bool {
        self == Self::Gguf
    }

    pub fn holds_graph(self) -> bool {
        self == Self::Onnx
    }

    /// Whether `max_shard_bytes` can cut a result into several files.
    pub fn has_shards(self) -> bool {
        !matches!(self, Self::Burnpack | Self::Onnx)
    }

    pub fn is_for_vllm(self) -> bool {
        self == Self::CompressedTensors
    }

    /// Burnpack cannot hold negative scales, MLX gains nothing by them, and GGUF's types have their own.
    pub(super) fn takes_signed_scales(self) -> bool {
        matches!(self, Self::Safetensors | Self::CompressedTensors | Self::Onnx)
    }
}

impl Scheme {
    /// Lists the formats that hold the scheme, its default first.
    pub fn formats(self) -> Vec<Format> {
        let holds = |format: &Format| match format {
            Format::Gguf => self.is_gguf() || self.float().is_some(),
            Format::CompressedTensors => self.fits_compressed_tensors(),
            Format::Mlx => self.fits_mlx(),
            Format::Onnx => matches!(self, Self::Int8 | Self::Int4) || self.float().is_some(),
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
        self.check_onnx()?;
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

    /// An ONNX model stays one unless the job names another format, which is then refused.
    pub fn settle_for_graph(&mut self) -> Result<()> {
        if self.unstated.format && !self.format.holds_graph() {
            let effort = if self.unstated.effort { Effort::Auto } else { self.effort };
            *self = Self { format: Format::Onnx, effort, ..self.clone() }.checked()?;
        }
        Ok(())
    }

    /// Returns the format of a job that names neither one nor a runtime.
    pub(super) fn usual_format(scheme: Scheme, limits: &Limits) -> Format {
        if limits.bounds_outputs() { Format::Onnx } else { scheme.formats()[0] }
    }

    fn check_onnx(&self) -> Result<()> {
        let Limits { max_output_error, min_top1_agreement, max_kl_divergence, .. } = self.limits;
        if self.format != Format::Onnx {
            let problem = "max_output_error and min_top1_agreement apply to ONNX; a language model has max_kl_divergence";
            return refuse_if(self.limits.bounds_outputs(), "limits", problem);
        }
        refuse_if(
            max_output_error.is_some_and(|it| it < 0.0),
            "limits.max_output_error",
            "cannot be negative",
        )?;
        let is_outside = min_top1_agreement.is_some_and(|it| !(0.0..=1.0).contains(&it));
        refuse_if(is_outside, "limits.min_top1_agreement", "expected a share from 0 to 1")?;
        let problem = "onnx holds int8 and int4, and f32, f16 and bf16 dequantize it";
        refuse_if(self.uses(|it| !it.formats().contains(&Format::Onnx)), "scheme", problem)?;
        let is_usable = |rule: &Rule| {
            matches!(rule.scheme, Treatment::Keep | Treatment::Scheme(Scheme::Int8 | Scheme::Int4))
        };
        let problem = "in onnx, a rule gives int8, int4 or keep, since the graph needs each tensor in its own type";
        refuse_if(!self.rules.iter().all(is_usable), "rules", problem)?;
        let has_groups = |size: u64| {
            size.is_power_of_two()
                && (16..=256).contains(&size)
                && self.uses(|it| it == Scheme::Int4)
        };
        refuse_if(
            !self.group_size.is_none_or(has_groups),
            "group_size",
            "in onnx, int4 has groups of 16, 32, 64, 128 or 256, and int8 has none",
        )?;
        refuse_if(
            !self.symmetric,
            "symmetric",
            "in onnx, integers have no zero points; signed scales do about as well",
        )?;
        refuse_if(
            self.max_shard_bytes.is_some(),
            "max_shard_bytes",
            "an onnx result has at most one file of data",
        )?;
        let for_texts = [
            ("calibration", self.calibration.is_some()),
            ("calibration_tokens", self.calibration_tokens.is_some()),
            ("sequence_length", self.sequence_length.is_some()),
            ("evaluation_text", self.evaluation_text.is_some()),
            ("limits.max_kl_divergence", max_kl_divergence.is_some()),
        ];
        let problem = "applies to language models; an ONNX model is run on `samples`, and its limit is max_output_error";
        for_texts.into_iter().try_for_each(|(key, is_given)| refuse_if(is_given, key, problem))
    }

    fn check_serving(&self) -> Result<()> {
        if self.format != Format::CompressedTensors {
            let problem = "applies to format=compressed-tensors";
            let is_stray = self.activations.is_some() && self.format != Format::Onnx;
            refuse_if(is_stray, "activations", format!("{problem}, or with runtime=onnxruntime"))?;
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

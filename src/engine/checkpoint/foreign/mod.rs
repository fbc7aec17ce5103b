//! Recognises weights that another tool quantized, so that codes are never taken for weights.

mod mlx;
mod scales;
mod zero_points;

use safetensors::Dtype;
use serde_json::Value;

use super::{Checkpoint, Quantization, kinds};
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::tensor::Tensor;

/// These endings of tensor names identify a tool even without its configuration.
const TOOL_SUFFIXES: [(&str, &str); 8] = [
    (".qweight", "GPTQ or AWQ"),
    (".quant_map", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    (".weight_scale_2", "ModelOpt NVFP4"),
    (".weight_g_idx", "compressed-tensors with activation ordering"),
    ("._packed_params", "PyTorch's quantized modules"),
    (".W_q", "HQQ"),
    (".trellis", "EXL3"),
];

/// The values of `quant_method` whose layouts are known.
const METHODS: [&str; 4] = ["fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4"];

/// The values of `quant_method` with which transformers takes floats too, and which always store
/// integers otherwise.
const METHODS_THAT_LOAD_FLOATS: [&str; 5] =
    ["bitsandbytes", "bitsandbytes_4bit", "eetq", "hqq", "mxfp4"];

pub fn has_only_floats(tensors: &[Tensor]) -> bool {
    tensors
        .iter()
        .all(|tensor| (tensor.is_float() && !tensor.is_quantized()) || tensor.dtype == Dtype::I64)
}

/// The method that the configuration still speaks of, though the weights have been merged or decoded
/// to floats since.
pub fn leftover_method(checkpoint: &Checkpoint) -> Option<String> {
    let settings = checkpoint.config.as_ref()?.get("quantization_config")?;
    let of_bitsandbytes = || settings.get("load_in_4bit").map(|_| "bitsandbytes");
    let method = settings["quant_method"].as_str().or_else(of_bitsandbytes)?;
    (METHODS_THAT_LOAD_FLOATS.contains(&method) && has_only_floats(&checkpoint.tensors))
        .then(|| method.to_owned())
}

/// Whether every matrix is part of a low-rank adapter, or PEFT saved the folder with no model.
pub fn is_adapter(checkpoint: &Checkpoint) -> bool {
    let mut matrices = checkpoint.tensors.iter().filter(|tensor| tensor.shape.len() > 1).peekable();
    let is_lora = |tensor: &Tensor| {
        let name = tensor.name.to_lowercase();
        name.contains("lora_") || name.contains("lora.")
    };
    let only_lora = matrices.peek().is_some() && matrices.all(is_lora);
    only_lora
        || checkpoint.weight_files.iter().all(|file| {
            file.path.to_lowercase().starts_with("adapter_model.") || kinds::is_adapter(&file.path)
        })
}

/// Joins codes with their scales wherever the layout is clear, and says what was found.
pub fn recognize(tensors: &mut Vec<Tensor>, config: Option<&Value>) -> Result<Quantization> {
    if tensors.iter().any(|tensor| tensor.quantized().is_some()) {
        return Ok(Quantization::Known("quantd or Burn"));
    }
    if let Some(found) = config.and_then(|config| mlx::join_all(tensors, config)) {
        return Ok(found);
    }
    let settings = config.and_then(|c| c.get("quantization_config").or(c.get("quantization")));
    let settings = settings.filter(|settings| settings.is_object());
    let method =
        settings.map(|settings| settings["quant_method"].as_str().unwrap_or("an unnamed method"));
    let by_suffix =
        TOOL_SUFFIXES.iter().find(|(ending, _)| tensors.iter().any(|t| t.name.ends_with(ending)));
    let transformed =
        settings.is_some_and(|s| s["transform_config"].as_object().is_some_and(|t| !t.is_empty()));
    match (method, by_suffix) {
        (Some(method), _) if !METHODS.contains(&method) => {
            return Ok(Quantization::Foreign(excerpt(method)));
        }
        (_, Some((_, tool))) => return Ok(Quantization::Foreign((*tool).to_owned())),
        _ if transformed => {
            return Ok(Quantization::Foreign("compressed-tensors with transforms".into()));
        }
        _ => {}
    }

    let joined = scales::join_all(tensors, config, settings)?;
    let fp8 = [Dtype::F8_E4M3, Dtype::F8_E5M2, Dtype::F8_E4M3FNUZ, Dtype::F8_E5M2FNUZ];
    let mut matrices = tensors.iter().filter(|it| it.shape.len() > 1 && it.elements() > 0);
    let bare_fp8 = matrices.find(|tensor| fp8.contains(&tensor.dtype));
    let bare_blocks = tensors.iter().find(|tensor| tensor.name.ends_with("_proj_blocks"));
    Ok(if let Some(name) = joined.undecodable {
        Quantization::Foreign(format!("a layout that cannot be decoded, as in `{name}`"))
    } else if let Some(tensor) = bare_fp8 {
        Quantization::Foreign(format!("FP8 with no scales, as in `{}`", tensor.name))
    } else if let Some(tensor) = bare_blocks {
        Quantization::Foreign(format!("MXFP4 blocks with no scales, as in `{}`", tensor.name))
    } else if method == Some("mxfp4") && joined.mxfp4 == 0 {
        Quantization::Foreign("mxfp4".into())
    } else if joined.packed > 0 || (joined.integer > 0 && method == Some("compressed-tensors")) {
        Quantization::Known("compressed-tensors")
    } else if joined.integer > 0 {
        Quantization::Foreign("8-bit integers with scales".into())
    } else if joined.mxfp4 > 0 {
        Quantization::Release("MXFP4")
    } else if joined.fp8 > 0 {
        Quantization::Release("FP8")
    } else {
        Quantization::None
    })
}

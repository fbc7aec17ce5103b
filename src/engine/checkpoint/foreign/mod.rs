//! Recognises weights that another tool quantized, so that codes are never taken for weights.

mod global_scales;
mod mlx;
mod scales;
mod settings;
mod zero_points;

use safetensors::Dtype;
use serde_json::Value;

pub use self::settings::move_to_top as move_settings_to_top;
use self::settings::{MODELOPT, MODELOPT_FILE, QUARK};
use super::{Checkpoint, Quantization, kinds};
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::tensor::Tensor;

/// These endings of tensor names identify a tool even without its configuration.
const TOOL_SUFFIXES: [(&str, &str); 11] = [
    (".qweight", "GPTQ or AWQ"),
    (".quant_map", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    (".pre_quant_scale", "ModelOpt with scales for each input, as in AWQ and SmoothQuant"),
    (".svdquant_lora_a", "ModelOpt's SVDQuant"),
    (".input_rotation", "Quark with rotations"),
    (".bitmask", "compressed-tensors with sparsity"),
    (".weight_g_idx", "compressed-tensors with activation ordering"),
    ("._packed_params", "PyTorch's quantized modules"),
    (".W_q", "HQQ"),
    (".trellis", "EXL3"),
];

/// The values of `quant_method` whose layouts are known.
const METHODS: [&str; 7] =
    ["fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "mxfp8", MODELOPT, QUARK];

/// A tensor with such an ending is part of a weight, and must not be left over once those are joined.
const PART_ENDINGS: [&str; 4] =
    [".weight_packed", "weight_scale_2", "weight_global_scale", "_outer_scale_denominator"];

/// These files describe a release's own layout. Loaders would apply them to a result.
const LAYOUT_FILES: [&str; 4] =
    [MODELOPT_FILE, "quant_config.json", "quantization_config.json", "quantize_config.json"];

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
    let settings = settings::in_config(checkpoint.config.as_ref()?)?;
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

/// Joins codes with their scales wherever the layout is clear, and records what was found.
pub fn decode(checkpoint: &mut Checkpoint) -> Result<()> {
    // Beside plain floats, ModelOpt's file is left over from another model.
    let in_file = match checkpoint.tensors.iter().any(scales::may_be_codes) {
        true => settings::in_modelopt_file(checkpoint)?,
        false => None,
    };
    let Checkpoint { tensors, config, quantization, .. } = checkpoint;
    *quantization = recognize(tensors, config.as_ref(), in_file.as_ref())?;
    if checkpoint.quantization.is_release() {
        settings::move_to_top(checkpoint);
        checkpoint.side_files.retain(|file| !LAYOUT_FILES.contains(&file.path.as_str()));
    } else {
        let stale = checkpoint.side_files.extract_if(.., |file| file.path == MODELOPT_FILE);
        checkpoint.ignored_files.extend(stale.map(|file| file.path));
    }
    Ok(())
}

fn recognize(
    tensors: &mut Vec<Tensor>,
    config: Option<&Value>,
    in_file: Option<&Value>,
) -> Result<Quantization> {
    if tensors.iter().any(|tensor| tensor.quantized().is_some()) {
        return Ok(Quantization::Known("quantd or Burn"));
    }
    if let Some(found) = config.and_then(|config| mlx::join_all(tensors, config)) {
        return Ok(found);
    }
    let settings = config.and_then(settings::in_config).or(in_file);
    let method = settings.map(settings::method);
    let by_method = method.filter(|method| !METHODS.contains(method)).map(excerpt);
    let by_settings = || settings.into_iter().chain(in_file).find_map(settings::unsupported);
    let by_suffix = || {
        let is_found = |ending| tensors.iter().any(|tensor| tensor.name.ends_with(ending));
        TOOL_SUFFIXES.iter().find(|(ending, _)| is_found(ending)).map(|&(_, tool)| tool.to_owned())
    };
    if let Some(tool) = by_method.or_else(by_settings).or_else(by_suffix) {
        return Ok(Quantization::Foreign(tool));
    }

    let joined = scales::join_all(tensors, config, settings)?;
    let has_codes = tensors.iter().any(Tensor::is_quantized);
    if let Some(name) = joined.undecodable {
        return Ok(Quantization::Foreign(format!(
            "a layout that cannot be decoded, as in `{name}`"
        )));
    } else if let Some(what) = left_over(tensors, method.is_some()) {
        return Ok(Quantization::Foreign(what));
    }
    Ok(match method {
        Some(method @ ("mxfp4" | "mxfp8" | MODELOPT | QUARK)) if !has_codes => {
            Quantization::Foreign(method.into())
        }
        Some(MODELOPT) => Quantization::Release("ModelOpt"),
        Some("compressed-tensors") if joined.integer > 0 => {
            Quantization::Release("compressed-tensors")
        }
        _ if joined.packed > 0 => Quantization::Release("compressed-tensors"),
        _ if joined.integer > 0 => Quantization::Foreign("8-bit integers with scales".into()),
        Some(QUARK) => Quantization::Release("Quark"),
        _ if joined.nvfp4 > 0 => Quantization::Release("NVFP4"),
        _ if joined.mxfp4 > 0 => Quantization::Release("MXFP4"),
        _ if has_codes => Quantization::Release("FP8"),
        _ => Quantization::None,
    })
}

/// Describes the first codes or scales that were not joined. Bytes count as codes only if the
/// checkpoint `is_described` as quantized.
fn left_over(tensors: &[Tensor], is_described: bool) -> Option<String> {
    let fp8 = [Dtype::F8_E4M3, Dtype::F8_E5M2, Dtype::F8_E4M3FNUZ, Dtype::F8_E5M2FNUZ];
    tensors.iter().find_map(|tensor @ Tensor { name, dtype, .. }| {
        let is_matrix = tensor.shape.len() > 1 && tensor.elements() > 0;
        let is_bytes = matches!(dtype, Dtype::U8 | Dtype::I8) && name.ends_with(".weight");
        let what = if PART_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
            "a layout that cannot be decoded"
        } else if is_matrix && fp8.contains(dtype) {
            "FP8 with no scales"
        } else if name.ends_with("_proj_blocks") {
            "MXFP4 blocks with no scales"
        } else if is_matrix && (*dtype == Dtype::F4 || (is_bytes && is_described)) {
            "codes with no scales"
        } else {
            return None;
        };
        Some(format!("{what}, as in `{name}`"))
    })
}

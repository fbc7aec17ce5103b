//! What a release's configuration says of its quantization.

use serde_json::Value;

use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::{Checkpoint, side_files};

pub const KEY: &str = "quantization_config";
/// ModelOpt describes its layers here, and older versions of it nowhere else.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";
pub const MODELOPT: &str = "modelopt";
pub const QUARK: &str = "quark";

/// With these values of ModelOpt's `quant_algo`, a weight is its code times its scales.
const MODELOPT_ALGORITHMS: [&str; 14] = [
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "INT8_PB_WO",
    "MIXED_PRECISION",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "W4A16_MXFP4",
    "W4A16_NVFP4",
    "W4A8_MXFP4_FP8",
    "W4A8_NVFP4_FP8",
    "W8A16",
    "W8A16_FP8",
];
/// Quark transposes and reorders its other types.
const QUARK_TYPES: [&str; 3] = ["fp4", "fp8_e4m3", "fp8_e5m2"];
/// These rotations of Quark's are applied to the activations as the model runs.
const QUARK_ONLINE_ROTATIONS: [&str; 3] = ["online_r1_rotation", "r3", "r4"];

/// A multimodal model may keep its settings with those of its language model.
pub fn in_config(config: &Value) -> Option<&Value> {
    let places = [&config[KEY], &config["quantization"], &config["text_config"][KEY]];
    places.into_iter().find(|settings| settings.is_object())
}

/// Reads the settings in ModelOpt's own file, if there is one.
pub fn in_modelopt_file(checkpoint: &Checkpoint) -> Result<Option<Value>> {
    let file: Value = side_files::read_or_default(&checkpoint.side_files, MODELOPT_FILE)?;
    let settings = file.get("quantization").unwrap_or(&file);
    Ok(settings.get("quant_algo").map(|_| settings.clone()))
}

pub fn method(settings: &Value) -> &str {
    match settings["quant_method"].as_str() {
        // vLLM's names for the variants, such as `modelopt_fp4`, are found here too.
        Some(method) if method.starts_with(MODELOPT) => MODELOPT,
        Some(method) => method,
        None if settings.get("quant_algo").is_some() => MODELOPT,
        None => "an unnamed method",
    }
}

/// Names what the settings ask for, if that makes a weight more than its code times its scales.
pub fn unsupported(settings: &Value) -> Option<String> {
    match method(settings) {
        MODELOPT => {
            let layers = entries(&settings["quantized_layers"]).chain([settings]);
            let mut algorithms = layers.filter_map(|layer| layer["quant_algo"].as_str());
            let other =
                algorithms.find(|it| !MODELOPT_ALGORITHMS.contains(&&*it.to_uppercase()))?;
            Some(format!("ModelOpt's {}", excerpt(other)))
        }
        QUARK => unsupported_of_quark(settings),
        _ => (entries(&settings["transform_config"]).next())
            .map(|_| "compressed-tensors with transforms".to_owned()),
    }
}

fn unsupported_of_quark(settings: &Value) -> Option<String> {
    let rotates = |step: &Value| {
        step["name"] == "quarot" || QUARK_ONLINE_ROTATIONS.iter().any(|&key| step[key] == true)
    };
    if one_or_several(&settings["algo_config"]).iter().any(rotates) {
        return Some("Quark with rotations".to_owned());
    }
    let layers = entries(&settings["layer_quant_config"])
        .chain(entries(&settings["layer_type_quant_config"]))
        .chain([&settings["global_quant_config"]]);
    let mut types = layers
        .flat_map(|layer| one_or_several(&layer["weight"]))
        .filter_map(|stage| stage["dtype"].as_str());
    let other = types.find(|dtype| !QUARK_TYPES.contains(dtype))?;
    Some(format!("Quark's {}", excerpt(other)))
}

fn entries(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

fn one_or_several(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The `weights` of each of compressed-tensors' groups.
pub fn stated_weights(settings: Option<&Value>) -> impl Iterator<Item = &Value> {
    let groups = settings.into_iter().flat_map(|settings| entries(&settings["config_groups"]));
    groups.map(|group| &group["weights"])
}

/// The tile of block-wise FP8, wherever the configuration states it.
pub fn tile_size(settings: Option<&Value>) -> [u64; 2] {
    let in_groups = stated_weights(settings).map(|weights| &weights["block_structure"]);
    let mut places = in_groups.chain(settings.map(|settings| &settings["weight_block_size"]));
    let stated = places.find_map(|size| Some([size[0].as_u64()?, size[1].as_u64()?]));
    stated.filter(|tile| !tile.contains(&0)).unwrap_or([128, 128])
}

/// Leaves the settings only at the top of the configuration, where each format replaces or removes
/// them. A loader would take a copy in `text_config` for a description of the result.
pub fn move_to_top(checkpoint: &mut Checkpoint) {
    let Some(config) = &checkpoint.config else { return };
    if entries(config).all(|part| part.get(KEY).is_none()) {
        return;
    }
    let settings = in_config(config).cloned();
    checkpoint.change_config(|config| {
        let parts = config.as_object_mut().into_iter().flat_map(|config| config.values_mut());
        for part in parts.filter_map(Value::as_object_mut) {
            part.remove(KEY);
        }
        if let Some(settings) = settings {
            config[KEY] = settings;
        }
    });
}

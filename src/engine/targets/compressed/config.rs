//! `config.json` with the smallest `quantization_config` that loads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::serving::{STATIC_FP8, input_formats, layer_schemes};
use super::{LoaderView, patterns};
use crate::engine::math::{ActivationFormat, ActivationScale};
use crate::engine::options::Scheme;
use crate::engine::recipe::{PlannedTensor, Recipe};
use crate::engine::runtimes::tested::LayerScheme;
use crate::engine::scheme::ValueType;
use crate::engine::tensor::Tensor;

/// Loaders decode NVFP4 and MX to BF16 whatever the model's type, and fail if the two differ.
pub fn needs_bf16(tensors: &[PlannedTensor]) -> bool {
    let mut recipes = tensors.iter().filter_map(PlannedTensor::recipe);
    recipes.any(|recipe| matches!(recipe.scheme, Scheme::Nvfp4 | Scheme::Mxfp4 | Scheme::Mxfp8))
}

/// Names what makes transformers have to decode a result as it loads it, if anything does.
///
/// It otherwise decodes the weights when the whole model is first called. sentence-transformers goes
/// past that hook, and so does `generate` where it begins with an encoder. Until then it expects zero
/// points that are not packed, and raises an error at packed ones.
pub fn why_dequantized(model: LoaderView, tensors: &[PlannedTensor]) -> Option<&'static str> {
    let mut recipes = tensors.iter().filter_map(PlannedTensor::recipe);
    if model.has_modules {
        Some("a sentence-transformers folder")
    } else if model.config["is_encoder_decoder"] == true {
        Some("an encoder-decoder")
    } else {
        recipes.any(|recipe| recipe.layout.zero_point).then_some("a result with zero points")
    }
}

pub fn config_file(model: LoaderView, tensors: &[PlannedTensor]) -> Value {
    let mut config = model.config.clone();
    if needs_bf16(tensors) {
        for key in ["dtype", "torch_dtype"] {
            if config.get(key).is_some() || (key == "dtype" && config.get("torch_dtype").is_none())
            {
                config[key] = "bfloat16".into();
            }
        }
    }
    if let Some((key, value)) = model.respelled_setting() {
        match config.get_mut("text_config").filter(|it| it.is_object()) {
            Some(language_model) => language_model[key] = value,
            None => config[key] = value,
        }
    }
    config["quantization_config"] = quantization_config(model, tensors);
    config
}

pub fn quantization_config(model: LoaderView, tensors: &[PlannedTensor]) -> Value {
    let inputs_of = input_formats(tensors, model);
    // Experts in FP8 have dynamic activations even where the other layers' are static.
    // Experts in int8 have groups even where the other layers have a scale for each row.
    let scheme_of = layer_schemes(tensors, model);
    let mut by_scheme = BTreeMap::<LayerScheme, (Value, Vec<&Tensor>)>::new();
    for planned in tensors {
        if let Some((recipe, scheme)) = planned.recipe().zip(scheme_of(planned)) {
            let empty = || (group(recipe, inputs_of(planned), scheme.group == 0), Vec::new());
            by_scheme.entry(scheme).or_insert_with(empty).1.push(&planned.tensor);
        }
    }
    // vLLM's head is no Linear, so only its name reaches it.
    let is_head = |tensor: &Tensor| tensor.name.ends_with("lm_head.weight");
    let is_dense = |tensor: &&Tensor| !is_head(tensor) && !model.is_expert(tensor);
    let dense_schemes = by_scheme.values().filter(|(_, members)| members.iter().any(is_dense));
    // In a mix, `Linear` would also take any fused layer whose name a loader matches too late.
    let names_all = dense_schemes.count() > 1 && model.spec().is_some();
    let commonest = by_scheme.iter().max_by_key(|(_, (_, members))| members.len());
    let commonest = commonest.map(|(&scheme, _)| scheme).filter(|_| !names_all);
    let mut ordered: Vec<_> = by_scheme.iter().collect();
    // transformers decodes all experts with the first group that names experts, or else the first.
    // If it is told to dequantize, it decodes all other layers with the first of their groups. Where
    // that has the widest codes, narrower ones raise an error and are not misread.
    ordered.sort_by_key(|(_, (group, members))| {
        let has_experts = members.iter().any(|tensor| model.is_expert(tensor));
        Reverse((has_experts, group["weights"]["num_bits"].as_u64()))
    });
    let names_experts = by_scheme.len() > 1 && model.spec().is_some();
    let mut groups = serde_json::Map::new();
    for (&scheme, (group, members)) in ordered {
        let is_common = Some(scheme) == commonest;
        let is_named = |tensor: &&&Tensor| {
            !is_common || is_head(tensor) || (names_experts && model.is_expert(tensor))
        };
        let named = members.iter().filter(is_named);
        let named =
            patterns::join_layers(named.flat_map(|tensor| patterns::of_matrix(model, tensor)));
        let mut group = group.clone();
        group["targets"] =
            is_common.then(|| "Linear".to_owned()).into_iter().chain(named).collect();
        groups.insert(format!("group_{}", groups.len()), group);
    }
    let formats: BTreeSet<_> =
        groups.values().filter_map(|group| group["format"].as_str()).collect();
    let mut config = json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.first().filter(|_| formats.len() == 1).unwrap_or(&"mixed-precision"),
        "ignore": patterns::ignored(model, tensors),
        "config_groups": groups,
    });
    if model.options.kv_cache.is_some() {
        config["kv_cache_scheme"] = activations(STATIC_FP8);
    }
    if why_dequantized(model, tensors).is_some() {
        config["dequantize"] = true.into();
    }
    config
}

fn group(recipe: &Recipe, inputs: Option<ActivationFormat>, by_row: bool) -> Value {
    let Recipe { scheme, layout, .. } = recipe;
    let grouped = json!({"strategy": "group", "group_size": layout.block[1]});
    let channel = json!({"strategy": "channel"});
    let (format, weights) = match scheme {
        Scheme::Int8 if inputs.is_some() => ("int-quantized", channel),
        Scheme::Int8 if by_row => ("pack-quantized", channel),
        Scheme::Fp8 => ("float-quantized", channel),
        Scheme::Fp8Block => {
            ("float-quantized", json!({"strategy": "block", "block_structure": [128, 128]}))
        }
        Scheme::Nvfp4 => ("nvfp4-pack-quantized", nvfp4_groups()),
        Scheme::Mxfp4 => ("mxfp4-pack-quantized", mx_groups()),
        Scheme::Mxfp8 => ("mxfp8-quantized", mx_groups()),
        _ => ("pack-quantized", grouped),
    };
    let weights = typed(weights, layout.value, !layout.zero_point, false.into());
    let mut group = json!({"format": format, "weights": weights});
    if let Some(inputs) = inputs {
        group["input_activations"] = activations(inputs);
    }
    group
}

fn nvfp4_groups() -> Value {
    json!({"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"})
}

fn mx_groups() -> Value {
    json!({"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"})
}

fn activations(ActivationFormat { value, run, scale }: ActivationFormat) -> Value {
    let (arguments, dynamic) = match (scale, run) {
        (ActivationScale::Fixed(_), _) => (json!({"strategy": "tensor"}), json!(false)),
        (ActivationScale::E4m3(_), _) => (nvfp4_groups(), json!("local")),
        (ActivationScale::PowerOfTwo, _) => (mx_groups(), json!(true)),
        (ActivationScale::Peak, None) => (json!({"strategy": "token"}), json!(true)),
        (ActivationScale::Peak, Some(size)) => {
            (json!({"strategy": "group", "group_size": size}), json!(true))
        }
    };
    typed(arguments, value, true, dynamic)
}

fn typed(mut arguments: Value, value: ValueType, symmetric: bool, dynamic: Value) -> Value {
    arguments["type"] = if value.minifloat().is_some() { "float" } else { "int" }.into();
    arguments["num_bits"] = value.bits().into();
    arguments["symmetric"] = symmetric.into();
    arguments["dynamic"] = dynamic;
    arguments
}

//! `config.json` with the smallest `quantization_config` that loads.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{Model, patterns};
use crate::engine::options::{Activations, Options, Scheme};
use crate::engine::recipe::{PlannedTensor, Recipe};
use crate::engine::tensor::Tensor;

/// Loaders decode these to BF16 whatever the model's type, and then fail if the two differ.
pub fn needs_bf16(tensors: &[PlannedTensor]) -> bool {
    let mut recipes = tensors.iter().filter_map(PlannedTensor::recipe);
    recipes.any(|recipe| matches!(recipe.scheme, Scheme::Nvfp4 | Scheme::Mxfp4 | Scheme::Mxfp8))
}

/// FP8 tiles quantize activations in groups of 128, which have to divide every input.
pub fn tiles_divide_inputs(tensors: &[PlannedTensor]) -> bool {
    let mut tiled = tensors
        .iter()
        .filter_map(PlannedTensor::recipe)
        .filter(|recipe| recipe.scheme == Scheme::Fp8Block);
    tiled.all(|recipe| recipe.layout.columns().is_multiple_of(128))
}

/// Tells whether loaders quantize the inputs of a scheme's layers.
pub fn quantizes_activations(
    tensors: &[PlannedTensor],
    options: &Options,
) -> impl Fn(Scheme) -> bool {
    let tiles_divide = tiles_divide_inputs(tensors);
    move |scheme| {
        options.quantizes_activations(scheme) && (scheme != Scheme::Fp8Block || tiles_divide)
    }
}

pub fn config_file(model: Model, tensors: &[PlannedTensor], options: &Options) -> Value {
    let mut config = model.config.clone();
    if needs_bf16(tensors) {
        for key in ["dtype", "torch_dtype"] {
            if config.get(key).is_some() || (key == "dtype" && config.get("torch_dtype").is_none())
            {
                config[key] = "bfloat16".into();
            }
        }
    }
    config["quantization_config"] = quantization_config(model, tensors, options);
    config
}

fn quantization_config(model: Model, tensors: &[PlannedTensor], options: &Options) -> Value {
    let mut by_scheme = BTreeMap::<Scheme, (&Recipe, Vec<&Tensor>)>::new();
    for planned in tensors {
        if let Some(recipe) = planned.recipe() {
            by_scheme.entry(recipe.scheme).or_insert((recipe, Vec::new())).1.push(&planned.tensor);
        }
    }
    let commonest =
        by_scheme.iter().max_by_key(|(_, (_, members))| members.len()).map(|(&scheme, _)| scheme);
    let dynamic = quantizes_activations(tensors, options);
    // transformers decodes all experts with the first group that names experts, or else the first.
    let mut ordered: Vec<_> = by_scheme.iter().collect();
    ordered.sort_by_key(|(_, (_, members))| !members.iter().any(|tensor| model.is_expert(tensor)));
    let names_experts = by_scheme.len() > 1 && model.spec().is_some();
    let mut groups = serde_json::Map::new();
    for (&scheme, (recipe, members)) in ordered {
        let is_common = Some(scheme) == commonest;
        // vLLM's head is no Linear, so only its name reaches it.
        let is_named = |tensor: &&&Tensor| {
            !is_common
                || tensor.name.ends_with("lm_head.weight")
                || (names_experts && model.is_expert(tensor))
        };
        let named = members.iter().filter(is_named);
        let named =
            BTreeSet::from_iter(named.flat_map(|tensor| patterns::of_matrix(model, tensor)));
        let mut group = group(recipe, dynamic(scheme), options);
        group["targets"] =
            is_common.then(|| "Linear".to_owned()).into_iter().chain(named).collect();
        groups.insert(format!("group_{}", groups.len()), group);
    }
    let formats: BTreeSet<_> =
        groups.values().filter_map(|group| group["format"].as_str()).collect();
    json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.first().filter(|_| formats.len() == 1).unwrap_or(&"mixed-precision"),
        "ignore": patterns::ignored(model, tensors),
        "config_groups": groups,
    })
}

fn group(recipe: &Recipe, dynamic: bool, options: &Options) -> Value {
    let Recipe { scheme, layout, .. } = recipe;
    let (bits, size) = (layout.value.bits(), layout.block[1]);
    let grouped = |strategy: &str| json!({"strategy": strategy, "group_size": size});
    let microscaled = |strategy: &str, dtype: &str| json!({"strategy": strategy, "group_size": size, "scale_dtype": dtype});
    let (channel, token) = (json!({"strategy": "channel"}), json!({"strategy": "token"}));
    let (format, weights, activations) = match scheme {
        Scheme::Int8 if options.activations == Some(Activations::Dynamic) => {
            ("int-quantized", channel, token)
        }
        Scheme::Int8 if options.group_size.is_none() => ("pack-quantized", channel, token),
        Scheme::Fp8 => ("float-quantized", channel, token),
        Scheme::Fp8Block => {
            let tiles = json!({"strategy": "block", "block_structure": [128, 128]});
            ("float-quantized", tiles, json!({"strategy": "group", "group_size": 128}))
        }
        Scheme::Nvfp4 => {
            ("nvfp4-pack-quantized", microscaled("tensor_group", "torch.float8_e4m3fn"), token)
        }
        Scheme::Mxfp4 => (
            "mxfp4-pack-quantized",
            microscaled("group", "torch.uint8"),
            microscaled("group", "torch.uint8"),
        ),
        Scheme::Mxfp8 => (
            "mxfp8-quantized",
            microscaled("group", "torch.uint8"),
            microscaled("group", "torch.uint8"),
        ),
        _ => ("pack-quantized", grouped("group"), token),
    };
    let typed = |mut arguments: Value, symmetric: bool, dynamic: bool| {
        arguments["type"] = if scheme.is_integer() { "int" } else { "float" }.into();
        (arguments["num_bits"], arguments["symmetric"], arguments["dynamic"]) =
            (bits.into(), symmetric.into(), dynamic.into());
        arguments
    };
    let mut group = json!({"format": format, "weights": typed(weights, !layout.zero_point, false)});
    if dynamic {
        group["input_activations"] = typed(activations, true, true);
    }
    group
}

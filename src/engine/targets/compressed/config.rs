//! `config.json` with the smallest `quantization_config` that loads.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::model::{self, Model, Role};
use crate::engine::base::Reason;
use crate::engine::options::{Activations, Options, Scheme};
use crate::engine::recipe::{PlannedTensor, Recipe};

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

pub fn config_file(config: &Value, tensors: &[PlannedTensor], options: &Options) -> Value {
    let mut config = config.clone();
    if needs_bf16(tensors) {
        for key in ["dtype", "torch_dtype"] {
            if config.get(key).is_some() || (key == "dtype" && config.get("torch_dtype").is_none())
            {
                config[key] = "bfloat16".into();
            }
        }
    }
    config["quantization_config"] = quantization_config(Model(&config), tensors, options);
    config
}

fn quantization_config(model: Model, tensors: &[PlannedTensor], options: &Options) -> Value {
    let mut by_scheme = BTreeMap::<Scheme, (&Recipe, Vec<&str>)>::new();
    let mut ignore = BTreeSet::new();
    for planned in tensors.iter().filter(|planned| planned.tensor.unwanted.is_none()) {
        let Some(module) = planned.tensor.name.strip_suffix(".weight") else { continue };
        match planned.recipe() {
            Some(recipe) => {
                by_scheme.entry(recipe.scheme).or_insert((recipe, Vec::new())).1.push(module)
            }
            None if planned.tensor.shape.len() == 2 => {
                ignore.extend(ignore_pattern(model, module, model.role(&planned.tensor)))
            }
            None => {}
        }
    }
    // A tied head is in no file, but it is a Linear layer all the same.
    if !by_scheme
        .values()
        .flat_map(|(_, modules)| modules)
        .any(|module| module.ends_with("lm_head"))
    {
        ignore.insert(pattern(model, "lm_head"));
    }
    let commonest =
        by_scheme.iter().max_by_key(|(_, (_, modules))| modules.len()).map(|(&scheme, _)| scheme);
    let tiles_divide = tiles_divide_inputs(tensors);
    let mut groups = serde_json::Map::new();
    // transformers decodes all experts with the first group, whichever one targets them.
    let mut ordered: Vec<_> = by_scheme.iter().collect();
    ordered.sort_by_key(|(_, (_, modules))| {
        !modules.iter().any(|module| module.contains(".experts."))
    });
    for (&scheme, (recipe, modules)) in ordered {
        let dynamic =
            options.quantizes_activations(scheme) && (scheme != Scheme::Fp8Block || tiles_divide);
        let mut group = group(recipe, dynamic, options);
        // vLLM's head is no Linear, so only its name reaches it.
        let is_common = Some(scheme) == commonest;
        let named = modules
            .iter()
            .filter(|module| !is_common || module.ends_with("lm_head"))
            .map(|module| pattern(model, module));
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
        "ignore": ignore,
        "config_groups": groups,
    })
}

/// Loaders rename the outer modules of architectures that are not known here, so those are
/// matched from the stack of layers inward.
fn pattern(model: Model, module: &str) -> String {
    if model.is_tested() {
        return module.to_owned();
    }
    let inner = module.rsplit_once("model.").map_or(module, |(_, inner)| inner);
    let escape =
        |c: char| if c.is_alphanumeric() || c == '_' { c.to_string() } else { format!("\\{c}") };
    format!("re:(.*\\.)?{}$", inner.chars().map(escape).collect::<String>())
}

fn ignore_pattern(model: Model, module: &str, role: Role) -> Option<String> {
    match role {
        // An embedding is no target anyway, but a Linear layer may be named like one.
        Role::Untouchable(Reason::Embedding) if model.is_tested() => None,
        Role::Untouchable(Reason::Router) if module.ends_with(".gate") => {
            Some(r"re:.*\.gate$".to_owned())
        }
        _ if model::tower(module).is_some() && role != Role::Linear => {
            let (_, within) = module.split_once(model::tower(module)?)?;
            let within = pattern(model, within.trim_start_matches('.')).replace("re:(.*\\.)?", "");
            Some(format!("re:.*{}\\.(.*\\.)?{within}", model::tower(module)?))
        }
        _ => Some(pattern(model, module)),
    }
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

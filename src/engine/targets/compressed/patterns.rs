//! The entries of `targets` and `ignore`, which have to match in both loaders. Each has its own names
//! for a model's outer modules, and vLLM also renames an entry as it renames the tensors on disk.

use std::collections::{BTreeMap, BTreeSet};

use super::model::{self, LoaderView};
use crate::engine::families::unknown;
use crate::engine::recipe::PlannedTensor;
use crate::engine::spec::Purpose;
use crate::engine::tensor::Tensor;

const ANY_PARENT: &str = r"(.*\.)?";

fn escape(text: &str) -> String {
    let escape =
        |c: char| if c.is_alphanumeric() || c == '_' { c.to_string() } else { format!("\\{c}") };
    text.chars().map(escape).collect()
}

/// Returns a pattern that matches the start of this module's name, under any parent modules.
fn regex(model: LoaderView, module: &str) -> String {
    let inner = module.rsplit_once("model.").map_or(module, |(_, inner)| inner);
    match inner.strip_prefix("backbone.").unwrap_or(inner).strip_prefix("layers.") {
        // Towers and draft layers have layers of the same numbers.
        Some(layer) if model.spec().is_some() => {
            format!(r"re:(.*(model|backbone)\.)?layers\.{}", escape(layer))
        }
        _ => {
            let within = inner
                .split_once('.')
                .filter(|(outer, _)| unknown::is_base_prefix(model.model_type(), outer));
            format!("re:{ANY_PARENT}{}", escape(within.map_or(inner, |(_, within)| within)))
        }
    }
}

pub fn of_module(model: LoaderView, module: &str) -> String {
    regex(model, module) + "$"
}

/// Matches all the experts of a layer with one pattern, since a model may have 50,000 matrices.
fn of_experts(model: LoaderView, name: &str) -> Option<String> {
    let (layer, _) = name.split_once(".experts.")?;
    // vLLM asks about some models' experts under the second name.
    let layer = regex(model, layer).replace("block_sparse_moe", "(block_sparse_moe|mlp)");
    Some(layer + r"\.experts\.\d+\.\w+$")
}

/// Returns the patterns that match the layer whose matrix this tensor is.
pub fn of_matrix(model: LoaderView, tensor: &Tensor) -> Vec<String> {
    let Some(module) = model::module(tensor) else { return Vec::new() };
    if model.spec().is_some() && model.is_expert(tensor) {
        return Vec::from_iter(of_experts(model, module));
    }
    let mut names = (model.port().aliases)(module);
    names.push(module.to_owned());
    names.iter().map(|name| of_module(model, name)).collect()
}

/// Joins the patterns that differ only in their layer's number, since loaders try each on every module.
pub fn join_layers(patterns: impl Iterator<Item = String>) -> BTreeSet<String> {
    let mut joined = BTreeSet::new();
    let mut numbers = BTreeMap::<_, BTreeSet<_>>::new();
    for pattern in patterns {
        let parts = pattern.split_once(r"layers\.").and_then(|(start, rest)| {
            let (number, end) = rest.split_once(r"\.")?;
            Some(((start.to_owned(), end.to_owned()), number.parse::<u32>().ok()?))
        });
        match parts {
            Some((ends, number)) => numbers.entry(ends).or_default().insert(number),
            None => joined.insert(pattern),
        };
    }
    for ((start, end), numbers) in numbers {
        let numbers = Vec::from_iter(numbers.iter().map(u32::to_string)).join("|");
        joined.insert(format!(r"{start}layers\.({numbers})\.{end}"));
    }
    joined
}

/// Returns the outermost module of the tower or draft layer that holds a known model's tensor.
fn side_part<'t>(model: LoaderView, tensor: &'t Tensor) -> Option<&'t str> {
    let name = tensor.name.as_str();
    model.spec()?.purpose(name).filter(|&part| matches!(part, Purpose::Tower | Purpose::Draft))?;
    let is_stem = |part: &&str| ["model", "language_model", "backbone", "layers"].contains(part);
    let stem: usize = name.split('.').take_while(is_stem).map(|part| part.len() + 1).sum();
    Some(&name[..stem + name.get(stem..)?.find('.')?])
}

pub fn ignored(model: LoaderView, tensors: &[PlannedTensor]) -> BTreeSet<String> {
    let wanted = || tensors.iter().filter(|planned| planned.tensor.unwanted.is_none());
    let mut is_kept_whole = BTreeMap::new();
    for planned in wanted() {
        if let Some(part) = side_part(model, &planned.tensor) {
            *is_kept_whole.entry(part).or_insert(true) &= !planned.is_quantized();
        }
    }
    let mut ignore = BTreeSet::new();
    for (part, _) in is_kept_whole.iter().filter(|(_, is_kept)| **is_kept) {
        ignore.insert(regex(model, part) + r"(\..*)?$");
        ignore.insert(format!(r"re:{}\..*", escape(part)));
    }
    for PlannedTensor { tensor, .. } in wanted().filter(|planned| !planned.is_quantized()) {
        if !side_part(model, tensor).is_some_and(|part| is_kept_whole[part]) {
            ignore.extend(of_kept(model, tensor));
        }
    }
    ignore.extend(model.absent_towers(tensors).iter().map(|words| format!("re:.*({words}).*")));
    // A tied head is in no file, but it is a Linear layer all the same.
    if model.spec().is_none() {
        ignore.insert(outside_layers(model, tensors));
    }
    let is_head = |planned: &&PlannedTensor| planned.tensor.name.ends_with("lm_head.weight");
    if !wanted().filter(is_head).any(PlannedTensor::is_quantized) {
        ignore.insert(of_module(model, "lm_head"));
    }
    ignore
}

/// Matches every module that is in no numbered layer and is not quantized, whatever its name.
fn outside_layers(model: LoaderView, tensors: &[PlannedTensor]) -> String {
    let quantized = tensors.iter().filter(|planned| planned.is_quantized());
    let modules = quantized.filter_map(|planned| model::module(&planned.tensor));
    let outside =
        modules.filter(|module| module.split('.').all(|part| part.parse::<u32>().is_err()));
    let but =
        outside.map(|module| format!("(?!{})", of_module(model, module).trim_start_matches("re:")));
    format!(r"re:(?!{ANY_PARENT}\d+(\.|$)){}.*", String::from_iter(but))
}

fn of_kept(model: LoaderView, tensor: &Tensor) -> Vec<String> {
    let purpose = model.purpose(&tensor.name);
    let Some(module) = model::module(tensor) else {
        let is_stack = tensor.shape.len() == 3 && purpose == Some(Purpose::Linear);
        let weights = model.spec().filter(|_| is_stack).map_or(&[][..], |spec| &spec.weights);
        let first = weights.iter().find(|weight| weight.place.tensor == tensor.name);
        return Vec::from_iter(first.and_then(|weight| of_experts(model, &weight.name)));
    };
    let in_tower =
        unknown::tower(module).and_then(|tower| Some((tower, module.split_once(tower)?.1)));
    match (purpose, in_tower) {
        // An embedding is no target anyway, but a Linear layer may be named like one.
        (Some(Purpose::Embedding), _) if model.spec().is_some() || model.is_tested() => Vec::new(),
        (Some(Purpose::Router), _) if module.ends_with(".gate") => vec![r"re:.*\.gate$".to_owned()],
        (_, Some((tower, within))) => {
            let within = within.rsplit_once("model.").map_or(within, |(_, inner)| inner);
            vec![format!(r"re:.*{tower}\.{ANY_PARENT}{}$", escape(within.trim_start_matches('.')))]
        }
        _ => of_matrix(model, tensor),
    }
}

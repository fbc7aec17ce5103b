//! The base model that an adapter was trained on, and signs that it has been given another.

use std::collections::BTreeSet;

use serde_json::Value;

use super::MergedAdapter;
use super::files::Adapter;
use super::names::layer_of;
use super::settings::base_model;
use super::slots::Changes;
use crate::engine::base::Warning;
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::config::text_settings;
use crate::engine::checkpoint::side_files::{self, ADAPTER_CONFIG};
use crate::engine::checkpoint::{Checkpoint, Folder, InputFile, kinds};

/// These words in a model's name tell only how a copy of it is stored.
const OF_COPIES: [&str; 12] =
    ["4bit", "8bit", "awq", "bf16", "bnb", "fp16", "fp8", "gptq", "hf", "meta", "mlx", "unsloth"];

/// If the files are an adapter by itself, the name of its base model and any revision.
pub fn base_of_lone_adapter(files: &[InputFile]) -> Result<Option<String>> {
    if !files.iter().any(|file| file.path.to_lowercase().ends_with(ADAPTER_CONFIG)) {
        return Ok(None);
    }
    let folder = Folder::sort(files.to_vec())?;
    if !folder.weights.iter().all(|file| kinds::is_adapter(&file.path)) {
        return Ok(None);
    }
    let settings: Value =
        side_files::read_or_default(&side_files::clean(folder.side_files)?, ADAPTER_CONFIG)?;
    Ok(base_model(&settings).map(|base| match settings["revision"].as_str() {
        _ if base.starts_with(['/', '.']) => base.to_owned(),
        Some(revision) => format!("hf://{base}@{revision}"),
        None => format!("hf://{base}"),
    }))
}

fn other_base(sign: String) -> Warning {
    let message =
        format!("the adapter may be another model's, and would then spoil this one: {sign}");
    Warning::new("adapter_of_another_base", message, Vec::new())
}

fn is_hub_id(name: &str) -> bool {
    name.matches('/').count() == 1 && !name.starts_with(['/', '.'])
}

/// A model's id, or the last part of its path. The rest of a path has no place in a report, which
/// may be published.
pub fn short_name(name: &str) -> String {
    let name = name.strip_prefix("hf://").map_or(name, |id| id.split('@').next().unwrap_or(id));
    let name = name.trim_end_matches(['/', '\\']);
    let mut parts = name.rsplit(['/', '\\']);
    excerpt(&match parts.clone().find_map(|part| part.strip_prefix("models--")) {
        Some(cached) => cached.replacen("--", "/", 1),
        None if is_hub_id(name) => name.to_owned(),
        None => parts.next().unwrap_or(name).to_owned(),
    })
}

fn words(name: &str) -> Vec<String> {
    let last = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    last.split(['-', '_', ' '])
        .filter(|word| !OF_COPIES.contains(word))
        .map(str::to_owned)
        .collect()
}

impl MergedAdapter {
    /// Compares the `name` that the user gave the model with that of the adapter's base. A folder's
    /// name counts only if it begins as the other does, since people call folders what they like.
    pub fn warn_of_other_name(&self, name: &str) -> Option<Warning> {
        let (base, is_on_hub) = (self.base.as_ref()?, name.starts_with("hf://"));
        let name = short_name(name);
        let (trained_on, given) = (words(base), words(&name));
        let are_comparable = (is_hub_id(base) && is_on_hub)
            || (given.len() > 1 && given.first() == trained_on.first());
        (are_comparable && trained_on != given)
            .then(|| other_base(format!("it names `{base}`, and this is `{name}`")))
    }
}

/// An adapter fits a model of the same width and another family or depth.
pub fn warn_of_other_shape(
    checkpoint: &Checkpoint,
    changes: &Changes,
    adapter: &Adapter,
) -> Result<Option<Warning>> {
    let config = checkpoint.config.as_ref().unwrap_or_default();
    let trained = &adapter.trained_config;
    let kinds = trained["model_type"].as_str().zip(config["model_type"].as_str());
    if let Some((trained, base)) = kinds.filter(|(trained, base)| !trained.starts_with(base)) {
        let (trained, base) = (excerpt(trained), excerpt(base));
        return Ok(Some(other_base(format!("it is for `{trained}`, and this is `{base}`"))));
    }
    if !adapter.settings.targets_every_layer() {
        return Ok(None);
    }
    let changed = BTreeSet::from_iter(changes.before.values().filter_map(|it| layer_of(&it.name)));
    let last = changed.iter().map(|&(_, layer, _)| layer).max();
    let modules = BTreeSet::from_iter(changed.iter().map(|&(stack, _, module)| (stack, module)));
    // A layer beyond the model's count drafts tokens, and is not trained.
    let depth = text_settings(config)["num_hidden_layers"].as_u64();
    let is_missed = |&(stack, layer, module): &(&str, u64, &str)| {
        Some(layer) > last && Some(layer) < depth && modules.contains(&(stack, module))
    };
    let missed = checkpoint.tensors.iter().filter_map(|it| layer_of(&it.name)).find(is_missed);
    Ok(missed.map(|(_, layer, _)| {
        other_base(format!("it is meant for every layer, and has nothing from layer {layer} on"))
    }))
}

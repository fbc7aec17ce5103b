//! The base model that an adapter was trained on, and signs that it has been given another.

use std::collections::BTreeSet;

use serde_json::Value;

use super::files::Adapter;
use super::names::layer_of;
use super::settings::base_model;
use super::weights::Changes;
use super::{MergedAdapter, mismatch};
use crate::engine::base::Warning;
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::config::text_settings;
use crate::engine::checkpoint::side_files::{self, ADAPTER_CONFIG};
use crate::engine::checkpoint::{Checkpoint, Folder, InputFile, kinds};

const SEND_BASE: &str = "Send the model that it was trained on";
const IF_CONFIG_IS_WRONG: &str = "take `config.json` out of the adapter's folder if that is wrong";
/// These words in a model's name tell only how a copy of it is stored.
const STORAGE_WORDS: [&str; 12] =
    ["4bit", "8bit", "awq", "bf16", "bnb", "fp16", "fp8", "gptq", "hf", "meta", "mlx", "unsloth"];

/// If the files are an adapter by itself, the name of its base model and any revision.
pub fn base_of_lone_adapter(files: &[InputFile]) -> Result<Option<String>> {
    if !files.iter().any(|file| file.path.to_lowercase().ends_with(ADAPTER_CONFIG)) {
        return Ok(None);
    }
    let folder = Folder::classify(files.to_vec())?;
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
    Warning::new("adapter_of_another_base", message)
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
        .filter(|word| !STORAGE_WORDS.contains(word))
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

/// Factors fit any model of the same width, so the `model_type` that the trainer saved is compared.
/// Variants of one model, such as `x` and `x_text`, may share their weights, and only get a warning.
pub fn check_model_type(base: &Checkpoint, adapter: &Adapter) -> Result<Option<Warning>> {
    let configs = [&adapter.trained_config, base.config.as_ref().unwrap_or_default()];
    let [Some(trained), Some(given)] = configs.map(|config| config["model_type"].as_str()) else {
        return Ok(None);
    };
    let [trained_types, given_types] = configs.map(|config| {
        let levels = [config, text_settings(config)];
        Vec::from_iter(levels.iter().filter_map(|it| it["model_type"].as_str()))
    });
    let contains = |a: &str, b: &str| format!("_{a}_").contains(&format!("_{b}_"));
    let is_variant = |a: &&str| given_types.iter().any(|b| contains(a, b) || contains(b, a));
    let sign = format!("it is for `{}`, and this is `{}`", excerpt(trained), excerpt(given));
    if !trained_types.iter().any(is_variant) {
        return Err(mismatch(format!("{sign}. {SEND_BASE}, or {IF_CONFIG_IS_WRONG}")));
    }
    Ok((!trained.starts_with(given)).then(|| other_base(sign)))
}

/// Refuses the adapter of a shallower model. That of a deeper one has factors that fit no tensor.
pub fn check_depth(checkpoint: &Checkpoint, changes: &Changes, adapter: &Adapter) -> Result<()> {
    let config = text_settings(checkpoint.config.as_ref().unwrap_or_default());
    let Some(depth) = config["num_hidden_layers"].as_u64() else { return Ok(()) };
    let trained = text_settings(&adapter.trained_config)["num_hidden_layers"].as_u64();
    if let Some(trained) = trained.filter(|&trained| trained != depth) {
        return Err(mismatch(format!(
            "it is for {trained} layers, and this has {depth}. {SEND_BASE}, or {IF_CONFIG_IS_WRONG}"
        )));
    }
    let changed = Vec::from_iter(changes.before.values().filter_map(|it| layer_of(&it.name)));
    let Some(last) = changed.iter().map(|&(_, layer, _)| layer).max() else { return Ok(()) };
    let modules = BTreeSet::from_iter(changed.iter().map(|&(stack, _, module)| (stack, module)));
    // Layers past the depth draft tokens, and those that share keys and values may store
    // projections that they do not have.
    let shared = config["num_kv_shared_layers"].as_u64().unwrap_or(0);
    let is_missed = |&(stack, layer, module): &(&str, u64, &str)| {
        let is_key_or_value = module.contains(".k_proj.") || module.contains(".v_proj.");
        let end = if is_key_or_value { depth.saturating_sub(shared) } else { depth };
        (last < layer && layer < end)
            && modules.contains(&(stack, module))
            && adapter.settings.targets_in_every_layer(module)
    };
    if checkpoint.tensors.iter().filter_map(|it| layer_of(&it.name)).any(|it| is_missed(&it)) {
        return Err(mismatch(format!(
            "it is meant for every layer, and has nothing from layer {} on. {SEND_BASE}, or list its \
             layers as `layers_to_transform` in `{ADAPTER_CONFIG}`",
            last + 1
        )));
    }
    Ok(())
}

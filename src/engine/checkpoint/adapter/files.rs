//! Gathers an adapter from its files, and gives the model those that change how it behaves.

use std::sync::Arc;

use serde_json::Value;

use super::parts;
use super::settings::AdapterSettings;
use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::side_files::{self, ADAPTER_CONFIG, CONFIG};
use crate::engine::checkpoint::{
    Checkpoint, Folder, InputFile, bundled, is_read_by_loaders, kinds, sniff, tokenizer, wrappers,
};
use crate::engine::io::SourceExt;
use crate::engine::tensor::Tensor;

/// Each of these holds a tokenizer's vocabulary, or a part of it.
const VOCABULARIES: [&str; 8] = [
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
];
/// Newer tokenizers have what these say in their other files.
const OLDER_SETTINGS: [&str; 2] = ["added_tokens.json", "special_tokens_map.json"];
const TEMPLATE: &str = "chat_template.jinja";
/// The settings that a trainer may change without changing a tensor's shape, besides those of
/// rotary positions and of special tokens.
const BEHAVIOUR: [&str; 10] = [
    "id2label",
    "layer_types",
    "max_window_layers",
    "is_causal",
    "label2id",
    "max_position_embeddings",
    "problem_type",
    "sliding_window",
    "use_bidirectional_attention",
    "use_sliding_window",
];

pub enum AdapterLocation {
    /// The user sent it with the model, or it is part of the model's state dict.
    Sent,
    /// It lies beside the weights.
    Beside,
    /// It lies beside the weights that torchtune saved with it.
    TorchtuneOutput,
    /// It lies beside weights that torchtune downloaded, or that were trained from those.
    TorchtuneDownload,
    /// It is in `folder`, the last of `all` the subfolders that have an adapter.
    Nested { folder: String, all: Vec<String> },
}

pub struct Adapter {
    pub tensors: Vec<Tensor>,
    /// Tensors that were trained with it and saved apart, each with the path of its file.
    pub extras: Vec<(String, Tensor)>,
    pub settings: AdapterSettings,
    pub location: AdapterLocation,
    /// This is false for a plan that has only the files' headers.
    pub is_readable: bool,
    /// Some trainers save the `config.json` of the model as it was trained. Otherwise this is null.
    pub trained_config: Value,
    /// Only an adapter in a folder of its own has any.
    side_files: Vec<InputFile>,
}

impl Adapter {
    /// Removes `adapter_config.json` from the result, where transformers would look for the adapter.
    pub fn take(checkpoint: &mut Checkpoint, folder: &Folder) -> Result<Option<Self>> {
        let is_config = |file: &mut InputFile| file.path == ADAPTER_CONFIG;
        let config = checkpoint.side_files.extract_if(.., is_config).last();
        // In other libraries' models, and in one with code of its own, such names may be the true ones.
        let is_of_peft =
            config.is_some() || (checkpoint.is_for_transformers() && !checkpoint.has_own_code());
        let is_within = is_of_peft && checkpoint.tensors.iter().any(parts::is_wrapped);
        let found = &folder.bundled_adapter;
        let mut adapter = match (is_within, &found.weights, &folder.attached_adapter[..]) {
            (true, None, []) => {
                wrappers::take_off(&mut checkpoint.tensors, false);
                let tensors = parts::split_state_dict(&mut checkpoint.tensors);
                Self { tensors, ..Self::read(config, &[], &[], AdapterLocation::Sent)? }
            }
            (false, Some(weights), []) => {
                let has = |path| side_files::find(&found.torchtune_files, path).is_some();
                let location =
                    match (has(bundled::TORCHTUNE_ADAPTER), has(bundled::TORCHTUNE_REPO_ID)) {
                        (true, _) => AdapterLocation::TorchtuneOutput,
                        (false, true) => AdapterLocation::TorchtuneDownload,
                        (false, false) => AdapterLocation::Beside,
                    };
                Self::read(config, std::slice::from_ref(weights), &found.extras, location)?
            }
            (false, None, []) => {
                checkpoint.ignored_files.extend(config.map(|file| file.path));
                let Some((folder, files)) = found.nested.clone() else { return Ok(None) };
                let all = found.nested_configs.iter().map(|it| it.path.replace(ADAPTER_CONFIG, ""));
                Self::of_folder(
                    checkpoint,
                    files,
                    AdapterLocation::Nested { folder, all: all.collect() },
                )?
            }
            (false, None, attached) => {
                Self::of_folder(checkpoint, attached.to_vec(), AdapterLocation::Sent)?
            }
            _ => {
                let message = "there are two adapters, of which one is in the model's folder; take one of them out";
                return Err(Fault::AmbiguousWeights.because(message));
            }
        };
        adapter.is_readable &= are_readable(&folder.weights);
        Ok(Some(adapter))
    }

    fn of_folder(
        base: &mut Checkpoint,
        files: Vec<InputFile>,
        location: AdapterLocation,
    ) -> Result<Self> {
        let Folder { mut weights, side_files, bundled_adapter: mut found, .. } =
            Folder::classify(files)?;
        if let Some(own) = found.weights {
            let bytes: u64 = weights.iter().map(|file| file.source.size()).sum();
            let is_large = bytes > base.weight_bytes() / 8;
            let is_whole = |file: &InputFile| is_large && bundled::is_whole_model(&file.path);
            let others = std::mem::replace(&mut weights, vec![own]).into_iter();
            let (whole, extras): (Vec<_>, Vec<_>) = others.partition(is_whole);
            base.ignored_files.extend(whole.into_iter().map(|file| file.path));
            found.extras.extend(extras);
        }
        let side_files = side_files::clean(side_files)?;
        let config = side_files::find(&side_files, ADAPTER_CONFIG).cloned();
        let adapter = Self::read(config, &weights, &found.extras, location)?;
        let trained_config = side_files::config(&side_files)?.unwrap_or_default();
        Ok(Self { trained_config, side_files, ..adapter })
    }

    fn read(
        config: Option<InputFile>,
        weights: &[InputFile],
        extra_files: &[InputFile],
        location: AdapterLocation,
    ) -> Result<Self> {
        let config = config.ok_or_else(|| {
            Fault::MissingConfig.because(format!(
                "the adapter is not merged yet, and merging needs its `{ADAPTER_CONFIG}`, which has its `lora_alpha`; send that too"
            ))
        })?;
        let settings = AdapterSettings::read(&config)?;
        let (mut tensors, mut extras) = (Vec::new(), Vec::new());
        for file in weights {
            tensors.extend(read_tensors(file)?);
        }
        for file in extra_files {
            // Only reinforcement learning runs a value head.
            let tensors =
                read_tensors(file)?.into_iter().filter(|it| !it.name.starts_with("v_head."));
            extras.extend(tensors.map(|it| (file.path.clone(), it)));
        }
        let is_readable = are_readable(weights) && are_readable(extra_files);
        let trained_config = Value::Null;
        let side_files = Vec::new();
        Ok(Self { tensors, extras, settings, location, is_readable, trained_config, side_files })
    }

    /// Gives the model the adapter's tokenizer, settings for generating and processing, and modules.
    pub fn adopt_files(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        let is_behaviour = |InputFile { path, .. }: &&InputFile| {
            (is_read_by_loaders(path) || kinds::is_in_module(path))
                && ![CONFIG, ADAPTER_CONFIG].contains(&path.as_str())
        };
        let own = Vec::from_iter(self.side_files.iter().filter(is_behaviour).cloned());
        replace_files(&mut checkpoint.side_files, own)?;
        let trained = &self.trained_config;
        let kind = checkpoint.config.as_ref().and_then(|config| config.get("model_type"));
        if kind.is_some() && kind == trained.get("model_type") {
            checkpoint.change_config(|config| {
                adopt_behaviour(config, trained);
                if let Some(text) = config.get_mut("text_config") {
                    adopt_behaviour(text, &trained["text_config"]);
                }
            });
        }
        Ok(())
    }
}

fn are_readable(files: &[InputFile]) -> bool {
    files.iter().all(|file| file.source.is_fully_readable())
}

fn read_tensors(InputFile { path, source }: &InputFile) -> Result<Vec<Tensor>> {
    let mut tensors = sniff::read(source, None).map_err(|error| error.in_file(path))?.tensors;
    tensors.retain(|tensor| tensor.unwanted.is_none());
    wrappers::take_off(&mut tensors, true);
    Ok(tensors)
}

/// Takes out what the adapter's files outdate, since a loader may prefer a file that is left.
fn replace_files(base: &mut Vec<InputFile>, mut own: Vec<InputFile>) -> Result<()> {
    let templates =
        |files: &[InputFile]| tokenizer::chat_templates(files, &tokenizer::settings(files)?);
    let has_template = !templates(&own)?.is_empty();
    let has = |name: &str| side_files::find(&own, name).is_some();
    let has_vocabulary = VOCABULARIES[1..].iter().any(|name| has(name));
    let has_settings = has("tokenizer_config.json");
    let kept_template = match has_settings && !has_template {
        true => templates(base)?.remove("default"),
        false => None,
    };
    base.retain(|InputFile { path, .. }| {
        let is_template = path.starts_with("chat_template.") || path.contains("chat_templates/");
        let is_outdated = (has_vocabulary && VOCABULARIES.contains(&path.as_str()))
            || (has_vocabulary && has_settings && OLDER_SETTINGS.contains(&path.as_str()))
            || (has_template && is_template)
            || (has("modules.json") && kinds::is_in_module(path));
        !has(path) && !is_outdated
    });
    if let Some(text) = kept_template.filter(|_| side_files::find(base, TEMPLATE).is_none()) {
        own.push(InputFile { path: TEMPLATE.into(), source: Arc::new(text.into_bytes()) });
    }
    base.extend(own);
    base.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(())
}

fn adopt_behaviour(config: &mut Value, trained: &Value) {
    let (Some(config), Some(trained)) = (config.as_object_mut(), trained.as_object()) else {
        return;
    };
    // Versions of transformers spell the rotary settings differently, so none of the base's stays.
    let is_rotary = |key: &str| ["rope_parameters", "rope_scaling", "rope_theta"].contains(&key);
    if trained.keys().any(|key| is_rotary(key)) {
        config.retain(|key, _| !is_rotary(key));
    }
    if trained.get("use_sliding_window") == Some(&true.into()) {
        config.remove("layer_types");
    }
    let is_behaviour =
        |key: &str| is_rotary(key) || key.ends_with("_token_id") || BEHAVIOUR.contains(&key);
    config.extend(trained.clone().into_iter().filter(|(key, _)| is_behaviour(key)));
}

//! Merges a LoRA or a DoRA into its base model. No weight is read: each changed tensor becomes a view
//! that computes its values as they are streamed.

mod names;
mod parts;
mod settings;
mod ties;

use serde_json::Value;

use self::names::BaseNames;
use self::parts::Parts;
use self::settings::Settings;
use super::side_files::{self, ADAPTER_CONFIG};
use super::{
    Checkpoint, Folder, InputFile, Quantization, kinds, sniff, tokenizer, uses_conv1d, wrappers,
};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::io::Floats;
use crate::engine::tensor::{LowRank, Tensor, Transform};

/// A fine-tune that adds tokens or a chat template saves these beside its adapter.
const TOKENIZER_FILES: [&str; 9] = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

fn unsupported(problem: String) -> Error {
    Fault::UnsupportedAdapter.because(format!(
        "quantd merges LoRA and DoRA, but not this adapter: {problem}. Merge it with PEFT's `merge_and_unload`, and send that"
    ))
}

fn mismatch(problem: String) -> Error {
    Fault::AdapterMismatch.because(format!("the adapter does not fit this base model: {problem}"))
}

/// If the files are an adapter by itself, the source of the base model that it names.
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
    let base = settings["base_model_name_or_path"].as_str().filter(|base| !base.is_empty());
    Ok(base.map(|base| match settings["revision"].as_str() {
        _ if base.starts_with(['/', '.']) => base.to_owned(),
        Some(revision) => format!("hf://{base}@{revision}"),
        None => format!("hf://{base}"),
    }))
}

/// Merges the adapter that lies beside the weights, is among them, or was sent with them.
pub fn merge(checkpoint: &mut Checkpoint, folder: &Folder) -> Result<()> {
    if checkpoint.is_adapter {
        return Ok(());
    }
    let Some((tensors, settings)) = take_adapter(checkpoint, folder)? else { return Ok(()) };
    if checkpoint.gguf.is_some() || matches!(checkpoint.quantization, Quantization::Foreign(_)) {
        return Err(mismatch(
            "it is a GGUF file, or quantized by another tool; send the original folder".into(),
        ));
    }
    let mut parts = Parts::sort(tensors)?;
    if parts.factors.is_empty() {
        return Err(unsupported("it has no `lora_A` and `lora_B`".into()));
    }
    let is_untied = ties::settle(checkpoint, &mut parts, &settings);
    let names = BaseNames::new(&checkpoint.tensors);
    let find = |name: &str| {
        names.find(name).ok_or_else(|| mismatch(format!("the base has no `{}`", excerpt(name))))
    };
    let is_conv1d = checkpoint.config.as_ref().is_some_and(uses_conv1d);
    let mut changed = Vec::new();
    for (name, tensor) in &parts.whole {
        let lacking = || unsupported(format!("it adds `{}`, which the base lacks", excerpt(name)));
        let position = names.find(name).ok_or_else(lacking)?;
        replace(checkpoint, position, tensor)?;
        changed.push(position);
    }
    for (module, factors) in &parts.factors {
        changed.push(find(&format!("{module}.weight"))?);
        let weight = &mut checkpoint.tensors[changed[changed.len() - 1]];
        let update = factors.update(module, weight, &settings, is_conv1d)?;
        let scale = update.scale;
        *weight = weight.with_low_rank(update)?;
        if let Some(term) = &factors.bias {
            add_to_bias(&mut checkpoint.tensors[find(&format!("{module}.bias"))?], term, scale)?;
        }
    }
    ties::check_vocabulary(&checkpoint.tensors)?;
    changed.sort_unstable();
    changed.dedup();
    let changed = Vec::from_iter(changed.into_iter().map(|at| checkpoint.tensors[at].name.clone()));
    for tensor in &mut checkpoint.tensors {
        tensor.tied_to.take_if(|first| changed.contains(first));
    }
    let untied = if is_untied { ", and the head is no longer tied to the embedding" } else { "" };
    let message = format!("an adapter is merged into {} of the tensors{untied}", changed.len());
    checkpoint.merged_adapter = Some(message);
    Ok(())
}

/// The adapter's tensors and settings. Its configuration never reaches a result, where transformers
/// would look for its weights.
fn take_adapter(
    checkpoint: &mut Checkpoint,
    folder: &Folder,
) -> Result<Option<(Vec<Tensor>, Settings)>> {
    let is_config = |file: &mut InputFile| file.path == ADAPTER_CONFIG;
    let mut config = checkpoint.side_files.extract_if(.., is_config).last();
    // In other libraries' models, and in one with code of its own, such names may be the true ones.
    let is_of_peft =
        config.is_some() || (checkpoint.is_for_transformers() && !checkpoint.has_own_code());
    let is_within = is_of_peft && checkpoint.tensors.iter().any(parts::is_wrapped);
    let tensors = match (is_within, &folder.adapter[..], &folder.attached_adapter[..]) {
        (false, [], []) => {
            checkpoint.ignored_files.extend(config.map(|file| file.path));
            return Ok(None);
        }
        (true, [], []) => {
            wrappers::take_off(&mut checkpoint.tensors, false);
            parts::split_state_dict(&mut checkpoint.tensors)
        }
        (false, beside, []) => read_tensors(beside)?,
        (false, [], attached) => {
            let adapter = Folder::sort(attached.to_vec())?;
            let files = side_files::clean(adapter.side_files)?;
            config = side_files::find(&files, ADAPTER_CONFIG).cloned();
            adopt_tokenizer(&mut checkpoint.side_files, files)?;
            read_tensors(if adapter.adapter.is_empty() {
                &adapter.weights
            } else {
                &adapter.adapter
            })?
        }
        _ => {
            let message = "there are two adapters, of which one is in the model's folder; take one of them out";
            return Err(Fault::AmbiguousWeights.because(message));
        }
    };
    let config = config.ok_or_else(|| {
        Fault::MissingConfig.because(format!(
            "the adapter is not merged yet, and merging needs its `{ADAPTER_CONFIG}`, which has its `lora_alpha`; send that too"
        ))
    })?;
    Ok(Some((tensors, Settings::read(&config)?)))
}

fn read_tensors(files: &[InputFile]) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for InputFile { path, source } in files {
        tensors.extend(sniff::read(source, None).map_err(|error| error.in_file(path))?.tensors);
    }
    wrappers::take_off(&mut tensors, true);
    Ok(tensors)
}

fn adopt_tokenizer(base: &mut Vec<InputFile>, mut adapter: Vec<InputFile>) -> Result<()> {
    adapter.retain(|file| TOKENIZER_FILES.contains(&file.path.as_str()));
    let has_template =
        !tokenizer::chat_templates(&adapter, &tokenizer::settings(&adapter)?)?.is_empty();
    let has = |name: &str| side_files::find(&adapter, name).is_some();
    let is_whole = has("tokenizer_config.json")
        && ["tokenizer.json", "tokenizer.model", "vocab.json"].into_iter().any(has);
    // What a whole tokenizer lacks of these, it has in its other files.
    let overriding = ["added_tokens.json", "special_tokens_map.json", "tokenizer.json"];
    base.retain(|InputFile { path, .. }| {
        let is_stale = is_whole && overriding.contains(&path.as_str());
        !(has(path) || is_stale || (has_template && path.starts_with("chat_template.")))
    });
    base.extend(adapter);
    base.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(())
}

/// A tensor may have another number of rows only if it has one for each token.
fn replace(checkpoint: &mut Checkpoint, position: usize, saved: &Tensor) -> Result<()> {
    let base = checkpoint.tensors[position].clone();
    if saved.shape != base.shape {
        let is_by_token = ["embed", "wte", "lm_head"].iter().any(|word| base.name.contains(word))
            && !base.name.contains("position");
        match (saved.shape.split_first(), base.shape.split_first()) {
            (Some((&rows, rest)), Some((_, rest_of_base)))
                if is_by_token && rest == rest_of_base =>
            {
                checkpoint.change_config(|config| {
                    for setting in ["/vocab_size", "/text_config/vocab_size"] {
                        config
                            .pointer_mut(setting)
                            .into_iter()
                            .for_each(|size| *size = rows.into());
                    }
                });
            }
            _ => {
                let shapes =
                    format!("{:?} in the adapter and {:?} in the base", saved.shape, base.shape);
                return Err(mismatch(format!("`{}` is {shapes}", base.name)));
            }
        }
    }
    let Tensor { shape, dtype, storage, .. } = saved.cast_like(&base)?;
    checkpoint.tensors[position] = Tensor { shape, dtype, storage, tied_to: None, ..base };
    Ok(())
}

fn add_to_bias(bias: &mut Tensor, term: &Tensor, scale: f32) -> Result<()> {
    if term.shape != bias.shape || bias.shape.len() != 1 || bias.elements() == 0 {
        return Err(mismatch(format!("its `lora_bias` does not fit `{}`", bias.name)));
    }
    let left = term.transformed(&[Transform::Reshape(vec![term.elements(), 1])])?;
    let right = Tensor::of_floats(vec![1, 1], Floats(vec![1.0]));
    *bias = bias.with_low_rank(LowRank { left, right, scale, magnitudes: None })?;
    Ok(())
}

//! Checks and resizes the vocabulary of a model whose adapter adds or trains tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::mismatch;
use super::parts::Parts;
use super::port::AdapterPort;
use super::tables::Tables;
use super::weights::{Changes, Rows};
use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::tokenizer::{self, TOKENIZER};
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile, side_files};
use crate::engine::tensor::Tensor;

/// If the embedding includes a norm, PEFT adds a LoRA after it, and runs trained tokens without it.
pub fn check_embedding_is_plain(parts: &Parts, port: AdapterPort) -> Result<()> {
    let changes_it = parts.factors.values().flatten().any(|factors| factors.is_embedding)
        || parts.tokens.keys().any(|module| module.ends_with("embed_tokens"));
    match changes_it && port.has_norm_in_embedding {
        false => Ok(()),
        true => Err(Fault::UnsupportedAdapter.because(
            "this model's embedding has a norm within it, which PEFT passes by for a LoRA or for trainable tokens, \
             so no merged weights compute what was trained; train the embedding with `modules_to_save`",
        )),
    }
}

/// The highest id among a tokenizer's added tokens.
fn last_token(files: &[InputFile]) -> Result<u64> {
    #[derive(Default, Deserialize)]
    struct Tokenizer {
        #[serde(default)]
        added_tokens: Vec<Added>,
    }
    #[derive(Deserialize)]
    struct Added {
        id: u64,
    }
    let Tokenizer { added_tokens } = side_files::read_or_default(files, TOKENIZER)?;
    let listed: BTreeMap<String, u64> = side_files::read_or_default(files, "added_tokens.json")?;
    let settings = tokenizer::settings(files)?;
    let described = settings["added_tokens_decoder"].as_object().into_iter().flatten();
    let ids = added_tokens.iter().map(|token| token.id).chain(listed.into_values());
    Ok(ids.chain(described.filter_map(|(id, _)| id.parse().ok())).max().unwrap_or(0))
}

/// PEFT does not always notice that tokens were added, and then saves no rows for them.
pub fn check_tokenizer(base: &Checkpoint, merged: &Checkpoint, tables: &Tables) -> Result<()> {
    let is_bases =
        |file: &InputFile| base.side_files.iter().any(|it| Arc::ptr_eq(&it.source, &file.source));
    if merged.side_files.iter().all(|file| file.path == CONFIG || is_bases(file)) {
        return Ok(());
    }
    let (last, rows) = (last_token(&merged.side_files)?, merged.tensors[tables.embedding].shape[0]);
    match last >= rows && last > last_token(&base.side_files)? {
        false => Ok(()),
        true => Err(mismatch(format!(
            "its tokenizer has {} tokens, and it has no row for token {rows}, which the base lacks too; \
             save it with `save_embedding_layers=True`",
            last.saturating_add(1)
        ))),
    }
}

/// Gives every table the embedding's number of rows, and the settings too.
pub fn resize(checkpoint: &mut Checkpoint, changes: &Changes) -> Result<()> {
    let Some(tables) = &changes.tables else { return Ok(()) };
    let embedding = checkpoint.tensors[tables.embedding].clone();
    let old_shape = changes.before.get(&tables.embedding).unwrap_or(&embedding).shape.clone();
    let (old, new) = (old_shape[0], embedding.shape[0]);
    for &position in &tables.all {
        let table = &mut checkpoint.tensors[position];
        if table.shape[0] > new && new < old && table.is_float() {
            *table = Rows { first: 0, step: 1, count: new }.of(table)?;
        } else if table.shape[0] != new {
            return Err(mismatch(format!(
                "it leaves {new} embeddings and {} rows in `{}`; save it with both modules in `modules_to_save`",
                table.shape[0], table.name
            )));
        }
    }
    if old == new {
        return Ok(());
    }
    // A layer that drafts tokens has copies of the embedding and of the head.
    let head = checkpoint.tensors[tables.head.unwrap_or(tables.embedding)].clone();
    for tensor in checkpoint.tensors.iter_mut().filter(|tensor| tensor.shape == old_shape) {
        let Tensor { shape, dtype, storage, .. } = match &tensor.name {
            name if name.ends_with(".embed_tokens.weight") => embedding.clone(),
            name if name.ends_with(".shared_head.head.weight") => head.clone(),
            _ => continue,
        };
        *tensor = Tensor { shape, dtype, storage, ..tensor.clone() };
    }
    checkpoint.change_config(|config| {
        for part in ["", "/text_config"] {
            let settings = config.pointer_mut(part).and_then(Value::as_object_mut);
            for (key, size) in settings.into_iter().flatten() {
                if key == "vocab_size" || (key.starts_with("vocab_size") && *size == old) {
                    *size = new.into();
                }
            }
        }
    });
    Ok(())
}

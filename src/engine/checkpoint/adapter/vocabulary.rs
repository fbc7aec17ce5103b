//! The tensors that have a row for each token, and what follows when their number changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::mismatch;
use super::names::layer_of;
use super::parts::Parts;
use super::port::AdapterPort;
use super::slots::{Changes, Rows};
use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::tokenizer::{self, TOKENIZER};
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile, side_files};
use crate::engine::tensor::Tensor;

/// Positions among the base's tensors.
pub struct Tables {
    pub embedding: usize,
    pub head: Option<usize>,
    /// With the head's bias, and with any further embeddings.
    pub all: BTreeSet<usize>,
}

pub fn text_settings(config: &Value) -> &Value {
    config.get("text_config").filter(|text| text.is_object()).unwrap_or(config)
}

/// How many of its outer modules a tensor shares with layers.
fn depth(name: &str, stacks: &BTreeSet<&str>) -> usize {
    let shared =
        |stack: &&str| name.split('.').zip(stack.split('.')).take_while(|(a, b)| a == b).count();
    stacks.iter().map(shared).max().unwrap_or(0)
}

impl Tables {
    /// Goes by shapes and by nesting, since each family has its own names. The embedding is in the
    /// module that has the layers, and the head is outside it.
    pub fn find(checkpoint: &mut Checkpoint) -> Option<Self> {
        let stated = text_settings(checkpoint.config.as_ref()?)["vocab_size"].as_u64()?;
        name_embedding(&mut checkpoint.tensors);
        let wanted = checkpoint.tensors.iter().enumerate().filter(|(_, it)| it.unwanted.is_none());
        let stacks =
            BTreeSet::from_iter(wanted.clone().filter_map(|(_, it)| Some(layer_of(&it.name)?.0)));
        let outer = wanted.filter(|(_, Tensor { name, .. })| {
            layer_of(name).is_none() && !name.contains("pos") && !name.contains("wpe.")
        });
        let heights =
            outer.clone().filter(|(_, it)| it.shape.len() == 2).map(|(_, it)| it.shape[0]);
        // Some embeddings are padded beyond the stated size.
        let size = heights.filter(|&rows| rows >= stated).min()?;
        let tables = outer.filter(|(_, it)| it.shape.len() < 3 && it.shape.first() == Some(&size));
        let matrices = tables.clone().filter(|(_, it)| it.shape.len() == 2 && it.is_float());
        let rank = |tensor: &Tensor| (depth(&tensor.name, &stacks), !is_head(&tensor.name));
        let (embedding, first) =
            matrices.clone().max_by_key(|(_, it)| (rank(it), usize::MAX - it.name.len()))?;
        let mut heads =
            matrices.filter(|(_, it)| it.shape == first.shape && rank(it) < rank(first));
        let head = heads.next().map(|(position, _)| position);
        Some(Self { embedding, head, all: tables.map(|(position, _)| position).collect() })
    }
}

/// Whether a tensor's name is one that transformers gives a language model's head.
pub fn is_head(name: &str) -> bool {
    let heads =
        ["lm_head", "embed_out", "output_projection", "proj_out", "decoder", "unembed_tokens"];
    name.strip_suffix(".weight").is_some_and(|module| heads.iter().any(|it| module.ends_with(it)))
}

/// A tied pair that is stored as its head is the embedding, whatever becomes of the head.
fn name_embedding(tensors: &mut [Tensor]) -> Option<()> {
    let is_wanted = |tensor: &&Tensor| tensor.unwanted.is_none();
    let head =
        tensors.iter().position(|it| is_wanted(&it) && it.name.ends_with("lm_head.weight"))?;
    let rows = tensors[head].shape.first();
    let may_be_embedding = |it: &&Tensor| {
        it.shape.len() == 2 && it.shape.first() == rows && layer_of(&it.name).is_none()
    };
    (tensors.iter().filter(is_wanted).filter(may_be_embedding).count() == 1).then_some(())?;
    let name = tensors.iter().find_map(|tensor| match layer_of(&tensor.name)?.0 {
        "backbone.layers" => Some("backbone.embeddings.weight".to_owned()),
        "transformer.h" => Some("transformer.wte.weight".to_owned()),
        stack => Some(format!("{}embed_tokens.weight", stack.strip_suffix("layers")?)),
    })?;
    tensors[head].rename(|_| name.clone());
    Some(())
}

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
pub fn settle(checkpoint: &mut Checkpoint, changes: &Changes) -> Result<()> {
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

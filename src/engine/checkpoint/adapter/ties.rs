//! What an adapter does to a head that is tied to the embedding.
//!
//! A LoRA or a trained copy of one of the two leaves the other as it was, so the merged model needs
//! both. PEFT's own merge would change the shared weight, and so give another model than was trained.

use super::{BaseNames, Parts, Settings, mismatch};
use crate::engine::base::error::Result;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::tensor::Tensor;

const TIE: &str = "tie_word_embeddings";
const HEAD: &str = "lm_head.weight";
const EMBEDDINGS: [&str; 3] = ["embed_tokens.weight", "wte.weight", "backbone.embeddings.weight"];

fn position(tensors: &[Tensor], endings: &[&str]) -> Option<usize> {
    let is_it = |tensor: &Tensor| {
        tensor.unwanted.is_none() && endings.iter().any(|end| tensor.name.ends_with(end))
    };
    tensors.iter().position(is_it)
}

/// A pair that is stored as its head is the embedding, whatever becomes of the head.
fn name_embedding(tensors: &mut [Tensor]) -> Option<()> {
    let head = position(tensors, &[HEAD]).filter(|_| position(tensors, &EMBEDDINGS).is_none())?;
    let may_be_embedding = |tensor: &&Tensor| tensor.shape == tensors[head].shape;
    (tensors.iter().filter(may_be_embedding).count() == 1).then_some(())?;
    let name = tensors.iter().find_map(|tensor| {
        let stem = tensor.name.split_once("layers.0.").map(|(stem, _)| (stem, "embed_tokens"));
        Some(match stem.or(tensor.name.split_once("h.0.").map(|(stem, _)| (stem, "wte")))? {
            ("backbone.", _) => EMBEDDINGS[2].to_owned(),
            (stem, module) => format!("{stem}{module}.weight"),
        })
    })?;
    tensors[head].rename(|_| name.clone());
    Some(())
}

/// PEFT may save a resized embedding without the head, whose new rows are then lost.
pub fn check_vocabulary(tensors: &[Tensor]) -> Result<()> {
    let rows = |endings: &[&str]| tensors[position(tensors, endings)?].shape.first();
    match (rows(&EMBEDDINGS), rows(&[HEAD])) {
        (Some(embedding), Some(head)) if embedding != head => Err(mismatch(format!(
            "it leaves {embedding} embeddings and a head of {head} rows; save it with both in `modules_to_save`"
        ))),
        _ => Ok(()),
    }
}

/// Gives the head weights of its own, or takes its parts out of the adapter. Returns whether it was
/// untied.
pub fn settle(checkpoint: &mut Checkpoint, parts: &mut Parts, settings: &Settings) -> bool {
    name_embedding(&mut checkpoint.tensors);
    let [embedding, head] =
        [&EMBEDDINGS[..], &[HEAD]].map(|endings| position(&checkpoint.tensors, endings));
    let (Some(config), Some(embedding)) = (&checkpoint.config, embedding) else { return false };
    let is_stated = |value: bool| config[TIE] == value || config["text_config"][TIE] == value;
    let is_head = |name: &str| name.trim_end_matches(".weight").ends_with("lm_head");
    let has_head = settings.task_type.as_deref() == Some("CAUSAL_LM")
        || parts.factors.keys().chain(parts.whole.keys()).any(|name| is_head(name));
    if !(has_head && (is_stated(true) || (head.is_none() && !is_stated(false)))) {
        return false;
    }
    let names = BaseNames::new(&checkpoint.tensors);
    let is_embedding = |name: &str| names.find(name) == Some(embedding);
    let is_trained = |name: &str| settings.trains_whole(name.trim_end_matches(".weight"));
    let updated = parts.factors.keys().map(|module| format!("{module}.weight"));
    let mut changed = updated.chain(parts.whole.keys().filter(|name| is_trained(name)).cloned());
    let unties = settings.ensure_weight_tying != Some(true)
        && changed.any(|name| is_head(&name) || is_embedding(&name));
    if !unties {
        if head.is_none() {
            parts.factors.retain(|module, _| !is_head(module));
            parts.whole.retain(|name, _| !is_head(name));
        }
        return false;
    }
    if head.is_none() {
        let stored = &checkpoint.tensors[embedding];
        let resized = parts.whole.iter().find(|(name, _)| is_embedding(name) && !is_trained(name));
        let parent =
            if stored.name.starts_with("language_model.model.") { "language_model." } else { "" };
        let shared = resized.map_or(stored, |(_, tensor)| tensor).clone();
        let name = format!("{parent}{HEAD}");
        let head = Tensor { name, stored_name: None, file: stored.file, stored_bytes: 0, ..shared };
        checkpoint.tensors.insert(embedding, head);
    }
    checkpoint
        .tensors
        .iter_mut()
        .filter(|tensor| {
            is_head(&tensor.name) || EMBEDDINGS.iter().any(|end| tensor.name.ends_with(end))
        })
        .for_each(|tensor| tensor.tied_to = None);
    checkpoint.change_config(|config| {
        config[TIE] = false.into();
        if config["text_config"].is_object() {
            config["text_config"][TIE] = false.into();
        }
    });
    true
}

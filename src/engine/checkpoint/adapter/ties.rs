//! What an adapter does to a head that is tied to the embedding.
//!
//! A LoRA or a trained copy of one of the two leaves the other as it was, so the merged model needs
//! both. PEFT's own merge would change the shared weight, and so give another model than was trained.
//! The two are therefore parted before the merge, and tied again if they come out the same.

use serde_json::Value;

use super::diff::differ;
use super::files::Adapter;
use super::parts::Parts;
use super::port::AdapterPort;
use super::settings::AdapterSettings;
use super::tables::{Tables, is_head};
use super::weights::Changes;
use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::checkpoint::config::{TIE, stated_tie};
use crate::engine::tensor::Tensor;

/// Classes with these suffixes have a head over the vocabulary.
const WITH_HEAD: [&str; 5] =
    ["ForCausalLM", "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining", "LMHeadModel"];

#[derive(Clone, Copy)]
pub struct Tie {
    embedding: usize,
    head: usize,
    /// Whether the base's files hold the head too.
    is_stored: bool,
    is_readable: bool,
}

fn has_head(config: &Value, parts: &Parts, settings: &AdapterSettings) -> bool {
    let classes =
        config["architectures"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let modules = parts.factors.keys().map(|module| format!("{module}.weight"));
    let mut names = modules.chain(parts.saved.keys().chain(parts.trained.keys()).cloned());
    classes.chain(settings.base_class()).any(|it| WITH_HEAD.iter().any(|end| it.ends_with(end)))
        || matches!(settings.task_type.as_deref(), Some("CAUSAL_LM" | "SEQ_2_SEQ_LM"))
        || names.any(|name| is_head(&name))
}

impl Tie {
    /// Gives a tied head a tensor of its own, as the last one. `None` if no head is tied.
    pub fn split(
        checkpoint: &mut Checkpoint,
        tables: &mut Tables,
        parts: &Parts,
        adapter: &Adapter,
    ) -> Result<Option<Self>> {
        let Some(config) = &checkpoint.config else { return Ok(None) };
        let stated = stated_tie(config);
        let (embedding, is_readable) = (tables.embedding, adapter.is_readable);
        let stored = &checkpoint.tensors[embedding];
        if let Some(head) = tables.head {
            // transformers ties a stored head only if it equals the embedding.
            let is_tied = match is_readable {
                _ if stated == Some(false) => false,
                true => !differ(stored, &checkpoint.tensors[head], &[])?,
                false => stated == Some(true),
            };
            return Ok(is_tied.then_some(Self { embedding, head, is_stored: true, is_readable }));
        }
        if stated == Some(false) || !has_head(config, parts, &adapter.settings) {
            return Ok(None);
        }
        let is_nested = stored.name.starts_with("language_model.model.");
        let name = format!("{}lm_head.weight", if is_nested { "language_model." } else { "" });
        let head = checkpoint.tensors.len();
        let copy =
            Tensor { name, stored_name: None, stored_bytes: 0, tied_to: None, ..stored.clone() };
        checkpoint.tensors.push(copy);
        tables.head = Some(head);
        tables.all.insert(head);
        Ok(Some(Self { embedding, head, is_stored: false, is_readable }))
    }

    pub fn head(&self) -> usize {
        self.head
    }

    /// Ties the two again, or says in the settings that they are not. Returns whether they are tied.
    pub fn retie(
        self,
        checkpoint: &mut Checkpoint,
        changes: &Changes,
        settings: &AdapterSettings,
        port: AdapterPort,
    ) -> Result<bool> {
        let pair = [self.embedding, self.head];
        let [embedding, head] = pair.map(|position| &checkpoint.tensors[position]);
        let tokens = Vec::from_iter(changes.tokens.iter().copied());
        let is_apart = changes.is_untied
            || (!settings.keeps_tie() && pair.iter().any(|it| changes.unshared.contains(it)))
            || (self.is_readable && differ(embedding, head, &tokens)?);
        if !is_apart {
            checkpoint.tensors.truncate(if self.is_stored { usize::MAX } else { self.head });
            return Ok(true);
        }
        if !self.is_stored {
            check_head_is_plain(checkpoint, port)?;
        }
        pair.into_iter().for_each(|position| checkpoint.tensors[position].tied_to = None);
        checkpoint.tensors.sort_by(|a, b| (a.file, &a.name).cmp(&(b.file, &b.name)));
        checkpoint.change_config(|config| {
            config[TIE] = false.into();
            if config["text_config"].is_object() {
                config["text_config"][TIE] = false.into();
            }
        });
        Ok(false)
    }
}

/// Untying a model unties all that it ties, and it then needs each of those under its own name.
fn check_head_is_plain(checkpoint: &Checkpoint, port: AdapterPort) -> Result<()> {
    let config = checkpoint.config.as_ref().unwrap_or_default();
    let is_within_head = |it: &Tensor| {
        it.name.contains("predictions.")
            || it.name.starts_with("lm_head.dense")
            || it.name.starts_with("vocab_")
    };
    let is_masked = config["architectures"][0].as_str().is_some_and(|it| it.ends_with("MaskedLM"));
    let is_other = config["is_encoder_decoder"] == true
        || is_masked
        || port.has_irregular_ties
        || checkpoint.tensors.iter().any(is_within_head);
    match is_other {
        false => Ok(()),
        true => Err(Fault::UnsupportedAdapter.because(
            "the adapter changes the embedding or the head without the other, and this model ties them in a way \
             that quantd cannot undo; PEFT's own merge would change both. Train it with `ensure_weight_tying`, \
             or set `tie_word_embeddings` to false in the trained model, merge that, and send it",
        )),
    }
}

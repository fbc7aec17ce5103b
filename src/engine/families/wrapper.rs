//! Finds the language model in a checkpoint that may hold vision and audio towers too.

use serde_json::Value;

use super::FAMILIES;
use crate::engine::base::error::Result;
use crate::engine::checkpoint::config::{TIE, text_settings};
use crate::engine::ports::gguf::Towers;
use crate::engine::spec::{CheckpointLayout, Config};
use crate::engine::tensor::Tensor;

/// The language model's tensors may begin with these prefixes. Each is paired with the head's module.
const STEMS: [(&str, &str); 6] = [
    ("model.llm.", "model.llm.unembed"),
    ("model.language_model.", "lm_head"),
    ("language_model.model.", "language_model.lm_head"),
    ("language_model.", "lm_head"),
    ("backbone.", "lm_head"),
    ("model.", "lm_head"),
];

pub struct Wrapper {
    pub model_type: &'static str,
    /// This is transformers' default. The wrapper's setting decides, and not the language model's.
    pub ties_head: bool,
    /// Converts the vision and audio towers for llama.cpp. With `None`, a GGUF result takes only text.
    pub towers: Option<fn(&mut Towers) -> Result<()>>,
}

/// Returns the wrapper, if there is one, and the language model's settings.
pub fn unwrap(file: &Value) -> (Option<&'static Wrapper>, Value) {
    let mut wrappers = FAMILIES
        .iter()
        .flat_map(|family| family.wrappers.iter().map(|wrapper| (wrapper, family.model_type)));
    let Some((wrapper, usual)) =
        wrappers.find(|(wrapper, _)| file["model_type"] == wrapper.model_type)
    else {
        return (None, file.clone());
    };
    // Some releases have both models' settings in one object.
    let mut settings = text_settings(file).clone();
    if settings["model_type"].is_null() || settings["model_type"] == wrapper.model_type {
        settings["model_type"] = usual.into();
    }
    for key in ["bos_token_id", "eos_token_id", "pad_token_id"] {
        if settings[key].is_null() {
            settings[key] = file[key].clone();
        }
    }
    (Some(wrapper), settings)
}

/// Returns an entry of [`STEMS`], or an empty stem for a base model that was saved by itself.
pub fn stem(tensors: &[Tensor]) -> (&'static str, &'static str) {
    let is_used = |start: &str| {
        tensors.iter().any(|tensor| tensor.unwanted.is_none() && tensor.name.starts_with(start))
    };
    let otherwise = || (if is_used("layers.") { "" } else { "model." }, "lm_head");
    STEMS.into_iter().find(|(stem, _)| is_used(stem)).unwrap_or_else(otherwise)
}

pub fn layout(
    wrapper: Option<&Wrapper>,
    file: &Value,
    config: &Config,
    tensors: &[Tensor],
) -> Result<CheckpointLayout> {
    let (stem, head) = stem(tensors);
    let ties_head = match wrapper {
        None => config.flag(config.spelling(&["tie_embedding", TIE]))?,
        // Before version 5, transformers saved the setting with the language model's.
        Some(wrapper) => {
            let stated = file[TIE].as_bool().unwrap_or(wrapper.ties_head);
            stated || file["text_config"][TIE] == true
        }
    };
    Ok(CheckpointLayout {
        stem: stem.into(),
        head: head.into(),
        ties_head,
        is_wrapped: wrapper.is_some(),
    })
}

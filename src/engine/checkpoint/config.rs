//! Settings of `config.json` that a multimodal model may keep in its `text_config`.

use serde_json::Value;

pub const TIE: &str = "tie_word_embeddings";

pub fn text_settings(config: &Value) -> &Value {
    config.get("text_config").filter(|text| text.is_object()).unwrap_or(config)
}

/// Whether the head is tied to the embedding, if either level says. transformers has left the
/// setting out where it was true.
pub fn stated_tie(config: &Value) -> Option<bool> {
    config[TIE].as_bool().max(text_settings(config)[TIE].as_bool())
}

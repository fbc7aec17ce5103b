//! A model's chat template, which makes the text of a conversation.

mod jinja;
pub mod process;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

pub use self::jinja::TODAY;
use super::base::error::{Error, Fault, Result};
use super::base::names::excerpt;
use super::checkpoint::{InputFile, tokenizer};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Template {
    pub jinja: String,
    /// The special tokens by their variables' names, such as `bos_token`.
    pub tokens: BTreeMap<String, String>,
}

/// The arguments of transformers' `apply_chat_template`. Raw JSON keeps the order of its keys, which
/// shows in a prompt.
#[derive(Serialize, Deserialize)]
pub struct Chat {
    pub messages: Box<RawValue>,
    pub tools: Option<Box<RawValue>>,
    pub add_generation_prompt: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enable_thinking: Option<bool>,
}

/// A chat's text, or why the template refuses it.
pub type Rendered = std::result::Result<String, String>;

impl Chat {
    pub fn new(messages: &Value, add_generation_prompt: bool) -> Self {
        Self { add_generation_prompt, ..Self::of_json(messages.to_string()) }
    }

    /// `messages` has to be JSON.
    pub fn of_json(messages: String) -> Self {
        let messages = RawValue::from_string(messages).expect("it is JSON");
        Self { messages, tools: None, add_generation_prompt: false, enable_thinking: None }
    }
}

pub fn unusable(problem: &str) -> Error {
    Fault::UnsupportedTokenizer
        .because(format!("the chat template cannot be used: {}", excerpt(problem)))
}

impl Template {
    /// Reads the folder's default template, if it has one.
    pub fn of(files: &[InputFile]) -> Result<Option<Self>> {
        let settings = tokenizer::settings(files)?;
        let named = |(key, token): (&String, &Value)| {
            let text = tokenizer::token_text(token).filter(|_| key.ends_with("_token"))?;
            Some((key.clone(), text.to_owned()))
        };
        let tokens = settings.as_object().into_iter().flatten().filter_map(named).collect();
        let jinja = tokenizer::chat_templates(files, &settings)?.remove("default");
        Ok(jinja.map(|jinja| Self { jinja, tokens }))
    }

    /// Strips a leading BOS token, for a tokenizer that adds one by itself.
    pub fn without_bos<'t>(&self, text: &'t str) -> &'t str {
        self.tokens.get("bos_token").and_then(|bos| text.strip_prefix(bos)).unwrap_or(text)
    }
}

/// Splits the text at these marks. Returns `None` unless each is there once, and in order.
pub fn around<'t>(mut text: &'t str, marks: &[&str]) -> Option<Vec<&'t str>> {
    let mut parts = Vec::new();
    for mark in marks {
        let (before, after) = text.split_once(mark)?;
        parts.push(before);
        text = after;
    }
    parts.push(text);
    let has_more = |part: &&str| marks.iter().any(|mark| part.contains(mark));
    (!parts.iter().any(has_more)).then_some(parts)
}

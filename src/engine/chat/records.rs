//! A calibration or evaluation text that is a data set: JSON Lines, or a JSON list of such records.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value, json};

use super::{Chat, Template};
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::InputFile;

#[derive(Deserialize)]
struct Record {
    text: Option<String>,
    messages: Option<Box<RawValue>>,
    /// ShareGPT's form.
    conversations: Option<Vec<Turn>>,
    tools: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Turn {
    #[serde(alias = "role")]
    from: String,
    #[serde(alias = "content")]
    value: String,
}

impl Turn {
    fn message(&self) -> Value {
        let role = match self.from.as_str() {
            "human" => "user",
            "gpt" | "bot" | "model" => "assistant",
            other => other,
        };
        json!({"role": role, "content": self.value})
    }
}

impl Record {
    fn chat(&self) -> Option<Chat> {
        let turns = self.conversations.iter().flatten().map(Turn::message).collect();
        let chat = Chat::new(&turns, false);
        let messages =
            self.messages.clone().or(self.conversations.as_ref().map(|_| chat.messages))?;
        let tools = self.tools.clone().filter(|tools| tools.get().starts_with('['));
        Some(Chat { messages, tools, ..chat })
    }
}

/// `None` for a text that does not begin as a record does.
fn parse(text: &str) -> Option<serde_json::Result<Vec<Record>>> {
    let text = text.trim_end();
    let list = text.trim_start().strip_prefix('[');
    let within = list.unwrap_or(text).trim_start().strip_prefix('{')?;
    within.trim_start().starts_with('"').then(|| match list {
        Some(_) => serde_json::from_str(text),
        None => Deserializer::from_str(text).into_iter().collect(),
    })
}

/// What the model is to read of the option `key`. Its chats go through the template among `files`.
pub fn plain_text<'t>(key: &str, text: &'t str, files: &[InputFile]) -> Result<Cow<'t, str>> {
    let Some(records) = parse(text) else {
        let is_record = |line: &&str| {
            let record = line.starts_with('{').then(|| serde_json::from_str::<Record>(line).ok());
            record.flatten().is_some_and(|record| record.text.is_some() || record.chat().is_some())
        };
        if 2 * text.lines().filter(is_record).count() > text.lines().count() {
            return Err(invalid(
                key,
                "most of its lines are JSON records, but not the first; take that out",
            ));
        }
        return Ok(text.into());
    };
    let records = records.map_err(|error| {
        invalid(key, format!("it begins as JSON Lines, but: {}", excerpt(&error.to_string())))
    })?;
    let chats = Vec::from_iter(records.iter().filter_map(Record::chat));
    let template = if chats.is_empty() { None } else { Template::of(files)? };
    let rendered = template.as_ref().map(|template| template.render(&chats)).transpose()?;
    let mut rendered = rendered.into_iter().flatten();
    let mut plain = String::new();
    for (number, record) in (1..).zip(&records) {
        let refuse = |problem: &str| invalid(key, format!("record {number} {problem}"));
        let is_chat = record.messages.is_some() || record.conversations.is_some();
        if !is_chat || (template.is_none() && record.text.is_some()) {
            let lacks = || refuse("has none of `text`, `messages` and `conversations`");
            plain.extend([record.text.as_deref().ok_or_else(lacks)?, "\n\n"]);
        } else if let Some((template, chat)) = template.as_ref().zip(rendered.next()) {
            let refused = |why: String| {
                refuse(&format!("does not suit the chat template: {}", excerpt(&why)))
            };
            let chat = chat.map_err(refused)?;
            plain.push_str(if plain.is_empty() { template.without_bos(&chat) } else { &chat });
        } else {
            return Err(refuse(
                "is a chat, and the model has no chat template; give each record a `text`",
            ));
        }
    }
    Ok(plain.into())
}

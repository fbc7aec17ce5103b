//! What one record says, in any of the forms that data sets for fine-tuning have.

use super::json::{Json, is_key};
use super::turns::{self, Conversation};
use super::{Problem, RecordKind};
use crate::engine::base::names::list;

const CHATS: [&str; 3] = ["messages", "conversation", "chat"];
const SHAREGPT: &str = "conversations";
const INSTRUCTION: &str = "instruction";
const TEXTS: [&str; 5] = ["text", "content", "document", "sentence", "article"];
const PROMPTS: [&str; 6] = ["prompt", "question", "query", "problem", "input", "inputs"];
const ANSWERS: [&str; 8] =
    ["completion", "response", "output", "solution", "answer", "chosen", "target", "targets"];
/// What an instruction or a question is about.
const CONTEXTS: [&str; 2] = ["input", "context"];
const SYSTEMS: [&str; 2] = ["system", "system_prompt"];
const TOOLS: [&str; 2] = ["tools", "functions"];
const HISTORY: &str = "history";

pub struct Record {
    pub kind: RecordKind,
    /// What a model reads if the record is no chat, or the model has no chat template.
    pub text: Option<String>,
    pub chat: Option<Conversation>,
}

/// Whether a record with this key has something for a model to read.
pub fn is_content_column(name: &str) -> bool {
    let keys = [&CHATS[..], &[SHAREGPT, INSTRUCTION, "chosen"], &TEXTS, &PROMPTS];
    keys.concat().iter().any(|key| is_key(name, key))
}

/// Whether a record's value for this key is ever read.
pub fn is_column(name: &str) -> bool {
    let others = [&ANSWERS[..], &CONTEXTS, &SYSTEMS, &TOOLS, &[HISTORY]];
    is_content_column(name) || others.concat().iter().any(|key| is_key(name, key))
}

pub fn is_turn(value: &Json) -> bool {
    value.any(&turns::ROLES).is_some_and(|role| role.text().is_some())
}

/// A table has an empty cell for what a row lacks.
fn filled<'j>(record: &'j Json, keys: &[&'static str]) -> Option<(&'static str, &'j Json)> {
    let is_empty = |it: &Json| it.text() == Some("") || it.list().is_some_and(<[_]>::is_empty);
    keys.iter().find_map(|&key| Some((key, record.get(key).filter(|value| !is_empty(value))?)))
}

fn words((key, value): (&str, &Json)) -> Result<String, Problem> {
    match value {
        Json::Text(text) => Ok(text.clone()),
        Json::Other(number) => Ok(number.to_string()),
        _ => Err(format!("has a `{key}` that is no text; give each record one text, or one chat")),
    }
}

/// The turns that a value lists, if it is such a list.
fn turns_in(value: &Json) -> Option<Vec<Json>> {
    let Json::List(items) = value.unquoted() else { return None };
    items.first().is_some_and(is_turn).then_some(items)
}

impl Record {
    pub fn of(value: &Json) -> Result<Self, Problem> {
        let plain = |kind, text: String| Self { kind, text: Some(text), chat: None };
        match value {
            Json::Text(text) => Ok(plain(RecordKind::String, text.clone())),
            Json::List(turns) if turns.first().is_some_and(is_turn) => {
                let chat = Some(Conversation::new(None, turns, None, false)?);
                Ok(Self { kind: RecordKind::Chat, text: None, chat })
            }
            Json::Object(_) => {
                let text = filled(value, &TEXTS).map(words).transpose();
                match (Self::of_chat(value, matches!(text, Ok(Some(_))))?, text) {
                    (Some(record), Ok(Some(text))) => Ok(Self { text: Some(text), ..record }),
                    (Some(record), _) => Ok(record),
                    (None, Ok(None)) if !value.keys().iter().any(|key| is_content_column(key)) => {
                        Err(format!(
                            "has none of `text`, `messages`, `conversations`, `instruction` and `prompt`, but {}; \
                         rename the one that the model is to read",
                            list(&value.keys())
                        ))
                    }
                    (None, text) => Ok(plain(RecordKind::Text, text?.unwrap_or_default())),
                }
            }
            _ => Err("is neither a text, an object nor a list of turns".into()),
        }
    }

    /// A prompt without an answer gives way to a text.
    fn of_chat(record: &Json, has_text: bool) -> Result<Option<Self>, Problem> {
        let listed = filled(record, &CHATS).or(filled(record, &[SHAREGPT]));
        let (asked, answer) =
            (filled(record, &[INSTRUCTION]).or(filled(record, &PROMPTS)), filled(record, &ANSWERS));
        let (kind, turns, text) = match (listed, asked) {
            (Some((key, value)), _) => {
                let turns = turns_in(value).ok_or_else(|| {
                    format!("has a `{key}` that is no JSON list of turns, each with a `role` and a `content`")
                })?;
                (if key == SHAREGPT { RecordKind::ShareGpt } else { RecordKind::Chat }, turns, None)
            }
            (None, Some(asked)) if answer.is_some() || !has_text => {
                let (turns, text) = exchange(record, asked, answer)?;
                (
                    if asked.0 == INSTRUCTION { RecordKind::Alpaca } else { RecordKind::Prompt },
                    turns,
                    text,
                )
            }
            (None, _) => match answer.and_then(|(_, answer)| turns_in(answer)) {
                Some(turns) => (RecordKind::Chat, turns, None),
                None if has_text => return Ok(None),
                None => {
                    let text = answer.filter(|_| {
                        record.any(&PROMPTS).is_some()
                            || record.get(INSTRUCTION).is_some()
                            || record.get("chosen").is_some()
                    });
                    let plain =
                        |text| Self { kind: RecordKind::Text, text: Some(text), chat: None };
                    return Ok(text.map(words).transpose()?.map(plain));
                }
            },
        };
        let system = filled(record, &SYSTEMS).map(words).transpose()?;
        let tools = filled(record, &TOOLS).map(|(_, tools)| tools);
        let chat = Conversation::new(system, &turns, tools, kind == RecordKind::ShareGpt)?;
        Ok(Some(Self { kind, text, chat: Some(chat) }))
    }
}

/// The turns of a prompt and its answer, and their text unless they are lists of turns themselves.
fn exchange(
    record: &Json,
    asked: (&'static str, &Json),
    answer: Option<(&'static str, &Json)>,
) -> Result<(Vec<Json>, Option<String>), Problem> {
    let turn =
        |role: &str, text: &str| Json::object([("role", role.into()), ("content", text.into())]);
    let (mut turns, mut texts) = (Vec::new(), Some(Vec::new()));
    let mut say = |turns: &mut Vec<Json>, role: &str, text: String| {
        turns.push(turn(role, &text));
        texts.iter_mut().for_each(|texts| texts.push(text.clone()));
    };
    let history = record.get(HISTORY).map_or(Json::NULL, Json::unquoted);
    for earlier in history.list().unwrap_or_default() {
        match earlier.list() {
            Some([asked, answer]) => {
                say(&mut turns, "user", words((HISTORY, asked))?);
                say(&mut turns, "assistant", words((HISTORY, answer))?);
            }
            _ if is_turn(earlier) => turns.push(earlier.clone()),
            _ => return Err(format!("has a `{HISTORY}` that is no list of pairs of texts")),
        }
    }
    let (listed, answered) = (turns_in(asked.1), answer.and_then(|(_, it)| turns_in(it)));
    let has_lists = listed.is_some() || answered.is_some();
    // A chosen answer may be the whole chat, with the prompt in it.
    let repeats_prompt = answered.as_ref().is_some_and(|turns| turns.iter().any(turns::is_users));
    match listed {
        _ if repeats_prompt => {}
        Some(listed) => turns.extend(listed),
        None => {
            let context = CONTEXTS
                .iter()
                .filter(|&&key| key != asked.0)
                .find_map(|&key| filled(record, &[key]));
            let parts =
                [asked].into_iter().chain(context).map(words).collect::<Result<Vec<_>, _>>()?;
            say(&mut turns, "user", parts.join("\n"));
        }
    }
    match (answered, answer) {
        (Some(answered), _) => turns.extend(answered),
        (None, Some(answer)) => say(&mut turns, "assistant", words(answer)?),
        (None, None) => {}
    }
    Ok((turns, texts.filter(|_| !has_lists).map(|texts| texts.join("\n"))))
}

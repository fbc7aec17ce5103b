//! What one record says, in any of the forms that data sets for fine-tuning have.

use super::json::{Json, is_key};
use super::turns::{self, Conversation};
use super::{Problem, RecordKind};
use crate::engine::base::names::list;

const CHATS: [&str; 4] = ["messages", "conversation", "chat", SHAREGPT];
const SHAREGPT: &str = "conversations";
const TEXTS: [&str; 5] = ["text", "content", "document", "sentence", "article"];
const PROMPTS: [&str; 7] = [ALPACA, "prompt", "question", "query", "problem", "input", "inputs"];
const ALPACA: &str = "instruction";
const ANSWERS: [&str; 10] = [
    "completion",
    "response",
    "output",
    "solution",
    "answer",
    CHOSEN,
    "target",
    "targets",
    "answers",
    "generation",
];
const CHOSEN: &str = "chosen";
/// These keys, and those of [`TEXTS`], hold what a prompt is about.
const CONTEXTS: [&str; 5] = ["input", "context", "passage", "choices", "options"];
const SYSTEMS: [&str; 2] = ["system", "system_prompt"];
const TOOLS: [&str; 2] = ["tools", "functions"];
const HISTORY: &str = "history";
const BY_RECORD: &str = r#"pandas writes records with to_json(orient="records")"#;

/// A key of a record, and its value.
type Field<'j> = (&'static str, &'j Json);

pub struct Record {
    pub kind: RecordKind,
    /// A model reads this if the record is no chat, or the model has no chat template.
    pub text: Option<String>,
    pub chat: Option<Conversation>,
    /// Whether it is a prompt whose answer is not there, or not under a known key.
    pub lacks_answer: bool,
}

/// Whether a record with this key has something for a model to read.
pub fn is_content_column(name: &str) -> bool {
    [&CHATS[..], &[CHOSEN], &TEXTS, &PROMPTS]
        .iter()
        .any(|keys| keys.iter().any(|key| is_key(name, key)))
}

/// Whether a record's value for this key is ever read.
pub fn is_column(name: &str) -> bool {
    let others = [&ANSWERS[..], &CONTEXTS, &SYSTEMS, &TOOLS, &[HISTORY]];
    is_content_column(name) || others.iter().any(|keys| keys.iter().any(|key| is_key(name, key)))
}

pub fn is_turn(value: &Json) -> bool {
    value.any(&turns::ROLES).is_some_and(|role| role.text().is_some())
}

/// Skips empty fields, since a table has an empty cell for what a row lacks.
fn first_filled<'j>(record: &'j Json, keys: &[&'static str]) -> Option<Field<'j>> {
    let is_empty = |it: &Json| it.text() == Some("") || it.list().is_some_and(<[_]>::is_empty);
    keys.iter().find_map(|&key| Some((key, record.get(key).filter(|value| !is_empty(value))?)))
}

fn field_text((key, value): Field<'_>) -> Result<String, Problem> {
    let texts = |items: &[Json]| {
        items.iter().map(|item| field_text((key, item))).collect::<Result<Vec<_>, _>>()
    };
    match (key, value) {
        (_, Json::Text(text)) if text.starts_with("[{'") => Err(format!(
            "has a `{key}` that is a list as Python prints it; save the data set as JSON Lines or Parquet"
        )),
        (_, Json::Text(text)) => Ok(text.clone()),
        (_, Json::Other(number)) => Ok(number.to_string()),
        ("choices" | "options", Json::List(items)) => Ok(texts(items)?.join("\n")),
        // SQuAD lists several spellings of its answer.
        ("answers", Json::List(items)) => Ok(texts(items)?.into_iter().next().unwrap_or_default()),
        ("answers" | "choices", _) if let Some(within) = value.get("text") => {
            field_text((key, within))
        }
        _ => Err(format!(
            "has a `{key}` that is no text; each record needs one text or one chat, and {BY_RECORD}"
        )),
    }
}

/// The turns that a value lists, if it is such a list.
fn turns_in(value: &Json) -> Option<Vec<Json>> {
    let Json::List(items) = value.parse_if_text() else { return None };
    items.first().is_some_and(is_turn).then_some(items)
}

fn turn(role: &str, text: &str) -> Json {
    Json::object([("role", role.into()), ("content", text.into())])
}

impl Record {
    fn plain(kind: RecordKind, text: String) -> Self {
        Self { kind, text: Some(text), chat: None, lacks_answer: false }
    }

    /// `record` has the system prompt and the tools, if there are any.
    fn chat(kind: RecordKind, turns: &[Json], record: &Json) -> Result<Self, Problem> {
        let system = first_filled(record, &SYSTEMS).map(field_text).transpose()?;
        let tools = first_filled(record, &TOOLS).map(|(_, tools)| tools);
        let chat = Conversation::new(system, turns, tools, kind != RecordKind::Chat)?;
        Ok(Self { kind, text: None, chat: Some(chat), lacks_answer: false })
    }

    pub fn of(value: &Json) -> Result<Self, Problem> {
        match value {
            Json::Text(text) => Ok(Self::plain(RecordKind::String, text.clone())),
            Json::List(turns) if turns.first().is_some_and(is_turn) => {
                Self::chat(RecordKind::Chat, turns, &Json::NULL)
            }
            Json::Object(_) if value.keys().iter().any(|key| is_content_column(key)) => {
                Self::of_fields(value)
            }
            Json::Object(_) => Err(format!(
                "has none of `text`, `messages`, `conversations`, `instruction` and `prompt`, but {}; \
                 rename the one that the model is to read",
                list(&value.keys())
            )),
            _ => Err(format!("is neither a text, an object nor a list of turns; {BY_RECORD}")),
        }
    }

    fn of_fields(record: &Json) -> Result<Self, Problem> {
        let [text, prompt, answer] =
            [&TEXTS[..], &PROMPTS, &ANSWERS].map(|keys| first_filled(record, keys));
        let chosen = answer.filter(|(_, it)| prompt.is_none() && turns_in(it).is_some());
        if let Some((key, value)) = first_filled(record, &CHATS).or(chosen) {
            let turns = turns_in(value).ok_or_else(|| {
                format!("has a `{key}` that is no JSON list of turns, each with a `role` and a `content`")
            })?;
            let kind = if key == SHAREGPT { RecordKind::ShareGpt } else { RecordKind::Chat };
            let text = text.and_then(|text| field_text(text).ok());
            return Ok(Self { text, ..Self::chat(kind, &turns, record)? });
        }
        match prompt {
            // A prompt without an answer gives way to a text.
            Some(prompt) if answer.is_some() || text.is_none() => {
                Self::exchange(record, prompt, answer)
            }
            _ => {
                let text = text.or(answer).map(field_text).transpose()?;
                Ok(Self::plain(RecordKind::Text, text.unwrap_or_default()))
            }
        }
    }

    /// The prompt and its answer may each be a text or a list of turns.
    fn exchange(
        record: &Json,
        prompt: Field<'_>,
        answer: Option<Field<'_>>,
    ) -> Result<Self, Problem> {
        let mut turns = history(record)?;
        let (listed, answered) =
            (turns_in(prompt.1), answer.and_then(|(_, it)| answering_turns(it, record)));
        let has_lists = listed.is_some() || answered.is_some();
        // Some data sets also have the whole record as one text.
        let repeats = |(_, it): &Field<'_>| {
            it.text().zip(prompt.1.text()).is_some_and(|(all, part)| all.contains(part))
        };
        match listed {
            // A chosen answer may be the whole chat, with the prompt in it.
            _ if answered.iter().flatten().any(turns::is_from_user) => {}
            Some(listed) => turns.extend(listed),
            None => {
                let about = TEXTS.iter().chain(&CONTEXTS).filter(|&&key| key != prompt.0);
                let about = about
                    .filter_map(|&key| first_filled(record, &[key]))
                    .filter(|it| it.0 != "text" || !repeats(it));
                let parts = [prompt].into_iter().chain(about).map(field_text);
                turns.push(turn("user", &parts.collect::<Result<Vec<_>, _>>()?.join("\n")));
            }
        }
        match (answered, answer) {
            (Some(answered), _) => turns.extend(answered),
            (None, Some(answer)) => turns.push(turn("assistant", &field_text(answer)?)),
            (None, None) => {}
        }
        let said =
            || Vec::from_iter(turns.iter().filter_map(|it| it.get("content")?.text())).join("\n");
        let whole = first_filled(record, &["text"]).filter(repeats).map(field_text).transpose()?;
        let kind = if prompt.0 == ALPACA { RecordKind::Alpaca } else { RecordKind::Prompt };
        let (text, lacks_answer) = (whole.or((!has_lists).then(said)), answer.is_none());
        Ok(Self { text, lacks_answer, ..Self::chat(kind, &turns, record)? })
    }
}

/// Returns `None` for a plain text. In a record with tools, the answer may be a list of calls.
fn answering_turns(answer: &Json, record: &Json) -> Option<Vec<Json>> {
    let calls = answer.parse_if_text();
    let is_call = |it: &Json| it.get("name").is_some() && it.get("arguments").is_some();
    let are_calls = first_filled(record, &TOOLS).is_some()
        && calls.list().and_then(<[_]>::first).is_some_and(is_call);
    let calling =
        || vec![Json::object([("role", "assistant".into()), ("tool_calls", calls.clone())])];
    turns_in(answer).or(are_calls.then(calling))
}

/// Reads the earlier turns of an Alpaca record.
fn history(record: &Json) -> Result<Vec<Json>, Problem> {
    let mut turns = Vec::new();
    for earlier in
        record.get(HISTORY).map_or(Json::NULL, Json::parse_if_text).list().unwrap_or_default()
    {
        match earlier.list() {
            Some([prompt, answer]) => {
                turns.push(turn("user", &field_text((HISTORY, prompt))?));
                turns.push(turn("assistant", &field_text((HISTORY, answer))?));
            }
            _ if is_turn(earlier) => turns.push(earlier.clone()),
            _ => return Err(format!("has a `{HISTORY}` that is no list of pairs of texts")),
        }
    }
    Ok(turns)
}

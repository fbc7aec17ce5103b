//! A calibration or evaluation text that is a data set, and the text that a model reads of it.

pub mod formats;
mod json;
mod record;
mod rendering;
mod turns;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::BufRead;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::formats::{Layout, Sink};
pub use self::json::Json;
pub use self::record::{Record, is_column};
use super::base::Warning;
use super::base::error::{Result, invalid};
use super::base::names::{excerpt, named_enum};
use super::chat::Template;
use super::checkpoint::InputFile;

/// What is wrong with a data set, as the end of a sentence.
pub type Problem = String;

named_enum! {
    pub enum DataFormat {
        Json = "json",
        JsonLines = "jsonl",
        Csv = "csv",
        Parquet = "parquet",
    }
}

named_enum! {
    /// `prompt` is a prompt with its completion, or with none.
    pub enum RecordKind {
        String = "string",
        Text = "text",
        Chat = "chat",
        ShareGpt = "sharegpt",
        Alpaca = "alpaca",
        Prompt = "prompt",
    }
}

/// What a text was read as, if it was a data set.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DataSetUsed {
    pub format: DataFormat,
    pub kinds: Vec<RecordKind>,
    pub records: u64,
    /// Present if the data set was too large to be kept whole: how many of its records were.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_records: Option<u64>,
}

/// The first line of the JSON Lines that stand for a larger data set, or for one in Parquet.
#[derive(Serialize, Deserialize)]
#[serde(tag = "quantd", rename = "excerpt")]
pub struct Excerpt {
    pub format: DataFormat,
    pub records: u64,
}

impl Excerpt {
    pub fn line(&self) -> String {
        serde_json::to_string(self).expect("it is a name and a number")
    }
}

pub struct Read<'t> {
    pub text: Cow<'t, str>,
    pub used: Option<DataSetUsed>,
    /// Says what the text lacks of the records.
    pub warning: Option<Warning>,
}

impl DataSetUsed {
    pub fn describe(&self) -> String {
        let kinds = Vec::from_iter(self.kinds.iter().map(RecordKind::to_string)).join(" and ");
        let kept = self.kept_records.map_or(String::new(), |kept| format!("{kept} of "));
        format!("{kept}{} {kinds} records in {}", self.records, self.format)
    }
}

/// Passes the records of a text to `sink`. `None` for prose, which is left unread.
pub fn for_each_record(
    layout: Layout,
    text: impl BufRead,
    sink: &mut Sink<'_>,
) -> Result<Option<DataFormat>, Problem> {
    match layout {
        Layout::Prose => Ok(None),
        Layout::Json => formats::read_json(text, sink).map(Some),
        Layout::Csv { delimiter, start } => {
            formats::read_csv(text, delimiter, start, sink).map(|()| Some(DataFormat::Csv))
        }
    }
}

fn parse(text: &str) -> Result<Option<(Vec<Record>, DataSetUsed)>, Problem> {
    let first_line = text.split_once('\n').filter(|_| text.starts_with(r#"{"quantd":"excerpt""#));
    let excerpt = first_line
        .and_then(|(line, rest)| Some((serde_json::from_str::<Excerpt>(line).ok()?, rest)));
    let (layout, text) = match &excerpt {
        Some((_, rest)) => (Layout::Json, *rest),
        None => (formats::layout(text)?, text),
    };
    let mut records = Vec::new();
    let format = for_each_record(layout, text.as_bytes(), &mut |value| {
        let record = value().and_then(|value| Record::of(&value));
        records.push(record.map_err(|problem| format!("record {} {problem}", records.len() + 1))?);
        Ok(())
    })?;
    let Some(format) = format else { return Ok(None) };
    let count = records.len() as u64;
    let Excerpt { format, records: all } =
        excerpt.map_or(Excerpt { format, records: count }, |it| it.0);
    let kinds = BTreeSet::from_iter(records.iter().map(|record| record.kind)).into_iter().collect();
    Ok(Some((
        records,
        DataSetUsed { format, kinds, records: all, kept_records: (count < all).then_some(count) },
    )))
}

/// What the model is to read of the option `key`. Its chats go through the template among `files`.
pub fn read<'t>(key: &str, text: &'t str, files: &[InputFile]) -> Result<Read<'t>> {
    let Some((records, used)) = parse(text).map_err(|problem| invalid(key, problem))? else {
        return Ok(Read { text: text.into(), used: None, warning: None });
    };
    let chats = Vec::from_iter(records.iter().filter_map(|record| record.chat.as_ref()));
    let template = if chats.is_empty() { None } else { Template::of(files)? };
    let rendered = template.as_ref().map(|template| rendering::render(template, &chats));
    let (rendered, mut left_out) = rendered.transpose()?.unwrap_or_default();
    let (mut rendered, mut plain) = (rendered.into_iter(), String::new());
    for (number, record) in (1..).zip(&records) {
        let which = match used.kept_records {
            Some(_) => "a record".to_owned(),
            None => format!("record {number}"),
        };
        let refuse = |problem: &str| invalid(key, format!("{which} {problem}"));
        match (record.chat.as_ref().zip(template.as_ref()), &record.text) {
            (Some((conversation, template)), _) => {
                let chat = rendered.next().unwrap_or(Ok(String::new())).map_err(|why| {
                    refuse(&format!("does not suit the chat template: {}", excerpt(&why)))
                })?;
                plain.push_str(if plain.is_empty() { template.without_bos(&chat) } else { &chat });
                *left_out.entry("parts that are no text".into()).or_default() +=
                    conversation.parts_without_text;
            }
            (None, Some(text)) => plain.extend([text, "\n\n"]),
            (None, None) => {
                return Err(refuse(
                    "is a chat, and the model has no chat template; give each record a `text`",
                ));
            }
        }
    }
    left_out.retain(|_, count| *count > 0);
    let lacks = Vec::from_iter(
        left_out.iter().take(8).map(|(what, count)| format!("{}: {count}", excerpt(what))),
    );
    let warning = (!lacks.is_empty()).then(|| {
        let message = format!(
            "the model does not read all of `{key}`, since its chat template has no place for these ({})",
            lacks.join(", ")
        );
        Warning::new("turns_left_out", message, Vec::new())
    });
    Ok(Read { text: plain.into(), used: Some(used), warning })
}

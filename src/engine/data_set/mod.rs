//! A calibration or evaluation text that is a data set, and the text that a model reads of it.

mod json;
mod layout;
mod record;
mod rendering;
mod table;
mod turns;
mod values;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::BufRead;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::json::Json;
pub use self::layout::{HEAD_BYTES, TextFormat};
pub use self::record::{Record, is_column};
use super::base::Warning;
use super::base::error::{Result, invalid};
use super::base::names::{excerpt, named_enum};
use super::checkpoint::InputFile;

/// A problem is worded as the end of a sentence about the data set.
pub type Problem = String;
/// A sink takes each record in turn. A record is parsed only if the sink asks for it.
pub type Sink<'a> = dyn FnMut(&dyn Fn() -> Result<Json, Problem>) -> Result<(), Problem> + 'a;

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
    pub kept: u64,
}

impl Excerpt {
    pub fn line(&self) -> String {
        serde_json::to_string(self).expect("it is a name and two numbers")
    }
}

pub struct Read<'t> {
    pub text: Cow<'t, str>,
    pub used: Option<DataSetUsed>,
    /// The warnings say which parts of the records the text lacks.
    pub warnings: Vec<Warning>,
}

impl DataSetUsed {
    pub fn describe(&self) -> String {
        let kinds = Vec::from_iter(self.kinds.iter().map(RecordKind::to_string)).join(" and ");
        let kept = self.kept_records.map_or(String::new(), |kept| format!("{kept} of "));
        format!("{kept}{} {kinds} records in {}", self.records, self.format)
    }
}

/// Passes the records of a text to `sink`. Returns `None` for prose, which is left unread.
pub fn for_each_record(
    layout: TextFormat,
    text: impl BufRead,
    sink: &mut Sink<'_>,
) -> Result<Option<DataFormat>, Problem> {
    match layout {
        TextFormat::Prose { .. } => Ok(None),
        TextFormat::Json { may_wrap } => values::read(text, may_wrap, sink).map(Some),
        TextFormat::Csv(dialect) => {
            table::read(text, dialect, sink).map(|()| Some(DataFormat::Csv))
        }
    }
}

enum Parsed {
    Prose { is_like_table: bool },
    Records(Vec<Record>, DataSetUsed),
}

fn parse(text: &str) -> Result<Parsed, Problem> {
    let first_line = text.split_once('\n').filter(|_| text.starts_with(r#"{"quantd":"excerpt""#));
    let excerpt = first_line
        .and_then(|(line, rest)| Some((serde_json::from_str::<Excerpt>(line).ok()?, rest)));
    let (layout, text) = match &excerpt {
        Some((_, rest)) => (TextFormat::Json { may_wrap: false }, *rest),
        None => (TextFormat::of(text)?, text),
    };
    let mut records = Vec::new();
    let format = for_each_record(layout, text.as_bytes(), &mut |value| {
        let record = value().and_then(|value| Record::of(&value));
        records.push(record.map_err(|problem| format!("record {} {problem}", records.len() + 1))?);
        Ok(())
    })?;
    let Some(format) = format else {
        let is_like_table = matches!(layout, TextFormat::Prose { is_like_table: true });
        return Ok(Parsed::Prose { is_like_table });
    };
    let count = records.len() as u64;
    let whole = Excerpt { format, records: count, kept: count };
    let Excerpt { format, records: all, kept } = excerpt.map_or(whole, |it| it.0);
    let kinds = BTreeSet::from_iter(records.iter().map(|record| record.kind)).into_iter().collect();
    let kept_records = (kept < all).then_some(kept);
    Ok(Parsed::Records(records, DataSetUsed { format, kinds, records: all, kept_records }))
}

/// Returns the text that the model reads for the option `key`. Chats go through the template in `files`.
pub fn read<'t>(key: &str, text: &'t str, files: &[InputFile]) -> Result<Read<'t>> {
    let warn = |code, message: String| Warning::new(code, format!("`{key}`: {message}"));
    let (records, used) = match parse(text).map_err(|problem| invalid(key, problem))? {
        Parsed::Records(records, used) => (records, used),
        Parsed::Prose { is_like_table } => {
            let message = "it is read as prose; if it is a table, give it a header that calls one column `text`";
            let warnings =
                Vec::from_iter(is_like_table.then(|| warn("read_as_prose", message.into())));
            return Ok(Read { text: text.into(), used: None, warnings });
        }
    };
    let (plain, left_out) = rendering::text_of(&records, files)?.map_err(|(number, problem)| {
        let which = used.kept_records.map_or(format!("record {number}"), |_| "a record".into());
        invalid(key, format!("{which} {problem}"))
    })?;
    let mut warnings = Vec::new();
    if !left_out.is_empty() {
        let counts =
            left_out.iter().take(8).map(|(what, count)| format!("{}: {count}", excerpt(what)));
        let counts = Vec::from_iter(counts).join(", ");
        let message = format!(
            "the model does not read all of it, since its chat template has no place for these ({counts})"
        );
        warnings.push(warn("turns_left_out", message));
    }
    let unanswered = records.iter().filter(|record| record.lacks_answer).count();
    if 2 * unanswered > records.len() {
        let message = format!(
            "{unanswered} records have a prompt and no answer; if they have one under another name, call it `completion`"
        );
        warnings.push(warn("prompts_without_answers", message));
    }
    Ok(Read { text: plain.into(), used: Some(used), warnings })
}

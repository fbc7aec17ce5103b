//! Tells a data set's format from its beginning, and parts it into records.

use std::fmt;
use std::io::{BufRead, Read};

use serde::de::{
    DeserializeSeed, Deserializer, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::value::RawValue;

use super::json::{Json, is_key};
use super::{DataFormat, Problem, record};
use crate::engine::base::names::{excerpt, list};

/// Enough of a text's beginning to tell its format.
pub const HEAD_BYTES: usize = 64 << 10;
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many lines of a title are looked past, and how many rows make a table without a known column.
const FEW_LINES: usize = 5;
/// Where one JSON object has a data set's records.
const WRAPPERS: [&str; 7] = ["data", "examples", "instances", "items", "records", "rows", "train"];

const NOT_FIRST: &str =
    "most of its lines are JSON, but not the first; take out what comes before the records";

/// Takes each record in turn. One is parsed only when it is asked for.
pub type Sink<'a> = dyn FnMut(&dyn Fn() -> Result<Json, Problem>) -> Result<(), Problem> + 'a;

#[derive(Clone, Copy)]
pub enum Layout {
    Prose,
    Json,
    /// Its header comes after so many bytes.
    Csv {
        delimiter: u8,
        start: usize,
    },
}

/// The whole lines at the beginning of a text. It may be longer than what is given of it.
fn head(text: &str) -> &str {
    let start = &text[..text.floor_char_boundary(HEAD_BYTES - 4)];
    let whole_lines = start.rsplit_once('\n').filter(|_| start.len() < text.len());
    whole_lines.map_or(start, |(lines, _)| lines)
}

fn begins_as_json(text: &str) -> bool {
    let mut marks = text.chars().filter(|c| !c.is_whitespace()).skip_while(|&c| c == '[');
    match (text.trim_start().starts_with('['), marks.next(), marks.next()) {
        (_, Some('{'), Some('"')) | (true, Some('"'), _) => true,
        _ => {
            let mut lines = text.lines().filter(|line| !line.trim().is_empty()).peekable();
            let is_record = |line: &str| {
                line.trim_start().starts_with(['"', '{'])
                    && serde_json::from_str::<Json>(line).is_ok()
            };
            lines.peek().is_some() && lines.all(is_record)
        }
    }
}

/// Whether it begins with a list of records that makes up nearly all of it, or is cut short.
fn is_mostly_json(text: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    text.trim_start().starts_with(['[', '{'])
        && begins_as_json(text)
        && match values.next() {
            Some(Ok(_)) => 10 * values.byte_offset() > 9 * text.len(),
            cut => cut.is_some_and(|it| it.is_err_and(|error| error.is_eof())),
        }
}

fn reader<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

/// The rows that are not blank. The last one may be cut short.
fn rows(text: &str, delimiter: u8) -> Vec<csv::StringRecord> {
    let rows = reader(text.as_bytes(), delimiter).into_records().map_while(Result::ok);
    rows.filter(|row| !is_blank(row)).collect()
}

fn is_blank(row: &csv::StringRecord) -> bool {
    row.iter().all(|cell| cell.trim().is_empty())
}

/// Whether the rows are as wide as the first, which prose with commas in it is not.
fn are_even(rows: &[csv::StringRecord]) -> bool {
    rows.len() > 1 && rows[..rows.len() - 1].iter().all(|row| row.len() == rows[0].len())
}

/// In prose, a space follows a comma.
fn is_tight(row: &csv::StringRecord) -> bool {
    row.len() > 1 && !row.iter().skip(1).any(|cell| cell.starts_with(' '))
}

fn is_header(rows: &[csv::StringRecord]) -> bool {
    let Some(first) = rows.first() else { return false };
    first.iter().any(record::is_content_column)
        && first.iter().all(|cell| cell.len() <= 64)
        && (is_tight(first) || are_even(rows))
}

pub fn layout(text: &str) -> Result<Layout, Problem> {
    let text = head(text);
    let mut starts = vec![0];
    starts.extend(text.match_indices('\n').map(|(end, _)| end + 1).take(FEW_LINES));
    for (skipped, start) in starts.into_iter().enumerate() {
        let tables = DELIMITERS.map(|delimiter| (delimiter, rows(&text[start..], delimiter)));
        let with_header = tables.into_iter().rev().filter(|(_, rows)| is_header(rows));
        match with_header.max_by_key(|(_, rows)| (rows[0].len(), is_tight(&rows[0]))) {
            // A word on a line of its own may be a heading, unless the commas after it are in quotes.
            Some((delimiter, rows))
                if rows[0].len() == 1
                    && (skipped > 0 || (delimiter != b',' && &rows[0][0] != "text")) => {}
            Some((_, rows)) if skipped > 0 && !are_even(&rows) => {}
            Some((delimiter, _)) if !text.trim_start().starts_with(['{', '[']) => {
                return Ok(Layout::Csv { delimiter, start });
            }
            _ if skipped == 0 && begins_as_json(text) => return Ok(Layout::Json),
            _ if skipped > 0 && is_mostly_json(&text[start..]) => return Err(NOT_FIRST.into()),
            _ => {}
        }
    }
    let is_record =
        |line: &&str| line.starts_with('{') && serde_json::from_str::<Json>(line).is_ok();
    if 2 * text.lines().filter(is_record).count() > text.lines().count() {
        return Err(NOT_FIRST.into());
    }
    let is_table = |rows: &Vec<_>| rows.len() >= FEW_LINES && are_even(rows) && is_tight(&rows[0]);
    match DELIMITERS[..3].iter().map(|&delimiter| rows(text, delimiter)).find(is_table) {
        None => Ok(Layout::Prose),
        Some(rows) => Err(format!(
            "it is a table whose first row is {}, and quantd cannot tell which column the model is to read; \
             give it a header that calls that one `text`",
            list(&Vec::from_iter(&rows[0]))
        )),
    }
}

pub fn read_csv(
    mut text: impl BufRead,
    delimiter: u8,
    start: usize,
    sink: &mut Sink<'_>,
) -> Result<(), Problem> {
    let unreadable = |error: &dyn fmt::Display| format!("it begins as CSV, but: {error}");
    std::io::copy(&mut text.by_ref().take(start as u64), &mut std::io::sink())
        .map_err(|error| unreadable(&error))?;
    let rows = reader(text, delimiter).into_records();
    let mut rows = rows.filter(|row| !row.as_ref().is_ok_and(is_blank));
    let header = rows.next().transpose().map_err(|error| unreadable(&error))?.unwrap_or_default();
    let columns = Vec::from_iter(header.iter().enumerate().filter(|(_, it)| record::is_column(it)));
    let is_twice = |(at, name): &&(usize, &str)| {
        columns.iter().any(|it| it.0 < *at && is_key(it.1, name.trim()))
    };
    if let Some((_, name)) = columns.iter().find(is_twice) {
        return Err(format!("it has two columns called `{}`; keep one", excerpt(name)));
    }
    let is_header_again = |row: &csv::StringRecord| *row == header;
    for row in rows.filter(|row| !row.as_ref().is_ok_and(is_header_again)) {
        let row = row.map_err(|error| unreadable(&error))?;
        let filled = row.len() - row.iter().rev().take_while(|cell| cell.is_empty()).count();
        if filled > header.len() || columns.iter().any(|&(at, _)| at >= row.len() && filled > 0) {
            return Err(format!(
                "line {} of the table has {} cells, and its header {}; put a cell in quotes if it has the delimiter in it",
                row.position().map_or(0, csv::Position::line),
                row.len(),
                header.len()
            ));
        }
        let cell = |&(at, name): &(usize, &str)| {
            (name.to_owned(), Json::Text(row[at].replace("\r\n", "\n")))
        };
        sink(&|| Ok(Json::Object(columns.iter().map(cell).collect())))?;
    }
    Ok(())
}

/// One value at the top of a JSON text. Returns whether that was a list of records.
struct Top<'s, 'a>(&'s mut Sink<'a>);

fn parsed(raw: &RawValue) -> Result<Json, Problem> {
    serde_json::from_str(raw.get()).map_err(|error| error.to_string())
}

impl<'de> DeserializeSeed<'de> for Top<'_, '_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl Top<'_, '_> {
    fn one<E: serde::de::Error>(self, record: &Json) -> Result<bool, E> {
        (self.0)(&|| Ok(record.clone())).map(|()| false).map_err(E::custom)
    }
}

impl<'de> Visitor<'de> for Top<'_, '_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a record, or a list of them")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<bool, E> {
        self.one(&text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<bool, A::Error> {
        let Some(first) = items.next_element::<Json>()? else { return Ok(true) };
        if record::is_turn(&first) {
            let rest = std::iter::from_fn(|| items.next_element().transpose());
            return self
                .one(&Json::List([Ok(first)].into_iter().chain(rest).collect::<Result<_, _>>()?));
        }
        (self.0)(&|| Ok(first.clone())).map_err(A::Error::custom)?;
        while let Some(raw) = items.next_element::<Box<RawValue>>()? {
            (self.0)(&|| parsed(&raw)).map_err(A::Error::custom)?;
        }
        Ok(true)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<bool, A::Error> {
        let (mut record, mut has_wrapped) = (Vec::<(String, Box<RawValue>)>::new(), false);
        while let Some((key, value)) = entries.next_entry::<String, Box<RawValue>>()? {
            let is_wrapper = WRAPPERS.contains(&key.as_str()) && value.get().starts_with('[');
            if is_wrapper && !record.iter().any(|(key, _)| record::is_content_column(key)) {
                Top(self.0).deserialize(&*value).map_err(A::Error::custom)?;
                has_wrapped = true;
            } else {
                record.push((key, value));
            }
        }
        let entry = |(key, value): &(String, Box<RawValue>)| Ok((key.clone(), parsed(value)?));
        if !has_wrapped {
            (self.0)(&|| record.iter().map(entry).collect::<Result<_, _>>().map(Json::Object))
                .map_err(A::Error::custom)?;
        }
        Ok(has_wrapped)
    }
}

/// Reads values that follow one another, each a record or a list of them.
pub fn read_json(mut text: impl BufRead, sink: &mut Sink<'_>) -> Result<DataFormat, Problem> {
    // A record's own problem has its number, and needs no position.
    let mut refusal = None;
    let mut watched = |record: &dyn Fn() -> Result<Json, Problem>| {
        sink(record).inspect_err(|problem| refusal = Some(problem.clone()))
    };
    let (mut json, mut format) =
        (serde_json::Deserializer::from_reader(&mut text), DataFormat::JsonLines);
    while json.end().is_err() {
        match Top(&mut watched).deserialize(&mut json) {
            Ok(is_list) => format = if is_list { DataFormat::Json } else { format },
            Err(error) => {
                let problem = || format!("it begins as JSON, but: {}", excerpt(&error.to_string()));
                return Err(refusal.unwrap_or_else(problem));
            }
        }
    }
    Ok(format)
}

//! Tells a text's format from its beginning.

use csv::StringRecord;
use serde::de::IgnoredAny;

use super::json::Json;
use super::table::{Dialect, is_blank};
use super::{Problem, record};
use crate::engine::base::names::list;

/// This much of a text's beginning tells its format.
pub const HEAD_BYTES: usize = 64 << 10;
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// A title may have this many lines, and a table without a known column needs this many rows.
const FEW_LINES: usize = 5;
const NOT_FIRST: &str =
    "most of its lines are JSON, but not the first; take out what comes before the records";

#[derive(Clone, Copy)]
pub enum TextFormat {
    /// A log looks like a table without a header, and so may a data set.
    Prose {
        is_like_table: bool,
    },
    /// One object by itself may wrap the records.
    Json {
        may_wrap: bool,
    },
    Csv(Dialect),
}

/// The whole lines at the beginning of a text, and whether there is more.
fn head(text: &str) -> (&str, bool) {
    let start = &text[..text.floor_char_boundary(HEAD_BYTES - 4)];
    let is_cut = start.len() < text.len();
    (start.rsplit_once('\n').filter(|_| is_cut).map_or(start, |(lines, _)| lines), is_cut)
}

/// The first JSON value and the text after it, or `None` if the text ends within that value.
fn first_value(text: &str) -> Result<Option<(Json, &str)>, serde_json::Error> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    match values.next().transpose() {
        Err(error) if error.is_eof() => Ok(None),
        value => Ok(value?.map(|value| (value, text[values.byte_offset()..].trim_start()))),
    }
}

fn begins_as_json(text: &str, is_cut: bool) -> bool {
    let mut marks = text.chars().filter(|c| !c.is_whitespace()).skip_while(|&c| c == '[');
    let is_record = |line: &str| {
        line.trim_start().starts_with(['"', '{'])
            && serde_json::from_str::<IgnoredAny>(line).is_ok()
    };
    match (text.trim_start().starts_with('['), marks.next(), marks.next(), first_value(text)) {
        (_, Some('{'), Some('"'), _) => true,
        // A link in Markdown may begin so too.
        (true, Some('"'), _, Ok(Some((_, rest)))) => rest.is_empty() || rest.starts_with('['),
        (true, Some('"'), _, first) => first.is_ok() || text.trim_end().ends_with(']'),
        (false, Some('"'), _, Ok(None)) => is_cut,
        (false, Some('"'), ..) => text.lines().filter(|it| !it.trim().is_empty()).all(is_record),
        _ => false,
    }
}

/// Whether it begins with a list of records that makes up nearly all of it.
fn is_mostly_json(text: &str, is_cut: bool) -> bool {
    let is_most = |first: Option<(Json, &str)>| first.is_none_or(|it| 10 * it.1.len() < text.len());
    text.trim_start().starts_with(['[', '{'])
        && begins_as_json(text, is_cut)
        && first_value(text).is_ok_and(is_most)
}

fn may_wrap(text: &str) -> bool {
    let is_record = |value: &Json| value.keys().iter().any(|key| record::is_content_column(key));
    match first_value(text) {
        Ok(Some((value, rest))) => rest.is_empty() && !is_record(&value),
        _ => true,
    }
}

/// The rows that are not blank. The last one may be cut short.
fn rows(text: &str, dialect: Dialect) -> Vec<StringRecord> {
    let rows = dialect.reader(&text.as_bytes()[dialect.start..]).into_records();
    rows.map_while(Result::ok).filter(|row| !is_blank(row)).collect()
}

/// Whether the rows are as wide as the first, which prose with commas in it is not.
fn have_equal_widths(rows: &[StringRecord]) -> bool {
    rows.len() > 1 && rows[..rows.len() - 1].iter().all(|row| row.len() == rows[0].len())
}

/// In prose, a space follows a comma.
fn has_no_space_after_delimiters(row: &StringRecord) -> bool {
    row.len() > 1 && !row.iter().skip(1).any(|cell| cell.starts_with(' '))
}

fn is_header(rows: &[StringRecord]) -> bool {
    let Some((first, others)) = rows.split_first() else { return false };
    let Some(column) = first.iter().position(record::is_content_column) else { return false };
    // A transcript has `Question` before each question.
    let is_label = others.iter().any(|row| row != first && row.get(column) == first.get(column));
    let is_markdown =
        others.first().is_some_and(|row| row.as_slice().chars().all(|c| "-: ".contains(c)));
    first.iter().all(|cell| cell.len() <= 64)
        && (has_no_space_after_delimiters(first) || have_equal_widths(rows))
        && !is_label
        && !is_markdown
}

/// The table whose header is the line at `start`, if that has a column which a model is to read.
fn table_at(text: &str, start: usize) -> Option<Dialect> {
    let tables = DELIMITERS.map(|delimiter| {
        let dialect = Dialect { delimiter, has_quotes: true, start };
        (dialect, rows(text, dialect))
    });
    let with_header = tables.into_iter().rev().filter(|(_, rows)| is_header(rows));
    let (dialect, found) =
        with_header.max_by_key(|(_, it)| (it[0].len(), has_no_space_after_delimiters(&it[0])))?;
    // A word on a line of its own may be a heading, unless the commas after it are in quotes.
    let is_heading =
        found[0].len() == 1 && (start > 0 || (dialect.delimiter != b',' && &found[0][0] != "text"));
    if is_heading || (start > 0 && !have_equal_widths(&found)) {
        return None;
    }
    // Many tables with tabs have no quoting, and a quotation mark there would swallow rows.
    let plain = Dialect { has_quotes: false, ..dialect };
    let lines = rows(text, plain);
    let is_plain =
        dialect.delimiter == b'\t' && lines.len() > found.len() && have_equal_widths(&lines);
    Some(if is_plain { plain } else { dialect })
}

/// Refuses a table that has a header, since quantd knows none of its columns.
fn prose(text: &str) -> Result<TextFormat, Problem> {
    let filled = |row: &StringRecord| row.iter().filter(|cell| !cell.trim().is_empty()).count();
    let is_table = |rows: &Vec<_>| {
        rows.len() >= FEW_LINES
            && have_equal_widths(rows)
            && has_no_space_after_delimiters(&rows[0])
            && filled(&rows[0]) > 1
    };
    let read = |&delimiter: &u8| rows(text, Dialect { delimiter, has_quotes: true, start: 0 });
    let table = DELIMITERS[..3].iter().map(read).find(is_table);
    let is_name = |cell: &str| {
        cell.split(' ').count() <= 3
            && !cell.starts_with(|c: char| c.is_ascii_digit())
            && cell.chars().all(|c| c.is_ascii_alphanumeric() || " _-".contains(c))
    };
    match table {
        Some(rows) if rows[0].iter().all(is_name) => Err(format!(
            "it is a table with the columns {}, and quantd cannot tell which the model is to read; \
             give it a header that calls that one `text`",
            list(&Vec::from_iter(&rows[0]))
        )),
        table => Ok(TextFormat::Prose { is_like_table: table.is_some() }),
    }
}

impl TextFormat {
    /// `text` may be only the beginning, if that has at least [`HEAD_BYTES`].
    pub fn of(text: &str) -> Result<Self, Problem> {
        let (text, is_cut) = head(text);
        let has_bracket = text.trim_start().starts_with(['{', '[']);
        if let Some(dialect) = table_at(text, 0).filter(|_| !has_bracket) {
            return Ok(Self::Csv(dialect));
        }
        if begins_as_json(text, is_cut) {
            return Ok(Self::Json { may_wrap: may_wrap(text) });
        }
        for (end, _) in text.match_indices('\n').take(FEW_LINES) {
            if let Some(dialect) = table_at(text, end + 1) {
                return Ok(Self::Csv(dialect));
            }
            if is_mostly_json(&text[end + 1..], is_cut) {
                return Err(NOT_FIRST.into());
            }
        }
        let is_record =
            |line: &&str| line.starts_with('{') && serde_json::from_str::<IgnoredAny>(line).is_ok();
        match 2 * text.lines().filter(is_record).count() > text.lines().count() {
            true => Err(NOT_FIRST.into()),
            false => prose(text),
        }
    }
}

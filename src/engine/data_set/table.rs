//! The rows of a CSV file as records.

use std::io::{self, Read};

use csv::StringRecord;

use super::json::{Json, is_key};
use super::{Problem, Sink, record};
use crate::engine::base::names::excerpt;
use crate::engine::base::text::normalize_crlf;

/// This line is put after the text. If it comes back within a cell, a quotation never ended.
const END: &str = "\u{1}";

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub has_quotes: bool,
    /// The header starts at this byte.
    pub start: usize,
}

impl Dialect {
    pub fn reader<R: Read>(self, text: R) -> csv::Reader<R> {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(self.delimiter).quoting(self.has_quotes);
        builder.has_headers(false).flexible(true).from_reader(text)
    }
}

pub fn is_blank(row: &StringRecord) -> bool {
    row.iter().all(|cell| cell.trim().is_empty())
}

fn unreadable(error: impl ToString) -> Problem {
    format!("it begins as CSV, but: {}", error.to_string())
}

pub fn read(mut text: impl Read, dialect: Dialect, sink: &mut Sink<'_>) -> Result<(), Problem> {
    io::copy(&mut text.by_ref().take(dialect.start as u64), &mut io::sink()).map_err(unreadable)?;
    let rows = dialect.reader(text.chain(&b"\n"[..]).chain(END.as_bytes())).into_records();
    let mut rows =
        rows.filter(|row| !row.as_ref().is_ok_and(|it| is_blank(it) || it.as_slice() == END));
    let header = rows.next().transpose().map_err(unreadable)?.unwrap_or_default();
    let columns = Vec::from_iter(header.iter().enumerate().filter(|(_, it)| record::is_column(it)));
    let is_twice = |(at, name): &&(usize, &str)| {
        columns.iter().any(|it| it.0 < *at && is_key(it.1, name.trim()))
    };
    if let Some((_, name)) = columns.iter().find(is_twice) {
        return Err(format!("it has two columns called `{}`; keep one", excerpt(name)));
    }
    // Files that were joined have their header several times.
    for row in rows.filter(|row| !row.as_ref().is_ok_and(|row| *row == header)) {
        let row = row.map_err(unreadable)?;
        let line = row.position().map_or(0, csv::Position::line);
        let filled = row.len() - row.iter().rev().take_while(|cell| cell.is_empty()).count();
        if row.as_slice().ends_with(END) {
            return Err(format!(
                "line {line} of the table opens a quotation that never ends; is the file cut short?"
            ));
        }
        if filled > header.len() || columns.iter().any(|&(at, _)| at >= row.len()) {
            return Err(format!(
                "line {line} of the table has {} cells, and its header {}; put a cell in quotes if it has the delimiter in it",
                row.len(),
                header.len()
            ));
        }
        let cell =
            |&(at, name): &(usize, &str)| (name.to_owned(), Json::Text(normalize_crlf(&row[at])));
        sink(&|| Ok(Json::Object(columns.iter().map(cell).collect())))?;
    }
    Ok(())
}

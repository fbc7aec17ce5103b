//! Keeps as many of a file's records, or of its passages, as an option has room for.

use std::collections::{BTreeSet, BinaryHeap};

use super::Purpose;
use crate::engine::data_set::{self, DataFormat, Excerpt, Json, Problem, Record, RecordKind};
use crate::engine::options::MIN_TEXT_BYTES;

/// A longer text, such as a book, is kept in passages.
const PASSAGE_BYTES: usize = 32 << 10;
/// This much is left for the first line.
const HEADER_BYTES: usize = 128;

/// Returns the bytes that a text takes as a string in JSON.
pub fn cost(text: &str) -> usize {
    serde_json::to_string(text).map_or(usize::MAX, |spelled| spelled.len())
}

/// A place is the number of a record, and that of a passage within it.
type Place = (u64, u64);

pub struct Sample {
    purpose: Purpose,
    /// Each piece comes after its rank. The pieces with the lowest ranks stay.
    kept: BinaryHeap<(u64, Place, String)>,
    bytes: usize,
    /// No piece of this rank or a higher one can stay.
    cutoff: u64,
    offered: u64,
}

fn passages(mut text: &str) -> Vec<&str> {
    let mut passages = Vec::new();
    while text.len() > PASSAGE_BYTES {
        let (passage, rest) = text.split_at(text.floor_char_boundary(PASSAGE_BYTES));
        passages.push(passage);
        text = rest;
    }
    passages.push(text);
    passages
}

/// Returns the lines that stand for a record, without the columns that are never read.
fn lines(mut value: Json) -> Result<Vec<String>, Problem> {
    let line = |value: Json| value.to_json() + "\n";
    let Record { kind, text, chat, .. } = Record::of(&value)?;
    if let Some(text) = text.filter(|_| chat.is_none()) {
        let record = |text: &str| match kind {
            RecordKind::String => text.into(),
            _ => Json::object([("text", text.into())]),
        };
        return Ok(passages(&text).into_iter().map(record).map(line).collect());
    }
    if let Json::Object(entries) = &mut value {
        entries.retain(|key, _| data_set::is_column(key));
    }
    Ok(vec![line(value)])
}

impl Sample {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, kept: BinaryHeap::new(), bytes: HEADER_BYTES, cutoff: u64::MAX, offered: 0 }
    }

    fn rank(&self, (record, passage): Place) -> u64 {
        match self.purpose {
            // The ranks are multiples of the golden ratio, whose lowest fractions are evenly spread.
            Purpose::Calibration => {
                (record + 1_000_003 * passage).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            }
            Purpose::Evaluation => record << 20 | passage,
        }
    }

    /// `pieces` is called only if the first of them may stay.
    pub fn offer(
        &mut self,
        pieces: impl FnOnce() -> Result<Vec<String>, Problem>,
    ) -> Result<(), Problem> {
        let (record, room) = (self.offered, self.purpose.max_bytes());
        self.offered += 1;
        if self.rank((record, 0)) >= self.cutoff {
            return Ok(());
        }
        for (passage, piece) in (0..).zip(pieces()?) {
            let (rank, bytes) = (self.rank((record, passage)), cost(&piece));
            // One very long chat would leave no room for the others.
            if rank < self.cutoff && bytes <= room / 2 {
                self.bytes += bytes;
                self.kept.push((rank, (record, passage), piece));
            }
            while self.bytes > room
                && let Some((rank, _, piece)) = self.kept.pop()
            {
                (self.bytes, self.cutoff) = (self.bytes - cost(&piece), rank);
            }
        }
        Ok(())
    }

    pub fn offer_record(
        &mut self,
        record: &dyn Fn() -> Result<Json, Problem>,
    ) -> Result<(), Problem> {
        let number = self.offered + 1;
        self.offer(|| lines(record()?)).map_err(|problem| format!("record {number} {problem}"))
    }

    /// Joins the pieces in the order that they have in the file.
    pub fn into_prose(self) -> String {
        let mut kept = self.kept.into_vec();
        kept.sort_unstable_by_key(|&(_, place, _)| place);
        kept.into_iter().map(|(.., piece)| piece).collect()
    }

    pub fn into_records(self, format: DataFormat) -> Result<String, Problem> {
        let (records, half) = (self.offered, self.purpose.max_bytes() / 2);
        let kept =
            BTreeSet::from_iter(self.kept.iter().map(|&(_, (record, _), _)| record)).len() as u64;
        match self.into_prose() {
            lines if lines.len() < MIN_TEXT_BYTES => Err(format!(
                "its {records} records have under {MIN_TEXT_BYTES} bytes in all, not counting chats of over {half}"
            )),
            lines => Ok(format!("{}\n{lines}", Excerpt { format, records, kept }.line())),
        }
    }
}

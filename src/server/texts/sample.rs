//! Keeps as many of a file's records, or of its passages, as an option has room for.

use std::collections::BinaryHeap;

use super::Purpose;
use crate::engine::data_set::{self, DataFormat, Excerpt, Json, Problem, Record};
use crate::engine::options::MIN_TEXT_BYTES;

/// Of a record that is one text, such as a book. Its beginning stands for it.
const MAX_DOCUMENT_BYTES: usize = 64 << 10;
/// Left for the first line.
const HEADER_BYTES: usize = 128;

/// The bytes that a text takes as a string in JSON.
pub fn cost(text: &str) -> usize {
    serde_json::to_string(text).map_or(usize::MAX, |spelled| spelled.len())
}

pub struct Sample {
    purpose: Purpose,
    /// Each piece after its rank and its number. Those of the lowest ranks stay.
    kept: BinaryHeap<(u64, u64, String)>,
    bytes: usize,
    /// No piece of this rank or a higher one can stay.
    cutoff: u64,
    offered: u64,
}

impl Sample {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, kept: BinaryHeap::new(), bytes: HEADER_BYTES, cutoff: u64::MAX, offered: 0 }
    }

    /// `piece` is called only if it may stay.
    pub fn offer(
        &mut self,
        piece: impl FnOnce() -> Result<String, Problem>,
    ) -> Result<(), Problem> {
        let (number, room) = (self.offered, self.purpose.max_bytes());
        self.offered += 1;
        let rank = match self.purpose {
            // Multiples of the golden ratio, whose lowest fractions are evenly spread.
            Purpose::Calibration => number.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            Purpose::Evaluation => number,
        };
        if rank >= self.cutoff {
            return Ok(());
        }
        let piece = piece()?;
        // One very long chat would leave no room for the others.
        if cost(&piece) > room / 2 {
            return Ok(());
        }
        self.bytes += cost(&piece);
        self.kept.push((rank, number, piece));
        while self.bytes > room
            && let Some((rank, _, piece)) = self.kept.pop()
        {
            (self.bytes, self.cutoff) = (self.bytes - cost(&piece), rank);
        }
        Ok(())
    }

    pub fn offer_record(
        &mut self,
        record: &dyn Fn() -> Result<Json, Problem>,
    ) -> Result<(), Problem> {
        let number = self.offered + 1;
        let line = || {
            let mut value = record()?;
            let Record { text, chat, .. } = Record::of(&value)?;
            match (&mut value, text.filter(|_| chat.is_none())) {
                (Json::Text(own), _) => own.truncate(own.floor_char_boundary(MAX_DOCUMENT_BYTES)),
                (_, Some(text)) => {
                    value = Json::object([(
                        "text",
                        text[..text.floor_char_boundary(MAX_DOCUMENT_BYTES)].into(),
                    )]);
                }
                (Json::Object(entries), _) => entries.retain(|key, _| data_set::is_column(key)),
                _ => {}
            }
            Ok(value.spelled() + "\n")
        };
        self.offer(line).map_err(|problem| format!("record {number} {problem}"))
    }

    /// In their order in the file.
    pub fn into_prose(self) -> String {
        let mut kept = self.kept.into_vec();
        kept.sort_unstable_by_key(|&(_, number, _)| number);
        kept.into_iter().map(|(.., piece)| piece).collect()
    }

    pub fn into_records(self, format: DataFormat) -> Result<String, Problem> {
        let (records, half) = (self.offered, self.purpose.max_bytes() / 2);
        match self.into_prose() {
            lines if lines.len() < MIN_TEXT_BYTES => Err(format!(
                "its {records} records have under {MIN_TEXT_BYTES} bytes in all, not counting those of over {half}"
            )),
            lines => Ok(format!("{}\n{lines}", Excerpt { format, records }.line())),
        }
    }
}

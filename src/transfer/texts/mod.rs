//! Makes an option's text of the file that a user sends for it. A file that is too large for an
//! option, or is in Parquet, gives way to an excerpt. A child process makes that, since a small
//! Parquet file can decode to any size.

mod parquet_rows;
mod sample;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::fd::AsFd;

use encoding_rs_io::DecodeReaderBytesBuilder;

use self::sample::Sample;
use crate::engine::base::contained::{self, ChildLimits};
use crate::engine::base::error::{Error, Result, invalid};
use crate::engine::base::{json, text};
use crate::engine::data_set::{self, DataFormat, HEAD_BYTES, Problem, TextFormat};

pub const MAX_TEXT_FILE_BYTES: u64 = 2 << 30;
const LIMITS: ChildLimits = ChildLimits { memory_bytes: 256 << 20, cpu_seconds: 120 };
/// Parquet is decoded a page at a time, and pyarrow puts 1,024 documents of any length in one.
const PARQUET_LIMITS: ChildLimits = ChildLimits { memory_bytes: 768 << 20, ..LIMITS };
const PARQUET: &[u8] = b"PAR1";
const NOT_TEXT: &str = "the file is neither Parquet nor a text in UTF-8 or UTF-16; send prose, JSON, JSON Lines, CSV or Parquet, uncompressed";

/// The texts for both purposes together stay within the limit on a request's options.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Calibration takes passages from all over a text.
    Calibration,
    /// Evaluation takes a text's beginning.
    Evaluation,
}

impl Purpose {
    pub const ALL: [Self; 2] = [Self::Calibration, Self::Evaluation];

    /// The key is the name of the purpose's option, and also that of the child process's task.
    pub fn named(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|purpose| purpose.key() == key)
    }

    pub fn key(self) -> &'static str {
        match self {
            Self::Calibration => "calibration",
            Self::Evaluation => "evaluation_text",
        }
    }

    /// The limit applies to the text as a string in JSON.
    fn max_bytes(self) -> usize {
        match self {
            Self::Calibration => 3 << 20,
            Self::Evaluation => 512 << 10,
        }
    }

    pub fn too_large(self) -> Error {
        invalid(
            self.key(),
            format!("the file is over {} GiB; send a part of it", MAX_TEXT_FILE_BYTES >> 30),
        )
    }

    /// Returns the option's value for this file.
    pub fn text_of(self, mut file: File) -> Result<String> {
        let (key, mut bytes) = (self.key(), Vec::new());
        file.rewind()?;
        file.by_ref().take(self.max_bytes() as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() <= self.max_bytes() && !is_parquet(&bytes) {
            let text = json::decode_text(&bytes).map_err(|_| invalid(key, NOT_TEXT))?;
            // A blank field counts as absent, but an empty file is a mistake.
            if text.is_empty() {
                return Err(invalid(key, "the file is empty"));
            }
            if sample::cost(&text) <= self.max_bytes() {
                return Ok(text.into_owned());
            }
        }
        file.rewind()?;
        let limits = if is_parquet(&bytes) { PARQUET_LIMITS } else { LIMITS };
        contained::run_on_file(key, file, limits)?.map_err(|problem| invalid(key, problem))
    }

    /// Runs in the child process.
    pub fn serve(self) -> io::Result<()> {
        let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        contained::reply(&self.excerpt(file))
    }

    fn excerpt(self, mut file: File) -> Result<String, Problem> {
        let (mut sample, mut magic) = (Sample::new(self), Vec::new());
        let read = file.by_ref().take(PARQUET.len() as u64 + 1).read_to_end(&mut magic);
        read.and_then(|_| file.rewind()).map_err(|error| error.to_string())?;
        if is_parquet(&magic) {
            parquet_rows::read(file, &mut |record| sample.offer_record(record))?;
            return sample.into_records(DataFormat::Parquet);
        }
        let mut builder = DecodeReaderBytesBuilder::new();
        let mut decoded = builder.utf8_passthru(true).strip_bom(true).build(file);
        let mut head = Vec::new();
        let read = decoded.by_ref().take(2 * HEAD_BYTES as u64).read_to_end(&mut head);
        read.map_err(|error| error.to_string())?;
        if head.contains(&0) {
            return Err(NOT_TEXT.into());
        }
        let layout = TextFormat::of(&text::normalize_line_ends(&String::from_utf8_lossy(&head)))?;
        let mut text = BufReader::new(head.chain(decoded));
        let mut offer = |record: &dyn Fn() -> _| sample.offer_record(record);
        match data_set::for_each_record(layout, &mut text, &mut offer)? {
            Some(format) => sample.into_records(format),
            None => prose(text, sample),
        }
    }
}

/// Parquet's magic is followed by a page's header, which no text has.
fn is_parquet(bytes: &[u8]) -> bool {
    bytes.strip_prefix(PARQUET).is_some_and(|rest| rest.first() == Some(&0x15))
}

/// Samples passages that end with a line, unless that line is very long.
fn prose(mut text: impl BufRead, mut sample: Sample) -> Result<String, Problem> {
    const PASSAGE_BYTES: u64 = 8 << 10;
    loop {
        let mut passage = Vec::new();
        let mut read = || {
            text.by_ref().take(PASSAGE_BYTES).read_to_end(&mut passage)?;
            text.by_ref().take(PASSAGE_BYTES).read_until(b'\n', &mut passage)?;
            // This takes the rest of a character that was cut.
            while let Some(&byte @ 0x80..0xc0) =
                text.fill_buf()?.first().filter(|_| passage.len() < 1 << 15)
            {
                passage.push(byte);
                text.consume(1);
            }
            io::Result::Ok(())
        };
        read().map_err(|error| error.to_string())?;
        if passage.is_empty() {
            return Ok(sample.into_prose());
        }
        sample
            .offer(|| String::from_utf8(passage).map(|it| vec![it]).map_err(|_| NOT_TEXT.into()))?;
    }
}

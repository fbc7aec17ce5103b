//! Reads the fields of Protocol Buffers from a source, and steps over those that are not wanted yet.

use std::ops::Range;
use std::sync::Arc;

use prost::encoding::decode_varint;

use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::supervisor;
use crate::engine::containers::truncated;
use crate::engine::io::{Source, SourceExt};

const BUFFER_BYTES: u64 = 64 << 10;
const MAX_VARINT_BYTES: u64 = 10;
/// All that is held in memory counts against this: everything but the values of large tensors.
const MAX_STRUCTURE_BYTES: u64 = 512 << 20;
/// A field takes so much memory besides its bytes.
const FIELD_BYTES: u64 = 48;
/// Memory is claimed in steps of this size.
const CLAIM_BYTES: u64 = 1 << 20;

pub enum Field {
    Varint(u64),
    Fixed32([u8; 4]),
    Fixed64([u8; 8]),
    /// These bytes of the source have not been read.
    Delimited(Range<u64>),
}

pub struct WireReader<'a> {
    pub source: &'a Arc<dyn Source>,
    buffer: Vec<u8>,
    buffer_start: u64,
    held_bytes: u64,
}

pub fn damaged(problem: impl std::fmt::Display) -> Error {
    Fault::InvalidHeader.because(format!("this is not a valid ONNX file: {problem}"))
}

impl<'a> WireReader<'a> {
    pub fn new(source: &'a Arc<dyn Source>) -> Self {
        Self { source, buffer: Vec::new(), buffer_start: 0, held_bytes: 0 }
    }

    /// Counts memory that the model is about to take.
    pub fn hold(&mut self, bytes: u64) -> Result<()> {
        let before = self.held_bytes;
        self.held_bytes += bytes;
        if self.held_bytes > MAX_STRUCTURE_BYTES {
            return Err(Fault::LimitExceeded.because(format!(
                "the graph takes over {} MiB of memory without its raw tensors",
                MAX_STRUCTURE_BYTES >> 20
            )));
        }
        match self.held_bytes / CLAIM_BYTES - before / CLAIM_BYTES {
            0 => Ok(()),
            steps => supervisor::claim(steps * CLAIM_BYTES),
        }
    }

    fn peek(&mut self, range: Range<u64>) -> Result<&[u8]> {
        let buffered = self.buffer_start..self.buffer_start + self.buffer.len() as u64;
        if range.start < buffered.start || range.end > buffered.end {
            let ahead = BUFFER_BYTES.min(self.source.readable().saturating_sub(range.start));
            let length = ahead.max(range.end - range.start);
            self.buffer = supervisor::streaming(|| self.source.read_up_to(range.start, length))?;
            self.buffer_start = range.start;
        }
        let start = (range.start - self.buffer_start) as usize;
        Ok(&self.buffer[start..][..(range.end - range.start) as usize])
    }

    pub fn bytes(&mut self, range: Range<u64>) -> Result<&[u8]> {
        self.hold(range.end - range.start)?;
        self.peek(range)
    }

    fn varint(&mut self, rest: &mut Range<u64>) -> Result<u64> {
        let start = rest.start;
        let mut bytes = self.peek(start..rest.end.min(start + MAX_VARINT_BYTES))?;
        let available = bytes.len();
        let number = decode_varint(&mut bytes);
        rest.start += (available - bytes.len()) as u64;
        number.map_err(|_| damaged(format!("the number at byte {start} has no end")))
    }

    fn skip(&self, rest: &mut Range<u64>, length: u64) -> Result<Range<u64>> {
        let (start, end) = (rest.start, rest.start.saturating_add(length));
        if end > rest.end && rest.end == self.source.size() {
            return Err(truncated(rest.end, end));
        } else if end > rest.end {
            return Err(damaged(format!("the field at byte {start} is longer than its message")));
        }
        rest.start = end;
        Ok(start..end)
    }

    fn fixed<const SIZE: usize>(&mut self, rest: &mut Range<u64>) -> Result<[u8; SIZE]> {
        let range = self.skip(rest, SIZE as u64)?;
        Ok(self.peek(range)?.as_chunks().0[0])
    }

    /// Reads the next field of a message, and leaves `rest` as the bytes that follow it.
    pub fn field(&mut self, rest: &mut Range<u64>) -> Result<(u32, Field)> {
        self.hold(FIELD_BYTES)?;
        let start = rest.start;
        let no_field = || damaged(format!("no field starts at byte {start}"));
        let tag = u32::try_from(self.varint(rest)?).ok().filter(|tag| tag >> 3 > 0);
        let tag = tag.ok_or_else(no_field)?;
        let field = match tag & 7 {
            0 => Field::Varint(self.varint(rest)?),
            1 => Field::Fixed64(self.fixed(rest)?),
            2 => {
                let length = self.varint(rest)?;
                Field::Delimited(self.skip(rest, length)?)
            }
            5 => Field::Fixed32(self.fixed(rest)?),
            _ => return Err(no_field()),
        };
        Ok((tag >> 3, field))
    }
}

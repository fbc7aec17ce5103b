//! Where a long job keeps its finished layers, so that a later attempt can go on from there.

use std::io::{self, BufRead, BufReader, Write};
use std::sync::Arc;

use flate2::{CrcReader, CrcWriter};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Source, SourceExt, SourceReader};
use crate::engine::base::error::Result;

/// The file that says how far the job has come. It is replaced last.
pub const STATE: &str = "state";
const BUFFER_BYTES: usize = 1 << 20;
const CHECKSUM_BYTES: u64 = 4;

pub type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> Result<()>;

/// Keeps files beyond an attempt. They belong to one input, set of options and kind of device.
pub trait LayerStore: Sync {
    fn open(&self, name: &str) -> Result<Option<Arc<dyn Source>>>;

    /// Stores a file of about `bytes`, whole or not at all, in place of any that has its name.
    fn put(&self, name: &str, bytes: u64, fill: Fill) -> Result<()>;
}

/// Each file ends with the CRC-32 of the rest, since a damaged layer would make a wrong model.
impl dyn LayerStore + '_ {
    pub fn put_checked(&self, name: &str, bytes: u64, fill: Fill) -> Result<()> {
        self.put(name, bytes, &mut |file| {
            let mut file = CrcWriter::new(io::BufWriter::with_capacity(BUFFER_BYTES, file));
            fill(&mut file)?;
            let checksum = file.crc().sum();
            file.write_all(&checksum.to_le_bytes())?;
            Ok(file.flush()?)
        })
    }

    /// Returns `None` if the file is missing or damaged.
    pub fn open_checked(&self, name: &str) -> Result<Option<Box<dyn BufRead>>> {
        let Some(source) = self.open(name)? else { return Ok(None) };
        let end = source.size().saturating_sub(CHECKSUM_BYTES);
        let contents =
            || BufReader::with_capacity(BUFFER_BYTES, SourceReader::of_range(&source, 0..end));
        let mut summed = CrcReader::new(contents());
        io::copy(&mut summed, &mut io::sink())?;
        if source.read_up_to(end, CHECKSUM_BYTES)? != summed.crc().sum().to_le_bytes() {
            tracing::warn!(file = name, "a saved layer is damaged, so the job starts afresh");
            return Ok(None);
        }
        Ok(Some(Box::new(contents())))
    }
}

/// Items are stored as CBOR.
pub fn write_item(file: &mut dyn Write, item: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    ciborium::into_writer(item, &mut bytes).map_err(io::Error::other)?;
    file.write_all(&bytes)
}

pub fn read_item<T: DeserializeOwned>(file: &mut dyn BufRead) -> io::Result<T> {
    ciborium::from_reader(file).map_err(|error| match error {
        ciborium::de::Error::Io(error) => error,
        other => io::Error::other(other),
    })
}

//! Holds bytes that are made before they can be written, without letting memory grow.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::Source;

const MEMORY_BYTES: usize = 16 << 20;

/// An append-only buffer that moves to a nameless file once it outgrows [`MEMORY_BYTES`].
pub struct Spool {
    directory: PathBuf,
    memory: Vec<u8>,
    file: Option<File>,
    size: u64,
}

impl Spool {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), memory: Vec::new(), file: None, size: 0 }
    }

    /// Returns the range that the bytes take in the spool.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<Range<u64>> {
        if self.file.is_none() && self.memory.len() + bytes.len() > MEMORY_BYTES {
            let file = tempfile::tempfile_in(&self.directory)?;
            file.write_all_at(&std::mem::take(&mut self.memory), 0)?;
            self.file = Some(file);
        }
        match &self.file {
            Some(file) => file.write_all_at(bytes, self.size)?,
            None => self.memory.extend_from_slice(bytes),
        }
        self.size += bytes.len() as u64;
        Ok(self.size - bytes.len() as u64..self.size)
    }

    pub fn clear(&mut self) {
        self.memory.clear();
        self.file = None;
        self.size = 0;
    }
}

impl Source for Spool {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        match &self.file {
            Some(file) => file.read_exact_at(buffer, offset),
            None => self.memory.read_at(offset, buffer),
        }
    }
}

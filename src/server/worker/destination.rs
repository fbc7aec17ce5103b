//! Lets the engine's threads write their files to the asynchronous store.

use std::collections::HashMap;
use std::io::{self, BufWriter};
use std::sync::{Arc, Mutex};

use serde::Serialize;

use crate::engine::base::lock;
use crate::engine::io::{Destination, FileSink, Source, WrittenFile};
use crate::server::service::{BlobSink, Staging};
use crate::server::store::{Blob, BlobReader, StoredFile};

pub struct BlobDestination {
    staging: Arc<Staging>,
    reader: BlobReader,
    /// This is the planned size of all the files together.
    planned_bytes: u64,
    blobs: Mutex<HashMap<String, Blob>>,
}

struct OutputFile<'a> {
    sink: BlobSink,
    path: String,
    destination: &'a BlobDestination,
}

impl BlobDestination {
    pub fn new(staging: Arc<Staging>, reader: BlobReader, planned_bytes: u64) -> Self {
        Self { staging, reader, planned_bytes, blobs: Mutex::default() }
    }

    /// Writes a blob that is no file.
    pub fn store_json(&self, document: &impl Serialize) -> io::Result<Blob> {
        let mut buffered = BufWriter::with_capacity(1 << 16, BlobSink::new(&self.staging, None)?);
        serde_json::to_writer(&mut buffered, document)?;
        buffered.into_inner().map_err(|error| error.into_error())?.finish()
    }

    pub fn stored(&self, file: &WrittenFile) -> io::Result<StoredFile> {
        let blob = lock(&self.blobs).get(&file.path).cloned().ok_or(io::ErrorKind::NotFound)?;
        Ok(StoredFile::in_one_part(file.path.clone(), blob, file.sha256.clone()))
    }
}

impl Destination for BlobDestination {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>> {
        let sink = BlobSink::new(&self.staging, Some(self.planned_bytes))?;
        Ok(Box::new(OutputFile { sink, path: path.to_owned(), destination: self }))
    }

    fn open(&self, file: &WrittenFile) -> io::Result<Arc<dyn Source>> {
        Ok(self.reader.sources(&[self.stored(file)?]).remove(0))
    }

    fn remove(&self, file: &WrittenFile) -> io::Result<()> {
        let blob = lock(&self.blobs).remove(&file.path).ok_or(io::ErrorKind::NotFound)?;
        self.staging.runtime.block_on(self.staging.discard_one(blob.name));
        Ok(())
    }

    fn max_open_files(&self) -> usize {
        self.reader.max_files_at_once()
    }
}

impl FileSink for OutputFile<'_> {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.sink.push(bytes)
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        let blob = self.sink.finish()?;
        lock(&self.destination.blobs).insert(self.path, blob);
        Ok(())
    }
}

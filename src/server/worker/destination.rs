//! Lets the engine's threads write their files to the asynchronous store.

use std::collections::HashMap;
use std::io::{self, BufWriter};
use std::sync::{Arc, Mutex};

use serde::Serialize;

use crate::engine::base::lock;
use crate::engine::io::{Destination, FileSink, Source, WrittenFile};
use crate::server::service::{BlobSink, Service, Staging};
use crate::server::store::{Blob, StoredFile, TaskRow};

/// Fetching a smaller file early would save less than recording it costs.
const MIN_ANNOUNCED_BYTES: u64 = 1 << 20;

pub struct BlobDestination {
    staging: Arc<Staging>,
    service: Arc<Service>,
    task: TaskRow,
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
    pub fn new(
        service: &Arc<Service>,
        task: &TaskRow,
        staging: &Arc<Staging>,
        planned_bytes: u64,
    ) -> Self {
        let (staging, service, task) = (staging.clone(), service.clone(), task.clone());
        Self { staging, service, task, planned_bytes, blobs: Mutex::default() }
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

    fn announce(&self, file: &WrittenFile) {
        if file.bytes < MIN_ANNOUNCED_BYTES {
            return;
        }
        let node = &self.service.node;
        let record =
            async { node.database.record_finished_file(&self.task, &self.stored(file)?).await };
        match self.staging.runtime.block_on(record) {
            Ok(()) => node.announce_change(),
            Err(error) => tracing::warn!(%error, "cannot record a finished file"),
        }
    }

    fn open(&self, file: &WrittenFile) -> io::Result<Arc<dyn Source>> {
        Ok(self.service.reader.sources(&[self.stored(file)?]).remove(0))
    }

    fn remove(&self, file: &WrittenFile) -> io::Result<()> {
        let blob = lock(&self.blobs).remove(&file.path).ok_or(io::ErrorKind::NotFound)?;
        self.staging.runtime.block_on(self.staging.discard_one(blob.name));
        Ok(())
    }

    fn max_open_files(&self) -> usize {
        self.service.reader.max_files_at_once()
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

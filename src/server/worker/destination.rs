//! Lets the engine's threads write their files to the asynchronous store.

use std::collections::HashMap;
use std::io::{self, BufWriter};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;
use tokio::runtime::Handle;

use crate::engine::base::lock;
use crate::engine::io::{Destination, FileSink, Source, WrittenFile};
use crate::server::service::Staging;
use crate::server::store::{BlobWriter, Blobs, StoredFile};

pub struct BlobDestination {
    staging: Arc<Staging>,
    store: Blobs,
    /// The blob of each output path.
    blobs: Mutex<HashMap<String, String>>,
}

struct BlobSink {
    writer: BlobWriter,
    runtime: Handle,
}

impl BlobDestination {
    pub fn new(staging: Arc<Staging>, store: Blobs) -> Self {
        Self { staging, store, blobs: Mutex::default() }
    }

    fn blobs(&self) -> MutexGuard<'_, HashMap<String, String>> {
        lock(&self.blobs)
    }

    fn sink(&self) -> io::Result<(String, Box<BlobSink>)> {
        let runtime = self.staging.runtime().clone();
        let (blob, writer) = runtime.block_on(self.staging.create())?;
        Ok((blob, Box::new(BlobSink { writer, runtime })))
    }

    /// Writes a blob that is no file, and returns its name.
    pub fn store_json(&self, document: &impl Serialize) -> io::Result<String> {
        let (blob, sink) = self.sink()?;
        let mut buffered = BufWriter::with_capacity(1 << 16, sink);
        serde_json::to_writer(&mut buffered, document)?;
        buffered.into_inner().map_err(|error| error.into_error())?.finish().map(|()| blob)
    }

    pub fn stored(&self, file: &WrittenFile) -> io::Result<StoredFile> {
        let blob = self.blobs().get(&file.path).cloned().ok_or(io::ErrorKind::NotFound)?;
        Ok(StoredFile::in_one_part(file.path.clone(), blob, file.bytes, file.sha256.clone()))
    }
}

impl Destination for BlobDestination {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>> {
        let (blob, sink) = self.sink()?;
        self.blobs().insert(path.to_owned(), blob);
        Ok(sink)
    }

    fn open(&self, file: &WrittenFile) -> io::Result<Arc<dyn Source>> {
        let _in_runtime = self.staging.runtime().enter();
        Ok(self.store.sources(&[self.stored(file)?]).remove(0))
    }
}

impl FileSink for BlobSink {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.runtime.block_on(self.writer.write(bytes.into()))
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.runtime.block_on(self.writer.finish())
    }
}

impl io::Write for BlobSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        FileSink::write(self, bytes.to_vec()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Keeps a calibration's finished layers in blobs that outlive the attempt.

use std::io;
use std::sync::Arc;

use crate::engine::base::error::{Error as EngineError, Result as EngineResult};
use crate::engine::io::{Fill, LayerStore, Source};
use crate::server::service::{BlobSink, Service, Staging};
use crate::server::store::{BlobReader, SavedLayer, StoredFile, TaskRow};

pub struct BlobLayers {
    pub service: Arc<Service>,
    pub task: TaskRow,
    /// This is the job's [`crate::transfer::digests::result_key`].
    pub digest: String,
    /// Earlier attempts saved these.
    pub saved: Vec<SavedLayer>,
    /// The job's own reader would fail the job on damage, but a damaged layer costs only time.
    pub reader: BlobReader,
    /// Saving has to leave this much of the disk for the job itself.
    pub reserved_bytes: u64,
}

impl LayerStore for BlobLayers {
    fn open(&self, name: &str) -> EngineResult<Option<Arc<dyn Source>>> {
        let saved = self.saved.iter().find(|file| file.name == name && file.digest == self.digest);
        let file = saved.map(|saved| StoredFile::of_blob(name, saved.blob()));
        Ok(self.reader.sources(file.as_slice()).pop())
    }

    fn put(&self, name: &str, bytes: u64, fill: Fill) -> EngineResult<()> {
        self.service.check_disk(self.reserved_bytes + bytes).map_err(io::Error::other)?;
        let staging = Staging::new(&self.service);
        let mut sink = BlobSink::new(&staging, Some(bytes))?;
        fill(&mut sink)?;
        let file = SavedLayer::new(name.to_owned(), self.digest.clone(), sink.finish()?);
        let saved = staging.runtime.block_on(self.service.records.save_layer(&self.task, &file));
        // Nothing is saved if this attempt no longer holds the job.
        let freed = saved.map_err(io::Error::other)?.ok_or(EngineError::Cancelled)?;
        staging.keep_all();
        staging.runtime.block_on(self.service.node.blobs.delete(freed));
        Ok(())
    }
}

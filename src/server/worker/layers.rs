//! Keeps a calibration's finished layers in blobs that outlive the attempt.

use std::io::{self, Write};
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::engine::base::error::{Error as EngineError, Result as EngineResult};
use crate::engine::io::{Fill, LayerStore, Source};
use crate::server::error::Result;
use crate::server::service::{Service, Staging};
use crate::server::store::{BlobWriter, SavedLayer, StoredFile, TaskRow};

pub struct BlobLayers {
    pub service: Arc<Service>,
    pub task: TaskRow,
    /// See [`crate::server::service::cache_key`].
    pub digest: String,
    /// What earlier attempts saved.
    pub saved: Vec<SavedLayer>,
    /// Of the disk, which saving has to leave for the job itself.
    pub reserved_bytes: u64,
    pub runtime: Handle,
}

struct Counted<'a> {
    writer: BlobWriter,
    bytes: usize,
    runtime: &'a Handle,
}

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.runtime.block_on(self.writer.write(bytes.to_vec().into()))?;
        self.bytes += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn as_file(saved: &SavedLayer) -> StoredFile {
    StoredFile::in_one_part(
        saved.name.clone(),
        saved.blob.clone(),
        saved.bytes as u64,
        String::new(),
    )
}

impl BlobLayers {
    /// Returns whether this attempt still holds the job.
    async fn record(&self, file: &SavedLayer, staging: &Staging) -> Result<bool> {
        let Some(freed) = self.service.records.save_layer(&self.task, file).await? else {
            return Ok(false);
        };
        staging.keep_all();
        self.service.node.blobs.delete(freed).await;
        Ok(true)
    }
}

impl LayerStore for BlobLayers {
    fn open(&self, name: &str) -> EngineResult<Option<Arc<dyn Source>>> {
        let _in_runtime = self.runtime.enter();
        let saved = self.saved.iter().find(|file| file.name == name && file.digest == self.digest);
        Ok(saved.map(|saved| self.service.node.blobs.sources(&[as_file(saved)]).remove(0)))
    }

    fn put(&self, name: &str, bytes: u64, fill: Fill) -> EngineResult<()> {
        let runtime = &self.runtime;
        self.service.check_disk(self.reserved_bytes + bytes).map_err(io::Error::other)?;
        let staging = runtime.block_on(async { Staging::new(&self.service) });
        let (blob, writer) = runtime.block_on(staging.create())?;
        let mut counted = Counted { writer, bytes: 0, runtime };
        fill(&mut counted)?;
        runtime.block_on(counted.writer.finish())?;
        let bytes = counted.bytes as i64;
        let file = SavedLayer { name: name.to_owned(), digest: self.digest.clone(), blob, bytes };
        let holds = runtime.block_on(self.record(&file, &staging)).map_err(io::Error::other)?;
        if holds { Ok(()) } else { Err(EngineError::Cancelled) }
    }
}

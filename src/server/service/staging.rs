//! Blobs that no record names yet.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use tokio::runtime::Handle;

use super::Service;
use crate::engine::base::lock;
use crate::server::node::Node;
use crate::server::store::{Blob, BlobWriter, StoredFile, new_id};

/// When it is dropped, a staging discards its blobs, except those that it was told to keep.
pub struct Staging {
    /// This id owns the blobs, and the process renews it until the staging is dropped.
    id: String,
    node: Arc<Node>,
    pub runtime: Handle,
    blobs: Mutex<Vec<String>>,
}

impl Staging {
    pub fn new(service: &Service) -> Self {
        let runtime = service.reader.runtime.clone();
        Self { id: new_id(), node: service.node.clone(), runtime, blobs: Mutex::default() }
    }

    /// `at_most` bounds the blob's size, where that is known.
    pub async fn create(&self, at_most: Option<u64>) -> io::Result<BlobWriter> {
        let blob = new_id();
        self.node.blob_owners().insert(self.id.clone());
        lock(&self.blobs).push(blob.clone());
        self.node.blobs.create(&blob, &self.id, at_most).await
    }

    pub fn keep(&self, files: &[StoredFile]) {
        let named = StoredFile::blobs(files);
        lock(&self.blobs).retain(|blob| !named.contains(blob));
    }

    pub fn keep_all(&self) {
        lock(&self.blobs).clear();
    }

    pub async fn discard_one(&self, blob: String) {
        lock(&self.blobs).retain(|other| *other != blob);
        self.node.blobs.discard(vec![blob]).await;
    }

    /// Discards the blobs now, so that they are gone before the user hears of the failure.
    pub async fn discard(&self) {
        let blobs = std::mem::take(&mut *lock(&self.blobs));
        self.node.blobs.discard(blobs).await;
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.node.blob_owners().remove(&self.id);
        let (blobs, store) = (std::mem::take(&mut *lock(&self.blobs)), self.node.blobs.clone());
        if !blobs.is_empty() {
            self.node.background.spawn_on(async move { store.discard(blobs).await }, &self.runtime);
        }
    }
}

/// This writes a blob from a thread that may block.
pub struct BlobSink {
    writer: BlobWriter,
    runtime: Handle,
}

impl BlobSink {
    pub fn new(staging: &Staging, at_most: Option<u64>) -> io::Result<Self> {
        let runtime = staging.runtime.clone();
        Ok(Self { writer: runtime.block_on(staging.create(at_most))?, runtime })
    }

    pub fn push(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.runtime.block_on(self.writer.write(bytes.into()))
    }

    pub fn finish(self) -> io::Result<Blob> {
        self.runtime.block_on(self.writer.finish())
    }
}

impl Write for BlobSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes.to_vec()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

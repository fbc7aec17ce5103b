//! Blobs that no record names yet.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::runtime::Handle;

use super::Service;
use crate::server::store::{BlobWriter, StoredFile, new_id};

/// Deletes its blobs when dropped, except those that it is told records now name.
pub struct Staging {
    service: Arc<Service>,
    runtime: Handle,
    blobs: Mutex<Vec<String>>,
}

impl Staging {
    pub fn new(service: &Arc<Service>) -> Self {
        Self { service: service.clone(), runtime: Handle::current(), blobs: Mutex::default() }
    }

    pub fn create(&self) -> (String, BlobWriter) {
        let blob = new_id();
        self.blobs.lock().unwrap_or_else(PoisonError::into_inner).push(blob.clone());
        let writer = self.service.blobs.create(&blob);
        (blob, writer)
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub fn keep(&self, files: &[StoredFile]) {
        let named = StoredFile::blobs(files);
        self.blobs
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|blob| !named.contains(blob));
    }

    pub fn keep_all(&self) {
        self.take();
    }

    /// Deletes the blobs now, so that they are gone before the user hears of the failure.
    pub async fn discard(&self) {
        self.service.blobs.delete(self.take()).await;
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.blobs.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let (blobs, store) = (self.take(), self.service.blobs.clone());
        if !blobs.is_empty() {
            self.service
                .background
                .spawn_on(async move { store.delete(blobs).await }, &self.runtime);
        }
    }
}

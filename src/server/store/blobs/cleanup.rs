//! Deletes blobs that no record names. What cannot be deleted now is found again by a sweep.

use std::fs;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::multipart::MultipartStore;

use super::{Backend, Blobs};
use crate::server::error::Result;
use crate::server::store::pending::PendingBlob;

const DELETES_IN_FLIGHT: usize = 8;

fn unless_gone(result: object_store::Result<()>) -> object_store::Result<()> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(()),
        other => other,
    }
}

impl Blobs {
    /// Deletes blobs whose records are gone.
    pub async fn delete(&self, blobs: Vec<String>) {
        let delete = |blob: String| async move {
            if let Err(error) = unless_gone(self.store.delete(&self.key(&blob)).await) {
                tracing::warn!(%error, blob, "cannot delete a blob");
            }
        };
        stream::iter(blobs).for_each_concurrent(DELETES_IN_FLIGHT, delete).await;
    }

    /// Deletes blobs that were being written, except any that a record has come to name.
    pub async fn discard(&self, blobs: Vec<String>) {
        if !self.database.tracks_blobs {
            return self.delete(blobs).await;
        }
        let discard = |blob| async move {
            match self.database.give_up_blob(blob).await? {
                Some(pending) => self.destroy(pending).await,
                None => Ok(()),
            }
        };
        let all = stream::iter(blobs).map(Ok).try_for_each_concurrent(DELETES_IN_FLIGHT, discard);
        if let Err(error) = all.await {
            tracing::warn!(%error, "cannot discard unfinished blobs yet");
        }
    }

    async fn destroy(&self, PendingBlob { blob, multipart_id }: PendingBlob) -> Result<()> {
        let key = self.key(&blob);
        if let (Backend::Bucket(bucket), Some(id)) = (&self.backend, multipart_id) {
            unless_gone(bucket.abort_multipart(&key, &id).await)?;
        }
        unless_gone(self.store.delete(&key).await)?;
        self.database.forget_blob(&blob).await
    }

    pub async fn remove_given_up(&self) -> Result<()> {
        for pending in self.database.given_up_blobs().await? {
            self.destroy(pending).await?;
        }
        Ok(())
    }

    /// A sweep is safe while others write, since a blob is known before its first byte is stored.
    pub async fn sweep(&self) -> Result<()> {
        if !self.database.tracks_blobs {
            return Ok(());
        }
        let name = |object: object_store::ObjectMeta| object.location.filename().map(str::to_owned);
        let listed: Vec<_> =
            self.store.list(Some(&self.folder())).map_ok(name).try_collect().await?;
        let known = self.database.known_blobs().await?;
        self.delete(listed.into_iter().flatten().filter(|blob| !known.contains(blob)).collect())
            .await;
        Ok(())
    }

    /// Nothing may be written meanwhile. This lists the directory itself, because the object store hides
    /// the files of its own unfinished writes.
    pub async fn sweep_disk(&self) -> Result<usize> {
        let Backend::Disk(directory) = &self.backend else { return Ok(0) };
        let (known, mut removed) = (self.database.known_blobs().await?, 0);
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            if entry.file_type()?.is_file()
                && !known.contains(&*entry.file_name().to_string_lossy())
            {
                fs::remove_file(entry.path())?;
                removed += 1;
            }
        }
        Ok(removed)
    }
}

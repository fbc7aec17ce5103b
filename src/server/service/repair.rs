//! Repairs damaged files from new uploads.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use futures::TryStreamExt;

use super::{Service, Staging};
use crate::server::error::Result;
use crate::server::store::{Part, StoredFile, ToRead};

impl Service {
    /// Only logs a failure, since the upload has another purpose that must not fail with it.
    pub(super) async fn try_repair_from(self: &Arc<Self>, whole: &[StoredFile]) {
        if let Err(error) = self.repair_from(whole).await {
            tracing::warn!(%error, "cannot repair a damaged file");
        }
    }

    /// Repairs each of the tenant's damaged files that has the SHA-256 of one of these.
    pub(super) async fn repair_from(self: &Arc<Self>, whole: &[StoredFile]) -> Result<()> {
        for damaged in self.records.damaged_files().await? {
            let is_same = |file: &&StoredFile| file.sha256.as_ref() == Some(&damaged.sha256);
            let Some(source) = whole.iter().find(is_same) else { continue };
            let Some(checkpoint) = self.records.find_checkpoint(&damaged.checkpoint_id).await?
            else {
                continue;
            };
            let files = self.records.files(&checkpoint, ToRead::Nothing).await?;
            let mut start = 0;
            // Reading stops at the first damage, so the other parts may be no better.
            for part in
                files.iter().filter(|file| file.path == damaged.path).flat_map(|file| &file.parts)
            {
                self.copy_over(part, source, start..start + part.blob.bytes).await?;
                start += part.blob.bytes;
            }
            tracing::info!(checkpoint.id = checkpoint.id, path = damaged.path, "file repaired");
        }
        Ok(())
    }

    async fn copy_over(
        self: &Arc<Self>,
        part: &Part,
        source: &StoredFile,
        range: Range<u64>,
    ) -> Result<()> {
        self.check_disk(part.blob.bytes)?;
        let (staging, damaged) = (Staging::new(self), part.blob.name.clone());
        let mut writer = staging.create(Some(part.blob.bytes)).await?;
        let mut pieces = pin!(self.reader.stream(source, range));
        while let Some(piece) = pieces.try_next().await? {
            writer.write(piece).await?;
        }
        self.commit(|service| async move {
            if service.records.replace_blob(&damaged, &writer.finish().await?).await? {
                staging.keep_all();
                service.node.blobs.delete(vec![damaged]).await;
            }
            Ok(())
        })
        .await
    }
}

//! Receives the file for a calibration or an evaluation.

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::io::AsyncWriteExt;

use super::Service;
use crate::server::admission::WorkKind;
use crate::server::error::Result;
use crate::transfer::texts::{MAX_TEXT_FILE_BYTES, Purpose};

impl Service {
    /// Returns the option's value. The file has no name, and so is gone however the request ends.
    pub async fn receive_text(
        &self,
        purpose: Purpose,
        mut content: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<String> {
        let mut file = tokio::fs::File::from(tempfile::tempfile_in(self.node.blobs.scratch())?);
        let mut bytes = 0;
        while let Some(chunk) = content.try_next().await? {
            bytes += chunk.len() as u64;
            if bytes > MAX_TEXT_FILE_BYTES {
                return Err(purpose.too_large().into());
            }
            self.check_disk(chunk.len() as u64)?;
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        let file = file.into_std().await;
        self.compute(WorkKind::StoredHeaders, move || purpose.text_of(file)).await
    }
}

//! Streams the files of one request into the store.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};

use super::{Service, Staging, adapters, paths};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::IMATRIX;
use crate::engine::io::FileHash;
use crate::server::error::{Refusal, Result};
use crate::server::relay::Relay;
use crate::server::store::StoredFile;

/// How often an upload of unknown length looks at the disk.
const SPACE_CHECK_BYTES: u64 = 8 << 20;
pub const MAX_FILES: usize = 10_000;

pub struct Upload {
    pub files: Vec<StoredFile>,
    pub staging: Arc<Staging>,
    service: Arc<Service>,
    received: u64,
    /// Of the request's body.
    length: Option<u64>,
}

impl Upload {
    pub fn new(service: &Arc<Service>) -> Self {
        Self {
            files: Vec::new(),
            staging: Arc::new(Staging::new(service)),
            service: service.clone(),
            received: 0,
            length: None,
        }
    }

    /// Refuses early a body whose length is known to be too much.
    pub fn admit(&mut self, length: Option<u64>) -> Result<()> {
        self.length = length;
        self.service.admit(length.unwrap_or(0), length.unwrap_or(0))
    }

    pub async fn receive(
        &mut self,
        path: &str,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<&StoredFile> {
        let path = paths::clean(path)?;
        if self.files.len() == MAX_FILES {
            return Err(
                Refusal::TooLarge.because(format!("the upload has more than {MAX_FILES} files"))
            );
        }
        let mut writer = self.staging.create(self.length).await?;
        let mut content = pin!(content);
        let mut hash = Relay::new(FileHash::default(), |hash, pieces| {
            pieces.iter().for_each(|piece| hash.update(piece));
            Ok(())
        });
        while let Some(bytes) = content.try_next().await? {
            let before = self.received;
            self.received += bytes.len() as u64;
            if self.received > self.service.node.limits.max_upload_bytes
                || self.received / SPACE_CHECK_BYTES > before / SPACE_CHECK_BYTES
            {
                self.service.admit(self.received, bytes.len() as u64)?;
            }
            self.service.node.metrics.uploaded_bytes.inc_by(bytes.len() as u64);
            self.service.ticket.iter().for_each(|ticket| ticket.count_received(bytes.len() as u64));
            hash.push(bytes.clone()).await?;
            writer.write(bytes).await?;
        }
        // A blob that is finished stays, so it must not outlive the staging that removes it.
        let staging = self.staging.clone();
        let finish = async move { (writer.finish().await, drop(staging)).0 };
        let finishing = self.service.node.background.spawn(finish);
        let digest = hash.finish(|hash| Ok(hash.into_hex())).await?;
        self.files.push(StoredFile::in_one_part(path, finishing.await??, digest));
        Ok(&self.files[self.files.len() - 1])
    }

    /// Checks the files as a set, and unpacks a lone archive.
    pub async fn finish(&mut self) -> Result<()> {
        paths::check_distinct(self.files.iter().map(|file| file.path.as_str()))?;
        let (imatrix, others): (Vec<_>, _) =
            self.files.drain(..).partition(|file| file.path == IMATRIX);
        let [model, adapter] = adapters::detached(others);
        let model = self.service.unpack(model, &self.staging).await?;
        let adapter = self.service.unpack(adapter, &self.staging).await?;
        self.files = [model, adapters::attached(adapter), imatrix].concat();
        paths::check_distinct(self.files.iter().map(|file| file.path.as_str()))?;
        self.service.try_repair_from(&self.files).await;
        Ok(())
    }
}

pub fn check_digest(path: &str, expected: &str, found: &str) -> Result<()> {
    if expected.trim().eq_ignore_ascii_case(found) {
        return Ok(());
    }
    let expected = excerpt(expected);
    Err(Refusal::DigestMismatch.because(format!(
        "`{path}` should have the SHA-256 {expected}, but what arrived has {found}; send it again"
    )))
}

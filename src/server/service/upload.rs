//! Streams the files of one request into the store.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use super::{Service, Staging};
use crate::engine::checkpoint::{ADAPTER_FOLDER, IMATRIX, SAMPLES};
use crate::server::error::{Refusal, Result};
use crate::server::store::{BlobWriter, StoredFile};
use crate::transfer::blocking_sink::BlockingSink;
use crate::transfer::disk::TailReader;
use crate::transfer::paths;

/// An upload of unknown length checks the free space each time that this much has arrived.
const SPACE_CHECK_BYTES: u64 = 8 << 20;
pub const MAX_FILES: usize = 10_000;
const MAX_FINISHING: usize = 7;

pub struct Upload {
    pub files: Vec<StoredFile>,
    /// The model's files came in the archive with this path, if in any.
    pub archive: Option<String>,
    pub staging: Arc<Staging>,
    /// These files have arrived, and are still being hashed or synced.
    finishing: VecDeque<JoinHandle<Result<StoredFile>>>,
    service: Arc<Service>,
    received: u64,
    /// This is the request's `Content-Length`.
    length: Option<u64>,
}

impl Upload {
    pub fn new(service: &Arc<Service>) -> Self {
        Self {
            files: Vec::new(),
            archive: None,
            finishing: VecDeque::new(),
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

    /// Receives the only file of a request.
    pub async fn receive_alone(
        &mut self,
        path: &str,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<StoredFile> {
        let (path, writer) = (paths::clean(path)?, self.staging.create(self.length).await?);
        self.store(path, writer, None, content).await?.await?
    }

    /// Returns once the bytes have arrived. Where they can be read back at once, the hash takes them
    /// from there, and may end while the next files arrive.
    pub async fn receive(
        &mut self,
        path: &str,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        let path = paths::clean(path)?;
        if self.files.len() + self.finishing.len() == MAX_FILES {
            return Err(
                Refusal::TooLarge.because(format!("the upload has more than {MAX_FILES} files"))
            );
        }
        let writer = self.staging.create(self.length).await?;
        let tail_reader = writer.tail_reader();
        let finishing = if tail_reader.is_some() { MAX_FINISHING } else { 0 };
        let file = self.store(path, writer, tail_reader, content).await?;
        self.finishing.push_back(file);
        self.wait_until_finishing(finishing).await
    }

    pub fn has_begun(&self) -> bool {
        !(self.files.is_empty() && self.finishing.is_empty())
    }

    async fn store(
        &mut self,
        path: String,
        mut writer: BlobWriter,
        tail_reader: Option<TailReader>,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<JoinHandle<Result<StoredFile>>> {
        let mut content = pin!(content);
        let hashing = tail_reader
            .map(|tail_reader| AbortOnDropHandle::new(tokio::spawn(tail_reader.digest())));
        let mut hash = BlockingSink::hashing();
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
            if hashing.is_none() {
                hash.push(bytes.clone()).await?;
            }
            writer.write(bytes).await?;
        }
        // A blob that is finished stays, so it must not outlive the staging that removes it.
        let staging = self.staging.clone();
        Ok(self.service.node.background.spawn(async move {
            let blob = (writer.finish().await, drop(staging)).0?;
            let digest = match hashing {
                Some(hashing) => hashing.await??,
                None => hash.finish(|hash| Ok(hash.into_hex())).await?,
            };
            Ok(StoredFile::in_one_part(path, blob, digest))
        }))
    }

    async fn wait_until_finishing(&mut self, count: usize) -> Result<()> {
        while self.finishing.len() > count
            && let Some(file) = self.finishing.pop_front()
        {
            self.files.push(file.await??);
        }
        Ok(())
    }

    /// Removes the files that no record names.
    pub async fn discard(&mut self) {
        while self.wait_until_finishing(0).await.is_err() {}
        self.staging.discard().await;
    }

    /// Checks the files as a set, and unpacks a lone archive.
    pub async fn finish(&mut self) -> Result<()> {
        self.wait_until_finishing(0).await?;
        paths::check_distinct(self.files.iter().map(|file| file.path.as_str()))?;
        let (extras, others): (Vec<_>, _) =
            self.files.drain(..).partition(|file| [IMATRIX, SAMPLES].contains(&file.path.as_str()));
        let [model, adapter] = detached(others);
        let lone = model.first().filter(|_| model.len() == 1).map(|file| file.path.clone());
        let model = self.service.unpack(model, &self.staging).await?;
        self.archive = lone.filter(|path| model.iter().all(|file| file.path != *path));
        let adapter = self.service.unpack(adapter, &self.staging).await?;
        self.files = [model, attached(adapter), extras].concat();
        paths::check_distinct(self.files.iter().map(|file| file.path.as_str()))?;
        self.service.try_repair_from(&self.files).await;
        Ok(())
    }
}

/// Prefixes the paths of an adapter's files, so that they can join those of the base model.
pub fn attached(mut files: Vec<StoredFile>) -> Vec<StoredFile> {
    files.iter_mut().for_each(|file| file.path.insert_str(0, ADAPTER_FOLDER));
    files
}

/// Separates the model's files from the adapter's, whose paths lose their prefix.
pub(super) fn detached(files: Vec<StoredFile>) -> [Vec<StoredFile>; 2] {
    let (mut adapter, model): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| file.path.starts_with(ADAPTER_FOLDER));
    adapter.iter_mut().for_each(|file| file.path.replace_range(..ADAPTER_FOLDER.len(), ""));
    [model, adapter]
}

//! Checkpoints that are opened empty, filled request by request, and then completed.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::samples::has_only_samples;
use super::{CheckpointInfo, PartInfo, Service, Staging, Upload};
use crate::engine::base::names::{self, excerpt};
use crate::server::error::{Refusal, Result};
use crate::server::store::{StoredFile, ToRead, changed_meanwhile};
use crate::transfer::digests::check_digest;
use crate::transfer::hashing::HASHING_BYTES;
use crate::transfer::paths;

/// This many files are hashed at once when a checkpoint is completed.
const FILES_AT_ONCE: usize = 4;

pub struct PartRequest {
    pub checkpoint_id: String,
    pub path: String,
    pub part: Option<u64>,
    pub sha256: Option<String>,
    pub length: Option<u64>,
}

impl Service {
    /// Stores a file or a part, in place of any that was sent before under its name and number.
    /// A complete checkpoint takes only a good copy of a damaged file.
    pub async fn put_part(
        self: &Arc<Self>,
        request: PartRequest,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<PartInfo> {
        let PartRequest { checkpoint_id, path, part, sha256, length } = request;
        let id = checkpoint_id.clone();
        let opened = self.commit(|service| async move { service.records.keep_open(&id).await });
        let repaired = match opened.await {
            Ok(()) => None,
            Err(error) => {
                let mut damaged = self.records.damaged_files().await?.into_iter();
                let found =
                    damaged.find(|file| file.checkpoint_id == checkpoint_id && file.path == path);
                Some(found.filter(|_| part.is_none()).ok_or(error)?.sha256)
            }
        };
        let service = if repaired.is_some() { self.without_storage_quota() } else { self.clone() };
        let mut upload = Upload::new(&service);
        upload.admit(length)?;
        let mut file = upload.receive_alone(&path, content).await?;
        let info = PartInfo {
            path: file.path.clone(),
            part,
            bytes: file.bytes(),
            sha256: file.parts[0].sha256.clone(),
        };
        let check = |expected: &String| check_digest(&info.path, expected, &info.sha256);
        let checked = sha256.iter().chain(&repaired).try_for_each(check);
        if checked.is_ok() && repaired.is_some() {
            self.repair_from(std::slice::from_ref(&file)).await?;
        }
        if checked.is_err() || repaired.is_some() {
            upload.staging.discard().await;
            return Ok(checked.map(|()| info)?);
        }
        if let Some(number) = part {
            (file.sha256, file.parts[0].number) = (None, number);
        }
        self.commit(|service| async move {
            let Self { node, records, .. } = &*service;
            let replaced =
                records.put_part(&checkpoint_id, &file, node.limits.max_upload_bytes).await?;
            if part.is_some() {
                node.digests.hash_ahead(node.blobs.reader_for_request(), &checkpoint_id, &file);
            }
            upload.staging.keep(&[file]);
            node.blobs.delete(replaced).await;
            Ok(info)
        })
        .await
    }

    pub async fn remove_file(self: &Arc<Self>, checkpoint_id: String, path: String) -> Result<()> {
        self.delete(
            |service| async move { service.records.remove_file(&checkpoint_id, &path).await },
        )
        .await
    }

    /// Checks the files and seals the checkpoint. If they fail, it stays open for what is missing.
    ///
    /// Hashing a large file can outlast a proxy's timeout, so this goes on without the client,
    /// and asking again gives the answer.
    pub async fn complete_checkpoint(
        self: &Arc<Self>,
        id: String,
        digests: BTreeMap<String, String>,
    ) -> Result<CheckpointInfo> {
        self.commit(|service| async move {
            let staging = Arc::new(Staging::new(&service));
            let sealed = service.seal(&id, &digests, &staging).await;
            staging.discard().await;
            // If two requests race, the loser still gets the complete checkpoint.
            let checkpoint = service.records.checkpoint(&id).await?;
            match sealed {
                Ok(files) => service.try_repair_from(&files).await,
                Err(error) if checkpoint.is_open() => return Err(error),
                Err(_) => {}
            }
            for file in service.records.files(&checkpoint, ToRead::Nothing).await? {
                if let Some((expected, found)) = digests.get(&file.path).zip(file.sha256) {
                    check_digest(&file.path, expected, &found)?;
                }
            }
            service.inspect_checkpoint(&id).await
        })
        .await
    }

    async fn seal(
        self: &Arc<Self>,
        id: &str,
        digests: &BTreeMap<String, String>,
        staging: &Arc<Staging>,
    ) -> Result<Vec<StoredFile>> {
        self.records.keep_open(id).await?;
        let checkpoint = self.records.checkpoint(id).await?;
        let sent = self.records.files(&checkpoint, ToRead::All).await?;
        let files = match self.check_sent(id, &sent, digests, staging).await {
            Ok(files) => files,
            Err(error) => {
                // A part that is sent again is deleted under its readers.
                let now = self.records.files(&checkpoint, ToRead::Nothing).await?;
                let is_same = StoredFile::blobs(&now) == StoredFile::blobs(&sent);
                return Err(if is_same { error } else { changed_meanwhile() });
            }
        };
        let freed = self.records.seal(id, &sent, &files).await?;
        staging.keep(&files);
        // Jobs may be waiting for this checkpoint.
        self.node.announce_change();
        self.node.blobs.delete(freed).await;
        Ok(files)
    }

    /// Returns the files that the complete checkpoint will have.
    async fn check_sent(
        self: &Arc<Self>,
        id: &str,
        sent: &[StoredFile],
        digests: &BTreeMap<String, String>,
        staging: &Arc<Staging>,
    ) -> Result<Vec<StoredFile>> {
        check_complete(sent, digests)?;
        let mut files = sent.to_vec();
        // An `.npz` is a zip, but no archive of a model.
        if !has_only_samples(&files) {
            files = self.unpack(files, staging).await?;
            self.open_checkpoint(&files, None).await?;
        }
        let reading = |file: &StoredFile| {
            self.node.blobs.reading_memory(file.bytes()) + HASHING_BYTES.min(file.bytes())
        };
        self.claim_transfer(
            files.iter().map(reading).max().unwrap_or(0) * files.len().min(FILES_AT_ONCE) as u64,
        )
        .await?;
        let found = Vec::from_iter(
            files.iter().map(|file| self.node.digests.digest(&self.reader, id, file)),
        );
        let found: Vec<_> = stream::iter(found).buffered(FILES_AT_ONCE).try_collect().await?;
        files.iter_mut().zip(found).for_each(|(file, digest)| file.sha256 = Some(digest));
        for file in sent {
            let Some(expected) = digests.get(&file.path) else { continue };
            let is_same = |other: &&StoredFile| other.parts[0].blob.name == file.parts[0].blob.name;
            let hashed = files.iter().find(is_same).unwrap_or(file);
            let found = self.node.digests.digest(&self.reader, id, hashed).await?;
            check_digest(&file.path, expected, &found)?;
        }
        Ok(files)
    }
}

fn check_complete(files: &[StoredFile], digests: &BTreeMap<String, String>) -> Result<()> {
    let absent: Vec<_> =
        digests.keys().filter(|&path| files.iter().all(|file| file.path != *path)).collect();
    if files.is_empty() || !absent.is_empty() {
        let which = if absent.is_empty() {
            "the checkpoint's files".to_owned()
        } else {
            names::list(&absent)
        };
        return Err(Refusal::MissingInput
            .because(format!("send {which} first, with PUT /checkpoints/{{id}}/files/{{path}}")));
    }
    for file in files {
        let last = file.parts.last().map_or(0, |part| part.number);
        let is_missing =
            |number: &u64| file.parts.binary_search_by_key(number, |part| part.number).is_err();
        let missing: Vec<_> = (1..=last).filter(is_missing).take(1000).collect();
        if !missing.is_empty() {
            return Err(Refusal::MissingParts
                .because(format!("`{}` lacks the parts {missing:?}", excerpt(&file.path))));
        }
    }
    Ok(paths::check_distinct(files.iter().map(|file| file.path.as_str()))?)
}

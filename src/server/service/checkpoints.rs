//! Checkpoints: immutable sets of files.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::samples::has_only_samples;
use super::{Service, Upload, timestamp};
use crate::engine::base::names;
use crate::engine::checkpoint::{Checkpoint, InputFile};
use crate::engine::families::open_checkpoint;
use crate::engine::tensor::Tensor;
use crate::server::admission::WorkKind;
use crate::server::error::{Refusal, Result, not_found};
use crate::server::store::{
    CheckpointRow, Listed, NewCheckpoint, Page, Part, StoredFile, ToRead, new_id,
};
use crate::transfer::digests::FileInfo;

/// An immutable set of files: an upload, or a job's result.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Checkpoint)]
pub struct CheckpointInfo {
    pub id: String,
    pub name: Option<String>,
    /// `open` while files are being sent, and then `complete`.
    pub state: String,
    #[schema(format = DateTime)]
    pub created_at: String,
    pub bytes: u64,
    pub files: Vec<FileInfo>,
    /// While it is open, all that has arrived, so that a client can resume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<Vec<PartInfo>>,
    /// The paths of files that were found damaged in the store. Uploading one again repairs it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub damaged_files: Vec<String>,
    /// What it is quantized with, if anything. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<String>,
    /// Left out of lists, while a file is damaged, and if it holds only samples.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensors: Option<Vec<TensorInfo>>,
}

/// A file, or one numbered part of it, that has been stored.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = UploadedPart)]
pub struct PartInfo {
    pub path: String,
    /// Null for a file that was sent whole.
    pub part: Option<u64>,
    pub bytes: u64,
    pub sha256: String,
}

impl PartInfo {
    pub fn all_of(file: &StoredFile) -> impl Iterator<Item = Self> {
        // A client that resumes sends whatever is not listed.
        let whole = file.parts.iter().filter(|part| !part.blob.is_damaged);
        whole.map(|Part { number, blob, sha256 }| Self {
            path: file.path.clone(),
            part: file.sha256.is_none().then_some(*number),
            bytes: blob.bytes,
            sha256: sha256.clone(),
        })
    }
}

/// One tensor of a checkpoint.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = CheckpointTensor)]
pub struct TensorInfo {
    pub name: String,
    pub shape: Vec<u64>,
    pub dtype: String,
    /// What it takes in its file, with any scales.
    pub bytes: u64,
    /// Null unless it is quantized.
    pub scheme: Option<String>,
}

impl From<Tensor> for TensorInfo {
    fn from(tensor: Tensor) -> Self {
        let scheme = tensor.scheme();
        Self {
            dtype: tensor.dtype.to_string(),
            bytes: tensor.stored_bytes,
            scheme,
            name: tensor.name,
            shape: tensor.shape,
        }
    }
}

impl CheckpointInfo {
    fn new(row: CheckpointRow, files: &[StoredFile]) -> Self {
        Self {
            parts: row.is_open().then(|| files.iter().flat_map(PartInfo::all_of).collect()),
            id: row.id,
            name: row.name,
            state: row.state,
            created_at: timestamp(row.created_at),
            bytes: files.iter().map(StoredFile::bytes).sum(),
            files: files.iter().filter_map(StoredFile::info).collect(),
            damaged_files: files
                .iter()
                .filter(|file| file.is_damaged())
                .map(|file| file.path.clone())
                .collect(),
            quantization: None,
            tensors: None,
        }
    }

    fn with_contents(self, checkpoint: Checkpoint) -> Self {
        Self {
            quantization: checkpoint.quantization.tool().map(str::to_owned),
            tensors: Some(checkpoint.tensors.into_iter().map(Into::into).collect()),
            ..self
        }
    }
}

impl Service {
    pub fn input_files(&self, files: &[StoredFile]) -> Vec<InputFile> {
        let sources = self.reader.sources(files).into_iter();
        sources
            .zip(files)
            .map(|(source, file)| InputFile { path: file.path.clone(), source })
            .collect()
    }

    /// Refuses a checkpoint that is still open.
    pub async fn complete_files(&self, id: &str) -> Result<Vec<StoredFile>> {
        self.files_of_complete(id, ToRead::All).await
    }

    async fn files_of_complete(&self, id: &str, to_read: ToRead<'_>) -> Result<Vec<StoredFile>> {
        let checkpoint = self.records.checkpoint(id).await?;
        if checkpoint.is_open() {
            return Err(Refusal::CheckpointOpen.because(format!(
                "checkpoint `{id}` is still open; finish it with POST /checkpoints/{id}/complete"
            )));
        }
        // A complete checkpoint has files until it is deleted.
        Some(self.records.files(&checkpoint, to_read).await?)
            .filter(|files| !files.is_empty())
            .ok_or_else(|| not_found("checkpoint", id))
    }

    pub async fn open_checkpoint(
        &self,
        files: &[StoredFile],
        state_key: Option<String>,
    ) -> Result<Checkpoint> {
        let files = self.input_files(files);
        self.compute(WorkKind::StoredHeaders, move || open_checkpoint(files, state_key.as_deref()))
            .await
    }

    /// An upload without files makes an open checkpoint.
    pub async fn create_checkpoint(
        self: &Arc<Self>,
        name: Option<String>,
        upload: &Upload,
    ) -> Result<CheckpointInfo> {
        let mut contents = None;
        if !upload.files.is_empty() && !has_only_samples(&upload.files) {
            contents = Some(self.open_checkpoint(&upload.files, None).await?);
        }
        let (id, staging) = (new_id(), upload.staging.clone());
        let checkpoint = NewCheckpoint { id: id.clone(), name, files: upload.files.clone() };
        self.commit(|service| async move {
            service.records.insert_checkpoint(&checkpoint).await?;
            staging.keep(&checkpoint.files);
            Ok(())
        })
        .await?;
        tracing::info!(checkpoint.id = id, "checkpoint stored");
        // Opening it again could find the server overloaded, and the client would never learn the id.
        let row = self.records.checkpoint(&id).await?;
        let files = self.records.files(&row, ToRead::Nothing).await?;
        let info = CheckpointInfo::new(row, &files);
        Ok(contents.into_iter().fold(info, CheckpointInfo::with_contents))
    }

    pub async fn inspect_checkpoint(&self, id: &str) -> Result<CheckpointInfo> {
        let row = self.records.checkpoint(id).await?;
        if row.is_open() {
            let files = self.records.files(&row, ToRead::Nothing).await?;
            return Ok(CheckpointInfo::new(row, &files));
        }
        let files = self.complete_files(id).await?;
        let info = CheckpointInfo::new(row, &files);
        if !info.damaged_files.is_empty() || has_only_samples(&files) {
            return Ok(info);
        }
        Ok(info.with_contents(self.open_checkpoint(&files, None).await?))
    }

    pub async fn list_checkpoints(
        &self,
        name: Option<&str>,
        page: &Page,
    ) -> Result<Listed<CheckpointInfo>> {
        /// A file's digest, size and punctuation take about this much JSON.
        const FILE_BYTES: usize = 128;
        self.claim_parsing(Page::MEMORY_BYTES).await?;
        let mut listed = Listed::default();
        for row in self.records.checkpoints(name, page).await? {
            let files = self.records.files(&row, ToRead::Nothing).await?;
            let bytes = files.iter().map(|file| file.parts.len() * (file.path.len() + FILE_BYTES));
            if !listed.push(CheckpointInfo::new(row, &files), bytes.sum(), page) {
                break;
            }
        }
        Ok(listed)
    }

    pub async fn checkpoint_file(&self, id: &str, path: &str) -> Result<StoredFile> {
        let files = self.files_of_complete(id, ToRead::File(path)).await?;
        files.iter().find(|file| file.path == path).cloned().ok_or_else(|| {
            let paths: Vec<_> = files.iter().map(|file| &file.path).collect();
            let (path, paths) = (names::excerpt(path), names::list(&paths));
            Refusal::NotFound.because(format!("there is no file `{path}`; the files are {paths}"))
        })
    }

    pub async fn expire_checkpoint(self: &Arc<Self>, id: String, unused_since: i64) -> Result<()> {
        self.delete(|service| async move {
            let freed = service.records.expire_checkpoint(&id, unused_since).await;
            freed.inspect(|_| service.node.announce_change())
        })
        .await
    }

    pub async fn delete_checkpoint(self: &Arc<Self>, id: String) -> Result<()> {
        self.delete(|service| async move { service.records.delete_checkpoint(&id).await }).await
    }
}

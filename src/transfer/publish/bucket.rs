//! A prefix of an S3-compatible store. A file is staged as a multipart upload that lacks only its completion.

use std::io;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{
    MultipartId, ObjectMeta, ObjectStore, ObjectStoreExt, StaticCredentialProvider,
};

use super::contents::{Contents, JOURNAL, MAX_FILES, MAX_LIST_BYTES};
use super::folder::FileStore;
use super::package::{MANIFEST, Package, PackagedFile};
use super::{PublishAttempt, PublishError, ResumeState, SentParts};
use crate::transfer::blocking_sink::sha256_of;
use crate::transfer::clients::s3_refusal;

const PART_BYTES: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 4;

#[derive(Clone)]
pub struct Bucket {
    store: Arc<AmazonS3>,
    prefix: Key,
}

pub struct OpenUpload {
    key: Key,
    /// An empty file has no multipart upload.
    id: Option<MultipartId>,
    parts: Vec<PartId>,
}

fn part_bytes(file: &PackagedFile) -> u64 {
    PART_BYTES.max(file.bytes().div_ceil(MAX_PARTS))
}

pub fn buffer_bytes(package: &Package) -> u64 {
    let of_file = |file: &PackagedFile| file.bytes().min(PARTS_IN_FLIGHT as u64 * part_bytes(file));
    package.files.iter().map(of_file).max().unwrap_or(0)
}

impl From<object_store::Error> for PublishError {
    fn from(error: object_store::Error) -> Self {
        tracing::warn!(%error, "the object store failed");
        match s3_refusal(&error) {
            Some(cause) => Self::Permanent(cause.into()),
            None => Self::Transient("the object store failed; the log has the cause".into()),
        }
    }
}

impl Bucket {
    /// Replaces any key and session token that the environment has.
    pub fn with_key(builder: AmazonS3Builder, id: &str, secret: &str) -> AmazonS3Builder {
        let credential =
            AwsCredential { key_id: id.into(), secret_key: secret.into(), token: None };
        builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)))
    }

    pub fn new(builder: AmazonS3Builder, prefix: &str) -> anyhow::Result<Self> {
        Ok(Self { store: Arc::new(builder.build()?), prefix: Key::parse(prefix)? })
    }

    fn key(&self, path: &str) -> Result<Key, PublishError> {
        Key::parse(format!("{}/{path}", self.prefix))
            .map_err(|error| PublishError::Permanent(error.to_string()))
    }

    /// Reads the manifest or the journal, if it is among the `files`.
    async fn read_list(
        &self,
        files: &[(String, u64)],
        name: &str,
    ) -> Result<Option<Vec<u8>>, PublishError> {
        match files.iter().find(|(path, _)| path == name) {
            Some(&(_, bytes @ 1..=MAX_LIST_BYTES)) => {
                Ok(Some(self.store.get_range(&self.key(name)?, 0..bytes).await?.into()))
            }
            _ => Ok(None),
        }
    }

    async fn put_part(
        &self,
        file: &PackagedFile,
        (key, id): (&Key, &MultipartId),
        index: usize,
    ) -> io::Result<object_store::Result<PartId>> {
        let start = index as u64 * part_bytes(file);
        let bytes = file.read(start..start + part_bytes(file)).await?;
        Ok(self.store.put_part(key, id, index, bytes.into()).await)
    }

    /// Takes over an upload of the file that an earlier attempt has finished. The last part is sent again,
    /// since the swap must not be the first to find that the store has dropped the upload.
    async fn resume_upload(
        &self,
        file: &PackagedFile,
        resume_state: &mut ResumeState,
    ) -> Result<Option<OpenUpload>, PublishError> {
        let Some((id, SentParts { tags, .. })) = resume_state.finished_upload(&file.path) else {
            return Ok(None);
        };
        let (key, id) = (self.key(&file.path)?, id.clone());
        let mut parts = Vec::from_iter(tags.iter().map(|tag| PartId { content_id: tag.clone() }));
        parts.pop();
        match self.put_part(file, (&key, &id), parts.len()).await? {
            Err(object_store::Error::NotFound { .. }) => {
                resume_state.split_off(|path, _| path == file.path);
                return Ok(None);
            }
            last => parts.push(last?),
        }
        Ok(Some(OpenUpload { key, id: Some(id), parts }))
    }
}

impl FileStore for Bucket {
    type Staged = OpenUpload;

    async fn discard(&self, resume_state: &ResumeState) -> Result<(), PublishError> {
        for (path, id) in &resume_state.open_uploads {
            match self.store.abort_multipart(&self.key(path)?, id).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    async fn contents(&self) -> Result<Contents, PublishError> {
        let objects: Vec<_> =
            self.store.list(Some(&self.prefix)).take(MAX_FILES + 1).try_collect().await?;
        let file = |object: &ObjectMeta| {
            let path = object
                .location
                .as_ref()
                .strip_prefix(self.prefix.as_ref())?
                .strip_prefix(if self.prefix.is_root() { "" } else { "/" })?;
            Some((path.to_owned(), object.size))
        };
        let files = Vec::from_iter(objects.iter().filter_map(file));
        let manifest = self.read_list(&files, MANIFEST).await?;
        let journal = self.read_list(&files, JOURNAL).await?;
        Ok(Contents { files, manifest, journal })
    }

    async fn sha256(&self, path: &str) -> Result<String, PublishError> {
        sha256_of(self.store.get(&self.key(path)?).await?.into_stream().err_into()).await
    }

    async fn stage(
        &self,
        file: &PackagedFile,
        attempt: &PublishAttempt<'_>,
        resume_state: &mut ResumeState,
    ) -> Result<OpenUpload, PublishError> {
        let key = self.key(&file.path)?;
        if file.bytes() == 0 {
            return Ok(OpenUpload { key, id: None, parts: Vec::new() });
        } else if let Some(upload) = self.resume_upload(file, resume_state).await? {
            return Ok(upload);
        }
        let id = self.store.create_multipart(&key).await?;
        resume_state.open_uploads.push((file.path.clone(), id.clone()));
        if let Err(error) = (attempt.record)(resume_state.clone()).await {
            // No later attempt will know of it.
            self.store.abort_multipart(&key, &id).await?;
            return Err(error.into());
        }
        let upload = (&key, &id);
        let send = |index| async move {
            Ok::<_, PublishError>(self.put_part(file, upload, index).await??)
        };
        let indices = stream::iter(0..file.bytes().div_ceil(part_bytes(file)) as usize);
        let parts: Vec<_> = indices.map(send).buffered(PARTS_IN_FLIGHT).try_collect().await?;
        let tags = parts.iter().map(|part| part.content_id.clone()).collect();
        resume_state.sent.insert(id.clone(), SentParts { sha256: file.sha256.clone(), tags });
        Ok(OpenUpload { key, id: Some(id), parts })
    }

    async fn install(&self, OpenUpload { key, id, parts }: OpenUpload) -> Result<(), PublishError> {
        match id {
            Some(id) => self.store.complete_multipart(&key, &id, parts).await?,
            None => self.store.put(&key, Vec::new().into()).await?,
        };
        Ok(())
    }

    async fn delete(&self, path: &str) -> Result<(), PublishError> {
        Ok(self.store.delete(&self.key(path)?).await?)
    }
}

//! A prefix of an S3-compatible store. A file is staged as a multipart upload that lacks only its completion.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{
    MultipartId, ObjectMeta, ObjectStore, ObjectStoreExt, StaticCredentialProvider,
};

use super::contents::{Contents, JOURNAL, MAX_FILES, MAX_LIST_BYTES};
use super::folder::Folder;
use super::package::{MANIFEST, Package, PackagedFile, sha256_of};
use super::{Attempt, Footprint, Setback};

const PART_BYTES: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 4;

#[derive(Clone)]
pub struct Bucket {
    store: Arc<AmazonS3>,
    prefix: Key,
}

/// A store charges for the parts of an upload until it is completed or aborted.
pub struct OpenUpload {
    store: Arc<AmazonS3>,
    key: Key,
    /// An empty file has none.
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

impl Drop for OpenUpload {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            let (store, key) = (self.store.clone(), self.key.clone());
            tokio::spawn(async move { store.abort_multipart(&key, &id).await });
        }
    }
}

/// The store's own message may name the operator's endpoint, so it is only logged.
impl From<object_store::Error> for Setback {
    fn from(error: object_store::Error) -> Self {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        tracing::warn!(%error, "the object store failed");
        match error {
            PermissionDenied { .. } | Unauthenticated { .. } => {
                Self::lasting("the object store refuses the credentials")
            }
            _ if error.to_string().contains("Received redirect") => Self::lasting(
                "the bucket is in another region than the server's AWS_DEFAULT_REGION names",
            ),
            NotFound { .. } => {
                Self::passing("the object store lacks the bucket, or has lost the upload")
            }
            _ => Self::passing("the object store failed; the log has the cause"),
        }
    }
}

impl Bucket {
    /// In place of any key and session token that the environment has.
    pub fn with_key(builder: AmazonS3Builder, id: &str, secret: &str) -> AmazonS3Builder {
        let credential =
            AwsCredential { key_id: id.into(), secret_key: secret.into(), token: None };
        builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)))
    }

    pub fn new(builder: AmazonS3Builder, prefix: &str) -> anyhow::Result<Self> {
        Ok(Self { store: Arc::new(builder.build()?), prefix: Key::parse(prefix)? })
    }

    fn key(&self, path: &str) -> Result<Key, Setback> {
        Key::parse(format!("{}/{path}", self.prefix)).map_err(Setback::lasting)
    }

    /// The manifest or the journal, if it is among the `files`.
    async fn read_list(
        &self,
        files: &[(String, u64)],
        name: &str,
    ) -> Result<Option<Vec<u8>>, Setback> {
        match files.iter().find(|(path, _)| path == name) {
            Some(&(_, bytes @ 1..=MAX_LIST_BYTES)) => {
                Ok(Some(self.store.get_range(&self.key(name)?, 0..bytes).await?.into()))
            }
            _ => Ok(None),
        }
    }
}

impl Folder for Bucket {
    type Staged = OpenUpload;

    async fn contents(&self, attempt: &Attempt<'_>) -> Result<Contents, Setback> {
        for (path, id) in attempt.earlier.iter().flat_map(|earlier| &earlier.open_uploads) {
            match self.store.abort_multipart(&self.key(path)?, id).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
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

    async fn sha256(&self, path: &str) -> Result<String, Setback> {
        sha256_of(self.store.get(&self.key(path)?).await?.into_stream().err_into()).await
    }

    async fn stage(
        &self,
        file: &PackagedFile,
        attempt: &Attempt<'_>,
        footprint: &mut Footprint,
    ) -> Result<OpenUpload, Setback> {
        let (store, key) = (&self.store, &self.key(&file.path)?);
        let mut upload =
            OpenUpload { store: store.clone(), key: key.clone(), id: None, parts: Vec::new() };
        if file.bytes() == 0 {
            return Ok(upload);
        }
        let id = &store.create_multipart(key).await?;
        upload.id = Some(id.clone());
        footprint.open_uploads.push((file.path.clone(), id.clone()));
        (attempt.record)(footprint.clone()).await?;
        let step = part_bytes(file);
        let send = |index: u64| async move {
            let bytes = file.read(index * step..(index + 1) * step).await?;
            Ok::<_, Setback>(store.put_part(key, id, index as usize, bytes.into()).await?)
        };
        let parts =
            stream::iter(0..file.bytes().div_ceil(step)).map(send).buffered(PARTS_IN_FLIGHT);
        upload.parts = parts.try_collect().await?;
        Ok(upload)
    }

    async fn install(&self, mut upload: OpenUpload) -> Result<(), Setback> {
        let parts = std::mem::take(&mut upload.parts);
        match &upload.id {
            Some(id) => self.store.complete_multipart(&upload.key, id, parts).await?,
            None => self.store.put(&upload.key, Vec::new().into()).await?,
        };
        upload.id = None;
        Ok(())
    }

    async fn delete(&self, path: &str) -> Result<(), Setback> {
        Ok(self.store.delete(&self.key(path)?).await?)
    }
}

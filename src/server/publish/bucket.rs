//! A prefix of an S3-compatible store.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential};
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{
    MultipartId, ObjectMeta, ObjectStore, ObjectStoreExt, StaticCredentialProvider,
};

use super::folder::Folder;
use super::package::{Contents, MANIFEST, MAX_FILES, MAX_MANIFEST_BYTES, PackagedFile};
use super::{Attempt, Footprint, Setback};

const PART_BYTES: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 4;

pub struct Bucket {
    store: Arc<AmazonS3>,
    prefix: Key,
}

/// A store charges for the parts of an upload until it is completed or aborted.
struct OpenUpload {
    store: Arc<AmazonS3>,
    key: Key,
    id: Option<MultipartId>,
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
}

impl Folder for Bucket {
    async fn contents(&self, attempt: &Attempt<'_>) -> Result<Contents, Setback> {
        if let Some(Footprint { open_upload: Some((path, id)) }) = &attempt.earlier {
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
        let manifest = match files.iter().find(|(path, _)| path == MANIFEST) {
            Some(&(_, bytes @ 1..=MAX_MANIFEST_BYTES)) => {
                Some(self.store.get_range(&self.key(MANIFEST)?, 0..bytes).await?.into())
            }
            _ => None,
        };
        Ok(Contents { files, manifest })
    }

    async fn delete(&self, path: &str) -> Result<(), Setback> {
        Ok(self.store.delete(&self.key(path)?).await?)
    }

    async fn put(&self, file: &PackagedFile, attempt: &Attempt<'_>) -> Result<(), Setback> {
        let (store, key) = (&self.store, &self.key(&file.path)?);
        if file.bytes() <= PART_BYTES {
            return Ok(store.put(key, file.read(0..file.bytes()).await?.into()).await.map(drop)?);
        }
        let id = &store.create_multipart(key).await?;
        let mut upload =
            OpenUpload { store: store.clone(), key: key.clone(), id: Some(id.clone()) };
        (attempt.record)(Footprint { open_upload: Some((file.path.clone(), id.clone())) }).await?;
        let step = PART_BYTES.max(file.bytes().div_ceil(MAX_PARTS));
        let send = |index: u64| async move {
            let bytes = file.read(index * step..(index + 1) * step).await?;
            Ok::<_, Setback>(store.put_part(key, id, index as usize, bytes.into()).await?)
        };
        let parts =
            stream::iter(0..file.bytes().div_ceil(step)).map(send).buffered(PARTS_IN_FLIGHT);
        store.complete_multipart(key, id, parts.try_collect().await?).await?;
        upload.id = None;
        Ok(())
    }
}

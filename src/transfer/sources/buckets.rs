//! Prefixes of an S3-compatible store that the operator allows.

use std::sync::Arc;

use anyhow::Context;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use super::{Fetch, ListedFile, MAX_LISTED_FILES, unavailable};
use crate::transfer::clients::{s3_builder, s3_refusal};
use crate::transfer::error::{Error, Result};

fn cause(error: &object_store::Error) -> &'static str {
    tracing::warn!(%error, "cannot read a source");
    s3_refusal(error).unwrap_or("the object store failed; the log has the cause")
}

pub struct Root {
    bucket: String,
    prefix: Path,
    store: Arc<AmazonS3>,
}

impl Root {
    pub fn new(url: &str, instance_role: bool) -> anyhow::Result<Self> {
        let rest = url.trim_start_matches("s3://");
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let (builder, has_keys) = s3_builder(bucket);
        let store = builder.with_skip_signature(!has_keys && !instance_role).build();
        let store = Arc::new(store.with_context(|| format!("cannot use --source-root {url}"))?);
        Ok(Self { bucket: bucket.to_owned(), prefix: Path::parse(prefix)?, store })
    }

    /// Returns the key that `bucket/key` names, if it lies under this root.
    pub fn key_of(&self, source: &str) -> Option<Path> {
        let (bucket, key) = source.split_once('/').unwrap_or((source, ""));
        Path::parse(key)
            .ok()
            .filter(|key| bucket == self.bucket && key.prefix_matches(&self.prefix))
    }

    /// Lists the objects under a prefix, or else the one object of that name.
    pub async fn list(&self, key: &Path) -> Result<Vec<ListedFile>> {
        let file = |object: &ObjectMeta, path: &str| ListedFile {
            path: path.trim_start_matches('/').to_owned(),
            bytes: object.size,
            location: object.location.to_string(),
            sha256: None,
        };
        let objects: Vec<_> = self
            .store
            .list(Some(key))
            .take(MAX_LISTED_FILES + 1)
            .try_collect()
            .await
            .map_err(|error| self.cannot_list(key, &error))?;
        if objects.is_empty() {
            return self.find(key, key.filename().unwrap_or_default()).await.map(Vec::from_iter);
        }
        // Consoles mark a folder with an empty object.
        let files = objects.iter().filter(|object| object.size > 0);
        Ok(files
            .filter_map(|object| {
                Some(file(object, object.location.as_ref().strip_prefix(key.as_ref())?))
            })
            .collect())
    }

    /// Returns the object of exactly this key, if there is one, under the name `path`.
    pub async fn find(&self, key: &Path, path: &str) -> Result<Option<ListedFile>> {
        match self.store.head(key).await {
            Ok(ObjectMeta { size: bytes, .. }) => Ok(Some(ListedFile {
                path: path.into(),
                bytes,
                location: key.to_string(),
                sha256: None,
            })),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.cannot_list(key, &error)),
        }
    }

    fn cannot_list(&self, key: &Path, error: &object_store::Error) -> Error {
        unavailable(format!("cannot list `s3://{}/{key}`: {}", self.bucket, cause(error)))
    }

    pub fn fetcher(&self, file: &ListedFile) -> Fetch {
        let (store, location) = (self.store.clone(), file.location.clone());
        Box::new(move |range| {
            let (store, key) = (store.clone(), Path::parse(&location));
            let read = async move { store.get_range(&key?, range).await };
            read.map(|bytes| bytes.map_err(|error| cause(&error).to_owned())).boxed()
        })
    }
}

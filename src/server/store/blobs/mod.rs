//! Immutable runs of bytes under random names. No user's text is ever part of a stored path.

mod checksums;
mod cleanup;
mod file;
mod read;
mod source;
mod write;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::StreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};

pub use checksums::Checksums;
pub use file::{Part, StoredFile};
pub use read::{BlobReader, damage_message};
pub use write::BlobWriter;

use super::Database;
use crate::transfer::clients::s3_builder;
use crate::transfer::disk::free_bytes;

/// The store's root holds the folder of blobs, and a file that names their database.
const BLOBS: &str = "blobs";
const INSTALLATION: &str = "installation";

#[derive(Clone)]
pub struct Blob {
    pub name: String,
    pub bytes: u64,
    pub checksums: Checksums,
    /// This is true if an earlier read found the blob damaged.
    pub is_damaged: bool,
}

impl Blob {
    /// A blob that is recorded without checksums fails every read.
    pub(super) fn recorded(name: String, bytes: i64, checksums: Option<&str>) -> Self {
        let checksums = Checksums::decode(checksums.unwrap_or_default());
        Self { name, bytes: bytes as u64, checksums, is_damaged: false }
    }
}

#[derive(Clone)]
pub struct Blobs {
    store: Arc<dyn ObjectStore>,
    root: Key,
    backend: Backend,
    database: Database,
}

#[derive(Clone)]
enum Backend {
    /// The blobs are in this folder.
    Disk(Arc<Path>),
    Bucket(Arc<object_store::aws::AmazonS3>),
}

impl Blobs {
    pub fn on_disk(root: &Path, database: Database) -> io::Result<Self> {
        let directory = root.join(BLOBS);
        std::fs::create_dir_all(&directory)?;
        let store = Arc::new(LocalFileSystem::new_with_prefix(root)?.with_fsync(true));
        Ok(Self { store, root: Key::default(), backend: Backend::Disk(directory.into()), database })
    }

    /// `location` is a bucket, with any prefix after a slash.
    pub fn in_bucket(
        location: &str,
        instance_role: bool,
        database: Database,
    ) -> anyhow::Result<Self> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let (builder, has_keys) = s3_builder(bucket);
        ensure!(
            has_keys || instance_role,
            "--store-url needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or --store-instance-role"
        );
        let store = Arc::new(builder.build()?);
        let backend = Backend::Bucket(store.clone());
        Ok(Self { store, root: Key::parse(prefix)?, backend, database })
    }

    /// Makes sure that the store and the database belong together, since clean-up deletes whatever
    /// the one holds and the other does not name.
    pub async fn pair_with(&self, installation: &str) -> anyhow::Result<()> {
        let marker = self.root.clone().join(INSTALLATION);
        let belongs = match self.store.get(&marker).await {
            Ok(found) => found.bytes().await?.trim_ascii() == installation.as_bytes(),
            Err(object_store::Error::NotFound { .. }) => {
                let agree = match self.database.any_recorded_blob().await? {
                    Some(blob) => self.store.head(&self.key(&blob)).await.is_ok(),
                    None => {
                        !matches!(self.store.list(Some(&self.folder())).next().await, Some(Ok(_)))
                    }
                };
                if agree {
                    let written = self.store.put(&marker, installation.to_owned().into()).await;
                    written.context("cannot write to the store")?;
                }
                agree
            }
            Err(error) => return Err(error).context("cannot read the store"),
        };
        ensure!(
            belongs,
            "the store and the database do not belong together; give each database a directory or \
             prefix of its own, and every process of a cluster the same --store-url"
        );
        Ok(())
    }

    fn folder(&self) -> Key {
        self.root.clone().join(BLOBS)
    }

    fn key(&self, blob: &str) -> Key {
        self.folder().join(blob)
    }

    /// Returns the folder for nameless temporary files.
    pub fn scratch(&self) -> PathBuf {
        match &self.backend {
            Backend::Disk(directory) => directory.to_path_buf(),
            Backend::Bucket(_) => std::env::temp_dir(),
        }
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let Backend::Disk(directory) = &self.backend else { return Ok(u64::MAX) };
        free_bytes(directory)
    }

    pub async fn check(&self) -> io::Result<()> {
        tempfile::tempfile_in(self.scratch())?;
        Ok(self.store.head(&self.root.clone().join(INSTALLATION)).await.map(drop)?)
    }
}

impl Backend {
    /// Marks the failures that time may cure.
    fn error(&self, error: object_store::Error) -> io::Error {
        match (self, error) {
            (Self::Bucket(_), error @ object_store::Error::Generic { .. }) => unavailable(error),
            (_, error) => error.into(),
        }
    }
}

/// Makes an error that `Error::is_unavailable` recognizes, even after it has passed through the engine.
fn unavailable(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::HostUnreachable, cause.to_string())
}

//! Publishes results: to a directory, a bucket, a Hugging Face Hub or an Ollama server.
//!
//! Publishing can be repeated. An attempt knows whether an earlier one had begun, and takes up or removes
//! what that left unfinished.

mod address;
mod allowed;
mod bucket;
mod card;
mod contents;
mod directory;
mod folder;
mod hub;
mod metadata;
mod ollama;
mod options;
mod package;
mod resume;

use std::io;

use futures::future::BoxFuture;
use tokio_util::task::TaskTracker;

pub use address::{Address, is_hub_id};
pub use allowed::Destinations;
pub use bucket::Bucket;
pub use card::{Card, Origin};
pub use directory::Directory;
pub use hub::Repository;
pub use ollama::OllamaModel;
pub use options::{Publishing, check_distinct, labels};
pub use package::{Package, PackagedFile};
pub use resume::ResumeState;

use super::clients::RequestError;
use super::error::Error;
use super::storage_path::real_path;
use folder::FileStore;
use resume::SentParts;

/// A publisher writes to one destination, and holds the credentials for it.
pub enum Publisher {
    Directory(Directory),
    Bucket(Bucket),
    Hub(Repository),
    Ollama(OllamaModel),
}

pub struct PublishAttempt<'a> {
    pub overwrite: bool,
    /// If another tenant has published there, `overwrite` is ruled out.
    pub belongs_to_other_tenant: bool,
    pub earlier: Option<ResumeState>,
    /// This runs what must not be cut short. Whoever gives the attempt up has to wait for it.
    pub swap: &'a TaskTracker,
    /// This keeps the state for the next attempt. It fails if this attempt has been superseded.
    pub record: &'a (dyn Fn(ResumeState) -> BoxFuture<'a, io::Result<()>> + Sync),
}

impl PublishAttempt<'_> {
    /// Refuses a destination that is in use. `taken` says by what.
    fn occupied(&self, taken: &str) -> PublishError {
        PublishError::Permanent(match self.belongs_to_other_tenant {
            true => "it holds what another tenant has published; choose another destination".into(),
            false => format!("{taken}; choose another destination, or ask to overwrite it"),
        })
    }
}

/// The messages are shown to the job's owner.
#[derive(Debug, thiserror::Error)]
pub enum PublishError {
    /// Another attempt may succeed.
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Permanent(String),
}

impl PublishError {
    pub fn new(message: String, is_transient: bool) -> Self {
        if is_transient { Self::Transient(message) } else { Self::Permanent(message) }
    }
}

impl From<RequestError> for PublishError {
    fn from(error: RequestError) -> Self {
        Self::new(error.to_string(), error.is_transient())
    }
}

impl From<Error> for PublishError {
    fn from(error: Error) -> Self {
        Self::Permanent(error.to_string())
    }
}

impl From<io::Error> for PublishError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{
            InvalidFilename, IsADirectory, NotADirectory, PermissionDenied, ReadOnlyFilesystem,
        };
        let permanent =
            [InvalidFilename, IsADirectory, NotADirectory, PermissionDenied, ReadOnlyFilesystem];
        Self::new(error.to_string(), !permanent.contains(&error.kind()))
    }
}

impl Publisher {
    /// Returns a key that is equal for all addresses of one place. A second mount can still make one
    /// directory look like two, so directories also have a lock.
    pub fn key(&self, address: &Address) -> String {
        match self {
            Self::Directory(directory) => real_path(&directory.path).display().to_string(),
            Self::Bucket(_) => address.to_string(),
            Self::Hub(_) => address.to_string().to_lowercase(),
            Self::Ollama(model) => model.key(),
        }
    }

    /// Returns the memory that publishing the package takes.
    pub fn buffer_bytes(&self, package: &Package) -> u64 {
        match self {
            Self::Directory(_) | Self::Ollama(_) => 2 * package::STREAM_BYTES,
            Self::Bucket(_) => bucket::buffer_bytes(package),
            Self::Hub(_) => hub::buffer_bytes(package),
        }
    }

    /// Comes after the last attempt, unless that has succeeded. A store charges for the parts of an
    /// upload for as long as it is open.
    pub async fn abandon(&self, resume_state: &ResumeState) {
        if let Self::Bucket(bucket) = self
            && let Err(error) = bucket.discard(resume_state).await
        {
            tracing::warn!(%error, "cannot remove an unfinished upload");
        }
    }

    pub async fn publish(
        &self,
        package: &Package,
        attempt: &PublishAttempt<'_>,
    ) -> Result<(), PublishError> {
        match self {
            Self::Directory(directory) => {
                folder::publish(&directory.locked().await?, package, attempt).await
            }
            Self::Bucket(bucket) => folder::publish(bucket, package, attempt).await,
            Self::Hub(repository) => repository.publish(package, attempt).await,
            Self::Ollama(model) => model.publish(package, attempt).await,
        }
    }
}

//! Publishes to a place that cannot change several files in one step.
//!
//! Every file is first staged where no loader sees it. Whatever fails up to then, the place keeps the
//! model that it had. The swap then only removes and names files. It is never cancelled, and if the
//! process dies in it, the next attempt finds in the journal which files are the old model's.

use std::io;

use super::contents::{Contents, JOURNAL};
use super::package::{Package, PackagedFile};
use super::{PublishAttempt, PublishError, ResumeState};

pub trait FileStore: Clone + Send + Sync + 'static {
    /// A staged file is complete, but no loader sees it yet.
    type Staged: Send + 'static;

    /// Gives up the files that an attempt had staged.
    async fn discard(&self, resume_state: &ResumeState) -> Result<(), PublishError>;

    async fn contents(&self) -> Result<Contents, PublishError>;

    async fn sha256(&self, path: &str) -> Result<String, PublishError>;

    /// Takes up what `resume_state` holds of the file, and adds to it what a later attempt could not find by itself.
    async fn stage(
        &self,
        file: &PackagedFile,
        attempt: &PublishAttempt<'_>,
        resume_state: &mut ResumeState,
    ) -> Result<Self::Staged, PublishError>;

    /// The file appears whole, or not at all.
    fn install(&self, file: Self::Staged) -> impl Future<Output = Result<(), PublishError>> + Send;

    fn delete(&self, path: &str) -> impl Future<Output = Result<(), PublishError>> + Send;
}

pub async fn publish<F: FileStore>(
    folder: &F,
    package: &Package,
    attempt: &PublishAttempt<'_>,
) -> Result<(), PublishError> {
    let mut resume_state = attempt.earlier.clone().unwrap_or_default();
    let is_stale = |path: &str, sha256: Option<&str>| {
        sha256.is_none() || sha256 != package.find(path).map(|file| file.sha256.as_str())
    };
    folder.discard(&resume_state.split_off(is_stale)).await?;
    let contents = folder.contents().await?;
    if contents.seem_to_match(package, attempt) && has_every_file(folder, package).await? {
        return folder.discard(&resume_state).await;
    }
    let (to_remove, mut staged) = (contents.to_remove(package, attempt)?, Vec::new());
    let journal = contents.new_journal(&to_remove, package);
    for file in journal.iter().chain(&package.files) {
        // This stops an attempt that has lost its lease.
        (attempt.record)(resume_state.clone()).await?;
        staged.push(folder.stage(file, attempt, &mut resume_state).await?);
    }
    (attempt.record)(resume_state).await?;
    let journal = journal.map(|_| staged.remove(0));
    let swapping = attempt.swap.spawn(swap(folder.clone(), to_remove, journal, staged));
    swapping.await.map_err(io::Error::from)?
}

/// A manifest does not vouch for the files beside it.
async fn has_every_file(folder: &impl FileStore, package: &Package) -> Result<bool, PublishError> {
    for file in &package.files {
        if folder.sha256(&file.path).await? != file.sha256 {
            return Ok(false);
        }
    }
    Ok(true)
}

/// All of the old model goes before any of the new one appears, so that the two are never mixed.
async fn swap<F: FileStore>(
    folder: F,
    to_remove: Vec<String>,
    journal: Option<F::Staged>,
    files: Vec<F::Staged>,
) -> Result<(), PublishError> {
    let has_journal = journal.is_some();
    if let Some(journal) = journal {
        folder.install(journal).await?;
    }
    for path in &to_remove {
        folder.delete(path).await?;
    }
    for file in files {
        folder.install(file).await?;
    }
    if has_journal {
        folder.delete(JOURNAL).await?;
    }
    Ok(())
}

//! Fetches files while their job still runs. The job may yet replace one, so each waits in a folder of its
//! own until the job's result names its SHA-256. Whatever fails here is fetched again with the result.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indicatif::ProgressBar;
use tempfile::TempDir;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::Remote;
use super::download::{Download, PIECES_IN_FLIGHT, pieces_of_each, spawn};
use crate::cli::output::Draft;
use crate::engine::base::lock;
use crate::server::service::FinishedFiles;
use crate::transfer::digests::FileInfo;
use crate::transfer::disk::DiskFile;

const WAIT_SECONDS: &str = "30";
/// A server that is stopping answers at once, so an answer with no news is followed by a pause.
const PAUSE: Duration = Duration::from_millis(250);
const REDRAW: Duration = Duration::from_millis(100);
const NAME: &str = "file";

/// The keys are the files' paths.
type Copies = Arc<Mutex<HashMap<String, EarlyCopy>>>;

/// Dropping this stops the downloads, and removes their files.
#[derive(Default)]
pub struct EarlyFiles {
    watching: Option<AbortOnDropHandle<anyhow::Result<()>>>,
    copies: Copies,
}

struct EarlyCopy {
    sha256: String,
    saving: AbortOnDropHandle<anyhow::Result<()>>,
    folder: TempDir,
    /// This is never drawn, since the job's own progress is on the screen.
    fetched: ProgressBar,
}

impl EarlyFiles {
    /// `scratch` is a folder on the result's disk.
    pub fn start(remote: &Remote, job_id: &str, scratch: &Path) -> Self {
        let copies = Copies::default();
        let watching = watch(remote.clone(), job_id.into(), scratch.into(), copies.clone());
        Self { watching: Some(spawn(watching)), copies }
    }

    /// Begins no more downloads, and gives up those that are not of the `result`.
    pub(super) fn keep_only(&self, result: &[FileInfo]) {
        self.watching.iter().for_each(AbortOnDropHandle::abort);
        lock(&self.copies).retain(|path, copy| {
            result.iter().any(|file| file.path == *path && file.sha256 == copy.sha256)
        });
    }

    pub(super) fn has(&self, file: &FileInfo) -> bool {
        lock(&self.copies).get(&file.path).is_some_and(|copy| copy.sha256 == file.sha256)
    }

    /// Waits for the file's download. Returns false if there is no good copy of it.
    pub(super) async fn move_into(
        &self,
        draft: &Draft,
        file: &FileInfo,
        bar: &ProgressBar,
    ) -> io::Result<bool> {
        let copy = lock(&self.copies).remove(&file.path).filter(|copy| copy.sha256 == file.sha256);
        let Some(EarlyCopy { mut saving, folder, fetched, .. }) = copy else { return Ok(false) };
        let mut shown = 0;
        let is_good = loop {
            let ended = tokio::time::timeout(REDRAW, &mut saving).await;
            let before = std::mem::replace(&mut shown, fetched.position());
            bar.inc(shown - before);
            if let Ok(saved) = ended {
                break matches!(saved, Ok(Ok(())));
            }
        };
        match is_good {
            true => draft.move_in(&folder.path().join(NAME), &file.path)?,
            false => bar.dec(shown),
        }
        Ok(is_good)
    }
}

async fn watch(
    remote: Remote,
    job_id: String,
    scratch: PathBuf,
    copies: Copies,
) -> anyhow::Result<()> {
    let (route, slots, mut known) =
        ("finished-files", Arc::new(Semaphore::new(PIECES_IN_FLIGHT)), 0);
    loop {
        let query = [("known", &known.to_string()[..]), ("wait", WAIT_SECONDS)];
        let FinishedFiles { state, items } = remote.get(&["jobs", &job_id, route], &query).await?;
        if state.is_final() {
            return Ok(());
        }
        if items.len() == known {
            tokio::time::sleep(PAUSE).await;
        }
        known = items.len();
        let pieces = pieces_of_each(&items);
        for info in items {
            let (path, sha256) = (info.path.clone(), info.sha256.clone());
            if lock(&copies).get(&path).is_some_and(|copy| copy.sha256 == sha256) {
                continue;
            }
            let (remote, job_id, fetched) = (remote.clone(), job_id.clone(), ProgressBar::hidden());
            let download = Download { remote, job_id, route, info, bar: fetched.clone() };
            let folder = tempfile::tempdir_in(&scratch)?;
            let (place, slots) = (folder.path().join(NAME), slots.clone());
            let saving = spawn(async move {
                let _slots = slots.acquire_many(pieces as u32).await?;
                download.save(DiskFile::create(place)?, pieces).await
            });
            lock(&copies).insert(path, EarlyCopy { sha256, saving, folder, fetched });
        }
    }
}

//! A directory on the server's own disks.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempPath;
use tokio::task::spawn_blocking;

use super::contents::{Contents, JOURNAL, MAX_FILES, MAX_LIST_BYTES};
use super::folder::FileStore;
use super::package::{MANIFEST, PackagedFile};
use super::{PublishAttempt, PublishError, ResumeState};
use crate::engine::io::open_file;
use crate::transfer::blocking_sink::BlockingSink;
use crate::transfer::disk::DiskFile;

/// The name of a staged file begins with this.
const UNFINISHED: &str = ".quantd-unfinished-";

#[derive(Clone)]
pub struct Directory {
    /// The root has its links resolved.
    root: PathBuf,
    pub(super) path: PathBuf,
    _lock: Option<Arc<File>>,
}

pub struct Staged {
    file: TempPath,
    place: PathBuf,
}

/// Makes a change to the entry of `path` survive a loss of power.
fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

impl Directory {
    pub fn new(root: PathBuf, path: PathBuf) -> Self {
        Self { root, path, _lock: None }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, PublishError> {
        let directory = self.clone();
        Ok(spawn_blocking(|| work(directory)).await.map_err(io::Error::from)??)
    }

    /// Makes a folder, and those above it, unless a link would take it out of the root.
    fn make(&self, folder: &Path) -> io::Result<()> {
        let existing = folder.ancestors().find(|above| above.symlink_metadata().is_ok());
        let existing = existing.unwrap_or(folder);
        if !existing.canonicalize().is_ok_and(|real| real.starts_with(&self.root)) {
            let problem = "a link on the way leaves the --destination-root, or the destination";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
        } else if !existing.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        fs::create_dir_all(folder)?;
        let mut changed =
            folder.ancestors().skip(1).take_while(|above| above.starts_with(existing));
        changed.try_for_each(|above| File::open(above)?.sync_all())
    }

    /// Makes the directory, and keeps other publishers out of it until the result is dropped. Nothing is
    /// then written through a link that leaves it.
    pub(super) async fn locked(&self) -> Result<Self, PublishError> {
        let lock = |directory: Self| {
            directory.make(&directory.path)?;
            let (path, opened) = (directory.path.canonicalize()?, File::open(&directory.path)?);
            match opened.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    Err(io::Error::other("another result is being written there"))
                }
                // NFS has no such lock for a directory, so the database's lock has to suffice.
                _ => Ok(Self { root: path.clone(), path, _lock: Some(Arc::new(opened)) }),
            }
        };
        self.blocking(lock).await
    }

    /// Follows no link within it.
    fn list(&self) -> io::Result<Contents> {
        let (mut contents, mut folders) = (Contents::default(), vec![String::new()]);
        while let Some(folder) = folders.pop().filter(|_| contents.files.len() <= MAX_FILES) {
            for entry in fs::read_dir(self.path.join(&folder))?.take(MAX_FILES + 1) {
                let entry = entry?;
                let path = format!("{folder}{}", entry.file_name().to_string_lossy());
                let metadata = entry.metadata()?;
                if metadata.is_dir() {
                    folders.push(path + "/");
                } else if path.starts_with(UNFINISHED) {
                    fs::remove_file(entry.path())?;
                } else {
                    if metadata.is_file() && [MANIFEST, JOURNAL].contains(&path.as_str()) {
                        let Contents { manifest, journal, .. } = &mut contents;
                        let list = if path == MANIFEST { manifest } else { journal };
                        let mut file = File::open(entry.path())?.take(MAX_LIST_BYTES);
                        file.read_to_end(list.insert(Vec::new()))?;
                    }
                    contents.files.push((path, metadata.len()));
                }
            }
        }
        Ok(contents)
    }

    /// Finds now whatever would keep the file from its place later.
    fn begin(&self, place: &Path) -> io::Result<(DiskFile, TempPath)> {
        self.make(place.parent().unwrap_or(&self.path))?;
        if place.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let problem = format!("`{}` is a folder", place.display());
            return Err(io::Error::new(io::ErrorKind::IsADirectory, problem));
        }
        let create = |path: &Path| DiskFile::create(path.to_owned());
        Ok(tempfile::Builder::new().prefix(UNFINISHED).make_in(&self.path, create)?.into_parts())
    }
}

impl FileStore for Directory {
    type Staged = Staged;

    /// A staged file is removed when it is dropped, or else by the next listing.
    async fn discard(&self, _: &ResumeState) -> Result<(), PublishError> {
        Ok(())
    }

    async fn contents(&self) -> Result<Contents, PublishError> {
        self.blocking(|directory| directory.list()).await
    }

    async fn sha256(&self, path: &str) -> Result<String, PublishError> {
        let place = self.path.join(path);
        let source = self.blocking(move |_| open_file(&place)).await?;
        Ok(PackagedFile::found(path.to_owned(), source).hash().await?)
    }

    async fn stage(
        &self,
        file: &PackagedFile,
        _: &PublishAttempt<'_>,
        _: &mut ResumeState,
    ) -> Result<Staged, PublishError> {
        let place = self.path.join(&file.path);
        let wanted = place.clone();
        let (created, staged) = self.blocking(move |directory| directory.begin(&wanted)).await?;
        let writer = BlockingSink::new(created, DiskFile::append);
        writer.drain(file.stream(0..file.bytes()), DiskFile::finish).await?;
        Ok(Staged { file: staged, place })
    }

    async fn install(&self, Staged { file, place }: Staged) -> Result<(), PublishError> {
        self.blocking(move |_| {
            file.persist(&place)?;
            sync_folder_of(&place)
        })
        .await
    }

    async fn delete(&self, path: &str) -> Result<(), PublishError> {
        let path = self.path.join(path);
        self.blocking(move |_| fs::remove_file(&path).and_then(|()| sync_folder_of(&path))).await
    }
}

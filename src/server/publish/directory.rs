//! A directory on the server's own disks.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::pin::pin;

use futures::TryStreamExt;
use tokio::task::spawn_blocking;

use super::folder::Folder;
use super::package::{Contents, MANIFEST, MAX_FILES, MAX_MANIFEST_BYTES, PackagedFile};
use super::{Attempt, Setback};
use crate::server::relay::Relay;
use crate::server::store::{DiskFile, new_id};

/// Begins the name of a file that is still being written.
const UNFINISHED: &str = ".quantd-unfinished-";

#[derive(Clone)]
pub struct Directory {
    /// With its links resolved.
    pub root: PathBuf,
    pub path: PathBuf,
}

impl Directory {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Setback> {
        let directory = self.clone();
        Ok(spawn_blocking(|| work(directory)).await.map_err(io::Error::from)??)
    }

    /// Makes a folder, and those above it, unless a link would take it out of the root.
    fn make(&self, folder: &Path) -> io::Result<()> {
        let existing = folder.ancestors().find(|above| above.symlink_metadata().is_ok());
        let existing = existing.unwrap_or(folder);
        if !existing.canonicalize().is_ok_and(|real| real.starts_with(&self.root)) {
            let problem = "a link on the way to it leaves the --destination-root";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
        } else if !existing.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        fs::create_dir_all(folder)?;
        let mut changed =
            folder.ancestors().skip(1).take_while(|above| above.starts_with(existing));
        changed.try_for_each(|above| File::open(above)?.sync_all())
    }

    /// Makes the directory, and keeps other publishers out of it until the file is dropped.
    pub(super) async fn lock(&self) -> Result<File, Setback> {
        let lock = |directory: Self| {
            directory.make(&directory.path)?;
            let opened = File::open(&directory.path)?;
            match opened.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    Err(io::Error::other("another result is being written there"))
                }
                // NFS has no such lock for a directory. The database's then has to do.
                _ => Ok(opened),
            }
        };
        self.blocking(lock).await
    }

    /// Follows no link within it.
    fn list(&self, removes_unfinished: bool) -> io::Result<Contents> {
        let (mut contents, mut folders) =
            (Contents { files: Vec::new(), manifest: None }, vec![String::new()]);
        while let Some(folder) = folders.pop().filter(|_| contents.files.len() <= MAX_FILES) {
            for entry in fs::read_dir(self.path.join(&folder))?.take(MAX_FILES + 1) {
                let entry = entry?;
                let path = format!("{folder}{}", entry.file_name().to_string_lossy());
                let metadata = entry.metadata()?;
                if metadata.is_dir() {
                    folders.push(path + "/");
                } else if removes_unfinished && path.starts_with(UNFINISHED) {
                    fs::remove_file(entry.path())?;
                } else {
                    if path == MANIFEST && metadata.is_file() {
                        let manifest = contents.manifest.insert(Vec::new());
                        File::open(entry.path())?.take(MAX_MANIFEST_BYTES).read_to_end(manifest)?;
                    }
                    contents.files.push((path, metadata.len()));
                }
            }
        }
        Ok(contents)
    }
}

impl Folder for Directory {
    async fn contents(&self, attempt: &Attempt<'_>) -> Result<Contents, Setback> {
        let removes_unfinished = attempt.earlier.is_some() || attempt.overwrite;
        self.blocking(move |directory| directory.list(removes_unfinished)).await
    }

    async fn delete(&self, path: &str) -> Result<(), Setback> {
        let path = self.path.join(path);
        self.blocking(|_| fs::remove_file(path)).await
    }

    async fn put(&self, file: &PackagedFile, _: &Attempt<'_>) -> Result<(), Setback> {
        let (unfinished, place) =
            (self.path.join(format!("{UNFINISHED}{}", new_id())), self.path.join(&file.path));
        let folder = place.parent().unwrap_or(&self.path).to_owned();
        let (created, made) = (unfinished.clone(), folder.clone());
        let begin =
            move |directory: Self| directory.make(&made).and_then(|()| DiskFile::create(created));
        let mut writer = Relay::new(self.blocking(begin).await?, DiskFile::append);
        let mut pieces = pin!(file.stream(0..file.bytes()));
        while let Some(piece) = pieces.try_next().await? {
            writer.push(piece).await?;
        }
        writer.finish(DiskFile::finish).await?;
        self.blocking(|_| {
            fs::rename(unfinished, place).and_then(|()| File::open(folder)?.sync_all())
        })
        .await
    }
}

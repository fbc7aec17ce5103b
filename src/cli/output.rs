//! Where a result goes. It is written beside its place under a hidden name, and moved there whole.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use tempfile::TempDir;

use crate::engine::checkpoint::is_projector;
use crate::engine::io::{Destination, FileSink, Source, WrittenFile, open_file};
use crate::engine::targets::onnx::{EXTERNAL_DATA, MODEL};
use crate::transfer::disk::{DiskFile, free_bytes};
use crate::transfer::paths;

const FILE_EXTENSIONS: [&str; 4] = ["safetensors", "bpk", "gguf", "onnx"];
const PARTIAL: &str = ".quantd-partial-";
/// The lock is on a file within that folder, since NFS shares only the locks of files that are open for
/// writing.
const LOCK: &str = "lock";

pub struct Output {
    place: PathBuf,
    /// The lock tells other commands that `partial` is in use. It is closed first, or NFS would keep the
    /// folder.
    _lock: File,
    partial: TempDir,
}

/// The result is put together in this folder.
#[derive(Clone)]
pub struct Draft(PathBuf);

fn extension(path: &Path) -> Option<String> {
    Some(path.extension()?.to_string_lossy().to_lowercase())
}

fn names_a_file(place: &Path) -> bool {
    !place.is_dir()
        && extension(place).is_some_and(|found| FILE_EXTENSIONS.contains(&found.as_str()))
}

/// Looks again, since a job may run for hours after its output was found to be free.
fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    if to.symlink_metadata().is_ok() {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    fs::rename(from, to)
}

/// Removes what commands that were killed have left in a folder. Returns whether that leaves it empty.
fn clear_leftovers(folder: &Path) -> io::Result<bool> {
    let mut is_empty = true;
    for entry in folder.read_dir()? {
        let entry = entry?;
        let is_left = entry.file_name().to_string_lossy().starts_with(PARTIAL)
            && File::options()
                .write(true)
                .open(entry.path().join(LOCK))
                .is_ok_and(|lock| lock.try_lock().is_ok());
        is_empty &= is_left && fs::remove_dir_all(entry.path()).is_ok();
    }
    Ok(is_empty)
}

impl Output {
    /// Returns the path for one of several results: `out/q8_0` for `out`, and `a-q8_0.gguf` for `a.gguf`.
    pub fn labelled(place: &Path, label: &str) -> PathBuf {
        if !names_a_file(place) {
            return place.join(label);
        }
        let mut name = place.file_stem().unwrap_or_default().to_owned();
        name.extend([format!("-{label}.").as_ref(), place.extension().unwrap_or_default()]);
        place.with_file_name(name)
    }

    /// Nothing is ever replaced: `place` has to be new, or an empty folder.
    pub fn prepare(place: &Path) -> anyhow::Result<Self> {
        ensure!(
            !place.to_string_lossy().contains("://"),
            "--output takes a local path, and `{}` is an address; write to a folder, and upload that",
            place.display()
        );
        let is_empty_folder = clear_leftovers(place).unwrap_or(false);
        let shown = place.display();
        ensure!(
            is_empty_folder || place.symlink_metadata().is_err(),
            "`{shown}` exists; remove it, or choose another --output"
        );
        let place = std::path::absolute(place)?;
        let beside = if is_empty_folder {
            &place
        } else {
            place.ancestors().find(|folder| folder.exists()).unwrap_or(&place)
        };
        _ = clear_leftovers(beside);
        let begin = || {
            let partial = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(beside)?;
            let lock = File::create(partial.path().join(LOCK))?;
            // Where files cannot be locked, no folder is ever taken for a leftover.
            _ = lock.lock();
            io::Result::Ok(Self { place: place.clone(), partial, _lock: lock })
        };
        begin().with_context(|| format!("cannot write to `{shown}`"))
    }

    /// This folder is on the result's disk, which has room for a model, unlike many a /tmp.
    pub fn scratch(&self) -> &Path {
        self.partial.path()
    }

    pub fn draft(&self) -> Draft {
        Draft(self.scratch().join("result"))
    }

    pub fn is_file(&self) -> bool {
        names_a_file(&self.place)
    }

    /// Returns the path for the projector of a single file: `gemma-mmproj.gguf` for `gemma.gguf`.
    fn beside(&self, projector: &Path) -> PathBuf {
        let mut name = self.place.file_stem().unwrap_or_default().to_owned();
        name.extend(["-".as_ref(), projector.file_name().unwrap_or_default()]);
        self.place.with_file_name(name)
    }

    /// Takes each file of the result with its size.
    pub fn check(&self, files: &[(&str, u64)]) -> anyhow::Result<()> {
        // A GGUF or ONNX file is whole without the files beside it, unless it is split or has external data.
        let has_data = files.iter().any(|(path, _)| *path == EXTERNAL_DATA);
        let is_that_file = files.iter().any(|(path, _)| {
            extension(Path::new(path)) == extension(&self.place)
                && (files.len() == 1 || *path == "model.gguf" || (*path == MODEL && !has_data))
        });
        let names = crate::engine::base::names::list(
            &files.iter().map(|(path, _)| path).collect::<Vec<_>>(),
        );
        ensure!(
            !self.is_file() || is_that_file,
            "the result is {names}; give --output a folder's name"
        );
        for (path, _) in files.iter().filter(|(path, _)| self.is_file() && is_projector(path)) {
            let beside = self.beside(Path::new(path));
            ensure!(
                beside.symlink_metadata().is_err(),
                "`{}` exists; remove it, or choose another --output",
                beside.display()
            );
        }
        let needed: u64 = files.iter().map(|(_, bytes)| bytes).sum();
        let free = free_bytes(self.scratch())?;
        ensure!(needed <= free, "the result needs {needed} bytes, and {free} are free");
        Ok(())
    }

    /// Returns where the result now is.
    pub fn commit(self) -> anyhow::Result<PathBuf> {
        let (Draft(draft), place) = (self.draft(), &self.place);
        let moves = || -> io::Result<()> {
            fs::create_dir_all(place.parent().unwrap_or(place))?;
            // Weights that got more bits than were planned may have outgrown a single ONNX file.
            if !place.is_dir() && (!self.is_file() || draft.join(EXTERNAL_DATA).exists()) {
                return fs::rename(&draft, place);
            }
            // An existing folder may be a mount point or the current one, and so has to stay.
            for entry in draft.read_dir()? {
                let entry = entry?;
                if place.is_dir() {
                    rename_new(&entry.path(), &place.join(entry.file_name()))?;
                } else if is_projector(&entry.file_name().to_string_lossy()) {
                    rename_new(&entry.path(), &self.beside(&entry.path()))?;
                } else if extension(&entry.path()) == extension(place) {
                    rename_new(&entry.path(), place)?;
                }
            }
            Ok(())
        };
        moves().with_context(|| format!("cannot move the result to `{}`", place.display()))?;
        Ok(self.place)
    }
}

impl Draft {
    fn place(&self, path: &str) -> io::Result<PathBuf> {
        Ok(self.0.join(paths::clean(path).map_err(io::Error::other)?))
    }

    fn prepared_place(&self, path: &str) -> io::Result<PathBuf> {
        let place = self.place(path)?;
        fs::create_dir_all(place.parent().unwrap_or(&self.0)).map(|()| place)
    }

    pub fn create_file(&self, path: &str) -> io::Result<DiskFile> {
        DiskFile::create(self.prepared_place(path)?)
    }

    pub fn move_in(&self, file: &Path, path: &str) -> io::Result<()> {
        fs::rename(file, self.prepared_place(path)?)
    }

    pub fn open_file(&self, path: &str) -> io::Result<Arc<dyn Source>> {
        open_file(&self.place(path)?)
    }
}

impl Destination for Draft {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>> {
        Ok(Box::new(self.create_file(path)?))
    }

    fn open(&self, file: &WrittenFile) -> io::Result<Arc<dyn Source>> {
        self.open_file(&file.path)
    }

    fn remove(&self, file: &WrittenFile) -> io::Result<()> {
        fs::remove_file(self.place(&file.path)?)
    }
}

impl FileSink for DiskFile {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.append(&[bytes.into()])
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        DiskFile::finish(*self)
    }
}

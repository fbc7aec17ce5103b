//! Files on the server's own disks, under the directories that the operator allows.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use futures::FutureExt;

use super::{
    CHANGED, Fetch, ListedFile, MAX_LISTED_FILES, NO_ROOT, OWN_STORAGE, not_allowed, unavailable,
};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::{is_read_by_loaders, is_weights_or_index};
use crate::transfer::error::Result;
use crate::transfer::storage_path::StoragePath;

/// This is deeper than any model, and ends a loop of links.
const MAX_DEPTH: usize = 8;

/// Returns whether the model might be a different one without this file, wherever its own folder begins.
fn is_needed(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_of_run = ["wandb/", "runs/", "logs/"].iter().any(|folder| path.starts_with(folder));
    !is_of_run && (name.is_empty() || is_weights_or_index(name) || is_read_by_loaders(name))
}

#[derive(Clone, Default)]
pub struct Directories {
    /// Each root is kept both as it was given and with its links resolved.
    roots: Vec<(PathBuf, PathBuf)>,
    storage: Vec<StoragePath>,
}

impl Directories {
    pub fn new(roots: &[&String], storage: &[StoragePath]) -> anyhow::Result<Self> {
        let both = |root: &&String| {
            let path = Path::new(root.strip_prefix("file://").unwrap_or(root));
            let real =
                path.canonicalize().with_context(|| format!("cannot use --source-root {root}"))?;
            Ok((std::path::absolute(path)?, real))
        };
        let roots = roots.iter().map(both).collect::<anyhow::Result<_>>()?;
        Ok(Self { roots, storage: storage.to_vec() })
    }

    /// Follows links, as the Hugging Face cache needs, but never out of the roots.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let shown = excerpt(&path.to_string_lossy());
        // The spelling is checked first, so that the answer tells nothing of files outside the roots.
        let spelled_inside = self
            .roots
            .iter()
            .any(|(given, real)| path.starts_with(given) || path.starts_with(real));
        if !spelled_inside || path.components().any(|part| part == Component::ParentDir) {
            return Err(not_allowed(&shown, NO_ROOT));
        }
        let storage_path = StoragePath::Path(path.to_owned());
        if self.storage.iter().any(|own| own.overlaps(&storage_path)) {
            return Err(not_allowed(&shown, OWN_STORAGE));
        }
        let real = path
            .canonicalize()
            .map_err(|error| unavailable(format!("cannot read `{shown}`: {error}")))?;
        if !self.roots.iter().any(|(_, root)| real.starts_with(root)) {
            return Err(not_allowed(&shown, "it is a link that leaves the --source-root"));
        }
        Ok(real)
    }

    /// Returns the files, and the paths of links that lead nowhere and that no loader would follow.
    pub fn list(&self, path: &str) -> Result<(Vec<ListedFile>, Vec<String>)> {
        let path = Path::new(path);
        let name = if self.resolve(path)?.is_dir() {
            Default::default()
        } else {
            path.file_name().unwrap_or_default()
        };
        let (mut files, mut pending, mut seen) =
            (Vec::new(), vec![(path.to_owned(), PathBuf::from(name))], 0);
        let mut dangling = Vec::new();
        while let Some((path, relative)) = pending.pop() {
            let unreadable = |error: io::Error| {
                unavailable(format!("cannot read `{}`: {error}", path.display()))
            };
            // A hidden folder may be `.git`, or a `.venv` with thousands of files and links to the outside.
            let is_hidden =
                relative.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
            if is_hidden && path.is_dir() {
                continue;
            }
            let name = relative.to_string_lossy();
            if path.is_symlink() && !path.exists() && !is_needed(&name) {
                dangling.push(name.into_owned());
                continue;
            }
            let real = self.resolve(&path)?;
            let metadata = real.metadata().map_err(unreadable)?;
            if metadata.is_file() {
                let path = relative.to_string_lossy().into_owned();
                let location = real.to_string_lossy().into_owned();
                files.push(ListedFile { path, bytes: metadata.size(), location, sha256: None });
            } else if metadata.is_dir() {
                for entry in fs::read_dir(&real).map_err(unreadable)? {
                    let name = entry.map_err(unreadable)?.file_name();
                    pending.push((real.join(&name), relative.join(name)));
                    seen += 1;
                    if seen > 2 * MAX_LISTED_FILES || relative.components().count() >= MAX_DEPTH {
                        let limits = format!(
                            "more than {MAX_LISTED_FILES} files or {MAX_DEPTH} levels of folders"
                        );
                        return Err(unavailable(format!(
                            "the source has {limits}; name one model's folder"
                        )));
                    }
                }
            }
        }
        dangling.sort();
        Ok((files, dangling))
    }

    /// Lists those of the `paths` that lead to a file from the folder of the file `model`. A link may also
    /// lead to where the model's own link does, as in the Hugging Face cache, but nowhere else.
    pub fn beside(&self, model: &Path, paths: &BTreeSet<String>) -> Result<Vec<ListedFile>> {
        let real_model = self.resolve(model)?;
        let Some(folder) = model.parent().filter(|_| real_model.is_file()) else {
            return Ok(Vec::new());
        };
        let (real_folder, mut files) = (folder.canonicalize()?, Vec::new());
        for path in paths.iter().filter(|path| folder.join(path).is_file()) {
            let real = self.resolve(&folder.join(path))?;
            if !real.starts_with(&real_folder) && real.parent() != real_model.parent() {
                let why = "the model names it as its data, and it is a link that leaves the model's folder";
                return Err(not_allowed(path, why));
            }
            let (bytes, location) = (real.metadata()?.size(), real.to_string_lossy().into_owned());
            files.push(ListedFile { path: path.clone(), bytes, location, sha256: None });
        }
        Ok(files)
    }

    pub fn fetcher(&self, file: &ListedFile) -> Fetch {
        let (directories, location, size) =
            (self.clone(), PathBuf::from(&file.location), file.bytes);
        // The engine's threads may block, so the read is simply done before the future is returned.
        Box::new(move |range| {
            let read = || -> std::result::Result<_, Box<dyn std::error::Error>> {
                let file = File::open(directories.resolve(&location)?)?;
                if file.metadata()?.size() != size {
                    return Err(CHANGED.into());
                }
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, range.start)?;
                Ok(bytes.into())
            };
            std::future::ready(read().map_err(|error| error.to_string())).boxed()
        })
    }
}

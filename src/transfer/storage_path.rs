//! Tells whether two sources or destinations share their files, however each is spelled.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum StoragePath {
    Path(PathBuf),
    /// The path is a bucket's name, and then a key or a prefix.
    Objects(PathBuf),
    /// The id is in lower case, since the Hub ignores case.
    Repository(String),
}

/// Resolves the path's links, as far as it exists.
pub fn real_path(path: &Path) -> PathBuf {
    let resolve = |above: &Path| {
        let rest = path.strip_prefix(above).ok()?;
        Some(above.canonicalize().ok()?.components().chain(rest.components()).collect())
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

/// A file's device and inode are the same through a link, through a second mount, and in another letter
/// case.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|found| (found.dev(), found.ino()))
}

impl StoragePath {
    /// Returns `None` for what is not an absolute path, `s3://` or `hf://`.
    pub fn of(address: &str) -> Option<Self> {
        let (scheme, rest) = address.split_once("://").unwrap_or(("file", address));
        match scheme.to_lowercase().as_str() {
            "file" if rest.starts_with('/') => Some(Self::Path(rest.into())),
            "s3" => Some(Self::Objects(rest.into())),
            "hf" => {
                // The path of a file may follow the repository's id.
                let id = rest.split('@').next()?.trim_end_matches('/').split('/').take(2);
                Some(Self::Repository(Vec::from_iter(id).join("/").to_lowercase()))
            }
            _ => None,
        }
    }

    /// Returns whether `other` is this path, or lies within it.
    pub fn holds(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Path(folder), Self::Path(path)) => {
                let real = real_path(path);
                let mut above = path.ancestors().chain(real.ancestors());
                match identity(folder) {
                    None => real.starts_with(real_path(folder)),
                    wanted => above.any(|above| identity(above) == wanted),
                }
            }
            (Self::Objects(prefix), Self::Objects(key)) => key.starts_with(prefix),
            _ => self == other,
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.holds(other) || other.holds(self)
    }
}

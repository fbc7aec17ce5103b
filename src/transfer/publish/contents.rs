//! What a place holds, and which of that has to go for a new model.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::package::{Manifest, Package, PackagedFile, write_order};
use super::{PublishAttempt, PublishError};
use crate::engine::base::names;
use crate::engine::checkpoint::{is_read_by_loaders, is_weights_or_index};

/// The journal lists the files of both models, as a JSON array, for as long as one is replacing the other.
pub const JOURNAL: &str = "quantd-replacing.json";
/// A destination may hold this many files.
pub const MAX_FILES: usize = 20_000;
/// A manifest or a journal may be this large.
pub const MAX_LIST_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct Contents {
    /// Each file has a path and a size.
    pub files: Vec<(String, u64)>,
    pub manifest: Option<Vec<u8>>,
    pub journal: Option<Vec<u8>>,
}

/// Returns whether a loader might take this file of an earlier model for a part of the new one.
fn could_be_mixed_in(path: &str) -> bool {
    let is_on_top = !path.contains('/');
    let is_json = path.to_lowercase().ends_with(".json");
    (is_on_top && (is_json || is_weights_or_index(path) || is_read_by_loaders(path)))
        || path.starts_with("additional_chat_templates/")
}

impl Contents {
    /// Returns the files that have the name and the size of one of the package's.
    fn same_sized<'a>(&'a self, package: &Package) -> HashSet<&'a String> {
        let sizes: HashMap<_, _> = package.files.iter().map(|it| (&it.path, it.bytes())).collect();
        let same_sized = self.files.iter().filter(|(path, bytes)| sizes.get(path) == Some(bytes));
        same_sized.map(|(path, _)| path).collect()
    }

    /// Returns whether there is nothing left to do, provided that the files have the right bytes.
    pub fn seem_to_match(&self, package: &Package, attempt: &PublishAttempt) -> bool {
        let same_sized = self.same_sized(package);
        let is_stray =
            |(path, _): &(String, u64)| !same_sized.contains(path) && could_be_mixed_in(path);
        self.manifest.as_ref() == Some(&package.manifest)
            && same_sized.len() == package.files.len()
            && !(attempt.overwrite && self.files.iter().any(is_stray))
    }

    /// Returns the files that have to go, starting with those that name others. Fails if the attempt may
    /// not replace them.
    pub fn to_remove(
        &self,
        package: &Package,
        attempt: &PublishAttempt,
    ) -> Result<Vec<String>, PublishError> {
        if self.files.len() > MAX_FILES {
            let message = format!("it holds more than {MAX_FILES} files; name one model's folder");
            return Err(PublishError::Permanent(message));
        }
        if !attempt.overwrite {
            self.check_free(package, attempt)?;
            return Ok(Vec::new());
        }
        let manifest = self.manifest.as_deref().map(serde_json::from_slice::<Manifest>);
        let journal = self.journal.as_deref().map(serde_json::from_slice::<Vec<String>>);
        let mut listed = HashSet::<String>::from_iter(journal.into_iter().flatten().flatten());
        listed.extend(manifest.into_iter().flatten().flat_map(Manifest::into_paths));
        listed.extend(package.files.iter().map(|file| file.path.clone()));
        let paths = self.files.iter().map(|(path, _)| path).filter(|path| *path != JOURNAL);
        let to_remove = paths.filter(|path| listed.contains(*path) || could_be_mixed_in(path));
        let mut to_remove = Vec::from_iter(to_remove.cloned());
        to_remove.sort_by_key(|path| Reverse(write_order(path)));
        Ok(to_remove)
    }

    fn check_free(&self, package: &Package, attempt: &PublishAttempt) -> Result<(), PublishError> {
        let is_resumed = attempt.earlier.is_some()
            && self.manifest.as_deref().is_none_or(|manifest| manifest == package.manifest);
        let own = if is_resumed { self.same_sized(package) } else { HashSet::new() };
        // A repository on the Hub has `.gitattributes` from its start.
        let paths = self.files.iter().map(|(path, _)| path);
        let foreign =
            Vec::from_iter(paths.filter(|path| *path != ".gitattributes" && !own.contains(path)));
        match foreign.is_empty() {
            true => Ok(()),
            false => Err(attempt.occupied(&format!("it already holds {}", names::list(&foreign)))),
        }
    }

    /// Returns `None` if no model is replaced, and no earlier attempt has left a journal to be removed.
    pub fn new_journal(&self, to_remove: &[String], package: &Package) -> Option<PackagedFile> {
        let paths = to_remove.iter().chain(package.files.iter().map(|file| &file.path));
        let json = serde_json::json!(Vec::from_iter(paths)).to_string();
        (self.journal.is_some() || !to_remove.is_empty())
            .then(|| PackagedFile::of_bytes(JOURNAL, json.into_bytes()))
    }
}

//! A stored file, which consists of one blob for each of its parts.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::Blob;
use crate::transfer::digests::FileInfo;

#[derive(Clone)]
pub struct StoredFile {
    pub path: String,
    /// A file has no digest while its parts are still arriving.
    pub sha256: Option<String>,
    pub parts: Vec<Part>,
}

impl StoredFile {
    pub fn in_one_part(path: String, blob: Blob, sha256: String) -> Self {
        Self { path, sha256: Some(sha256.clone()), parts: vec![Part { number: 1, blob, sha256 }] }
    }

    /// Makes a file of a blob that is only to be read, and so needs no digest.
    pub fn of_blob(path: &str, blob: Blob) -> Self {
        Self::in_one_part(path.to_owned(), blob, String::new())
    }

    /// Maps the files' paths, in order, to their SHA-256.
    pub fn digests(files: &[Self]) -> Value {
        json!(BTreeMap::from_iter(files.iter().map(|file| (&file.path, &file.sha256))))
    }

    pub fn blobs(files: &[Self]) -> HashSet<String> {
        files.iter().flat_map(|file| &file.parts).map(|part| part.blob.name.clone()).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.blob.bytes).sum()
    }

    /// Returns `None` while parts are still arriving.
    pub fn info(&self) -> Option<FileInfo> {
        Some(FileInfo {
            path: self.path.clone(),
            bytes: self.bytes(),
            sha256: self.sha256.clone()?,
        })
    }

    /// Drops the parts after the first gap, since their places in the file are not known yet.
    pub fn cut_at_gap(&mut self) {
        let leading =
            self.parts.iter().zip(1..).take_while(|(part, number)| part.number == *number);
        self.parts.truncate(leading.count());
    }

    pub fn is_damaged(&self) -> bool {
        self.parts.iter().any(|part| part.blob.is_damaged)
    }
}

#[derive(Clone)]
pub struct Part {
    pub number: u64,
    pub blob: Blob,
    pub sha256: String,
}

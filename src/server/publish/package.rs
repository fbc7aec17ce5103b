//! The files that are published: a result, its model card, and a manifest of them all.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::card::README;
use super::{Attempt, Setback};
use crate::engine::base::names;
use crate::engine::checkpoint::CONFIG;
use crate::engine::io::{FileHash, Source, SourceExt};

/// It is written last, so a place that has it is whole.
pub const MANIFEST: &str = "quantd-manifest.json";
pub const MAX_MANIFEST_BYTES: u64 = 16 << 20;
/// Of the files that a place may hold.
pub const MAX_FILES: usize = 20_000;
const READ_BYTES: u64 = 4 << 20;
/// A loader might take such a file of an earlier model for a part of this one.
const LOADED_ENDINGS: [&str; 10] = [
    ".bin",
    ".bpk",
    ".gguf",
    ".jinja",
    ".json",
    ".model",
    ".pt",
    ".pth",
    ".safetensors",
    "Modelfile",
];

#[derive(Clone)]
pub struct PackagedFile {
    pub path: String,
    pub sha256: String,
    pub source: Arc<dyn Source>,
}

pub struct Package {
    /// In the order in which they are written.
    pub files: Vec<PackagedFile>,
    manifest: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    files: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    path: String,
    bytes: u64,
    sha256: String,
}

/// What a place holds.
pub struct Contents {
    /// The path and the size of each file.
    pub files: Vec<(String, u64)>,
    pub manifest: Option<Vec<u8>>,
}

/// A file that names others comes after them, so that a loader finds a whole model or none.
fn turn(path: &str) -> u8 {
    match path {
        MANIFEST => 3,
        CONFIG | "Modelfile" => 2,
        _ => u8::from(path.ends_with(".index.json") || path.contains("-00001-of-")),
    }
}

impl PackagedFile {
    fn of_bytes(path: &str, bytes: Vec<u8>) -> Self {
        let mut hash = FileHash::default();
        hash.update(&bytes);
        Self { path: path.to_owned(), sha256: hash.into_hex(), source: Arc::new(bytes) }
    }

    pub fn bytes(&self) -> u64 {
        self.source.size()
    }

    /// The range may reach beyond the end.
    pub fn read(&self, range: Range<u64>) -> impl Future<Output = io::Result<Bytes>> + use<> {
        let source = self.source.clone();
        let read = move || source.read_up_to(range.start, range.end - range.start);
        async { Ok(tokio::task::spawn_blocking(read).await??.into()) }
    }

    pub fn stream(&self, range: Range<u64>) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let (file, end) = (self.clone(), range.end);
        let starts = stream::iter(range.step_by(READ_BYTES as usize));
        starts.map(move |start| file.read(start..end.min(start + READ_BYTES))).buffered(2)
    }
}

impl Package {
    pub fn new(mut files: Vec<PackagedFile>, card: String) -> Self {
        files.retain(|file| !file.path.eq_ignore_ascii_case(README) && file.path != MANIFEST);
        files.push(PackagedFile::of_bytes(README, card.into_bytes()));
        files.sort_by(|a, b| (turn(&a.path), &a.path).cmp(&(turn(&b.path), &b.path)));
        let listed = |file: &PackagedFile| Listed {
            path: file.path.clone(),
            bytes: file.bytes(),
            sha256: file.sha256.clone(),
        };
        let manifest = serde_json::json!(Manifest { files: files.iter().map(listed).collect() });
        let manifest = format!("{manifest:#}\n").into_bytes();
        files.push(PackagedFile::of_bytes(MANIFEST, manifest.clone()));
        Self { files, manifest }
    }

    pub fn find(&self, path: &str) -> Option<&PackagedFile> {
        self.files.iter().find(|file| file.path == path)
    }

    /// The files that have to go from a place, those that name others first. `None` if an earlier
    /// attempt has published the package there.
    pub fn displaced(
        &self,
        contents: &Contents,
        attempt: &Attempt,
    ) -> Result<Option<Vec<String>>, Setback> {
        if contents.files.len() > MAX_FILES {
            return Err(Setback::lasting(format!(
                "it holds more than {MAX_FILES} files; name one model's folder"
            )));
        }
        let is_alike = |(path, bytes): &&(String, u64)| {
            self.find(path).is_some_and(|file| file.bytes() == *bytes)
        };
        let is_same_manifest =
            contents.manifest.as_ref().map(|manifest| *manifest == self.manifest);
        // Only an attempt that wrote the files knows more of them than their sizes.
        if attempt.earlier.is_some()
            && is_same_manifest == Some(true)
            && contents.files.iter().filter(is_alike).count() == self.files.len()
        {
            return Ok(None);
        }
        // A repository on the Hub has this file from its start.
        let files = contents.files.iter().filter(|(path, _)| path != ".gitattributes");
        if !attempt.overwrite {
            let is_resumed = attempt.earlier.is_some() && is_same_manifest != Some(false);
            let foreign =
                files.filter(|file| !(is_resumed && is_alike(file))).map(|(path, _)| path);
            return match Vec::from_iter(foreign) {
                foreign if foreign.is_empty() => Ok(Some(Vec::new())),
                foreign => Err(Setback::lasting(format!(
                    "it already holds {}; choose another destination, or ask to overwrite it",
                    names::list(&foreign)
                ))),
            };
        }
        let earlier = contents
            .manifest
            .as_deref()
            .and_then(|json| serde_json::from_slice::<Manifest>(json).ok());
        let earlier = earlier.unwrap_or_default().files;
        let is_displaced = |path: &&String| {
            let is_loaded =
                !path.contains('/') && LOADED_ENDINGS.iter().any(|ending| path.ends_with(ending));
            is_loaded || self.find(path).is_some() || earlier.iter().any(|file| file.path == **path)
        };
        let mut displaced =
            Vec::from_iter(files.map(|(path, _)| path).filter(is_displaced).cloned());
        displaced.sort_by_key(|path| std::cmp::Reverse(turn(path)));
        Ok(Some(displaced))
    }
}

//! The files that are published: a result, its model card, and a manifest of them all.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use reqwest::RequestBuilder;
use serde::{Deserialize, Serialize};

use crate::engine::checkpoint::CONFIG;
use crate::engine::io::{Source, SourceExt};
use crate::transfer::blocking_sink::sha256_of;
use crate::transfer::clients::with_body;
use crate::transfer::digests::{FileInfo, sha256};

pub const README: &str = "README.md";
/// The manifest is written last, so a destination that has it is complete.
pub const MANIFEST: &str = "quantd-manifest.json";
const READ_BYTES: u64 = 2 << 20;
/// A file's stream holds two reads under way, and the piece that it has handed out.
pub const STREAM_BYTES: u64 = 3 * READ_BYTES;

#[derive(Clone)]
pub struct PackagedFile {
    pub path: String,
    pub sha256: String,
    pub source: Arc<dyn Source>,
}

pub struct Package {
    /// The files are in the order in which they are written.
    pub files: Vec<PackagedFile>,
    pub manifest: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    files: Vec<FileInfo>,
}

impl Manifest {
    pub fn into_paths(self) -> impl Iterator<Item = String> {
        self.files.into_iter().map(|file| file.path)
    }
}

/// A file that names others comes after them, so that a loader finds a whole model or none.
pub fn write_order(path: &str) -> u8 {
    match path {
        MANIFEST => 3,
        CONFIG | "Modelfile" => 2,
        _ => u8::from(path.ends_with(".index.json") || path.contains("-00001-of-")),
    }
}

impl PackagedFile {
    pub(super) fn of_bytes(path: &str, bytes: Vec<u8>) -> Self {
        Self { path: path.to_owned(), sha256: sha256(&bytes), source: Arc::new(bytes) }
    }

    /// Wraps a file that is already at the destination, and whose digest is unknown.
    pub(super) fn found(path: String, source: Arc<dyn Source>) -> Self {
        Self { path, sha256: String::new(), source }
    }

    pub async fn hash(&self) -> io::Result<String> {
        sha256_of(self.stream(0..self.bytes())).await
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

    /// Makes a range of it the request's body.
    pub fn attach(&self, range: Range<u64>, request: RequestBuilder) -> RequestBuilder {
        with_body(request, range.end - range.start, self.stream(range))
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
        files.sort_by(|a, b| (write_order(&a.path), &a.path).cmp(&(write_order(&b.path), &b.path)));
        let listed = |file: &PackagedFile| FileInfo {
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
}

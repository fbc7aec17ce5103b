//! Checkpoints that the service fetches itself, and only from where its operator allows.

mod allowed;
mod buckets;
mod graph;
mod hub;
mod hub_file;
mod hub_name;
mod local;

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

pub use allowed::AllowedSources;
pub use graph::UnusedGraph;
pub use hub_name::{hub_source, is_id_part, split_hub_file};

use super::clients::HubClient;
use super::config::SourceConfig;
use super::error::{Error, Result};
use super::storage_path::StoragePath;
use crate::engine::base::error::Fault;
use crate::engine::base::names::excerpt;
use crate::engine::base::supervisor;
use crate::engine::checkpoint::InputFile;
use crate::engine::io::Source;

/// A source may list this many files, the ignored ones included.
const MAX_LISTED_FILES: usize = 10_000;
/// A read that waits, as for a rate limit, checks this often whether it is still wanted.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

const CHANGED: &str = "it has changed since it was listed";
const NO_ROOT: &str = "it is under no --source-root that you may use";
const OWN_STORAGE: &str = "it overlaps the place where the server keeps its own data";

#[derive(Default)]
pub struct Sources {
    hub: Option<hub::Hub>,
    directories: local::Directories,
    buckets: Vec<buckets::Root>,
    storage: Vec<StoragePath>,
}

/// A listing records what a source held when it was looked at.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listing {
    /// A Hub revision is pinned to its commit here.
    pub source: String,
    pub files: Vec<ListedFile>,
    /// These paths need not be fetched.
    pub ignored: Vec<String>,
}

impl Listing {
    pub fn is_on_hub(&self) -> bool {
        self.source.starts_with("hf://")
    }

    /// `path` may have lost the folder that all files share.
    pub fn find(&self, path: &str) -> Option<&ListedFile> {
        let within = format!("/{path}");
        let exact = self.files.iter().find(|file| file.path == path);
        let nested = || {
            self.files
                .iter()
                .filter(|file| file.path.ends_with(&within))
                .min_by_key(|file| file.path.len())
        };
        exact.or_else(nested)
    }

    pub fn digest_of(&self, path: &str) -> Option<String> {
        self.find(path)?.sha256.clone()
    }

    /// Returns the source, and the folders that hold the `needed` files and what those link to.
    pub fn storage_paths(&self, needed: &[InputFile]) -> Vec<StoragePath> {
        let Some(source) = StoragePath::of(&self.source) else { return Vec::new() };
        let folder = |path: &Path| path.parent().unwrap_or(path).to_owned();
        let folders_of = |file: &ListedFile| match &source {
            StoragePath::Path(top) => [&top.join(&file.path), Path::new(&file.location)]
                .map(|path| StoragePath::Path(folder(path)))
                .to_vec(),
            StoragePath::Objects(top) => vec![StoragePath::Objects(folder(&top.join(&file.path)))],
            StoragePath::Repository(_) => Vec::new(),
        };
        let files = needed.iter().filter_map(|file| self.find(&file.path));
        BTreeSet::from_iter(files.flat_map(folders_of).chain([source.clone()]))
            .into_iter()
            .collect()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListedFile {
    pub path: String,
    pub bytes: u64,
    /// This is a URL's path, a key or a local path.
    pub location: String,
    pub sha256: Option<String>,
}

enum SourceKind<'a> {
    Hub(&'a hub::Hub, &'a str),
    Bucket(&'a buckets::Root, object_store::path::Path),
    Local(&'a str),
}

impl Sources {
    /// No source may touch the service's own `storage`.
    pub fn new(config: &SourceConfig, storage: &[StoragePath]) -> anyhow::Result<Self> {
        let (buckets, directories): (Vec<_>, Vec<_>) =
            config.source_root.iter().partition(|root| root.starts_with("s3://"));
        let hub = HubClient::new(config, config.hf_token.first().map(String::as_str))?;
        Ok(Self {
            hub: hub.map(Arc::new).map(hub::Hub),
            directories: local::Directories::new(&directories, storage)?,
            storage: storage.to_vec(),
            buckets: buckets
                .into_iter()
                .map(|root| buckets::Root::new(root, config.source_instance_role))
                .collect::<anyhow::Result<_>>()?,
        })
    }

    /// Reads what this client may read, and nothing else.
    pub fn of_hub(client: Arc<HubClient>) -> Self {
        Self { hub: Some(hub::Hub(client)), ..Self::default() }
    }

    fn kind<'a>(&'a self, source: &'a str) -> Result<SourceKind<'a>> {
        let (scheme, rest) = source.split_once("://").unwrap_or(("file", source));
        match scheme.to_lowercase().as_str() {
            "hf" => (self.hub.as_ref().map(|hub| SourceKind::Hub(hub, rest)))
                .ok_or_else(|| not_allowed(source, "this server has no --hf-endpoint")),
            "s3" => {
                let mut roots = self.buckets.iter();
                let kind =
                    roots.find_map(|root| Some(SourceKind::Bucket(root, root.key_of(rest)?)));
                let kind = kind.ok_or_else(|| not_allowed(source, NO_ROOT))?;
                let storage_path = StoragePath::Objects(rest.trim_start_matches('/').into());
                match self.storage.iter().any(|own| own.overlaps(&storage_path)) {
                    true => Err(not_allowed(source, OWN_STORAGE)),
                    false => Ok(kind),
                }
            }
            "file" => Ok(SourceKind::Local(rest)),
            _ => Err(not_allowed(
                source,
                "a source is hf://org/name@revision, s3://bucket/prefix or an absolute path",
            )),
        }
    }

    /// Refuses a source that has no files.
    pub async fn list(&self, source: &str) -> Result<Listing> {
        let listing = self.list_any(source).await?;
        match listing.files.is_empty() {
            true => Err(unavailable(format!("`{}` holds no files", excerpt(source)))),
            false => Ok(listing),
        }
    }

    pub async fn list_any(&self, source: &str) -> Result<Listing> {
        let unpinned = |files| Listing { source: source.to_owned(), files, ignored: Vec::new() };
        let listing = match self.kind(source)? {
            SourceKind::Hub(hub, name) => hub.list(name).await?,
            SourceKind::Bucket(root, key) => unpinned(root.list(&key).await?),
            SourceKind::Local(path) => {
                let (directories, path) = (self.directories.clone(), path.to_owned());
                let (files, ignored) = tokio::task::spawn_blocking(move || directories.list(&path))
                    .await
                    .map_err(io::Error::from)??;
                Listing { ignored, ..unpinned(files) }
            }
        };
        match listing.files.len() {
            ..=MAX_LISTED_FILES => Ok(listing),
            _ => Err(Error::TooLarge(format!(
                "the source has more than {MAX_LISTED_FILES} files; name one model's folder"
            ))),
        }
    }

    /// Opens the listed files where they are. The operator's settings are checked again.
    pub fn open(&self, listing: &Listing) -> Result<Vec<InputFile>> {
        let kind = self.kind(&listing.source)?;
        let open = |file: &ListedFile| {
            let fetch = match &kind {
                SourceKind::Hub(hub, _) => hub.fetcher(file),
                SourceKind::Bucket(root, _) => root.fetcher(file),
                SourceKind::Local(_) => self.directories.fetcher(file),
            };
            let source = Arc::new(Fetched {
                bytes: file.bytes,
                path: file.path.clone(),
                fetch,
                runtime: Handle::current(),
            });
            InputFile { path: file.path.clone(), source }
        };
        Ok(listing.files.iter().map(open).collect())
    }
}

fn not_allowed(source: &str, why: &str) -> Error {
    Error::SourceNotAllowed(format!("the source `{}` is not allowed: {why}", excerpt(source)))
}

fn unavailable(message: String) -> Error {
    Fault::SourceUnavailable.because(message).into()
}

/// This reads one range of one file, or says why it cannot.
type Fetch = Box<dyn Fn(Range<u64>) -> BoxFuture<'static, Result<Bytes, String>> + Send + Sync>;

/// This lets the engine's threads read a file at its source.
struct Fetched {
    path: String,
    bytes: u64,
    fetch: Fetch,
    runtime: Handle,
}

impl Source for Fetched {
    fn size(&self) -> u64 {
        self.bytes
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        supervisor::claim_for_read(buffer.len())?;
        let mut fetch = (self.fetch)(offset..offset + buffer.len() as u64);
        let fetched = loop {
            match self
                .runtime
                .block_on(async { tokio::time::timeout(CHECK_INTERVAL, &mut fetch).await })
            {
                Ok(fetched) => break fetched,
                Err(_) => supervisor::check().map_err(io::Error::other)?,
            }
        };
        let problem = match fetched {
            Ok(bytes) if bytes.len() == buffer.len() => {
                buffer.copy_from_slice(&bytes);
                return Ok(());
            }
            Ok(_) => CHANGED.to_owned(),
            Err(problem) => problem,
        };
        let message = format!("cannot read `{}` from the source: {problem}", self.path);
        Err(io::Error::other(Fault::SourceUnavailable.because(message)))
    }
}

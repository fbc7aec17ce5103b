//! Opens the model that the user names: a file, a folder, an archive, or a model on the Hub.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use tempfile::TempDir;

use super::environment::source_config;
use super::hub_cache;
use super::terminal::{self, Interrupt};
use crate::engine::base::Progress;
use crate::engine::checkpoint::{ADAPTER_FOLDER, Checkpoint, InputFile};
use crate::engine::families::open_checkpoint;
use crate::engine::io::archive::Archive;
use crate::engine::io::open_file;
use crate::engine::options::Options;
use crate::engine::plan::{Hardware, Plan};
use crate::transfer::disk::free_bytes;
use crate::transfer::fetch::{self, IncomingFile, Needed};
use crate::transfer::publish::Publishing;
use crate::transfer::sources::{Listing, Sources, UnusedGraph, hub_source};
use crate::transfer::storage_path::StoragePath;

#[derive(Clone)]
pub struct Input {
    name: String,
    pub files: Vec<InputFile>,
    /// The model has these files too, but no job would read them.
    pub ignored: Vec<String>,
    /// The files are in these places, or were fetched from them.
    pub storage_paths: Vec<StoragePath>,
    unused_graph: UnusedGraph,
    /// These folders hold what was fetched or unpacked, and are removed with the input.
    copies: Vec<Arc<TempDir>>,
}

pub fn is_on_hub(name: &str) -> bool {
    name.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("hf://"))
}

/// Parses a model's argument. A name that is not a local path may be an id or a page's address on the Hub.
pub fn named(given: &str) -> Result<String, Infallible> {
    let is_local = given.split('/').next().is_some_and(|first| Path::new(first).exists());
    Ok(hub_source(given).filter(|_| !is_local).unwrap_or_else(|| given.to_owned()))
}

/// Returns the last part of a model's name.
pub fn label(name: &str) -> String {
    let path = std::path::absolute(name).unwrap_or_else(|_| name.into());
    path.file_name().map_or(name.into(), |last| last.to_string_lossy()).chars().take(200).collect()
}

/// Resolves `..` and links to folders. A link to a file stays, since its name may be the meaningful one.
fn absolute(path: &Path) -> std::io::Result<PathBuf> {
    let (real, path) = (path.canonicalize()?, std::path::absolute(path)?);
    match path.parent().zip(path.file_name()).filter(|_| real.is_file()) {
        Some((folder, name)) => Ok(folder.canonicalize()?.join(name)),
        None => Ok(real),
    }
}

struct ListedModel {
    listing: Listing,
    files: Vec<InputFile>,
    /// These locations on the Hub are not in the local cache.
    remote: BTreeSet<String>,
}

async fn list(name: &str) -> anyhow::Result<ListedModel> {
    let sources = Sources::new(&source_config(), &[])?;
    if !is_on_hub(name) {
        return list_local(&sources, Path::new(name)).await;
    }
    let listed = match hub_cache::is_offline() {
        true => Err(anyhow!("HF_HUB_OFFLINE is set, and the Hub's cache does not have {name}")),
        false => list_with_data(&sources, name).await,
    };
    let listing = match (listed, hub_cache::snapshot(name)) {
        (Err(error), Some(snapshot)) => {
            if !hub_cache::is_offline() {
                terminal::note(&format!("Taking the cached copy, since {error}"));
            }
            return list_local(&sources, &snapshot).await;
        }
        (listed, _) => listed?,
    };
    let (mut files, mut remote) = (sources.open(&listing)?, BTreeSet::new());
    let mut snapshot = hub_cache::snapshot(&listing.source);
    if let Some(file) = snapshot.as_mut().filter(|path| path.is_file()) {
        file.pop();
    }
    for (file, listed) in files.iter_mut().zip(&listing.files) {
        let path = snapshot.as_ref().filter(|_| hub_cache::stays_within(&file.path));
        let cached = path.and_then(|snapshot| open_file(&snapshot.join(&file.path)).ok());
        match cached.filter(|cached| cached.size() == listed.bytes) {
            Some(cached) => file.source = cached,
            None => remote.extend([listed.location.clone()]),
        }
    }
    Ok(ListedModel { listing, files, remote })
}

async fn list_with_data(sources: &Sources, name: &str) -> anyhow::Result<Listing> {
    let mut listing = sources.list(name).await?;
    if let Some(graph) = sources.lone_graph(&listing)? {
        let paths = tokio::task::spawn_blocking(move || graph.data_paths()).await??;
        sources.add_data(&mut listing, paths).await?;
    }
    Ok(listing)
}

async fn list_local(sources: &Sources, path: &Path) -> anyhow::Result<ListedModel> {
    let path = absolute(path).with_context(|| format!("cannot read `{}`", path.display()))?;
    let listing = list_with_data(sources, &path.to_string_lossy()).await?;
    let files = listing.files.iter().map(|file| {
        let source = open_file(Path::new(&file.location));
        Ok(InputFile {
            path: file.path.clone(),
            source: source.with_context(|| format!("cannot read `{}`", file.path))?,
        })
    });
    let files = files.collect::<anyhow::Result<_>>()?;
    Ok(ListedModel { listing, files, remote: BTreeSet::new() })
}

impl Input {
    /// Reads local files in place. With `whole`, those on the Hub are first fetched and checked.
    /// Copies go under `scratch`.
    pub async fn open(
        name: &str,
        whole: bool,
        scratch: &Path,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Self> {
        let ListedModel { listing, files, remote } = interrupt.during(list(name)).await?;
        let mut needed = interrupt.spawn(move || Needed::of(files)).await?;
        let mut storage_paths = listing.storage_paths(&needed.files);
        storage_paths.extend(
            StoragePath::of(name)
                .filter(|storage_path| is_on_hub(name) && !storage_paths.contains(storage_path)),
        );
        let unused_graph = UnusedGraph::of(name, &listing, &needed.files);
        let (mut ignored, mut copies) = (listing.ignored.clone(), Vec::new());
        if needed.archive.is_some() || (whole && !remote.is_empty()) {
            let folder = Arc::new(TempDir::new_in(scratch)?);
            copies.push(folder.clone());
            let activity = if needed.archive.is_some() { "Unpacking" } else { "Downloading" };
            let bar = terminal::bar(activity, needed.bytes());
            let copy = move |progress: &Progress| {
                progress.expect(needed.bytes());
                match needed.archive {
                    Some(archive) => unpack(archive, &needed.files[0], folder.path(), progress),
                    None => download(needed, &listing, &remote, folder.path(), progress),
                }
            };
            needed = interrupt.blocking(bar, copy).await?;
        }
        ignored.append(&mut needed.ignored);
        Ok(Self {
            name: name.to_owned(),
            files: needed.files,
            ignored,
            storage_paths,
            unused_graph,
            copies,
        })
    }

    /// Adds the local file at `path`, if there is one, under the `name` that says what it is for.
    pub fn with_file(mut self, name: &str, path: Option<&Path>) -> anyhow::Result<Self> {
        if let Some(path) = path {
            self.files.retain(|file| file.path != name);
            self.files.push(local_file(name, path)?);
        }
        Ok(self)
    }

    pub fn with_adapter(mut self, adapter: Self) -> Self {
        self.files.extend(adapter.files.into_iter().map(InputFile::of_adapter));
        self.ignored.extend(adapter.ignored);
        self.storage_paths.extend(adapter.storage_paths);
        self.copies.extend(adapter.copies);
        self
    }

    /// Returns the adapter's files without the prefix that sets them apart from the model's.
    pub fn adapter_files(&self) -> Vec<InputFile> {
        let own = |file: &InputFile| {
            Some(InputFile { path: file.path.strip_prefix(ADAPTER_FOLDER)?.into(), ..file.clone() })
        };
        self.files.iter().filter_map(own).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.source.size()).sum()
    }

    pub async fn checkpoint(&self, interrupt: &Interrupt) -> anyhow::Result<Checkpoint> {
        let files = self.files.clone();
        interrupt.spawn(move || open_checkpoint(files, None)).await
    }

    pub async fn plan(
        &self,
        options: &Options,
        publishing: &Publishing,
        hardware: Hardware,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Plan> {
        self.unused_graph.check(options)?;
        let Self { files, ignored, .. } = self.clone();
        let (mut options, publishing) = (options.clone(), publishing.clone());
        let mut plan = interrupt
            .spawn(move || publishing.plan(files, ignored, &mut options, hardware))
            .await?;
        plan.check_name(&self.name);
        Ok(plan)
    }
}

pub fn local_file(name: &str, path: &Path) -> anyhow::Result<InputFile> {
    ensure!(!path.is_dir(), "`{}` is a folder; name one file", path.display());
    let source = open_file(path).with_context(|| format!("cannot read `{}`", path.display()))?;
    Ok(InputFile { path: name.into(), source })
}

fn unpack(
    archive: Archive,
    packed: &InputFile,
    folder: &Path,
    progress: &Progress,
) -> anyhow::Result<Needed> {
    let files = fetch::unpack(archive, packed, |file| {
        let (needed, free) = (file.bytes, free_bytes(folder)?);
        ensure!(
            needed < free,
            "`{}` needs {needed} bytes to unpack, and {free} are free",
            file.path
        );
        store(file, folder, progress)
    })?;
    Ok(Needed::of_folder(files)?)
}

/// Replaces the files whose locations are `remote` by copies in the folder.
fn download(
    mut needed: Needed,
    listing: &Listing,
    remote: &BTreeSet<String>,
    folder: &Path,
    progress: &Progress,
) -> anyhow::Result<Needed> {
    for file in &mut needed.files {
        if listing.find(&file.path).is_some_and(|listed| !remote.contains(&listed.location)) {
            progress.advance(file.source.size());
        } else {
            let incoming = IncomingFile::new(file.clone(), listing.digest_of(&file.path));
            *file = store(incoming, folder, progress)?;
        }
    }
    Ok(needed)
}

fn store(file: IncomingFile, folder: &Path, progress: &Progress) -> anyhow::Result<InputFile> {
    let (path, place) = (file.path.clone(), folder.join(uuid::Uuid::now_v7().to_string()));
    let mut copy = File::create(&place)?;
    let failed = |error| io::Error::other(format!("cannot write a temporary copy: {error}")).into();
    file.copy(progress, |chunk| copy.write_all(&chunk).map_err(failed))?;
    Ok(InputFile { path, source: open_file(&place)? })
}

//! Opens the model that the user names: a file, a folder, an archive, or a model on the Hub.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use tempfile::TempDir;

use super::hub_cache;
use super::terminal::{self, Interrupt};
use crate::engine::base::Progress;
use crate::engine::base::error::Result as EngineResult;
use crate::engine::checkpoint::{ADAPTER_FOLDER, Checkpoint, Folder, IMATRIX, InputFile};
use crate::engine::io::archive::Archive;
use crate::engine::io::{FileHash, SourceExt, open_file};
use crate::engine::options::Options;
use crate::engine::plan::{Hardware, Plan};
use crate::server::config::SourceConfig;
use crate::server::service::{Publishing, check_digest, paths};
use crate::server::site::Site;
use crate::server::sources::{Listing, Sources, hub_source};

const HUB: &str = "https://huggingface.co";
const HUB_STORAGE_DOMAIN: &str = "hf.co";
const FETCH_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct Input {
    /// As the user gave it.
    name: String,
    pub files: Vec<InputFile>,
    /// Those of its files that are not among `files`, since no job would read them.
    pub ignored: Vec<String>,
    /// Where its files are, or were fetched from.
    pub sites: Vec<Site>,
    /// What was fetched or unpacked, which lasts as long as this does.
    copies: Vec<Arc<TempDir>>,
}

pub fn is_on_hub(name: &str) -> bool {
    name.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("hf://"))
}

/// A model's argument. What is no path here may be its id or its page's address on the Hub.
pub fn named(given: &str) -> Result<String, Infallible> {
    let is_local = given.split('/').next().is_some_and(|first| Path::new(first).exists());
    Ok(hub_source(given).filter(|_| !is_local).unwrap_or_else(|| given.to_owned()))
}

/// The last part of a model's name.
pub fn label(name: &str) -> String {
    let path = std::path::absolute(name).unwrap_or_else(|_| name.into());
    path.file_name().map_or(name.into(), |last| last.to_string_lossy()).chars().take(200).collect()
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The user's own files, and the Hub as its other clients are told of it.
pub fn source_config() -> SourceConfig {
    SourceConfig {
        source_root: vec!["/".into()],
        source_instance_role: false,
        hf_endpoint: variable("HF_ENDPOINT").or(Some(HUB.into())),
        hf_token: Vec::from_iter(variable("HF_TOKEN")),
        hf_redirect_domain: vec![HUB_STORAGE_DOMAIN.into()],
    }
}

/// With `..` resolved, but not a link to a file, since the link's name may be the meaningful one.
fn absolute(path: &Path) -> std::io::Result<PathBuf> {
    let (real, path) = (path.canonicalize()?, std::path::absolute(path)?);
    match path.parent().zip(path.file_name()).filter(|_| real.is_file()) {
        Some((folder, name)) => Ok(folder.canonicalize()?.join(name)),
        None => Ok(real),
    }
}

/// The files that a name stands for.
struct Listed {
    listing: Listing,
    files: Vec<InputFile>,
    /// Where those are on the Hub that are not on this machine.
    remote: BTreeSet<String>,
}

async fn list(name: &str) -> anyhow::Result<Listed> {
    let sources = Sources::new(&source_config(), &[])?;
    if !is_on_hub(name) {
        return list_local(&sources, Path::new(name)).await;
    }
    let listed = match hub_cache::is_offline() {
        true => Err(anyhow!("HF_HUB_OFFLINE is set, and the Hub's cache does not have {name}")),
        false => sources.list(name).await.map_err(anyhow::Error::from),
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
    let snapshot = hub_cache::snapshot(&listing.source);
    for (file, listed) in files.iter_mut().zip(&listing.files) {
        let path = snapshot.as_ref().filter(|_| hub_cache::stays_within(&file.path));
        let cached = path.and_then(|snapshot| open_file(&snapshot.join(&file.path)).ok());
        match cached.filter(|cached| cached.size() == listed.bytes) {
            Some(cached) => file.source = cached,
            None => remote.extend([listed.location.clone()]),
        }
    }
    Ok(Listed { listing, files, remote })
}

async fn list_local(sources: &Sources, path: &Path) -> anyhow::Result<Listed> {
    let path = absolute(path).with_context(|| format!("cannot read `{}`", path.display()))?;
    let listing = sources.list(&path.to_string_lossy()).await?;
    let files = listing.files.iter().map(|file| {
        let source = open_file(Path::new(&file.location));
        Ok(InputFile {
            path: file.path.clone(),
            source: source.with_context(|| format!("cannot read `{}`", file.path))?,
        })
    });
    let files = files.collect::<anyhow::Result<_>>()?;
    Ok(Listed { listing, files, remote: BTreeSet::new() })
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
        let Listed { listing, files, remote } = interrupt.during(list(name)).await?;
        let (fetch, scratch) = (whole && !remote.is_empty(), scratch.to_owned());
        let needed = move |_: &Progress| {
            let archive =
                if let [only] = &files[..] { Archive::detect(&only.source)? } else { None };
            Ok((
                archive,
                if archive.is_some() { Self::of(files, None) } else { Self::sorted(files, None)? },
            ))
        };
        let (archive, input) = interrupt.blocking(indicatif::ProgressBar::hidden(), needed).await?;
        let (mut sites, mut ignored) = (listing.sites(&input.files), listing.ignored.clone());
        sites.extend(Site::of(name).filter(|site| is_on_hub(name) && !sites.contains(site)));
        let input = match archive {
            Some(archive) => {
                let bar = terminal::bar("Unpacking", input.bytes());
                interrupt
                    .blocking(bar, move |progress| input.unpack(archive, &scratch, progress))
                    .await
            }
            None if fetch => {
                let bar = terminal::bar("Downloading", input.bytes());
                interrupt
                    .blocking(bar, move |progress| {
                        input.fetch(&listing, &remote, &scratch, progress)
                    })
                    .await
            }
            None => Ok(input),
        };
        let mut input = input?;
        ignored.append(&mut input.ignored);
        Ok(Self { name: name.to_owned(), sites, ignored, ..input })
    }

    fn of(files: Vec<InputFile>, copies: Option<TempDir>) -> Self {
        Self {
            name: String::new(),
            files,
            ignored: Vec::new(),
            sites: Vec::new(),
            copies: copies.map(Arc::new).into_iter().collect(),
        }
    }

    fn sorted(mut files: Vec<InputFile>, copies: Option<TempDir>) -> anyhow::Result<Self> {
        for file in &mut files {
            file.path = paths::clean(&file.path)?;
        }
        let folder = Folder::sort(files)?;
        let ignored = folder.ignored.iter().map(|file| file.path.clone()).collect();
        let input = Self { ignored, ..Self::of(folder.into_needed(), copies) };
        paths::check_distinct(input.files.iter().map(|file| file.path.as_str()))?;
        Ok(input)
    }

    pub fn with_imatrix(mut self, path: Option<&Path>) -> anyhow::Result<Self> {
        if let Some(path) = path {
            let source =
                open_file(path).with_context(|| format!("cannot read `{}`", path.display()))?;
            self.files.push(InputFile { path: IMATRIX.into(), source });
        }
        Ok(self)
    }

    pub fn with_adapter(mut self, adapter: Self) -> Self {
        self.files.extend(adapter.files.into_iter().map(InputFile::of_adapter));
        self.ignored.extend(adapter.ignored);
        self.sites.extend(adapter.sites);
        self.copies.extend(adapter.copies);
        self
    }

    /// Under their own paths.
    pub fn adapter_files(&self) -> Vec<InputFile> {
        let own = |file: &InputFile| {
            Some(InputFile { path: file.path.strip_prefix(ADAPTER_FOLDER)?.into(), ..file.clone() })
        };
        self.files.iter().filter_map(own).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.source.size()).sum()
    }

    fn unpack(self, archive: Archive, scratch: &Path, progress: &Progress) -> anyhow::Result<Self> {
        let (copies, mut files) = (TempDir::new_in(scratch)?, Vec::new());
        progress.expect(self.bytes());
        archive.unpack(&self.files[0].source, |mut member| {
            let room = rustix::fs::statvfs(scratch)
                .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))?;
            ensure!(
                member.bytes < room,
                "`{}` needs {} bytes to unpack, and {room} are free",
                member.path,
                member.bytes
            );
            let (place, path) = (copies.path().join(files.len().to_string()), member.path.clone());
            copy(&place, progress, || member.next_chunk())?;
            files.push(InputFile { path, source: open_file(&place)? });
            Ok(())
        })?;
        Self::sorted(files, Some(copies))
    }

    fn fetch(
        self,
        listing: &Listing,
        remote: &BTreeSet<String>,
        scratch: &Path,
        progress: &Progress,
    ) -> anyhow::Result<Self> {
        let (copies, mut files) = (TempDir::new_in(scratch)?, Vec::new());
        progress.expect(self.bytes());
        for InputFile { path, source } in self.files {
            let listed = listing.find(&path);
            if listed.is_some_and(|file| !remote.contains(&file.location)) {
                progress.advance(source.size());
                files.push(InputFile { path, source });
                continue;
            }
            let place = copies.path().join(files.len().to_string());
            let mut offsets = (0..source.size()).step_by(FETCH_BYTES as usize);
            let next = || {
                Ok(offsets
                    .next()
                    .map(|offset| source.read_up_to(offset, FETCH_BYTES))
                    .transpose()?)
            };
            let found = copy(&place, progress, next)?;
            if let Some(expected) = listing.digest_of(&path) {
                check_digest(&path, expected, &found)?;
            }
            files.push(InputFile { path, source: open_file(&place)? });
        }
        Ok(Self { ignored: self.ignored, ..Self::of(files, Some(copies)) })
    }

    pub async fn checkpoint(
        &self,
        state_key: Option<String>,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Checkpoint> {
        let Self { files, ignored, .. } = self.clone();
        let open =
            tokio::task::spawn_blocking(move || Checkpoint::open_at(files, state_key.as_deref()));
        let mut checkpoint = interrupt.during(async { Ok(open.await??) }).await?;
        checkpoint.ignored_files.extend(ignored);
        Ok(checkpoint)
    }

    pub async fn plan(
        &self,
        options: &Options,
        publishing: &Publishing,
        hardware: Hardware,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Plan> {
        let checkpoint = self.checkpoint(options.state_key.clone(), interrupt).await?;
        let (mut options, publishing) = (options.clone(), publishing.clone());
        let plan = tokio::task::spawn_blocking(move || {
            publishing.plan(checkpoint, &mut options, hardware)
        });
        let mut plan = interrupt.during(async { Ok(plan.await??) }).await?;
        plan.check_name(&self.name);
        Ok(plan)
    }
}

/// Returns the SHA-256 of what it wrote.
fn copy(
    place: &Path,
    progress: &Progress,
    mut next: impl FnMut() -> EngineResult<Option<Vec<u8>>>,
) -> anyhow::Result<String> {
    let (mut file, mut hash) = (File::create(place)?, FileHash::default());
    while let Some(chunk) = next()? {
        progress.check()?;
        file.write_all(&chunk).context("cannot write a temporary copy")?;
        hash.update(&chunk);
        progress.advance(chunk.len() as u64);
    }
    Ok(hash.into_hex())
}

//! Models on a Hugging Face Hub.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures::FutureExt;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde::Deserialize;
use tokio::sync::Mutex;

use super::hub_file::HubFile;
use super::hub_name::split_hub_file;
use super::{Fetch, ListedFile, Listing, unavailable};
use crate::engine::base::error::invalid;
use crate::engine::base::names::excerpt;
use crate::transfer::clients::{HubClient, RequestError};
use crate::transfer::error::Result;

/// The Hub puts 1,000 entries on each page.
const MAX_TREE_PAGES: usize = 200;

pub struct Hub(pub Arc<HubClient>);

#[derive(Deserialize)]
struct Revision {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
    size: Option<u64>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct TreeEntry {
    path: String,
    size: Option<u64>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    sha256: Option<String>,
    /// A tree gives the SHA-256 under this name.
    oid: Option<String>,
}

impl Hub {
    /// `name` is that of a repository, or of one ONNX file in it.
    pub async fn list(&self, name: &str) -> Result<Listing> {
        let (repository, Some(file)) = split_hub_file(name) else {
            return self.list_repository(name).await;
        };
        let Listing { source, files, ignored } = self.list_repository(&repository).await?;
        let found = files.into_iter().find(|listed| listed.path == file).ok_or_else(|| {
            unavailable(format!("hf://{repository} has no file `{}`", excerpt(&file)))
        })?;
        let path = file.rsplit('/').next().unwrap_or(&file).to_owned();
        let files = vec![ListedFile { path, ..found }];
        Ok(Listing { source: format!("{source}/{file}"), files, ignored })
    }

    /// Lists those of the `paths` that lead to a file from the folder of the one that `name` names.
    pub async fn beside(&self, name: &str, paths: &BTreeSet<String>) -> Result<Vec<ListedFile>> {
        let (repository, Some(file)) = split_hub_file(name) else { return Ok(Vec::new()) };
        let folder = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
        let named = |listed: ListedFile| {
            let path = paths.get(listed.path.strip_prefix(folder)?)?.clone();
            Some(ListedFile { path, ..listed })
        };
        Ok(self.list_repository(&repository).await?.files.into_iter().filter_map(named).collect())
    }

    /// `name` is `org/name`, with `@revision` if that is not `main`.
    async fn list_repository(&self, name: &str) -> Result<Listing> {
        let trimmed = name.trim_end_matches('/');
        let (repository, revision) = trimmed.split_once('@').unwrap_or((trimmed, "main"));
        // The Hub's own links write `refs/pr/1` as `refs%2Fpr%2F1`.
        let revision = &*percent_decode_str(revision).decode_utf8_lossy();
        let is_plain = |part: &str| {
            !part.is_empty()
                && !part.starts_with('.')
                && part.chars().all(|c| c.is_alphanumeric() || "-_.+=,@".contains(c))
        };
        if name.len() > 512
            || repository.matches('/').count() > 1
            || !repository.split('/').chain(revision.split('/')).all(is_plain)
        {
            let problem = format!("expected hf://org/name@revision, found hf://{}", excerpt(name));
            return Err(invalid("source", problem).into());
        }
        self.list_revision(repository, revision).await.map_err(|problem| {
            unavailable(format!("cannot list hf://{repository}@{revision}: {problem}"))
        })
    }

    async fn list_revision(
        &self,
        repository: &str,
        revision: &str,
    ) -> Result<Listing, RequestError> {
        let url = self.about(repository, ["revision", revision], "blobs=true");
        let (Revision { sha, siblings }, _) = self.0.get_page(&url).await?;
        // Some mirrors name a revision's files without their sizes, and keep those in its tree.
        let mut tree = HashMap::new();
        if siblings.iter().any(|file| file.size.is_none()) {
            let entries = self.tree(repository, &sha).await?;
            tree.extend(entries.into_iter().map(|entry| (entry.path, (entry.size, entry.lfs))));
        }
        let file = |Sibling { rfilename: path, size, lfs }| {
            let (size, lfs) = tree.remove(&path).unwrap_or((size, lfs));
            Ok(ListedFile {
                location: format!("{repository}/resolve/{sha}/{path}"),
                bytes: size
                    .ok_or_else(|| self.0.http.unexpected(format!("`{path}` has no size")))?,
                sha256: lfs.and_then(|lfs| lfs.sha256.or(lfs.oid)),
                path,
            })
        };
        Ok(Listing {
            files: siblings.into_iter().map(file).collect::<Result<_, RequestError>>()?,
            source: format!("hf://{repository}@{sha}"),
            ignored: Vec::new(),
        })
    }

    async fn tree(&self, repository: &str, commit: &str) -> Result<Vec<TreeEntry>, RequestError> {
        let mut url = self.about(repository, ["tree", commit], "recursive=true");
        let mut entries = Vec::new();
        for _ in 0..MAX_TREE_PAGES {
            let (page, next): (Vec<_>, _) = self.0.get_page(&url).await?;
            entries.extend(page);
            let Some(next) = next else { return Ok(entries) };
            url = next;
        }
        Err(RequestError::new(format!("its tree has more than {MAX_TREE_PAGES} pages")))
    }

    fn about(&self, repository: &str, topic: [&str; 2], query: &str) -> Url {
        let mut url = self
            .0
            .http
            .url(["api", "models"].into_iter().chain(repository.split('/')).chain(topic));
        url.set_query(Some(query));
        url
    }

    pub fn fetcher(&self, file: &ListedFile) -> Fetch {
        let url = self.0.http.url(file.location.split('/'));
        let file = Arc::new(Mutex::new(HubFile::new(self.0.clone(), url, file.bytes)));
        Box::new(move |range| {
            let file = file.clone();
            async move { file.lock().await.read(range).await.map_err(|error| error.message) }
                .boxed()
        })
    }
}

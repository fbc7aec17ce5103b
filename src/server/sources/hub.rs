//! Models on a Hugging Face Hub.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures::FutureExt;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RANGE};
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Fetch, ListedFile, Listing, unavailable};
use crate::engine::base::error::invalid;
use crate::engine::base::names::excerpt;
use crate::server::config::SourceConfig;
use crate::server::error::Result;

const MAX_LISTING_BYTES: u64 = 16 << 20;
const MAX_REDIRECTS: usize = 5;
const RETRY_DELAYS: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(4)];

pub struct Hub {
    endpoint: Url,
    client: Client,
}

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
    /// The same digest, as a tree names it.
    oid: Option<String>,
}

/// A failed request, and whether it is worth making again.
struct Setback {
    problem: String,
    passing: bool,
}

impl From<reqwest::Error> for Setback {
    fn from(error: reqwest::Error) -> Self {
        let passing = !error.is_redirect();
        let error = error.without_url();
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self { problem: causes.last().map(ToString::to_string).unwrap_or_default(), passing }
    }
}

impl Hub {
    pub fn new(config: &SourceConfig) -> anyhow::Result<Option<Self>> {
        let Some(endpoint) = &config.hf_endpoint else { return Ok(None) };
        let endpoint =
            Url::parse(endpoint).ok().filter(Url::has_host).context("--hf-endpoint is no URL")?;
        let mut headers = HeaderMap::new();
        if let Some(token) = &config.hf_token {
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
                .context("--hf-token is not valid")?;
            value.set_sensitive(true);
            // The client drops this header when a redirect leaves the endpoint's host.
            headers.insert(AUTHORIZATION, value);
        }
        let client = Client::builder()
            .user_agent(concat!("quantd/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .redirect(redirect_policy(endpoint.clone(), config.hf_redirect_domain.clone()))
            .connect_timeout(Duration::from_secs(15))
            .read_timeout(Duration::from_secs(120));
        Ok(Some(Self { client: client.build()?, endpoint }))
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    /// `name` is `org/name`, with `@revision` if that is not `main`.
    pub async fn list(&self, name: &str) -> Result<Listing> {
        let (repository, revision) = name
            .trim_end_matches('/')
            .split_once('@')
            .unwrap_or((name.trim_end_matches('/'), "main"));
        let is_plain = |part: &str| {
            !part.is_empty()
                && !part.starts_with('.')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if name.len() > 512
            || repository.matches('/').count() > 1
            || !repository.split('/').chain(revision.split('/')).all(is_plain)
        {
            return Err(invalid(
                "source",
                format!("expected hf://org/name@revision, found hf://{}", excerpt(name)),
            )
            .into());
        }
        self.list_revision(repository, revision).await.map_err(|problem| {
            unavailable(format!("cannot list hf://{repository}@{revision}: {problem}")).into()
        })
    }

    async fn list_revision(&self, repository: &str, revision: &str) -> Result<Listing, String> {
        let Revision { sha, siblings } =
            self.ask(repository, ["revision", revision], "blobs=true").await?;
        // Some mirrors name a revision's files without their sizes, and keep those in its tree.
        let mut tree = HashMap::new();
        if siblings.iter().any(|file| file.size.is_none()) {
            let entries: Vec<TreeEntry> =
                self.ask(repository, ["tree", &sha], "recursive=true").await?;
            tree.extend(entries.into_iter().map(|entry| (entry.path, (entry.size, entry.lfs))));
        }
        let file = |Sibling { rfilename: path, size, lfs }| {
            let (size, lfs) = tree.remove(&path).unwrap_or((size, lfs));
            Ok(ListedFile {
                location: format!("{repository}/resolve/{sha}/{path}"),
                bytes: size
                    .ok_or_else(|| format!("the hub gives no size for `{}`", excerpt(&path)))?,
                sha256: lfs.and_then(|lfs| lfs.sha256.or(lfs.oid)),
                path,
            })
        };
        Ok(Listing {
            files: siblings.into_iter().map(file).collect::<Result<_, String>>()?,
            source: format!("hf://{repository}@{sha}"),
            ignored: Vec::new(),
        })
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        repository: &str,
        about: [&str; 2],
        query: &str,
    ) -> Result<T, String> {
        let mut url =
            self.url(["api", "models"].into_iter().chain(repository.split('/')).chain(about));
        url.set_query(Some(query));
        serde_json::from_slice(&self.get(&url, None).await?).map_err(|error| error.to_string())
    }

    pub fn fetcher(self: &Arc<Self>, file: &ListedFile) -> Fetch {
        let (hub, url) = (self.clone(), self.url(file.location.split('/')));
        Box::new(move |range| {
            let (hub, url) = (hub.clone(), url.clone());
            async move { hub.get(&url, Some(range)).await }.boxed()
        })
    }

    async fn get(&self, url: &Url, range: Option<Range<u64>>) -> Result<Bytes, String> {
        let mut delays = RETRY_DELAYS.into_iter();
        loop {
            match (self.get_once(url, range.clone()).await, delays.next()) {
                (Err(Setback { passing: true, .. }), Some(delay)) => {
                    tokio::time::sleep(delay).await
                }
                (outcome, _) => return outcome.map_err(|setback| setback.problem),
            }
        }
    }

    async fn get_once(&self, url: &Url, range: Option<Range<u64>>) -> Result<Bytes, Setback> {
        let mut request = self.client.get(url.clone());
        if let Some(Range { start, end }) = range {
            request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
        }
        let response = request.send().await?;
        let wanted = range.unwrap_or(0..MAX_LISTING_BYTES);
        match response.status() {
            StatusCode::PARTIAL_CONTENT => read_part(response, 0..wanted.end - wanted.start).await,
            // A mirror may ignore the range, and send the whole file.
            StatusCode::OK => read_part(response, wanted).await,
            status => {
                let passing = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
                let hint = if passing {
                    ""
                } else {
                    "; check the name, and that the Hub token may read it"
                };
                Err(Setback { problem: format!("the hub answered {status}{hint}"), passing })
            }
        }
    }
}

async fn read_part(mut response: Response, wanted: Range<u64>) -> Result<Bytes, Setback> {
    let (mut bytes, mut position) = (Vec::new(), 0);
    while position < wanted.end
        && let Some(chunk) = response.chunk().await?
    {
        let within = |offset: u64| offset.saturating_sub(position).min(chunk.len() as u64) as usize;
        bytes.extend_from_slice(&chunk[within(wanted.start)..within(wanted.end)]);
        position += chunk.len() as u64;
    }
    Ok(bytes.into())
}

/// The Hub sends large files from other hosts. Only those that the operator named are followed.
fn redirect_policy(endpoint: Url, domains: Vec<String>) -> Policy {
    Policy::custom(move |attempt: Attempt| {
        let (url, host) = (attempt.url(), attempt.url().host_str().unwrap_or_default().to_owned());
        let named =
            domains.iter().any(|domain| host == *domain || host.ends_with(&format!(".{domain}")));
        let as_secure = url.scheme() == "https" || url.scheme() == endpoint.scheme();
        if attempt.previous().len() > MAX_REDIRECTS {
            attempt.error("the hub redirects in circles")
        } else if url.origin() == endpoint.origin() || (named && as_secure) {
            attempt.follow()
        } else {
            attempt.error(format!(
                "the hub redirects to {host}, which is no --hf-redirect-domain of this server"
            ))
        }
    })
}

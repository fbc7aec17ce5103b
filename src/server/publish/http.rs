//! Requests to the Hub and to Ollama, and what their failures mean for publishing.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::CONTENT_LENGTH;
use reqwest::{Body, Client, RequestBuilder, Response, StatusCode, Url, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{PackagedFile, Setback};
use crate::engine::base::names::excerpt;
use crate::server::webhook_hosts::NoMetadata;

const MAX_ANSWER_BYTES: usize = 32 << 20;
/// A request is given up after this long, and a second for each megabyte that it sends.
const PATIENCE: Duration = Duration::from_secs(600);
const SLOWEST_BYTES_PER_SECOND: u64 = 1_000_000;

/// A server that the operator has named.
pub struct Server {
    /// For messages.
    name: &'static str,
    pub base: Url,
    pub client: Client,
}

pub fn with_file(
    request: RequestBuilder,
    file: &PackagedFile,
    range: Range<u64>,
) -> RequestBuilder {
    let bytes = range.end - range.start;
    let request = request.timeout(PATIENCE + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND));
    request.header(CONTENT_LENGTH, bytes).body(Body::wrap_stream(file.stream(range)))
}

impl Server {
    pub fn new(name: &'static str, base: Url) -> anyhow::Result<Self> {
        let client = Client::builder()
            .user_agent(concat!("quantd/", env!("CARGO_PKG_VERSION")))
            // Parts go side by side, each on a connection of its own.
            .http1_only()
            .redirect(redirect::Policy::none())
            .dns_resolver(Arc::new(NoMetadata))
            .connect_timeout(Duration::from_secs(15))
            .timeout(PATIENCE);
        Ok(Self { name, base, client: client.build()? })
    }

    pub fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        url
    }

    /// Any status but success and those `tolerated` is a setback.
    pub async fn send(
        &self,
        request: RequestBuilder,
        tolerated: &[StatusCode],
    ) -> Result<Response, Setback> {
        let answer = request.send().await.map_err(|error| self.unreachable(error))?;
        let status = answer.status();
        if status.is_success() || tolerated.contains(&status) {
            return Ok(answer);
        }
        let body = self.json::<Value>(answer).await.unwrap_or_default();
        let cause = body["error"].as_str().map(|cause| format!(": {}", excerpt(cause)));
        let message = format!("{} answered {status}{}", self.name, cause.unwrap_or_default());
        let may_pass = status.is_server_error() || [408, 409, 412, 429].contains(&status.as_u16());
        Err(Setback { message, may_pass })
    }

    pub async fn json<T: DeserializeOwned>(&self, mut answer: Response) -> Result<T, Setback> {
        let mut json = Vec::new();
        while json.len() < MAX_ANSWER_BYTES
            && let Some(chunk) = answer.chunk().await.map_err(|error| self.unreachable(error))?
        {
            json.extend_from_slice(&chunk);
        }
        serde_json::from_slice(&json).map_err(|error| self.unexpected(error))
    }

    pub fn unexpected(&self, problem: impl ToString) -> Setback {
        Setback::lasting(format!(
            "{} gave an unexpected answer: {}",
            self.name,
            excerpt(&problem.to_string())
        ))
    }

    /// An upload's URL is as good as a credential, so it is left out.
    fn unreachable(&self, error: reqwest::Error) -> Setback {
        let error = anyhow::Error::new(error.without_url());
        Setback::passing(format!("cannot reach {}: {}", self.name, error.root_cause()))
    }
}

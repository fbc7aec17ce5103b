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
use crate::server::retry::{Remedy, Retries};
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

    /// Makes the request anew for each try. Any status but success and those `tolerated` is a setback.
    pub async fn send(
        &self,
        request: impl Fn() -> RequestBuilder,
        tolerated: &[StatusCode],
    ) -> Result<Response, Setback> {
        let mut retries = Retries::default();
        loop {
            let (remedy, setback) = match request().send().await {
                Ok(answer)
                    if answer.status().is_success() || tolerated.contains(&answer.status()) =>
                {
                    return Ok(answer);
                }
                Ok(answer) => self.refused(answer).await,
                Err(error) => (Remedy::Retry, self.unreachable(error)),
            };
            retries.pause(remedy, setback).await?;
        }
    }

    async fn refused(&self, answer: Response) -> (Remedy, Setback) {
        let (status, mut remedy) = (answer.status(), Remedy::of(&answer));
        let body = self.body(answer).await.unwrap_or_default();
        // The Hub's storage is S3, which answers in XML, and with 400 to a part that came too slowly.
        let text = String::from_utf8_lossy(&body);
        if text.contains("<Code>RequestTimeout</Code>") {
            remedy = Remedy::Retry;
        }
        let has_expired = text.contains("Request has expired") || text.contains("ExpiredToken");
        let body = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let cause = body["error"].as_str().or(body["errors"][0]["message"].as_str());
        let cause = cause.map(|cause| format!(": {}", excerpt(cause))).unwrap_or_default();
        let message = format!("{} answered {status}{cause}", self.name);
        let may_pass =
            remedy != Remedy::None || has_expired || [409, 412].contains(&status.as_u16());
        (remedy, Setback { message, may_pass })
    }

    async fn body(&self, mut answer: Response) -> Result<Vec<u8>, Setback> {
        let mut body = Vec::new();
        while body.len() < MAX_ANSWER_BYTES
            && let Some(chunk) = answer.chunk().await.map_err(|error| self.unreachable(error))?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    pub async fn json<T: DeserializeOwned>(&self, answer: Response) -> Result<T, Setback> {
        serde_json::from_slice(&self.body(answer).await?).map_err(|error| self.unexpected(error))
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

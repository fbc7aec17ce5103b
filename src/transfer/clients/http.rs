//! Requests to a server that the operator has named, and what their failures mean.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::Stream;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::NoMetadata;
use super::retry::{Recovery, RequestError, Retries};
use crate::engine::base::names::excerpt;

const MAX_ANSWER_BYTES: usize = 32 << 20;
/// A server may stay silent for this long while something is read from it.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
/// A request that changes something gets this long, and a second for each megabyte that it sends.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);
const SLOWEST_BYTES_PER_SECOND: u64 = 1_000_000;

/// The client follows no redirect by itself.
pub struct Client {
    /// Messages call the server by this name.
    name: &'static str,
    pub base: Url,
    http: reqwest::Client,
}

/// Gives the server the time to take or to copy so many `bytes`.
pub fn with_time_for(request: RequestBuilder, bytes: u64) -> RequestBuilder {
    request.timeout(WRITE_TIMEOUT + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND))
}

/// Gives the request a body of so many `bytes`, and the time to send it.
pub fn with_body(
    request: RequestBuilder,
    bytes: u64,
    body: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> RequestBuilder {
    with_time_for(request, bytes).header(CONTENT_LENGTH, bytes).body(Body::wrap_stream(body))
}

impl Client {
    pub fn new(name: &'static str, base: Url) -> anyhow::Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("quantd/", env!("CARGO_PKG_VERSION")))
            // Over HTTP/2, parts would share one connection, and an unread answer would stall the others.
            .http1_only()
            .redirect(redirect::Policy::none())
            .dns_resolver(Arc::new(NoMetadata))
            .connect_timeout(Duration::from_secs(15));
        Ok(Self { name, base, http: http.build()? })
    }

    pub fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    pub fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.http.request(method, url).timeout(WRITE_TIMEOUT)
    }

    /// A download may take any time, for as long as it goes on.
    pub(super) fn download(&self, url: Url) -> RequestBuilder {
        self.http.get(url)
    }

    /// Makes the request anew for each try. Any status but success and those `tolerated` is an error.
    pub async fn send(
        &self,
        request: impl Fn() -> RequestBuilder,
        tolerated: &[StatusCode],
    ) -> Result<Response, RequestError> {
        let mut retries = Retries::default();
        loop {
            let error = match request().send().await {
                Ok(answer)
                    if answer.status().is_success() || tolerated.contains(&answer.status()) =>
                {
                    return Ok(answer);
                }
                Ok(answer) => self.refusal(answer).await,
                Err(error) => self.unreachable(error),
            };
            retries.pause(error).await?;
        }
    }

    pub(super) async fn refusal(&self, mut answer: Response) -> RequestError {
        let (status, mut recovery) = (answer.status(), Recovery::of(&answer));
        let body = self.body(&mut answer).await.unwrap_or_default();
        // The Hub's storage is S3, which answers in XML, and with 400 to a part that came too slowly.
        let text = String::from_utf8_lossy(&body);
        if text.contains("<Code>RequestTimeout</Code>") {
            recovery = Recovery::Retry;
        } else if text.contains("Request has expired") || text.contains("ExpiredToken") {
            recovery = Recovery::StartOver;
        }
        let body = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let header = answer.headers().get("x-error-message");
        let header = header.map(|text| String::from_utf8_lossy(text.as_bytes()));
        let cause = body["error"].as_str().or(body["errors"][0]["message"].as_str());
        let cause = cause.or(header.as_deref()).map(|cause| format!(": {}", excerpt(cause)));
        let message = format!("{} answered {status}{}", self.name, cause.unwrap_or_default());
        RequestError { message, status: Some(status), recovery }
    }

    /// Gives up on a server that stays silent.
    pub async fn read<T>(
        &self,
        reading: impl Future<Output = reqwest::Result<T>>,
    ) -> Result<T, RequestError> {
        match tokio::time::timeout(READ_TIMEOUT, reading).await {
            Ok(read) => read.map_err(|error| self.unreachable(error)),
            Err(_) => Err(RequestError::transient(format!("{} has stopped answering", self.name))),
        }
    }

    async fn body(&self, answer: &mut Response) -> Result<Vec<u8>, RequestError> {
        let mut body = Vec::new();
        while body.len() < MAX_ANSWER_BYTES
            && let Some(chunk) = self.read(answer.chunk()).await?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    pub async fn json<T: DeserializeOwned>(&self, mut answer: Response) -> Result<T, RequestError> {
        let body = self.body(&mut answer).await?;
        serde_json::from_slice(&body).map_err(|error| self.unexpected(error))
    }

    pub fn unexpected(&self, problem: impl ToString) -> RequestError {
        let problem = excerpt(&problem.to_string());
        RequestError::new(format!("{} gave an unexpected answer: {problem}", self.name))
    }

    /// A signed URL is as good as a credential, so it is left out.
    fn unreachable(&self, error: reqwest::Error) -> RequestError {
        let error = anyhow::Error::new(error.without_url());
        RequestError::transient(format!("cannot reach {}: {}", self.name, error.root_cause()))
    }
}

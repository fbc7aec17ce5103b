//! A client for a quantd server. Every call that it makes is safe to make again.

mod download;
mod early_files;
mod result;
mod upload;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::Args;
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use early_files::EarlyFiles;
pub use upload::can_start_early;

use super::progress::{ProgressDisplay, stage_name};
use super::terminal::Interrupt;
use crate::engine::base::Forecast;
use crate::server::error::Failure;
use crate::server::service::Job;
use crate::server::store::State;

/// The client waits this long after each failure in a row, which is enough for a server to restart.
const RETRY_SECONDS: [f64; 9] = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 30.0];

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArguments {
    /// The server's address.
    #[arg(
        long,
        env = "QUANTD_SERVER",
        value_name = "URL",
        default_value = "http://127.0.0.1:8080",
        global = true
    )]
    server: String,

    /// The server's API key.
    #[arg(long, env = "QUANTD_API_KEY", hide_env_values = true, global = true)]
    api_key: Option<String>,
}

impl ServerArguments {
    pub fn connect(&self) -> anyhow::Result<Remote> {
        Remote::new(&self.server, self.api_key.as_deref())
    }
}

#[derive(Clone)]
pub struct Remote {
    client: Client,
    base: Url,
    key: Option<String>,
    /// Until the server has answered once, a refused connection means a wrong address, and not an outage.
    has_answered: Arc<AtomicBool>,
}

impl Remote {
    pub fn new(url: &str, key: Option<&str>) -> anyhow::Result<Self> {
        let base = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let base = Url::parse(&base).ok().filter(|base| ["http", "https"].contains(&base.scheme()));
        let base = base.context("--server takes a URL such as http://127.0.0.1:8080")?;
        let mut client =
            Client::builder().user_agent(concat!("quantd/", env!("CARGO_PKG_VERSION")));
        if base.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        let client =
            client.connect_timeout(Duration::from_secs(15)).read_timeout(Duration::from_secs(600));
        let key = key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        Ok(Self { client: client.build()?, base, key, has_answered: Arc::default() })
    }

    pub fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
        let mut url = self.base.clone();
        _ = url.path_segments_mut().map(|mut segments| _ = segments.pop_if_empty().extend(path));
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        self.key.iter().fold(self.client.request(method, url), RequestBuilder::bearer_auth)
    }

    /// Returns a successful answer, or else the server's own explanation.
    pub async fn send(&self, request: impl Fn() -> RequestBuilder) -> anyhow::Result<Response> {
        let mut pauses = RETRY_SECONDS.into_iter();
        loop {
            let (error, is_transient) = match request().send().await {
                Ok(answer) if answer.status().is_success() => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return Ok(answer);
                }
                Ok(answer) => {
                    let is_transient = [408, 502, 503, 504].contains(&answer.status().as_u16());
                    (refusal(answer).await, is_transient)
                }
                Err(error) => {
                    let error = anyhow!(error.without_url()).context(format!(
                        "cannot reach {}",
                        self.base.origin().ascii_serialization()
                    ));
                    (error, self.has_answered.load(Ordering::Relaxed))
                }
            };
            let pause = pauses.next().filter(|_| is_transient).ok_or(error)?;
            tokio::time::sleep(Duration::from_secs_f64(pause)).await;
        }
    }

    async fn json<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> RequestBuilder,
    ) -> anyhow::Result<T> {
        let body = self.send(request).await?.bytes().await?;
        serde_json::from_slice(&body).context("the answer is not one that a quantd server gives")
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        self.json(|| self.request(Method::GET, path, query)).await
    }

    /// Returns the first page.
    pub async fn list<T: DeserializeOwned>(
        &self,
        route: &str,
        query: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        Ok(serde_json::from_value(self.get::<Value>(&[route], query).await?["items"].take())?)
    }

    pub async fn delete(&self, path: &[&str]) -> anyhow::Result<()> {
        self.send(|| self.request(Method::DELETE, path, &[])).await.map(drop)
    }

    fn with_body(&self, path: &[&str], body: &Value) -> RequestBuilder {
        self.request(Method::POST, path, &[]).json(body)
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &Value,
    ) -> anyhow::Result<T> {
        self.json(|| self.with_body(path, body)).await
    }

    /// `route` is `jobs` or `batches`.
    pub async fn submit<T: DeserializeOwned>(
        &self,
        route: &str,
        request: &Value,
    ) -> anyhow::Result<T> {
        let key = uuid::Uuid::now_v7().to_string();
        self.json(|| self.with_body(&[route], request).header("idempotency-key", &key)).await
    }

    /// Waits for the end of the job and of its publishing. An interruption cancels its `owner`, which
    /// is the path of the job itself or of its batch.
    pub async fn follow(
        &self,
        mut job: Job,
        owner: [&str; 2],
        interrupt: &Interrupt,
    ) -> anyhow::Result<Job> {
        let (id, mut display) = (job.id.clone(), ProgressDisplay::new());
        let wait = if display.is_drawn() { "0.25" } else { "5" };
        let follow = async {
            while !job.has_fully_ended() {
                let Job { state, stage, progress: fraction, seconds_left, .. } = job;
                let activity = match state {
                    State::Queued => "Queued",
                    State::Running => stage.map_or("Planning", stage_name),
                    _ => "Publishing",
                };
                let seconds_left = seconds_left.map(|seconds| seconds as f64);
                display.show(activity.to_owned(), Forecast { stage, fraction, seconds_left });
                job = self.get(&["jobs", &id], &[("wait", wait)]).await?;
            }
            Ok(job)
        };
        let followed = interrupt.during(follow).await;
        if followed.as_ref().is_err_and(|error| error.is::<super::Exit>()) {
            self.try_cancel(owner).await;
        }
        followed.with_context(|| format!("job {id}"))
    }

    /// Tries only once, since the command is on its way out.
    pub async fn try_cancel(&self, [route, id]: [&str; 2]) {
        let cancel = self.with_body(&[route, id, "cancel"], &json!({}));
        _ = cancel.timeout(Duration::from_secs(5)).send().await;
    }
}

async fn refusal(answer: Response) -> anyhow::Error {
    let status = answer.status();
    match serde_json::from_slice(&answer.bytes().await.unwrap_or_default()) {
        Ok(Failure { code, .. }) if code == "missing_key" => {
            anyhow!("the server needs a key; set QUANTD_API_KEY or --api-key")
        }
        Ok(Failure { code, detail }) => anyhow!("{detail} ({code})"),
        Err(_) => anyhow!("the server answered {status}"),
    }
}

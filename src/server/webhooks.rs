//! Tells clients that their jobs have ended, as Standard Webhooks describes, at least once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use reqwest::{Client, Response, StatusCode, header, redirect};
use serde_json::json;
use tokio::sync::Semaphore;

use super::error::Result;
use super::node::Node;
use super::secrets;
use super::service::{Job, Service};
use super::store::{TaskRow, WebhookState, now};
use crate::transfer::clients::{NoMetadata, retry_after};

const TIMEOUT: Duration = Duration::from_secs(15);
/// The next try comes this long after each failed one. The pauses add up to a little over a day.
const RETRY_SECONDS: [u64; 10] = [1, 5, 30, 120, 600, 1800, 7200, 18_000, 28_800, 36_000];
/// A longer `Retry-After` is cut to this, and a replaced secret still signs for this long.
const DAY: Duration = Duration::from_secs(86_400);
const IN_FLIGHT: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Sender {
    node: Arc<Node>,
    client: Client,
    slots: Arc<Semaphore>,
}

impl Sender {
    /// Returns `None` if no host is allowed.
    pub fn new(node: &Arc<Node>) -> anyhow::Result<Option<Arc<Self>>> {
        if node.webhook_hosts.is_empty() {
            return Ok(None);
        }
        let client = Client::builder()
            .user_agent(concat!("quantd/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .dns_resolver(Arc::new(NoMetadata))
            .timeout(TIMEOUT);
        let slots = Arc::new(Semaphore::new(IN_FLIGHT));
        Ok(Some(Arc::new(Self { node: node.clone(), client: client.build()?, slots })))
    }

    pub async fn run(self: Arc<Self>) {
        while !self.node.draining.is_cancelled() {
            if let Err(error) = self.start_due().await {
                tracing::warn!(%error, "cannot look for webhooks to send");
            }
            self.node.draining.run_until_cancelled(tokio::time::sleep(POLL_INTERVAL)).await;
        }
    }

    async fn start_due(self: &Arc<Self>) -> Result<()> {
        let database = &self.node.database;
        for job in database.due_webhooks(self.slots.available_permits()).await? {
            let Ok(slot) = self.slots.clone().try_acquire_owned() else { break };
            // If this process dies, another tries again once the request must have timed out.
            if database.claim_webhook(&job, now() + 2 * TIMEOUT.as_millis() as i64).await? {
                let sender = self.clone();
                self.node.background.spawn(async move { (sender.attempt(job).await, drop(slot)) });
            }
        }
        Ok(())
    }

    async fn attempt(&self, job: TaskRow) {
        let (id, planned) = (job.id.clone(), RETRY_SECONDS.get(job.webhook_attempts as usize));
        let mut retry = planned.map(|&seconds| Duration::from_secs(seconds));
        let error = match self.send(job).await {
            Ok(answer) if answer.status().is_success() => None,
            Ok(answer) => {
                let asked = retry_after(answer.headers()).unwrap_or_default().min(DAY);
                let wants_more = answer.status() != StatusCode::GONE;
                retry = retry.filter(|_| wants_more).map(|planned| planned.max(asked));
                Some(format!("the receiver answered {}", answer.status()))
            }
            Err(error) => Some(error.to_string()),
        };
        let state = match (&error, retry) {
            (None, _) => WebhookState::Delivered,
            (Some(_), Some(_)) => WebhookState::Pending,
            (Some(_), None) => WebhookState::Failed,
        };
        tracing::info!(job.id = id, error, "webhook {state}");
        self.node.metrics.failed_webhooks.inc_by(error.is_some().into());
        let due_at = now() + retry.map_or(0, |delay| delay.as_millis() as i64);
        if let Err(error) = self.node.database.record_webhook(&id, state, due_at, error).await {
            tracing::warn!(%error, job.id = id, "cannot record a webhook");
        }
    }

    /// The error is shown to the job's owner.
    async fn send(&self, row: TaskRow) -> anyhow::Result<Response> {
        let url = self.node.webhook_hosts.check(row.webhook_url.as_deref().unwrap_or_default())?;
        let (job, secrets) =
            self.look_up(row).await.map_err(|error| anyhow!(error.failure().detail))?;
        // The state of the delivery is left out, so that every try has the same body.
        let job = Job { webhook: None, ..job };
        let event = json!({"type": format!("job.{}", job.state), "timestamp": job.finished_at, "data": job});
        let (id, timestamp, body) = (format!("msg_{}", job.id), now() / 1000, event.to_string());
        let sign = |secret: &String| secrets::sign_webhook(secret, &id, timestamp, &body);
        let signatures = secrets.iter().map(sign).collect::<anyhow::Result<Vec<_>>>()?;
        let request = self.client.post(url).header(header::CONTENT_TYPE, "application/json");
        let request = request
            .header("webhook-signature", signatures.join(" "))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp);
        request.body(body).send().await.map_err(|error| {
            anyhow!(if error.is_timeout() {
                "the receiver did not answer in time"
            } else {
                "cannot reach the receiver"
            })
        })
    }

    /// Returns the job, and the secrets that sign for its tenant.
    async fn look_up(&self, row: TaskRow) -> Result<(Job, Vec<String>)> {
        let service = Service::named(&self.node, &row.tenant).await?;
        let current = service.webhook_secret(false).await?;
        let old = service.records.old_webhook_secret(now() - DAY.as_millis() as i64).await?;
        Ok((service.job_of(row).await?, [current].into_iter().chain(old).collect()))
    }
}

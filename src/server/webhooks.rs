//! Tells clients that their jobs have ended, as Standard Webhooks describes, at least once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use reqwest::{Client, header, redirect};
use serde_json::json;
use tokio::sync::Semaphore;

use super::error::Result;
use super::node::Node;
use super::secrets;
use super::service::{Job, Service};
use super::store::{TaskRow, WebhookState, now};
use super::webhook_hosts::NoMetadata;

const TIMEOUT: Duration = Duration::from_secs(15);
/// The seconds after each failed try. They add up to a little over a day.
const RETRY_SECONDS: [i64; 10] = [1, 5, 30, 120, 600, 1800, 7200, 18_000, 28_800, 36_000];
const IN_FLIGHT: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Sender {
    node: Arc<Node>,
    client: Client,
    slots: Arc<Semaphore>,
}

impl Sender {
    /// `None` if no host is allowed.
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
        let (id, retry) = (job.id.clone(), RETRY_SECONDS.get(job.webhook_attempts as usize));
        let error = self.send(job).await.err().map(|error| error.to_string());
        let state = match (&error, retry) {
            (None, _) => WebhookState::Delivered,
            (Some(_), Some(_)) => WebhookState::Pending,
            (Some(_), None) => WebhookState::Failed,
        };
        tracing::info!(job.id = id, error, "webhook {state}");
        self.node.metrics.failed_webhooks.inc_by(error.is_some().into());
        let due_at = now() + retry.map_or(0, |seconds| seconds * 1000);
        if let Err(error) = self.node.database.record_webhook(&id, state, due_at, error).await {
            tracing::warn!(%error, job.id = id, "cannot record a webhook");
        }
    }

    /// The error is shown to the job's owner.
    async fn send(&self, row: TaskRow) -> anyhow::Result<()> {
        let url = self.node.webhook_hosts.check(row.webhook_url.as_deref().unwrap_or_default())?;
        let secret =
            async { Service::named(&self.node, &row.tenant).await?.webhook_secret(false).await };
        let secret = secret.await.map_err(|error| anyhow!(error.failure().detail))?;
        // Without the state of its own delivery, every try has the same body.
        let job = Job { webhook: None, ..Job::from_row(row)? };
        let event = json!({"type": format!("job.{}", job.state), "timestamp": job.finished_at, "data": job});
        let (id, timestamp, body) = (format!("msg_{}", job.id), now() / 1000, event.to_string());
        let request = self.client.post(url).header(header::CONTENT_TYPE, "application/json");
        let request = request
            .header("webhook-signature", secrets::sign_webhook(&secret, &id, timestamp, &body)?)
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp);
        let answer = request.body(body).send().await.map_err(|error| {
            anyhow!(if error.is_timeout() {
                "the receiver did not answer in time"
            } else {
                "cannot reach the receiver"
            })
        })?;
        ensure!(answer.status().is_success(), "the receiver answered {}", answer.status());
        Ok(())
    }
}

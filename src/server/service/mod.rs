//! What the service does for one tenant, apart from HTTP and SQL.

mod batches;
mod checkpoints;
mod comparisons;
mod compute;
mod fetch;
mod finished;
mod inputs;
mod jobs;
mod lengths;
mod naming;
mod plans;
mod publications;
mod repair;
mod request;
mod resumable;
mod samples;
mod staging;
mod submission;
mod texts;
mod upload;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use batches::{Batch, MAX_BATCH_JOBS, check_batch_so_far};
pub use checkpoints::{CheckpointInfo, PartInfo, TensorInfo};
pub use comparisons::{Comparison, ComparisonRequest, RowRequest};
pub use finished::FinishedFiles;
pub use jobs::{Job, JobOutcome, Publication, Verdict};
pub use lengths::{Lengths, check_lengths};
pub use request::{JobRequest, Name, StoredRequest};
pub use resumable::PartRequest;
pub use samples::{samples_are_a_file, with_samples};
pub use staging::{BlobSink, Staging};
pub use upload::{Upload, attached};
pub use workers::{WorkerDescription, WorkerInfo};

use super::admission::{Ticket, WorkKind};
use super::error::{Refusal, Result};
use super::node::Node;
use super::secrets;
use super::store::{BlobReader, Kind, Records, TaskRow, Tenant};
use crate::transfer::sources::{Listing, Sources};

/// Each request and each attempt has a service of its own, with a snapshot of the tenant's quotas.
#[derive(Clone)]
pub struct Service {
    pub node: Arc<Node>,
    pub records: Records,
    pub reader: BlobReader,
    /// Requests and publishing have a ticket, and workers have none.
    pub ticket: Option<Arc<Ticket>>,
    /// Cancelling this stops what [`Self::compute`] runs.
    pub stop: CancellationToken,
}

fn header_work(listing: Option<&Listing>) -> WorkKind {
    match listing {
        None => WorkKind::StoredHeaders,
        Some(listing) if listing.is_on_hub() => WorkKind::HubHeaders,
        Some(_) => WorkKind::SourceHeaders,
    }
}

impl Service {
    fn new(node: &Arc<Node>, tenant: Tenant) -> Self {
        let tenant = Tenant {
            max_stored_bytes: tenant.max_stored_bytes.or(node.limits.max_stored_bytes),
            max_queued_jobs: tenant.max_queued_jobs.or(Some(node.limits.max_queued_jobs)),
            ..tenant
        };
        let records = Records::new(node.database.clone(), tenant);
        let stop = node.stopping.child_token();
        Self { node: node.clone(), records, reader: node.blobs.reader(), ticket: None, stop }
    }

    /// A repair needs no room, since its bytes replace as many others.
    fn without_storage_quota(&self) -> Arc<Self> {
        let mut service = self.clone();
        service.records.tenant.max_stored_bytes = None;
        Arc::new(service)
    }

    pub fn for_request(node: &Arc<Node>, tenant: Tenant) -> Arc<Self> {
        let ticket = Some(Arc::new(Ticket::new(node.admission.clone(), tenant.name.clone())));
        let reader = node.blobs.reader_for_request();
        Arc::new(Self { ticket, reader, ..Self::new(node, tenant) })
    }

    pub async fn named(node: &Arc<Node>, tenant: &str) -> Result<Arc<Self>> {
        Ok(Arc::new(Self::new(node, node.database.tenant(tenant).await?)))
    }

    /// Publishing claims its memory, as a request does.
    pub async fn for_publishing(node: &Arc<Node>, tenant: &str) -> Result<Arc<Self>> {
        let service = Self::new(node, node.database.tenant(tenant).await?);
        let ticket = Ticket::new(node.admission.clone(), tenant.to_owned()).without_timeout();
        Ok(Arc::new(Self { ticket: Some(Arc::new(ticket)), ..service }))
    }

    fn sources(&self) -> &Sources {
        self.node.sources.of(&self.records.tenant.name)
    }

    fn check_upload_size(&self, total: u64) -> Result<()> {
        let limit = self.node.limits.max_upload_bytes;
        if total > limit {
            return Err(Refusal::TooLarge.because(format!(
                "the upload is over the limit of {limit} bytes (--max-upload-bytes)"
            )));
        }
        Ok(())
    }

    /// Admits `more` bytes to an upload that will then have `total`.
    fn admit(&self, total: u64, more: u64) -> Result<()> {
        self.check_upload_size(total)?;
        self.records.tenant.check_room(total)?;
        self.check_disk(more)
    }

    pub fn check_disk(&self, needed: u64) -> Result<()> {
        let free = self.node.blobs.free_bytes()?.saturating_sub(self.node.limits.min_free_bytes);
        if needed > free {
            return Err(Refusal::DiskFull.because(format!(
                "this needs {needed} bytes of the server's disk, and {free} are free; delete old jobs or checkpoints, and try again"
            )));
        }
        Ok(())
    }

    /// Runs a change to the records to its end, even if the request is dropped.
    async fn commit<T, F>(self: &Arc<Self>, change: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.node.background.spawn(change(self.clone()).in_current_span()).await?
    }

    /// Runs a deletion, also on a full disk, and then deletes the blobs that it returns.
    async fn delete<F>(self: &Arc<Self>, change: impl FnOnce(Arc<Self>) -> F) -> Result<()>
    where
        F: Future<Output = Result<Vec<String>>> + Send + 'static,
    {
        self.node.make_room();
        let deletion = change(self.clone());
        self.commit(|service| async move {
            service.node.blobs.delete(deletion.await?).await;
            Ok(())
        })
        .await
    }

    /// Returns the task once it and its publishing are in a final state, or as it stands after `wait`.
    async fn wait_for(&self, kind: Kind, id: &str, wait: Duration) -> Result<TaskRow> {
        self.ticket.iter().for_each(|ticket| ticket.release_all());
        let (deadline, mut changes) = (Instant::now() + wait, self.node.subscribe());
        loop {
            let task = self.records.task(kind, id).await;
            let may_change = match &task {
                Ok(task) if task.state.is_final() && !wait.is_zero() => {
                    let publications = self.records.publications(id).await;
                    !publications.is_ok_and(|all| all.iter().all(|one| one.state.is_final()))
                }
                Ok(task) => !task.state.is_final(),
                Err(error) => error.is_unavailable(),
            };
            if !may_change || Instant::now() >= deadline || self.node.draining.is_cancelled() {
                return task;
            }
            drop(task);
            _ = tokio::time::timeout_at(deadline, self.node.changed(&mut changes)).await;
        }
    }

    async fn cancel(self: &Arc<Self>, tasks: Vec<(Kind, String)>) -> Result<()> {
        self.node.make_room();
        self.commit(|service| async move {
            service.records.cancel(&tasks).await?;
            tasks.iter().for_each(|(_, id)| service.node.dispatch(id));
            Ok(())
        })
        .await
    }

    pub async fn delete_task(self: &Arc<Self>, kind: Kind, id: String) -> Result<()> {
        self.delete(|service| async move {
            service.remember_failure_in_batch(kind, &id).await?;
            service.records.delete_task(kind, &id).await.inspect(|_| service.node.announce_change())
        })
        .await
    }

    pub async fn webhook_secret(&self, replace: bool) -> Result<String> {
        self.records.webhook_secret(&secrets::new_webhook_secret()?, replace).await
    }
}

pub fn timestamp(milliseconds: i64) -> String {
    format!("{:.3}", jiff::Timestamp::from_millisecond(milliseconds).unwrap_or_default())
}

fn parse_stored<T: serde::de::DeserializeOwned>(json: Option<&String>) -> Result<Option<T>> {
    Ok(json.map(|json| serde_json::from_str(json)).transpose()?)
}

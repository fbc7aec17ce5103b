//! What the service does, apart from HTTP and SQL.

mod checkpoints;
mod comparisons;
mod imports;
mod jobs;
mod paths;
mod plans;
mod resumable;
mod staging;
mod submission;
mod upload;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Serialize;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;
use utoipa::ToSchema;

pub use checkpoints::{CheckpointInfo, FileInfo};
pub use comparisons::{Comparison, ComparisonRequest, RowRequest};
pub use jobs::{Job, JobOutcome, Verdict};
pub use resumable::{PartInfo, PartRequest};
pub use staging::Staging;
pub use submission::{JobRequest, Name};
pub use upload::Upload;

use super::config::ServeConfig;
use super::error::{Refusal, Result};
use super::sources::Sources;
use super::store::{Blobs, Kind, Records, TaskRow};

/// Headers can take hundreds of megabytes to parse, so only a few are read at once.
const CONCURRENT_HEADER_READS: usize = 4;

pub struct Service {
    pub records: Records,
    pub blobs: Blobs,
    sources: Sources,
    max_upload_bytes: u64,
    min_free_bytes: u64,
    /// Work that a client's going away must not cut short, and that stopping waits for.
    pub background: TaskTracker,
    pub stopping: CancellationToken,
    /// Fires when any task changes state. It is only a hint to read the records again.
    changes: watch::Sender<()>,
    header_reads: Arc<Semaphore>,
    workers: Mutex<Vec<WorkerInfo>>,
}

/// One worker of the pool.
#[derive(Clone, Serialize, ToSchema)]
#[schema(as = Worker)]
pub struct WorkerInfo {
    pub id: String,
    /// `cpu` or `cuda:N`.
    pub device: String,
    pub description: String,
    /// Why it runs on the CPU, if the device was chosen automatically.
    pub reason: Option<String>,
    /// `idle` or `busy`.
    pub state: String,
    /// The job or comparison that it is running.
    pub job_id: Option<String>,
}

impl Service {
    pub async fn open(config: &ServeConfig) -> anyhow::Result<Arc<Self>> {
        let (database, blobs) = (config.data_dir.join("quantd.db"), config.data_dir.join("blobs"));
        // With no records, the sweep would take every file for a leftover.
        let has_blobs = blobs.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        anyhow::ensure!(
            database.exists() || !has_blobs,
            "`blobs` holds files, but `quantd.db` is missing; restore it or use an empty directory"
        );
        Ok(Arc::new(Self {
            records: Records::open(&database).await?,
            blobs: Blobs::open(&blobs)?,
            sources: Sources::new(&config.sources)?,
            min_free_bytes: config.min_free_bytes,
            max_upload_bytes: config.max_upload_bytes,
            background: TaskTracker::new(),
            stopping: CancellationToken::new(),
            changes: watch::Sender::new(()),
            header_reads: Arc::new(Semaphore::new(CONCURRENT_HEADER_READS)),
            workers: Mutex::default(),
        }))
    }

    /// Undoes what a crash left. It has to finish before any request or worker starts.
    pub async fn recover(&self) -> Result<()> {
        let files = self.blobs.sweep(&self.records.named_blobs().await?)?;
        let jobs = self.records.requeue_crashed().await?;
        if jobs > 0 || files > 0 {
            tracing::info!(jobs.requeued = jobs, files.removed = files, "recovered from a crash");
        }
        Ok(())
    }

    pub async fn close(&self) {
        self.background.close();
        self.background.wait().await;
        self.records.close().await;
    }

    pub async fn check_ready(&self) -> Result<()> {
        let not_ready = |what: &str, error: &dyn std::fmt::Display| {
            tracing::warn!(%error, "{what}");
            Refusal::NotReady.because(what)
        };
        self.records
            .ping()
            .await
            .map_err(|error| not_ready("the database cannot be read", &error))?;
        self.blobs
            .check()
            .map_err(|error| not_ready("the data directory cannot be written", &error))
    }

    /// Admits `more` bytes to an upload that will then have `total`.
    fn admit(&self, total: u64, more: u64) -> Result<()> {
        let limit = self.max_upload_bytes;
        if total > limit {
            return Err(Refusal::TooLarge.because(format!(
                "the upload is over the limit of {limit} bytes (--max-upload-bytes)"
            )));
        }
        self.check_space(more)
    }

    pub fn check_space(&self, needed: u64) -> Result<()> {
        let free = self.blobs.free_bytes()?.saturating_sub(self.min_free_bytes);
        if needed > free {
            return Err(Refusal::DiskFull.because(format!(
                "this needs {needed} bytes of the server's disk, and {free} are free; delete old jobs or checkpoints, and try again"
            )));
        }
        Ok(())
    }

    pub fn workers(&self) -> MutexGuard<'_, Vec<WorkerInfo>> {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Subscribe before reading the records, or a change between the two would be missed.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn announce_change(&self) {
        self.changes.send_replace(());
    }

    /// Runs a change to the records to its end, even if the request is dropped, and announces it.
    async fn commit<T, F>(self: &Arc<Self>, change: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (service, change) = (self.clone(), change(self.clone()));
        let announced = async move { change.await.inspect(|_| service.announce_change()) };
        self.background.spawn(announced.in_current_span()).await?
    }

    /// Runs engine code that reads headers.
    async fn read_headers<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> crate::engine::error::Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.header_reads.clone().acquire_owned().await;
        Ok(tokio::task::spawn_blocking(move || (read(), drop(permit)).0).await??)
    }

    /// The task once it is in a final state, or as it stands after `wait`.
    async fn wait_for(&self, kind: Kind, id: &str, wait: Duration) -> Result<TaskRow> {
        let (deadline, mut changes) = (Instant::now() + wait, self.subscribe());
        loop {
            let task = self.records.task(kind, id).await?;
            if task.state.is_final() || Instant::now() >= deadline || self.stopping.is_cancelled() {
                return Ok(task);
            }
            self.stopping
                .run_until_cancelled(tokio::time::timeout_at(deadline, changes.changed()))
                .await;
        }
    }

    pub async fn delete_task(self: &Arc<Self>, kind: Kind, id: String) -> Result<()> {
        self.commit(|service| async move {
            service.blobs.delete(service.records.delete_task(kind, &id).await?).await;
            Ok(())
        })
        .await
    }
}

fn timestamp(milliseconds: i64) -> String {
    format!("{:.3}", jiff::Timestamp::from_millisecond(milliseconds).unwrap_or_default())
}

fn parse_stored<T: serde::de::DeserializeOwned>(json: Option<&String>) -> Result<Option<T>> {
    Ok(json.map(|json| serde_json::from_str(json)).transpose()?)
}

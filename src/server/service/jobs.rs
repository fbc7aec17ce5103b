//! Jobs: each turns one checkpoint into another, and reports on it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{Service, parse_stored, timestamp};
use crate::engine::base::{Stage, Warning, names};
use crate::engine::report::{Check, EmbeddingQuality, ModelQuality, OutputQuality, Summary};
use crate::server::error::{Failure, Refusal, Result};
use crate::server::store::{
    Kind, Listed, Page, PublicationRow, PublicationState, State, StoredFile, TaskFilter, TaskRow,
};
use crate::transfer::digests::FileInfo;
use crate::transfer::sources::Listing;

/// One run of the engine on one checkpoint.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: String,
    pub name: Option<String>,
    pub state: State,
    /// While it is queued, its place among all tenants' jobs as they now stand. 1 is next.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue_position: Option<u64>,
    /// Present while it runs, once it has been planned.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    /// From 0 to 1, by the stages' estimated times.
    pub progress: f64,
    /// While it runs, how fast the input is being fetched or quantized.
    pub bytes_per_second: Option<u64>,
    /// While it runs, an estimate from its pace so far. Null while it fetches its source.
    pub seconds_left: Option<u64>,
    /// Whether it reused the result of an earlier job with the same input and options.
    pub cached: bool,
    /// How many times a worker has started it.
    pub attempt: u64,
    /// `cpu` or `cuda:N`, once a worker has started it.
    pub device: Option<String>,
    /// Within one version, the same input and options give the same bytes.
    pub engine_version: String,
    /// The options, with their defaults filled in. A text of your own is shown as its SHA-256.
    #[schema(value_type = HashMap<String, Value>)]
    pub options: Value,
    /// With a Hub revision pinned to its commit.
    pub source: Option<String>,
    /// Null until a `source` has been fetched.
    pub checkpoint_id: Option<String>,
    /// The checkpoint of the adapter that is merged into it, if one was sent apart from it.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter_id: Option<String>,
    /// The checkpoint of the samples that were sent with it. Another job may name it too.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples_id: Option<String>,
    pub output_checkpoint_id: Option<String>,
    /// The batch that it belongs to, if any.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch_id: Option<String>,
    /// The result's files, weights first. Empty until the job succeeds.
    pub files: Vec<FileInfo>,
    pub summary: Option<Summary>,
    /// Present once a job that evaluates the model has succeeded.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_quality: Option<ModelQuality>,
    /// Present once a job that runs an ONNX model on samples has succeeded.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_quality: Option<OutputQuality>,
    /// Present once a job that evaluates an embedder or a reranker has succeeded.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding_quality: Option<EmbeddingQuality>,
    pub warnings: Vec<Warning>,
    /// How the result stands against each of the `limits`. A result that is graded broken fails one
    /// named `grade`, unless a limit on KL divergence or on the outputs judges it.
    pub checks: Vec<Check>,
    pub error: Option<Failure>,
    /// Present if it has a `destination`: one for each place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub publications: Vec<Publication>,
    /// Null without a `webhook_url`.
    pub webhook: Option<Webhook>,
    #[schema(format = DateTime)]
    pub created_at: String,
    #[schema(format = DateTime)]
    pub started_at: Option<String>,
    #[schema(format = DateTime)]
    pub finished_at: Option<String>,
}

/// A result's way to one destination.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Publication {
    pub destination: String,
    pub state: PublicationState,
    pub attempts: u64,
    /// Why the last attempt failed, or why there is none.
    pub error: Option<String>,
    #[schema(format = DateTime)]
    pub finished_at: Option<String>,
}

impl From<PublicationRow> for Publication {
    fn from(row: PublicationRow) -> Self {
        Self {
            destination: row.destination,
            state: row.state,
            attempts: row.attempts as u64,
            error: row.error,
            finished_at: row.finished_at.map(timestamp),
        }
    }
}

/// The delivery of a job's webhook.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    /// `pending`, `delivered`, or `failed` once it has been given up.
    pub state: String,
    pub attempts: u64,
    /// Why the last try failed.
    pub error: Option<String>,
}

/// A job's row keeps this much of its result. The whole report is a blob.
#[derive(Default, Serialize, Deserialize)]
pub struct JobOutcome {
    pub files: Vec<FileInfo>,
    pub summary: Option<Summary>,
    pub model_quality: Option<ModelQuality>,
    pub output_quality: Option<OutputQuality>,
    pub embedding_quality: Option<EmbeddingQuality>,
    pub warnings: Vec<Warning>,
    pub checks: Vec<Check>,
}

/// The answer for a job that succeeded within its limits.
#[derive(Serialize, ToSchema)]
pub struct Verdict {
    pub job_id: String,
    /// Always true: anything else is an error response.
    pub passed: bool,
    pub checks: Vec<Check>,
    pub warnings: Vec<Warning>,
}

impl Job {
    /// Leaves out the job's publications and its place in the queue.
    pub fn from_row(row: TaskRow) -> Result<Self> {
        let JobOutcome {
            files,
            summary,
            model_quality,
            output_quality,
            embedding_quality,
            warnings,
            checks,
        } = parse_stored(row.outcome.as_ref())?.unwrap_or_default();
        let mut options: Map<String, Value> = serde_json::from_str(&row.request)?;
        options.append(&mut serde_json::from_value(serde_json::to_value(row.handling())?)?);
        let mut take_id = |key| options.remove(key).map(serde_json::from_value).transpose();
        let (adapter_id, samples_id) = (take_id("adapter_id")?, take_id("samples_id")?);
        options.remove("unstated");
        options.remove("lengths");
        let while_running =
            |figure: Option<i64>| Some(figure.filter(|_| row.state == State::Running)? as u64);
        let (attempts, error) = (row.webhook_attempts as u64, row.webhook_error);
        Ok(Self {
            stage: row
                .stage
                .filter(|_| row.state == State::Running)
                .and_then(|it| names::parse(&it).ok()),
            bytes_per_second: while_running(row.bytes_per_second),
            seconds_left: while_running(row.seconds_left),
            cached: row.cached != 0,
            webhook: row.webhook_state.map(|state| Webhook { state, attempts, error }),
            id: row.id,
            name: row.name,
            state: row.state,
            queue_position: None,
            progress: row.progress,
            attempt: row.attempt as u64,
            device: row.device,
            engine_version: row.engine_version,
            options: options.into(),
            source: parse_stored::<Listing>(row.source.as_ref())?.map(|listing| listing.source),
            checkpoint_id: row.checkpoint_id,
            adapter_id,
            samples_id,
            output_checkpoint_id: row.output_checkpoint_id,
            batch_id: row.batch_id,
            publications: Vec::new(),
            files,
            summary,
            model_quality,
            output_quality,
            embedding_quality,
            warnings,
            checks,
            error: parse_stored(row.error.as_ref())?,
            created_at: timestamp(row.created_at),
            started_at: row.started_at.map(timestamp),
            finished_at: row.finished_at.map(timestamp),
        })
    }

    /// Refuses a job that has not succeeded. `ended` is the refusal for one that never will.
    pub fn require_success(&self, ended: Refusal) -> Result<()> {
        let (id, state) = (&self.id, self.state);
        match (state, &self.error) {
            (State::Succeeded, _) => Ok(()),
            (State::Queued | State::Running, _) => Err(Refusal::JobNotFinished.because(format!(
                "job `{id}` is {state}; wait for it with GET /jobs/{id}?wait=60"
            ))),
            (_, Some(Failure { code, detail })) => {
                Err(ended.because(format!("job `{id}` failed with {code}: {detail}")))
            }
            (_, None) => Err(ended.because(format!("job `{id}` was {state}"))),
        }
    }

    /// Returns whether both the job and its publishing have ended.
    pub fn has_fully_ended(&self) -> bool {
        self.state.is_final() && self.publications.iter().all(|one| one.state.is_final())
    }

    /// Refuses a job that has not succeeded within its limits.
    pub fn require_passed(&self) -> Result<()> {
        self.require_success(Refusal::JobFailed)?;
        let missed: Vec<_> =
            self.checks.iter().filter(|check| !check.passed).map(Check::describe).collect();
        if !missed.is_empty() {
            return Err(Refusal::LimitsMissed.because(format!(
                "job `{}` missed its limits: {}",
                self.id,
                missed.join("; ")
            )));
        }
        Ok(())
    }

    /// Refuses a job whose result is not at all its destinations.
    pub fn require_published(&self) -> Result<()> {
        let unpublished =
            self.publications.iter().filter(|one| one.state != PublicationState::Published);
        let Some(Publication { destination, state, error, .. }) =
            unpublished.max_by_key(|one| one.state.is_final())
        else {
            return Ok(());
        };
        let id = &self.id;
        let cause = error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        Err(if state.is_final() {
            Refusal::NotPublished
                .because(format!("job `{id}` was not published to {destination}{cause}"))
        } else {
            Refusal::JobNotFinished
                .because(format!("job `{id}` is still being published to {destination}{cause}"))
        })
    }

    pub fn verdict(self) -> Result<Verdict> {
        self.require_passed()?;
        self.require_published()?;
        Ok(Verdict { job_id: self.id, passed: true, checks: self.checks, warnings: self.warnings })
    }
}

impl Service {
    pub async fn job(&self, id: &str, wait: Duration) -> Result<Job> {
        let row = self.wait_for(Kind::Job, id, wait).await?;
        Ok(self.jobs_of(vec![row]).await?.remove(0))
    }

    pub async fn list_jobs(&self, filter: &TaskFilter, page: &Page) -> Result<Listed<Job>> {
        self.claim_parsing(Page::MEMORY_BYTES).await?;
        let mut rows = self.records.jobs(filter, page).await?;
        let jobs = self.jobs_of(std::mem::take(&mut rows.items)).await?;
        Ok(rows.with_items(jobs))
    }

    /// Includes the job's publications.
    pub async fn job_of(&self, row: TaskRow) -> Result<Job> {
        let mut job = Job::from_row(row)?;
        if job.options["destination"].is_string() {
            let rows = self.records.publications(&job.id).await?;
            job.publications = rows.into_iter().map(Publication::from).collect();
        }
        Ok(job)
    }

    pub(super) async fn jobs_of(&self, rows: Vec<TaskRow>) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for row in rows {
            jobs.push(self.job_of(row).await?);
        }
        let queued = || jobs.iter().filter(|job| job.state == State::Queued).map(|job| &job.id);
        if let Some((first, last)) = queued().min().zip(queued().max()) {
            let positions = self.records.queue_positions(first, last).await?;
            for job in jobs.iter_mut().filter(|job| job.state == State::Queued) {
                // A job that has left the queue since its row was read was next.
                job.queue_position = Some(positions.get(&job.id).copied().unwrap_or(1));
            }
        }
        Ok(jobs)
    }

    pub async fn cancel_job(self: &Arc<Self>, id: String) -> Result<Job> {
        self.cancel(vec![(Kind::Job, id.clone())]).await?;
        self.job(&id, Duration::ZERO).await
    }

    async fn succeeded_job(&self, id: &str) -> Result<TaskRow> {
        let row = self.records.task(Kind::Job, id).await?;
        Job::from_row(row.clone())?.require_success(Refusal::NoResult).map(|()| row)
    }

    pub async fn job_report(&self, id: &str) -> Result<StoredFile> {
        Ok(self.succeeded_job(id).await?.report())
    }

    /// Returns the id of the checkpoint that holds the job's result.
    pub async fn job_output(&self, id: &str) -> Result<String> {
        Ok(self.succeeded_job(id).await?.output_checkpoint_id.unwrap_or_default())
    }
}

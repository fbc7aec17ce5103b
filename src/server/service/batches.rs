//! Batches: several jobs on one input, and the comparison that ends them. A batch has its comparison's id.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::ToSchema;

use super::request::{Inputs, JobSettings};
use super::{Comparison, Job, JobRequest, Name, RowRequest, Service, Upload, naming};
use crate::engine::base::error::{Error as EngineError, invalid};
use crate::engine::options::{CalibrationText, Effort, Fields};
use crate::server::error::{Error, Refusal, Result, not_found};
use crate::server::store::{Idempotency, Kind, NewTask, State, TaskRow, new_id};
use crate::transfer::digests::sha256;
use crate::transfer::publish::{check_distinct, labels};

pub const MAX_BATCH_JOBS: usize = 32;

/// Several jobs on one input.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Batch {
    pub id: String,
    pub name: Option<String>,
    /// `succeeded` once all the jobs and the comparison have.
    pub state: State,
    /// From 0 to 1.
    pub progress: f64,
    /// Whether every job's verdict passed, which includes its publishing. Null until that is known.
    pub passed: Option<bool>,
    /// In the order of the request, less any that were deleted.
    pub jobs: Vec<Job>,
    /// It has the batch's id, so GET /comparisons/{id} gives it as a table.
    pub comparison: Comparison,
}

fn in_job(index: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Engine(error @ EngineError::Input { .. }) => {
            error.in_file(&format!("jobs[{index}]")).into()
        }
        other => other,
    }
}

fn take_jobs(fields: &mut Fields) -> Result<Option<Vec<Fields>>> {
    match fields.take::<Vec<Fields>>("jobs")? {
        Some(jobs) if !(1..=MAX_BATCH_JOBS).contains(&jobs.len()) => {
            let problem = format!("expected 1 to {MAX_BATCH_JOBS} jobs, found {}", jobs.len());
            Err(invalid("jobs", problem).into())
        }
        jobs => Ok(jobs),
    }
}

/// Finds a mistake in the fields that have arrived, before a long upload is waited for.
pub fn check_batch_so_far(mut fields: Fields) -> Result<()> {
    let jobs = take_jobs(&mut fields)?.unwrap_or_default();
    JobRequest::check_so_far(fields)?;
    let check = |(index, job)| {
        JobRequest::check_so_far(Fields::default().overridden_by(job)).map_err(in_job(index))
    };
    jobs.into_iter().enumerate().try_for_each(check)
}

/// Each job's own options take the place of the `common` ones. Each result gets a place of its own
/// within a common destination.
fn read_settings(common: &Fields, jobs: Vec<Fields>) -> Result<(Vec<JobSettings>, Vec<String>)> {
    let (mut all_settings, mut has_own_place) = (Vec::new(), Vec::new());
    for (index, job) in jobs.into_iter().enumerate() {
        has_own_place.push(job.clone().take::<String>("destination")?.is_some());
        let settings =
            JobSettings::new(common.clone().overridden_by(job)).map_err(in_job(index))?;
        settings.publishing.check_relevance().map_err(|error| in_job(index)(error.into()))?;
        all_settings.push(settings);
    }
    let schemes = Vec::from_iter(all_settings.iter().map(|settings| settings.options.scheme));
    let labels = labels(&schemes);
    let mut places = Vec::new();
    for ((settings, label), has_own_place) in
        all_settings.iter_mut().zip(&labels).zip(has_own_place)
    {
        if !has_own_place {
            settings.publishing = settings.publishing.clone().labelled(label)?;
        }
        places.extend(settings.publishing.addresses()?);
    }
    check_distinct(&places)?;
    Ok((all_settings, labels))
}

impl Service {
    /// Returns the batch's id.
    pub async fn submit_batch(
        self: &Arc<Self>,
        fields: Fields,
        upload: &Upload,
        idempotency_key: Option<String>,
    ) -> Result<String> {
        let (mut inputs, mut common) = Inputs::with(fields, upload, Ok)?;
        let name = common.take::<Name>("name")?.map(|name| name.0);
        let jobs = take_jobs(&mut common)?;
        let jobs = jobs.ok_or_else(|| invalid("jobs", r#"is needed: a list of options, such as [{"scheme": "q8_0"}, {"scheme": "q4_k_m"}]"#))?;
        // Each job gets a copy of the common texts, and so does its plan.
        self.claim_transfer((2 + jobs.len() as u64) * common.bytes()).await?;
        let (all_settings, labels) = read_settings(&common, jobs)?;
        let digests = Vec::from_iter(all_settings.iter().map(|settings| inputs.digest(settings)));
        let digest = sha256(serde_json::to_string(&(&name, digests))?);
        let idempotency = idempotency_key.map(|key| Idempotency { key, digest });
        if let Some(id) = self.records.earlier_task(idempotency.as_ref()).await? {
            return Ok(id);
        }
        all_settings.iter().try_for_each(|settings| self.check_settings(settings))?;
        let mut resolved = self.resolve(&mut inputs).await?;
        let (id, name) = (new_id(), resolved.named(name));

        let (mut tasks, mut samplers) = (Vec::<NewTask>::new(), HashMap::new());
        for (index, (mut settings, label)) in all_settings.into_iter().zip(labels).enumerate() {
            let cache_key =
                self.validate_plan(&resolved, &mut settings).await.map_err(in_job(index))?;
            let usual = name
                .as_ref()
                .map_or(label.clone(), |name| naming::shortened(&format!("{name} ({label})")));
            settings.name.get_or_insert(usual);
            let JobSettings { options, handling, .. } = &settings;
            let text = (options.calibration == Some(CalibrationText::Sampled)).then(|| {
                let is_best = options.effort == Effort::Best;
                (
                    options.calibration_tokens.ok_or(is_best),
                    options.sequence_length,
                    handling.device.to_string(),
                )
            });
            let mut task =
                NewTask { cache_key, batch_id: Some(id.clone()), ..resolved.task(self, settings)? };
            // The others wait while the first fetches the source, and while one samples the text they want.
            let fetcher =
                tasks.first().filter(|first| first.source.is_some()).map(|first| first.id.clone());
            let sampler = text.map(|text| samplers.entry(text).or_insert(task.id.clone()).clone());
            task.awaits =
                fetcher.into_iter().chain(sampler).filter(|other| *other != task.id).collect();
            tasks.push(task);
        }
        let row = |job: &NewTask| RowRequest { job_id: Some(job.id.clone()), ..Default::default() };
        let rows = Vec::from_iter(tasks.iter().map(row));
        let awaits = tasks.iter().map(|job| job.id.clone()).collect();
        let comparison = NewTask::new(Kind::Comparison, name, serde_json::to_string(&rows)?);
        tasks.push(NewTask { batch_id: Some(id.clone()), id, idempotency, awaits, ..comparison });
        self.queue(tasks, upload.staging.clone()).await
    }

    /// Returns the batch's comparison, and then its jobs.
    async fn tasks_of_batch(&self, id: &str) -> Result<Vec<TaskRow>> {
        let comparison = self.records.find_task(Kind::Comparison, id).await?;
        let comparison = comparison
            .filter(|task| task.batch_id.is_some())
            .ok_or_else(|| not_found("batch", id))?;
        Ok([vec![comparison], self.records.jobs_of_batch(id).await?].concat())
    }

    /// Returns the batch once its jobs, their publishing and its comparison have ended, or as it stands
    /// after `wait`.
    pub async fn batch(&self, id: &str, wait: Duration) -> Result<Batch> {
        let deadline = Instant::now() + wait;
        for task in self.tasks_of_batch(id).await?.iter().filter(|_| !wait.is_zero()) {
            match self.wait_for(task.kind, &task.id, deadline - Instant::now()).await {
                Ok(_) | Err(Error::Refused { refusal: Refusal::NotFound, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        let mut tasks = self.tasks_of_batch(id).await?;
        let states = Vec::from_iter(tasks.iter().map(|task| task.state));
        let state = match states.iter().find(|state| !state.is_final()) {
            Some(_) if tasks.iter().all(|task| task.started_at.is_none()) => State::Queued,
            Some(_) => State::Running,
            None => [State::Failed, State::Cancelled]
                .into_iter()
                .find(|it| states.contains(it))
                .unwrap_or(State::Succeeded),
        };
        let has_deleted_failure = tasks[0].has_deleted_failure != 0;
        let comparison = Comparison::from_row(tasks.remove(0))?;
        let jobs = self.jobs_of(tasks).await?;
        let to_do = jobs.iter().filter(|job| !job.state.is_final()).map(|job| 1.0 - job.progress);
        let has_fully_ended = state.is_final() && jobs.iter().all(Job::has_fully_ended);
        let passed = state == State::Succeeded
            && !has_deleted_failure
            && comparison.passed != Some(false)
            && jobs.iter().all(|job| job.require_passed().and(job.require_published()).is_ok());
        Ok(Batch {
            id: comparison.id.clone(),
            name: comparison.name.clone(),
            state,
            progress: 1.0 - to_do.sum::<f64>() / jobs.len().max(1) as f64,
            passed: has_fully_ended.then_some(passed),
            jobs,
            comparison,
        })
    }

    /// Keeps a batch from passing once a job that has failed its verdict is deleted.
    pub(super) async fn remember_failure_in_batch(&self, kind: Kind, id: &str) -> Result<()> {
        let row = self.records.find_task(kind, id).await?.filter(|_| kind == Kind::Job);
        let Some((batch_id, row)) = row.and_then(|row| Some((row.batch_id.clone()?, row))) else {
            return Ok(());
        };
        let job = self.job_of(row).await?;
        let has_failed = (job.state.is_final() && job.require_passed().is_err())
            || (job.has_fully_ended() && job.require_published().is_err());
        if has_failed {
            self.records.note_deleted_failure(&batch_id).await?;
        }
        Ok(())
    }

    pub async fn cancel_batch(self: &Arc<Self>, id: &str) -> Result<Batch> {
        let tasks = self.tasks_of_batch(id).await?.into_iter().map(|task| (task.kind, task.id));
        self.cancel(tasks.collect()).await?;
        self.batch(id, Duration::ZERO).await
    }

    /// The comparison goes last, so that a deletion that is cut short can be asked for again.
    pub async fn delete_batch(self: &Arc<Self>, id: &str) -> Result<()> {
        let tasks = self.tasks_of_batch(id).await?;
        if tasks.iter().any(|task| !task.state.is_final()) {
            let message = format!(
                "batch `{id}` has not finished; cancel it first with POST /batches/{id}/cancel"
            );
            return Err(Refusal::JobNotFinished.because(message));
        }
        for task in tasks.into_iter().rev() {
            self.delete_task(task.kind, task.id).await?;
        }
        Ok(())
    }
}

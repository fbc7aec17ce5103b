//! One attempt at a task: keeps its lease, and publishes how it ended.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, timeout};
use tokio_util::sync::CancellationToken;

use super::RETRY_INTERVAL;
use super::devices::TaskDevice;
use super::progress::ProgressTracker;
use crate::engine::base::error::Error as EngineError;
use crate::server::error::{Error, Result};
use crate::server::service::{Service, Staging};
use crate::server::store::{Completion, DeviceClass, State, TaskRow};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// If this many attempts at one task meet an outage, the task is taken to be the cause.
const MAX_ATTEMPTS: i64 = 20;

pub struct Attempt<'a> {
    pub service: Arc<Service>,
    pub task: &'a TaskRow,
    pub device: TaskDevice,
    /// The worker takes tasks that ask for any of these.
    pub classes: &'a [DeviceClass],
    pub staging: Arc<Staging>,
    pub tracker: ProgressTracker,
}

impl Attempt<'_> {
    /// Records progress until the work is `done`, or until this attempt no longer holds the task.
    pub async fn watch(&self, done: &CancellationToken) {
        let (node, task) = (&self.service.node, self.task);
        let mut changes = node.subscribe();
        let first_tick = tokio::time::Instant::now() + PROGRESS_INTERVAL;
        let mut ticks = tokio::time::interval_at(first_tick, PROGRESS_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let holds = tokio::select! {
                () = done.cancelled() => return,
                _ = ticks.tick() => node.database.record_progress(task, self.tracker.read()).await,
                _ = changes.changed() => {
                    node.database.state_of(&task.id).await.map(|state| state == Some(State::Running))
                }
            };
            match holds {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => tracing::warn!(%error, "cannot record progress"),
            }
        }
    }

    /// Takes `None` for a job that a stored result has ended. Returns a word for how the attempt
    /// ended, and the outage that it met, if any.
    pub async fn end(
        &self,
        mut result: Result<Option<Completion>>,
    ) -> (&'static str, Option<Error>) {
        let stopping = &self.service.node.stopping;
        loop {
            if result.is_err() {
                self.staging.discard().await;
            }
            // The worker tries until the database answers, since a finished result is worth the wait.
            match self.record(&result).await {
                Ok(outcome) => return (outcome, result.err().filter(Error::is_unavailable)),
                Err(error) => {
                    tracing::warn!(%error, "cannot record the result");
                    self.service.node.make_room();
                    let is_refusal = matches!(error, Error::Refused { .. }) || error.is_disk_full();
                    if is_refusal && result.is_ok() {
                        result = Err(error);
                    } else if timeout(RETRY_INTERVAL, stopping.cancelled()).await.is_ok() {
                        return ("stopped", None);
                    }
                }
            }
        }
    }

    async fn record(&self, result: &Result<Option<Completion>>) -> Result<&'static str> {
        let error = match result {
            Ok(None) => return Ok("reused"),
            Ok(Some(completion)) => return self.complete(completion).await,
            Err(error) => error,
        };
        let is_stopped = matches!(error, Error::Engine(EngineError::Cancelled));
        if is_stopped || (error.is_unavailable() && self.task.attempt < MAX_ATTEMPTS) {
            return self.service.node.database.requeue(self.task).await.map(|()| "stopped");
        }
        tracing::warn!(%error, "the attempt failed");
        self.complete(&Completion { error: Some(error.failure()), ..Completion::default() }).await
    }

    async fn complete(&self, completion: &Completion) -> Result<&'static str> {
        let Some(freed) = self.service.records.complete(self.task, completion).await? else {
            return Ok("superseded");
        };
        self.staging.keep_all();
        self.service.node.blobs.delete(freed).await;
        Ok(if completion.error.is_none() { "succeeded" } else { "failed" })
    }
}

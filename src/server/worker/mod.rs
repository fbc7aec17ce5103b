//! A worker owns one device, and runs one task at a time on it.

mod comparison;
mod devices;
mod job;

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tracing::Instrument;

pub use devices::open_devices;

use super::error::{Error, Result};
use super::service::{Service, Staging, WorkerInfo};
use super::store::{Completion, Kind, State, TaskRow};
use crate::engine::error::Error as EngineError;
use crate::engine::run::{Device, Progress};
use devices::ChosenDevice;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// How soon to try the database again after it has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    service: Arc<Service>,
    /// Its place in the service's list of workers.
    index: usize,
    device_id: String,
    device: Arc<Mutex<Device>>,
}

impl Worker {
    pub fn register(service: Arc<Service>, ChosenDevice { device, reason }: ChosenDevice) -> Self {
        let index = service.workers().len();
        tracing::info!("worker {index} runs on {} ({})", device.id, device.description);
        service.workers().push(WorkerInfo {
            id: format!("worker-{index}"),
            device: device.id.clone(),
            description: device.description.clone(),
            reason,
            state: "idle".into(),
            job_id: None,
        });
        Self { service, index, device_id: device.id.clone(), device: Arc::new(Mutex::new(device)) }
    }

    pub async fn run(self) {
        let (mut changes, stopping) = (self.service.subscribe(), &self.service.stopping);
        while !stopping.is_cancelled() {
            changes.mark_unchanged();
            match self.service.records.claim(&self.device_id).await {
                Ok(Some(task)) => {
                    let span =
                        tracing::info_span!("task", job.id = task.id, attempt = task.attempt);
                    self.attempt(&task).instrument(span).await;
                }
                Ok(None) => _ = stopping.run_until_cancelled(changes.changed()).await,
                Err(error) => {
                    tracing::error!(%error, "cannot claim a job");
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    async fn attempt(&self, task: &TaskRow) {
        self.show_busy(Some(task));
        tracing::info!(device = self.device_id, "{} started", task.kind);
        let (staging, progress) =
            (Arc::new(Staging::new(&self.service)), Arc::new(Progress::default()));
        let mut work = pin!(async {
            match task.kind {
                Kind::Job => job::run(&self.service, &self.device, task, &staging, &progress).await,
                Kind::Comparison => comparison::run(&self.service, task, &progress).await,
            }
        });
        // The watch is left to end by itself, since dropping it could cut a database write short.
        let done = self.service.stopping.child_token();
        let finish = async { (work.as_mut().await, done.cancel()).0 };
        let watch = async { (self.watch(task, &progress, &done).await, progress.cancel()).0 };
        let (result, ()) = tokio::join!(finish, watch);
        if result.is_err() {
            staging.discard().await;
        }
        self.show_busy(None);
        self.publish(task, result, &staging).await;
        self.service.announce_change();
    }

    /// Records progress until the work is `done`, or until this attempt no longer holds the task.
    async fn watch(
        &self,
        task: &TaskRow,
        progress: &Progress,
        done: &tokio_util::sync::CancellationToken,
    ) {
        let (records, mut changes) = (&self.service.records, self.service.subscribe());
        let mut ticks = tokio::time::interval_at(
            tokio::time::Instant::now() + PROGRESS_INTERVAL,
            PROGRESS_INTERVAL,
        );
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let holds = tokio::select! {
                () = done.cancelled() => return,
                _ = ticks.tick() => records.record_progress(task, progress.fraction()).await,
                _ = changes.changed() => {
                    let current = records.find_task(task.kind, &task.id).await;
                    current.map(|current| current.is_some_and(|current| current.state == State::Running))
                }
            };
            match holds {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => tracing::warn!(%error, "cannot record progress"),
            }
        }
    }

    /// Tries until the database takes the result, since nothing else would end the task.
    async fn publish(&self, task: &TaskRow, result: Result<Completion>, staging: &Staging) {
        let mut completion = match result {
            Ok(completion) => Some(completion),
            Err(Error::Engine(EngineError::Cancelled)) => None,
            Err(error) => Some(failed(&error)),
        };
        while let Err(error) = self.record(task, completion.as_ref(), staging).await {
            tracing::error!(%error, "cannot record the result");
            if error.is_disk_full() {
                staging.discard().await;
                completion = completion.map(|_| failed(&error));
            }
            if self
                .service
                .stopping
                .run_until_cancelled(tokio::time::sleep(RETRY_INTERVAL))
                .await
                .is_none()
            {
                return;
            }
        }
    }

    async fn record(
        &self,
        task: &TaskRow,
        completion: Option<&Completion>,
        staging: &Staging,
    ) -> Result<()> {
        let Some(completion) = completion else {
            tracing::info!("{} stopped", task.kind);
            return self.service.records.requeue(task).await;
        };
        if let Some(freed) = self.service.records.complete(task, completion).await? {
            staging.keep_all();
            self.service.blobs.delete(freed).await;
            tracing::info!(
                "{} {}",
                task.kind,
                if completion.error.is_none() { State::Succeeded } else { State::Failed }
            );
        }
        Ok(())
    }

    fn show_busy(&self, task: Option<&TaskRow>) {
        let info = &mut self.service.workers()[self.index];
        info.state = if task.is_some() { "busy" } else { "idle" }.into();
        info.job_id = task.map(|task| task.id.clone());
    }
}

fn failed(error: &Error) -> Completion {
    tracing::warn!(%error, "the attempt failed");
    Completion { error: Some(error.failure()), ..Completion::default() }
}

//! Runs a claimed task, be it a job or a comparison, as one attempt.

use std::sync::Arc;
use std::time::Instant;

use super::attempt::Attempt;
use super::devices::TaskDevice;
use super::progress::ProgressTracker;
use super::{RETRY_INTERVAL, Worker, comparison, early, job};
use crate::server::error::Result;
use crate::server::service::{Service, Staging, check_lengths};
use crate::server::store::{Completion, Kind, TaskRow};

/// Fails if a dependency did, and the task has been handed back.
pub async fn run(worker: &Worker, task: &TaskRow) -> Result<()> {
    let (node, began) = (&worker.node, Instant::now());
    let device_id = task.device.as_deref().unwrap_or_default();
    tracing::info!(device = device_id, "{} started", task.kind);
    // The task is claimed, so giving up here would leave it running with no one at work.
    let service = loop {
        match Service::named(node, &task.tenant).await {
            Ok(service) => break service,
            Err(error) if node.stopping.is_cancelled() => return Err(error),
            Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    };
    let staging = Arc::new(Staging::new(&service));
    let device = TaskDevice {
        devices: worker.devices.clone(),
        node: node.clone(),
        wanted: task.wanted_device,
    };
    let (classes, tracker) = (&worker.classes, ProgressTracker::default());
    let attempt = Attempt { service, task, device, classes, staging, tracker };
    // The watch is left to end by itself, since dropping it could cut a database write short.
    let done = node.stopping.child_token();
    let work = async {
        let result = match task.kind {
            Kind::Job => run_job(&attempt).await,
            Kind::Comparison => comparison::run(&attempt).await.map(Some),
        };
        let reader = &attempt.service.reader;
        let reads = reader.check_undamaged().and(reader.check_none_replaced());
        let ended = attempt.end(reads.and(result)).await;
        done.cancel();
        ended
    };
    let watch = async {
        attempt.watch(&done).await;
        attempt.tracker.progress.cancel();
        attempt.service.stop.cancel();
        // The work may be stuck in a slow read until the process exits, which is no crash.
        if node.stopping.is_cancelled()
            && let Err(error) = node.database.requeue(task).await
        {
            tracing::warn!(%error, "cannot hand the task back");
        }
    };
    let ((outcome, outage), ()) = tokio::join!(work, watch);
    // What an outage leaves goes with the next attempt, or with the job.
    if outage.is_none()
        && let Err(error) = node.database.forget_finished_files(task).await
    {
        tracing::warn!(%error, "cannot forget the finished files");
    }
    tracing::info!("{} {outcome}", task.kind);
    node.metrics.count_attempt(device_id, outcome, began.elapsed());
    outage.map_or(Ok(()), Err)
}

/// A job that was accepted during its upload starts early, unless that has ended meanwhile.
async fn run_job(attempt: &Attempt<'_>) -> Result<Option<Completion>> {
    let Attempt { service, task, .. } = attempt;
    let mut request = job::stored_request(attempt).await?;
    if let Some((lengths, id)) = request.lengths.take().zip(task.checkpoint_id.as_deref()) {
        if service.records.checkpoint(id).await?.is_open() {
            return early::run(attempt, request, id, &lengths).await;
        }
        check_lengths(&service.complete_files(id).await?, &lengths)?;
    }
    job::run(attempt, request, None).await
}

//! An attempt at a job whose checkpoint is still being uploaded.
//!
//! Such an attempt is only a head start. It counts if the checkpoint is then completed with the blobs that
//! it has read. Whatever else happens, even a failure, the job goes back to the queue until the checkpoint
//! is complete, and then runs like any other.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};

use super::arriving::Feed;
use super::attempt::Attempt;
use super::job;
use crate::engine::base::error::Error as EngineError;
use crate::server::error::Result;
use crate::server::service::{Lengths, StoredRequest, check_lengths};
use crate::server::store::{Completion, StoredFile};
use crate::transfer::digests::result_key;

/// Polling spares every other waiter a wake-up for each part.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The queue is looked at this often. An idle worker takes a task sooner, so a queue that is not empty
/// twice in a row needs this one.
const QUEUE_INTERVAL: Duration = Duration::from_millis(500);

/// Returns `None` if a stored result has ended the job.
pub async fn run(
    attempt: &Attempt<'_>,
    request: StoredRequest,
    checkpoint_id: &str,
    lengths: &Lengths,
) -> Result<Option<Completion>> {
    let Attempt { service, task, tracker, .. } = attempt;
    let options = request.options.clone();
    let (feed, files) = Feed::new(&service.reader, lengths);
    // Each side stops the other if it fails.
    let (sealed, made) = tokio::join!(
        async {
            let sealed = follow_upload(attempt, feed, checkpoint_id, lengths).await;
            sealed.inspect_err(|_| tracker.progress.cancel())
        },
        async {
            let made = job::run(attempt, request, Some(files)).await;
            made.inspect_err(|_| tracker.progress.cancel())
        }
    );
    let sealed = sealed.map_err(|cause| {
        tracing::info!("giving up the early start: {cause:#}");
        EngineError::Cancelled
    })?;
    let key = result_key(StoredFile::digests(&sealed), &[], &options, None);
    if task.handling().cache && service.records.complete_from_cache(task, &key).await? {
        return Ok(None);
    }
    Ok(made?.map(|completion| Completion { cache_key: Some(key), ..completion }))
}

/// Feeds the job until the checkpoint is complete, and returns its files. An error is only for the log.
async fn follow_upload(
    Attempt { service, classes, tracker, .. }: &Attempt<'_>,
    mut feed: Feed,
    checkpoint_id: &str,
    lengths: &Lengths,
) -> anyhow::Result<Vec<StoredFile>> {
    let (node, records) = (&service.node, &service.records);
    let (mut parts, mut last_arrival) = (0, Instant::now());
    let (mut was_needed, mut last_look) = (false, Instant::now());
    loop {
        tracker.progress.check()?;
        let checkpoint = records.checkpoint(checkpoint_id).await?;
        if !checkpoint.is_open() {
            break;
        }
        ensure!(!node.draining.is_cancelled(), "the process is stopping");
        let count = records.count_parts(&checkpoint).await?;
        if count != parts {
            feed.catch_up(records, &checkpoint).await?;
            (parts, last_arrival) = (count, Instant::now());
        } else if last_arrival.elapsed() > node.limits.stall_timeout {
            bail!("the upload has stalled");
        }
        if last_look.elapsed() > QUEUE_INTERVAL {
            let is_needed = node.database.next_in_turn(classes).await?.is_some();
            ensure!(!(is_needed && was_needed), "another task needs the worker");
            (was_needed, last_look) = (is_needed, Instant::now());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    let sealed = service.complete_files(checkpoint_id).await?;
    check_lengths(&sealed, lengths)?;
    ensure!(feed.finish(&sealed), "a part has been replaced");
    Ok(sealed)
}

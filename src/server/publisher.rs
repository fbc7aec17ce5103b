//! Publishes the results that are due, and tries again after a failure or a crash.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::error::{Error, Result};
use super::node::Node;
use super::service::{Job, Service};
use super::store::{CANCELLED, Kind, PublicationRow, PublicationState, now};
use crate::transfer::publish::{Address, PublishAttempt, PublishError, ResumeState};

/// The next attempt comes this long after each failed one. The pauses add up to about three quarters of an
/// hour.
const RETRY_SECONDS: [u64; 7] = [1, 5, 15, 60, 180, 600, 1800];
/// This limit is for each tenant and kind of destination, so a server that hangs holds up only what is sent
/// to it.
const IN_FLIGHT: usize = 4;
/// More rows are read than can be started, since a publication that is only to be skipped needs no slot.
const LOOKED_AT: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

type Slots = HashMap<(String, Option<char>), Arc<Semaphore>>;

fn after(delay: Duration) -> i64 {
    now() + delay.as_millis() as i64
}

pub async fn run(node: Arc<Node>) {
    let (mut all_slots, mut changes) = (Slots::new(), node.subscribe());
    while !node.draining.is_cancelled() {
        changes.mark_unchanged();
        if let Err(error) = start_due(&node, &mut all_slots).await {
            tracing::warn!(%error, "cannot look for results to publish");
        }
        _ = tokio::time::timeout(POLL_INTERVAL, node.changed(&mut changes)).await;
    }
}

async fn start_due(node: &Arc<Node>, all_slots: &mut Slots) -> Result<()> {
    for due in node.database.due_publications(LOOKED_AT).await? {
        let service = Service::for_publishing(node, &due.tenant).await?;
        let slots =
            all_slots.entry(due.group()).or_insert_with(|| Arc::new(Semaphore::new(IN_FLIGHT)));
        let Some(job) = service.records.find_task(Kind::Job, &due.task_id).await? else { continue };
        let unfit = Job::from_row(job)?.require_passed().err().map(|why| why.failure().detail);
        if let Some(why) = unfit.or((due.is_cancelled != 0).then(|| CANCELLED.to_owned())) {
            node.database.skip_publication(&due, &why).await?;
            node.announce_change();
            abandon(node, &due);
        } else if let Ok(slot) = slots.clone().try_acquire_owned()
            && let Some(claimed) = node.database.claim_publication(&due, after(node.lease)).await?
        {
            let span =
                tracing::info_span!("publish", job.id = due.task_id, destination = due.destination);
            let work = async move {
                attempt(&service, &claimed).await;
                drop(slot);
                service.node.announce_change();
            };
            node.background.spawn(work.instrument(span));
        }
    }
    Ok(())
}

/// If its end cannot be recorded, the lease runs out, and the next attempt finds what this one did.
async fn attempt(service: &Arc<Service>, row: &PublicationRow) {
    use PublicationState::{Failed, Published, Publishing};
    use PublishError::{Permanent, Transient};
    let node = &service.node;
    let keep_lease = async {
        loop {
            tokio::time::sleep(node.heartbeat().min(POLL_INTERVAL)).await;
            let renewed = node.database.renew_publication(row, after(node.lease), None).await;
            if renewed.is_ok_and(|holds| !holds) {
                return;
            }
        }
    };
    let swap = TaskTracker::new();
    let outcome = tokio::select! {
        outcome = publish(service, row, &swap) => Some(outcome),
        () = node.stopping.cancelled() => None,
        // If it was cancelled, and not superseded, the row is then due, and is skipped.
        () = keep_lease => None,
    };
    swap.close();
    swap.wait().await;
    let retry =
        RETRY_SECONDS.get(row.attempts as usize - 1).map(|&seconds| Duration::from_secs(seconds));
    let (state, delay, error) = match (outcome, retry) {
        (None, _) => (Publishing, Duration::ZERO, row.error.clone()),
        (Some(Ok(())), _) => (Published, Duration::ZERO, None),
        (Some(Err(Transient(message))), Some(delay)) => (Publishing, delay, Some(message)),
        (Some(Err(Transient(message) | Permanent(message))), _) => {
            (Failed, Duration::ZERO, Some(message))
        }
    };
    tracing::info!(error, "{state}");
    if state == Failed {
        let rows = service.records.publications(&row.task_id).await.unwrap_or_default();
        rows.iter()
            .filter(|now| now.number == row.number && now.attempts == row.attempts)
            .for_each(|now| abandon(node, now));
    }
    if let Err(error) = node.database.end_publication_attempt(row, state, after(delay), error).await
    {
        tracing::warn!(%error, "cannot record an attempt at publishing");
    }
}

/// Removes, in the background, what the attempts have staged.
fn abandon(node: &Arc<Node>, row: &PublicationRow) {
    if let Some(Ok(resume_state)) = row.footprint.as_deref().map(serde_json::from_str)
        && let Ok(address) = Address::parse(&row.destination)
        && let Ok(publisher) = node.destinations.publisher(&row.tenant, &address)
    {
        node.background.spawn(async move { publisher.abandon(&resume_state).await });
    }
}

async fn publish(
    service: &Arc<Service>,
    row: &PublicationRow,
    swap: &TaskTracker,
) -> Result<(), PublishError> {
    let node = &service.node;
    if row.attempts as usize > 2 * RETRY_SECONDS.len() {
        return Err(PublishError::Permanent(
            "the server stopped again and again while publishing this".into(),
        ));
    }
    let address = Address::parse(&row.destination).map_err(Error::from)?;
    // The operator may have changed the settings since the job was accepted.
    let publisher = node.destinations.publisher(&row.tenant, &address)?;
    let (package, overwrite) = service.package(&row.task_id, &address).await?;
    service.claim_transfer(publisher.buffer_bytes(&package)).await?;
    let key = &publisher.key(&address);
    let belongs_to_other_tenant = service.records.belongs_to_other_tenant(key).await?;
    let record = |resume_state: ResumeState| {
        let record = async move {
            let resume_state = Some(serde_json::to_string(&resume_state)?);
            match node.database.renew_publication(row, after(node.lease), resume_state).await {
                // An attempt records its state only once it has found the place free, or fit to be
                // replaced.
                Ok(true) => service.records.own_place(key).await.map_err(io::Error::other),
                _ => Err(io::Error::other("the attempt was cancelled, or has lost its lease")),
            }
        };
        record.boxed()
    };
    let earlier =
        row.footprint.as_deref().map(serde_json::from_str).transpose().map_err(Error::from)?;
    let attempt = PublishAttempt {
        overwrite: overwrite && !belongs_to_other_tenant,
        belongs_to_other_tenant,
        earlier,
        swap,
        record: &record,
    };
    let published = publisher.publish(&package, &attempt).await;
    service.reader.check_undamaged()?;
    published
}

impl From<Error> for PublishError {
    fn from(error: Error) -> Self {
        tracing::warn!(%error, "cannot publish");
        Self::new(error.failure().detail, error.is_unavailable())
    }
}

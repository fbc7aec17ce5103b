//! Publishes from this process, with the user's own credentials.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use tokio_util::task::TaskTracker;

use super::terminal::{self, Interrupt};
use crate::engine::base::lock;
use crate::transfer::publish::{
    Address, Package, PublishAttempt, PublishError, Publisher, ResumeState,
};

const RETRY_SECONDS: [u64; 3] = [1, 4, 15];
/// A command that was interrupted must end soon, even if the store hangs.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(20);

/// Tries several times. If it fails or is interrupted, it removes what it has staged.
pub async fn publish(
    (address, publisher): &(Address, Publisher),
    package: &Package,
    overwrite: bool,
    interrupt: &Interrupt,
) -> anyhow::Result<()> {
    let swap = TaskTracker::new();
    let recorded = Mutex::<Option<ResumeState>>::default();
    let record = |latest| {
        *lock(&recorded) = Some(latest);
        std::future::ready(Ok(())).boxed()
    };
    let attempts = async {
        let mut pauses = RETRY_SECONDS.into_iter();
        loop {
            let earlier = lock(&recorded).clone();
            let attempt = PublishAttempt {
                overwrite,
                belongs_to_other_tenant: false,
                earlier,
                swap: &swap,
                record: &record,
            };
            let Err(error) = publisher.publish(package, &attempt).await else { return Ok(()) };
            let Some(pause) = pauses.next().filter(|_| matches!(error, PublishError::Transient(_)))
            else {
                return Err(error).with_context(|| format!("cannot publish to {address}"));
            };
            terminal::note(&format!("Trying again, since {error}"));
            tokio::time::sleep(Duration::from_secs(pause)).await;
        }
    };
    let published = interrupt.during(attempts).await;
    swap.close();
    swap.wait().await;
    let unfinished = lock(&recorded).take().filter(|_| published.is_err());
    if let Some(resume_state) = unfinished {
        _ = tokio::time::timeout(ABANDON_TIMEOUT, publisher.abandon(&resume_state)).await;
    }
    published.map(|()| terminal::note(&format!("Published {address}")))
}

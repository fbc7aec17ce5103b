//! Publishes from this process, with the user's own credentials.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use tokio_util::task::TaskTracker;

use super::terminal::{self, Interrupt};
use crate::engine::base::lock;
use crate::transfer::publish::{Address, Attempt, Footprint, Package, Place};

const RETRY_SECONDS: [u64; 3] = [1, 4, 15];
/// A command that was interrupted must end soon, even if the store hangs.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(20);

/// Tries several times. If it fails or is interrupted, it removes what it has staged.
pub async fn publish(
    (address, place): &(Address, Place),
    package: &Package,
    overwrite: bool,
    interrupt: &Interrupt,
) -> anyhow::Result<()> {
    let swap = TaskTracker::new();
    let recorded = Mutex::<Option<Footprint>>::default();
    let record = |latest| {
        *lock(&recorded) = Some(latest);
        std::future::ready(Ok(())).boxed()
    };
    let attempts = async {
        let mut pauses = RETRY_SECONDS.into_iter();
        loop {
            let earlier = lock(&recorded).clone();
            let attempt =
                Attempt { overwrite, is_anothers: false, earlier, swap: &swap, record: &record };
            let Err(error) = place.publish(package, &attempt).await else { return Ok(()) };
            let Some(pause) = pauses.next().filter(|_| error.may_pass) else {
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
    if let Some(footprint) = unfinished {
        _ = tokio::time::timeout(ABANDON_TIMEOUT, place.abandon(&footprint)).await;
    }
    published.map(|()| terminal::note(&format!("Published {address}")))
}

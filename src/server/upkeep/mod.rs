//! Repairs and tidies in the background. Every step is safe to run on all replicas at once.

mod leases;
mod retention;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::config::RetentionConfig;
use super::error::Result;
use super::node::{Deployment, Node};
use leases::Leases;

/// A sweep lists the whole store, and finds only what a failed delete has left.
const HEARTBEATS_BETWEEN_SWEEPS: u32 = 120;

/// Undoes what the last process left, if there can be no other. It has to come before any work.
pub async fn recover(node: &Node) -> Result<()> {
    if node.deployment == Deployment::Cluster {
        return Ok(());
    }
    let (database, files) = (&node.database, node.blobs.sweep_disk().await?);
    node.refill_reserve();
    let running = database.running_tasks().await?;
    for task in &running {
        database.requeue_crashed(task).await?;
    }
    for worker in database.worker_renewals().await? {
        database.remove_worker(&worker.id).await?;
    }
    if !running.is_empty() || files > 0 {
        tracing::info!(
            jobs.requeued = running.len(),
            files.removed = files,
            "recovered from a crash"
        );
    }
    Ok(())
}

/// Runs `step` now and again after each `pause`, until the process stops.
pub async fn repeat<E: Display>(
    node: &Node,
    pause: Duration,
    what: &str,
    mut step: impl AsyncFnMut() -> Result<(), E>,
) {
    let forever = async {
        loop {
            if let Err(error) = step().await {
                tracing::warn!("cannot {what}: {error:#}");
            }
            tokio::time::sleep(pause).await;
        }
    };
    node.stopping.run_until_cancelled(forever).await;
}

/// Every process runs this, so that others do not take its unfinished blobs for abandoned.
pub async fn renew_blobs(node: Arc<Node>) {
    if node.deployment == Deployment::Embedded {
        return;
    }
    let renew = async || {
        let owners = node.blob_owners().clone();
        for owner in owners {
            node.database.renew_blobs(&owner).await?;
        }
        Result::<()>::Ok(())
    };
    repeat(&node, node.heartbeat(), "renew unfinished blobs", renew).await;
}

/// Only servers run this. The steps run apart, so that one dependency's outage holds up no other.
pub async fn run(node: Arc<Node>, config: RetentionConfig) {
    let heartbeat = node.heartbeat();
    let expire = repeat(&node, heartbeat, "delete old data", async || {
        retention::expire(&node, config).await
    });
    if node.deployment == Deployment::Embedded {
        return expire.await;
    }
    let mut leases = Leases::default();
    let reconcile = async || {
        if let Some(queue) = &node.queue
            && queue.reconcile(&node.database).await?
        {
            node.announce_change();
        }
        anyhow::Ok(())
    };
    let remove = async || node.blobs.remove_given_up().await;
    let sweep = async || node.blobs.sweep().await;
    tokio::join!(
        expire,
        repeat(&node, heartbeat, "look at leases", async || leases.expire(&node).await),
        repeat(&node, heartbeat, "update the queue", reconcile),
        repeat(&node, heartbeat, "remove abandoned blobs", remove),
        repeat(&node, heartbeat * HEARTBEATS_BETWEEN_SWEEPS, "sweep the store", sweep),
    );
}

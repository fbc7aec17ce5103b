//! Deletes abandoned uploads and layers, and whatever has outlived the operator's retention.

use std::sync::Arc;
use std::time::Duration;

use crate::server::config::RetentionConfig;
use crate::server::error::{Error, Refusal, Result};
use crate::server::node::Node;
use crate::server::service::Service;
use crate::server::store::now;

pub async fn expire(node: &Arc<Node>, config: RetentionConfig) -> Result<()> {
    node.refill_reserve();
    let ago = |age: Duration| now() - age.as_millis() as i64;
    expire_uploads(node, "open", ago(config.abandon_after)).await?;
    for (id, tenant) in node.database.ended_with_layers().await? {
        let freed = Service::named(node, &tenant).await?.records.release_layers(&id).await?;
        node.blobs.delete(freed).await;
    }
    let Some(time) = config.retention.map(ago) else { return Ok(()) };
    for task in node.database.tasks_finished_before(time).await? {
        let service = Service::named(node, &task.tenant).await?;
        tracing::info!(job.id = task.id, "deleting an expired {}", task.kind);
        unless_gone(service.delete_task(task.kind, task.id).await)?;
    }
    expire_uploads(node, "complete", time).await
}

async fn expire_uploads(node: &Arc<Node>, state: &str, time: i64) -> Result<()> {
    for (id, tenant) in node.database.uploads_unused_since(state, time).await? {
        let service = Service::named(node, &tenant).await?;
        tracing::info!(checkpoint.id = id, "deleting an expired {state} checkpoint");
        unless_gone(service.expire_checkpoint(id, time).await)?;
    }
    Ok(())
}

/// The owner or another replica may have deleted it first.
fn unless_gone(deleted: Result<()>) -> Result<()> {
    match deleted {
        Err(Error::Refused { refusal: Refusal::NotFound, .. }) => Ok(()),
        other => other,
    }
}

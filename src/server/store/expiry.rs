//! Finds what is old enough to be deleted.

use sqlx::FromRow;

use super::{Database, Kind};
use crate::server::error::Result;

/// One round deletes at most this many, so that a large backlog does not hold up other upkeep.
const BATCH: i64 = 1000;

#[derive(FromRow)]
pub struct ExpiredTask {
    pub id: String,
    pub tenant: String,
    #[sqlx(try_from = "String")]
    pub kind: Kind,
}

impl Database {
    /// A job stays for as long as its webhook or its publishing is still being tried, or a comparison needs it.
    pub async fn tasks_finished_before(&self, time: i64) -> Result<Vec<ExpiredTask>> {
        let query = "SELECT id, tenant, kind FROM tasks WHERE finished_at < $1 \
                     AND (webhook_state IS NULL OR webhook_state <> 'pending') \
                     AND NOT EXISTS (SELECT 1 FROM publications p WHERE p.task_id = tasks.id AND p.finished_at IS NULL) \
                     AND NOT EXISTS (SELECT 1 FROM task_waits w JOIN tasks c ON c.id = w.task_id \
                     WHERE w.awaited_id = tasks.id AND c.state IN ('queued', 'running')) LIMIT $2";
        Ok(sqlx::query_as(query).bind(time).bind(BATCH).fetch_all(&self.readers).await?)
    }

    /// Returns the id and the tenant of each upload in this state. A task holds only a complete one.
    pub async fn uploads_unused_since(
        &self,
        state: &str,
        time: i64,
    ) -> Result<Vec<(String, String)>> {
        let query = "SELECT id, tenant FROM checkpoints c WHERE pinned = 1 AND state = $1 AND used_at < $2 \
                     AND (state = 'open' OR NOT EXISTS (SELECT 1 FROM task_checkpoints WHERE checkpoint_id = c.id)) \
                     LIMIT $3";
        let query = sqlx::query_as(query).bind(state).bind(time).bind(BATCH);
        Ok(query.fetch_all(&self.readers).await?)
    }
}

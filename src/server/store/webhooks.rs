//! Webhooks that are owed. A job's own row is the outbox, so none is lost between the two.

use super::{Database, Records, TaskRow, now};
use crate::engine::base::names::{Named, named_enum};
use crate::server::error::Result;

named_enum! {
    pub enum WebhookState {
        Pending = "pending",
        Delivered = "delivered",
        Failed = "failed",
    }
}

impl Database {
    /// A job's webhook waits until its publishing has ended, so that it can tell of that too.
    pub async fn due_webhooks(&self, limit: usize) -> Result<Vec<TaskRow>> {
        let query = "SELECT * FROM tasks WHERE webhook_state = 'pending' AND finished_at IS NOT NULL \
                     AND NOT EXISTS (SELECT 1 FROM publications p WHERE p.task_id = tasks.id AND p.finished_at IS NULL) \
                     AND webhook_due_at <= $1 ORDER BY webhook_due_at LIMIT $2";
        Ok(sqlx::query_as(query).bind(now()).bind(limit as i64).fetch_all(&self.readers).await?)
    }

    /// Takes the next try for this process, until `due_at`. Returns false if another was quicker.
    pub async fn claim_webhook(&self, job: &TaskRow, due_at: i64) -> Result<bool> {
        let query = "UPDATE tasks SET webhook_attempts = $1 + 1, webhook_due_at = $2 \
                     WHERE id = $3 AND webhook_attempts = $1 AND webhook_state = 'pending'";
        let query = sqlx::query(query).bind(job.webhook_attempts).bind(due_at).bind(&job.id);
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }

    pub async fn record_webhook(
        &self,
        id: &str,
        state: WebhookState,
        due_at: i64,
        error: Option<String>,
    ) -> Result<()> {
        let query = "UPDATE tasks SET webhook_state = $1, webhook_due_at = $2, webhook_error = $3 \
                     WHERE id = $4 AND webhook_state = 'pending'";
        let query = sqlx::query(query).bind(state.name()).bind(due_at).bind(error).bind(id);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }
}

impl Records {
    /// Returns the tenant's secret, which becomes `fresh` if there is none or if it is to be replaced.
    pub async fn webhook_secret(&self, fresh: &str, replace: bool) -> Result<String> {
        let query = "UPDATE tenants SET webhook_secret = COALESCE($1, webhook_secret, $2), \
                     old_webhook_secret = CASE WHEN $1 IS NULL THEN old_webhook_secret ELSE webhook_secret END, \
                     webhook_secret_replaced_at = CASE WHEN $1 IS NULL THEN webhook_secret_replaced_at ELSE $4 END \
                     WHERE name = $3 RETURNING webhook_secret";
        let query = sqlx::query_scalar(query).bind(replace.then_some(fresh)).bind(fresh);
        let secret =
            query.bind(&self.tenant.name).bind(now()).fetch_all(&self.database.writer).await?.pop();
        Ok(secret.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Returns the previous secret, if it was replaced after `time`.
    pub async fn old_webhook_secret(&self, time: i64) -> Result<Option<String>> {
        let query = "SELECT old_webhook_secret FROM tenants WHERE name = $1 \
                     AND old_webhook_secret IS NOT NULL AND webhook_secret_replaced_at > $2";
        let query = sqlx::query_scalar(query).bind(&self.tenant.name).bind(time);
        Ok(query.fetch_optional(&self.database.readers).await?)
    }
}

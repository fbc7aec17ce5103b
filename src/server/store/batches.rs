//! What the jobs of a batch have in common.

use super::records::Transaction;
use super::{Records, SavedLayer, TaskRow};
use crate::server::error::Result;

impl Records {
    /// Returns the jobs in the order of the request.
    pub async fn jobs_of_batch(&self, id: &str) -> Result<Vec<TaskRow>> {
        let query =
            "SELECT * FROM tasks WHERE batch_id = $1 AND tenant = $2 AND kind = 'job' ORDER BY id";
        let query = sqlx::query_as(query).bind(id).bind(&self.tenant.name);
        Ok(query.fetch_all(&self.database.readers).await?)
    }

    pub async fn note_deleted_failure(&self, batch_id: &str) -> Result<()> {
        let query = "UPDATE tasks SET has_deleted_failure = 1 WHERE id = $1 AND tenant = $2";
        let query = sqlx::query(query).bind(batch_id).bind(&self.tenant.name);
        Ok(query.execute(&self.database.writer).await.map(drop)?)
    }

    /// Lets the jobs start that waited for this one to fetch or to sample. Returns their ids.
    pub async fn start_waiting_jobs(&self, job_id: &str) -> Result<Vec<String>> {
        let query = "DELETE FROM task_waits WHERE awaited_id = $1 \
                     AND EXISTS (SELECT 1 FROM tasks WHERE id = task_id AND kind = 'job') RETURNING task_id";
        Ok(sqlx::query_scalar(query).bind(job_id).fetch_all(&self.database.writer).await?)
    }

    /// Keeps a file until the batch ends. Returns false if it has ended, or has such a file already.
    /// A shared file only saves time, so the quota has to have `result_bytes` for each job besides.
    pub async fn share_file(
        &self,
        batch_id: &str,
        file: &SavedLayer,
        result_bytes: u64,
    ) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let query = "SELECT id FROM tasks WHERE id = $1 AND state = 'queued' \
                     AND NOT EXISTS (SELECT 1 FROM saved_layers WHERE task_id = $1 AND name = $2)";
        let query = sqlx::query(query).bind(batch_id).bind(&file.name);
        if query.fetch_optional(transaction.sql()).await?.is_none() {
            return Ok(false);
        }
        let query = "SELECT COUNT(*) FROM tasks WHERE batch_id = $1 AND kind = 'job' \
                     AND state IN ('queued', 'running')";
        let jobs: i64 =
            sqlx::query_scalar(query).bind(batch_id).fetch_one(transaction.sql()).await?;
        if !transaction.has_room(file.blob().bytes as i64 + jobs * result_bytes as i64).await? {
            return Ok(false);
        }
        transaction.insert_layer(batch_id, file).await?;
        transaction.commit().await.map(|()| true)
    }
}

impl Transaction<'_> {
    /// Gives the input that one job has fetched to the others of its batch.
    pub async fn share_input(&mut self, batch_id: &str, checkpoint_id: &str) -> Result<()> {
        let query = "UPDATE tasks SET checkpoint_id = $1 \
                     WHERE batch_id = $2 AND kind = 'job' AND state = 'queued' AND checkpoint_id IS NULL RETURNING id";
        let query = sqlx::query_scalar::<_, String>(query).bind(checkpoint_id).bind(batch_id);
        for id in query.fetch_all(self.sql()).await? {
            self.hold_checkpoint(&id, checkpoint_id).await?;
        }
        Ok(())
    }
}

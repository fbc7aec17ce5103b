//! The finished layers of calibrations that are still to end.

use sqlx::FromRow;

use super::records::Transaction;
use super::{Blob, Database, Records, TaskRow};
use crate::engine::io::STATE;
use crate::server::error::Result;

/// This is one file of a job's [`crate::engine::io::LayerStore`].
#[derive(FromRow)]
pub struct SavedLayer {
    pub name: String,
    pub digest: String,
    blob: String,
    bytes: i64,
    checksums: String,
}

impl SavedLayer {
    pub fn new(name: String, digest: String, blob: Blob) -> Self {
        let checksums = blob.checksums.encode();
        Self { name, digest, blob: blob.name, bytes: blob.bytes as i64, checksums }
    }

    pub fn blob(&self) -> Blob {
        Blob::recorded(self.blob.clone(), self.bytes, Some(&self.checksums))
    }
}

impl Records {
    pub async fn saved_layers(&self, task_id: &str) -> Result<Vec<SavedLayer>> {
        let query = sqlx::query_as("SELECT * FROM saved_layers WHERE task_id = $1");
        Ok(query.bind(task_id).fetch_all(&self.database.readers).await?)
    }

    /// Returns the blobs that this frees, or `None` if the attempt no longer holds the task. A job
    /// with a new state has got past its crashes so far, so they no longer count.
    pub async fn save_layer(
        &self,
        task: &TaskRow,
        file: &SavedLayer,
    ) -> Result<Option<Vec<String>>> {
        let mut transaction = self.begin().await?;
        let query = "UPDATE tasks SET crashes = crashes * $3 \
                     WHERE id = $1 AND attempt = $2 AND state = 'running'";
        let query = sqlx::query(query)
            .bind(&task.id)
            .bind(task.attempt)
            .bind(i64::from(file.name != STATE));
        if query.execute(transaction.sql()).await?.rows_affected() == 0 {
            return Ok(None);
        }
        let freed = transaction.release_layers(&task.id, Some(file)).await?;
        transaction.insert_layer(&task.id, file).await?;
        transaction.commit().await.map(|()| Some(freed))
    }

    /// Removes the layers of a job that has ended, or whose layers are damaged. Returns the blobs that are
    /// now free.
    pub async fn release_layers(&self, task_id: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        let freed = transaction.release_layers(task_id, None).await?;
        transaction.commit().await.map(|()| freed)
    }
}

impl Database {
    /// Returns the id and the tenant of each job that has ended and still has layers. No attempt ended such
    /// a job: it was cancelled, given a stored result, or failed for its crashes.
    pub async fn ended_with_layers(&self) -> Result<Vec<(String, String)>> {
        let query = "SELECT id, tenant FROM tasks WHERE id IN (SELECT task_id FROM saved_layers) \
                     AND state NOT IN ('queued', 'running')";
        Ok(sqlx::query_as(query).fetch_all(&self.readers).await?)
    }
}

impl Transaction<'_> {
    /// Removes a task's files, or only that of this name and those of another digest. Returns the blobs
    /// that are now free.
    pub async fn release_layers(
        &mut self,
        task_id: &str,
        replacement: Option<&SavedLayer>,
    ) -> Result<Vec<String>> {
        let query = "DELETE FROM saved_layers WHERE task_id = $1 AND (name = $2 OR digest <> $3) RETURNING *";
        let (name, digest) = replacement.map_or(("", ""), |file| (&file.name, &file.digest));
        let query = sqlx::query_as(query).bind(task_id).bind(name).bind(digest);
        let removed: Vec<SavedLayer> = query.fetch_all(self.sql()).await?;
        self.growth -= removed.iter().map(|file| file.bytes).sum::<i64>();
        Ok(removed.into_iter().map(|file| file.blob).collect())
    }

    pub async fn insert_layer(&mut self, task_id: &str, file: &SavedLayer) -> Result<()> {
        let query = "INSERT INTO saved_layers (task_id, name, digest, blob, bytes, checksums) VALUES ($1, $2, $3, $4, $5, $6)";
        let query = sqlx::query(query).bind(task_id).bind(&file.name).bind(&file.digest);
        let query = query.bind(&file.blob).bind(file.bytes).bind(&file.checksums);
        query.execute(self.sql()).await?;
        self.adopt([&file.blob]).await?;
        self.growth += file.bytes;
        Ok(())
    }
}

//! What is known of damaged blobs, and their replacement.

use sqlx::FromRow;

use super::{Blob, Checksums, Database, Records, TaskRow, now};
use crate::server::error::Result;

/// This is a fully uploaded file with at least one damaged part.
#[derive(FromRow)]
pub struct DamagedFile {
    pub checkpoint_id: String,
    pub path: String,
    pub sha256: String,
}

impl Database {
    /// Also takes a result with this blob out of the cache.
    pub(super) async fn mark_damaged(&self, blob: &str) -> Result<()> {
        let query = "UPDATE tasks SET cache_key = NULL WHERE report_blob = $1 \
                     OR output_checkpoint_id = (SELECT checkpoint_id FROM parts WHERE blob = $1)";
        sqlx::query(query).bind(blob).execute(&self.writer).await?;
        let query = "UPDATE parts SET damaged_at = $1 WHERE blob = $2 AND damaged_at IS NULL";
        Ok(sqlx::query(query).bind(now()).bind(blob).execute(&self.writer).await.map(drop)?)
    }

    /// The part has to have matched its SHA-256.
    pub async fn mark_whole(&self, blob: &str, checksums: &Checksums) -> Result<()> {
        let query = "UPDATE parts SET checksums = $1, damaged_at = NULL WHERE blob = $2";
        let query = sqlx::query(query).bind(checksums.encode()).bind(blob);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    /// Returns the id and the tenant of every checkpoint, oldest first.
    pub async fn all_checkpoints(&self) -> Result<Vec<(String, String)>> {
        let query = sqlx::query_as("SELECT id, tenant FROM checkpoints ORDER BY id");
        Ok(query.fetch_all(&self.readers).await?)
    }

    /// Returns the first job that has a result and an id after this one.
    pub async fn next_result(&self, after: &str) -> Result<Option<TaskRow>> {
        let query =
            "SELECT * FROM tasks WHERE id > $1 AND report_blob IS NOT NULL ORDER BY id LIMIT 1";
        Ok(sqlx::query_as(query).bind(after).fetch_optional(&self.readers).await?)
    }
}

impl Records {
    pub async fn damaged_files(&self) -> Result<Vec<DamagedFile>> {
        let query = "SELECT DISTINCT f.checkpoint_id, f.path, f.sha256 FROM parts p \
                     JOIN files f ON f.checkpoint_id = p.checkpoint_id AND f.path = p.path \
                     WHERE p.damaged_at IS NOT NULL \
                     AND (SELECT tenant FROM checkpoints WHERE id = p.checkpoint_id) = $1";
        Ok(sqlx::query_as(query).bind(&self.tenant.name).fetch_all(&self.database.readers).await?)
    }

    /// Gives a part a new copy of its bytes. Returns false if the part is gone.
    pub async fn replace_blob(&self, damaged: &str, copy: &Blob) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let query = "UPDATE parts SET blob = $1, checksums = $2, damaged_at = NULL WHERE blob = $3";
        let query = sqlx::query(query).bind(&copy.name).bind(copy.checksums.encode());
        if query.bind(damaged).execute(transaction.sql()).await?.rows_affected() == 0 {
            return Ok(false);
        }
        transaction.adopt([&copy.name]).await?;
        transaction.commit().await.map(|()| true)
    }
}

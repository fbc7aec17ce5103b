//! Blobs that are being written, so that any process can clean up after one that has died.

use std::collections::HashSet;

use sqlx::FromRow;

use super::{Database, Renewal, now};
use crate::server::error::Result;

#[derive(FromRow)]
pub struct PendingBlob {
    pub blob: String,
    pub multipart_id: Option<String>,
}

impl Database {
    pub(super) async fn begin_blob(&self, blob: &str, owner: &str) -> Result<()> {
        let query = "INSERT INTO pending_blobs (blob, owner, renewed_at) VALUES ($1, $2, $3)";
        let query = sqlx::query(query).bind(blob).bind(owner).bind(now());
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    /// Returns false if the blob has been given up.
    pub(super) async fn note_multipart(&self, blob: &str, multipart_id: &str) -> Result<bool> {
        let query =
            "UPDATE pending_blobs SET multipart_id = $1 WHERE blob = $2 AND owner IS NOT NULL";
        let query = sqlx::query(query).bind(multipart_id).bind(blob);
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Makes sure that no record will come to name the blob. Returns `None` if one does already,
    /// as after a commit whose answer was lost.
    pub(super) async fn give_up_blob(&self, blob: String) -> Result<Option<PendingBlob>> {
        let query =
            sqlx::query_as("UPDATE pending_blobs SET owner = NULL WHERE blob = $1 RETURNING *");
        if let Some(pending) = query.bind(&blob).fetch_all(&self.writer).await?.pop() {
            return Ok(Some(pending));
        }
        let is_named = self.names_blob(&blob).await?;
        Ok((!is_named).then_some(PendingBlob { blob, multipart_id: None }))
    }

    pub(super) async fn names_blob(&self, blob: &str) -> Result<bool> {
        let query = "SELECT blob FROM parts WHERE blob = $1 \
                     UNION SELECT blob FROM saved_layers WHERE blob = $1 \
                     UNION SELECT report_blob FROM tasks WHERE report_blob = $1";
        Ok(sqlx::query(query).bind(blob).fetch_optional(&self.readers).await?.is_some())
    }

    pub(super) async fn given_up_blobs(&self) -> Result<Vec<PendingBlob>> {
        let query = sqlx::query_as("SELECT * FROM pending_blobs WHERE owner IS NULL");
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub(super) async fn forget_blob(&self, blob: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM pending_blobs WHERE blob = $1").bind(blob);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    /// Returns the blobs that are recorded or being written. It takes one statement, so that none is missed
    /// in between.
    pub(super) async fn known_blobs(&self) -> Result<HashSet<String>> {
        let query = "SELECT blob FROM parts UNION SELECT blob FROM pending_blobs \
                     UNION SELECT blob FROM saved_layers \
                     UNION SELECT report_blob FROM tasks WHERE report_blob IS NOT NULL";
        Ok(sqlx::query_scalar(query).fetch_all(&self.readers).await?.into_iter().collect())
    }

    pub(super) async fn any_recorded_blob(&self) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT blob FROM parts LIMIT 1");
        Ok(query.fetch_optional(&self.readers).await?)
    }

    pub async fn blob_owners(&self) -> Result<Vec<Renewal>> {
        let query = "SELECT owner AS id, MAX(renewed_at) AS renewed_at FROM pending_blobs \
                     WHERE owner IS NOT NULL GROUP BY owner";
        Ok(sqlx::query_as(query).fetch_all(&self.readers).await?)
    }

    /// Renewing one row is enough, and locking several could deadlock with the commit that adopts them.
    pub async fn renew_blobs(&self, owner: &str) -> Result<()> {
        let query = "UPDATE pending_blobs SET renewed_at = $1 \
                     WHERE blob = (SELECT MAX(blob) FROM pending_blobs WHERE owner = $2)";
        Ok(sqlx::query(query).bind(now()).bind(owner).execute(&self.writer).await.map(drop)?)
    }

    pub async fn give_up_blobs_of(&self, owner: &str) -> Result<()> {
        let query = sqlx::query("UPDATE pending_blobs SET owner = NULL WHERE owner = $1");
        Ok(query.bind(owner).execute(&self.writer).await.map(drop)?)
    }
}

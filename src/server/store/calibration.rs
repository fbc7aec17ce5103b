//! What jobs that run their model keep besides their rows: users' texts, and calibration's notes.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Records;
use super::records::Transaction;
use crate::engine::job::Notes;
use crate::server::error::Result;

pub struct NewCalibrationCache {
    checkpoint_id: String,
    digest: String,
    encoded: String,
}

impl NewCalibrationCache {
    pub fn new(checkpoint_id: String, digest: String, notes: &Notes) -> Result<Self> {
        let mut bytes = Vec::new();
        ciborium::into_writer(notes, &mut bytes).map_err(std::io::Error::other)?;
        Ok(Self { checkpoint_id, digest, encoded: BASE64_STANDARD.encode(bytes) })
    }

    /// The cache only saves time, so a lack of room for it is no reason to fail a job.
    pub(super) async fn store_if_there_is_room(
        &self,
        transaction: &mut Transaction<'_>,
    ) -> Result<()> {
        delete_cache(transaction, &self.checkpoint_id).await?;
        let bytes = self.encoded.len() as i64;
        if transaction.has_room(bytes).await? {
            let query = "INSERT INTO calibration_notes (checkpoint_id, digest, notes, charged_bytes) VALUES ($1, $2, $3, $4)";
            let query = sqlx::query(query).bind(&self.checkpoint_id).bind(&self.digest);
            query.bind(&self.encoded).bind(bytes).execute(transaction.sql()).await?;
            transaction.growth += bytes;
        }
        Ok(())
    }
}

pub(super) async fn delete_cache(
    transaction: &mut Transaction<'_>,
    checkpoint_id: &str,
) -> Result<()> {
    let query = "DELETE FROM calibration_notes WHERE checkpoint_id = $1 RETURNING charged_bytes";
    transaction.delete_charged(query, checkpoint_id).await
}

pub(super) async fn insert_texts(
    transaction: &mut Transaction<'_>,
    task_id: &str,
    texts: &[(&str, String)],
) -> Result<()> {
    for (name, content) in texts {
        let query = "INSERT INTO task_texts (task_id, name, content, charged_bytes) VALUES ($1, $2, $3, $4)";
        let query = sqlx::query(query).bind(task_id).bind(*name).bind(content);
        query.bind(content.len() as i64).execute(transaction.sql()).await?;
        transaction.growth += content.len() as i64;
    }
    Ok(())
}

pub(super) async fn delete_texts(transaction: &mut Transaction<'_>, task_id: &str) -> Result<()> {
    let query = "DELETE FROM task_texts WHERE task_id = $1 RETURNING charged_bytes";
    transaction.delete_charged(query, task_id).await
}

impl Records {
    /// Returns the task's texts by the names of their options.
    pub async fn texts(&self, task_id: &str) -> Result<HashMap<String, String>> {
        let query = sqlx::query_as("SELECT name, content FROM task_texts WHERE task_id = $1");
        Ok(query.bind(task_id).fetch_all(&self.database.readers).await?.into_iter().collect())
    }

    pub async fn notes(&self, checkpoint_id: &str, digest: &str) -> Result<Option<Notes>> {
        let query = "SELECT notes FROM calibration_notes WHERE checkpoint_id = $1 AND digest = $2";
        let query = sqlx::query_scalar::<_, String>(query).bind(checkpoint_id).bind(digest);
        let encoded = query.fetch_optional(&self.database.readers).await?;
        let bytes = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
        Ok(bytes.and_then(|bytes| ciborium::from_reader(&bytes[..]).ok()))
    }
}

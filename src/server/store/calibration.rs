//! What jobs that run their model keep besides their rows: users' texts, and calibration's notes.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Records;
use super::records::Transaction;
use crate::engine::calibrate::CalibrationCache;
use crate::server::error::Result;

pub struct NewCalibrationCache {
    checkpoint_id: String,
    digest: String,
    encoded: String,
}

impl NewCalibrationCache {
    pub fn new(
        checkpoint_id: String,
        digest: String,
        calibration_cache: &CalibrationCache,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        ciborium::into_writer(calibration_cache, &mut bytes).map_err(std::io::Error::other)?;
        Ok(Self { checkpoint_id, digest, encoded: BASE64_STANDARD.encode(bytes) })
    }
}

impl Records {
    /// Returns the task's texts by the names of their options.
    pub async fn texts(&self, task_id: &str) -> Result<HashMap<String, String>> {
        let query = sqlx::query_as("SELECT name, content FROM task_texts WHERE task_id = $1");
        Ok(query.bind(task_id).fetch_all(&self.database.readers).await?.into_iter().collect())
    }

    pub async fn calibration_cache(
        &self,
        checkpoint_id: &str,
        digest: &str,
    ) -> Result<Option<CalibrationCache>> {
        let query = "SELECT notes FROM calibration_notes WHERE checkpoint_id = $1 AND digest = $2";
        let query = sqlx::query_scalar::<_, String>(query).bind(checkpoint_id).bind(digest);
        let encoded = query.fetch_optional(&self.database.readers).await?;
        let bytes = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
        Ok(bytes.and_then(|bytes| ciborium::from_reader(&bytes[..]).ok()))
    }
}

impl Transaction<'_> {
    pub async fn delete_cache(&mut self, checkpoint_id: &str) -> Result<()> {
        let query =
            "DELETE FROM calibration_notes WHERE checkpoint_id = $1 RETURNING charged_bytes";
        self.delete_charged(query, checkpoint_id).await
    }

    pub async fn insert_texts(&mut self, task_id: &str, texts: &[(&str, String)]) -> Result<()> {
        for (name, content) in texts {
            let query = "INSERT INTO task_texts (task_id, name, content, charged_bytes) VALUES ($1, $2, $3, $4)";
            let query = sqlx::query(query).bind(task_id).bind(*name).bind(content);
            query.bind(content.len() as i64).execute(self.sql()).await?;
            self.growth += content.len() as i64;
        }
        Ok(())
    }

    pub async fn delete_texts(&mut self, task_id: &str) -> Result<()> {
        let query = "DELETE FROM task_texts WHERE task_id = $1 RETURNING charged_bytes";
        self.delete_charged(query, task_id).await
    }

    /// The cache only saves time, so a lack of room for it is no reason to fail a job.
    pub async fn store_cache_if_room(&mut self, cache: &NewCalibrationCache) -> Result<()> {
        self.delete_cache(&cache.checkpoint_id).await?;
        let bytes = cache.encoded.len() as i64;
        if self.has_room(bytes).await? {
            let query = "INSERT INTO calibration_notes (checkpoint_id, digest, notes, charged_bytes) VALUES ($1, $2, $3, $4)";
            let query = sqlx::query(query).bind(&cache.checkpoint_id).bind(&cache.digest);
            query.bind(&cache.encoded).bind(bytes).execute(self.sql()).await?;
            self.growth += bytes;
        }
        Ok(())
    }
}

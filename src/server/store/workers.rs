//! The workers that have been heard of lately.

use sqlx::FromRow;

use super::{Database, Renewal, now};
use crate::server::error::Result;

#[derive(FromRow)]
pub struct WorkerRow {
    pub id: String,
    /// JSON.
    pub description: String,
    pub task_id: Option<String>,
    pub tenant: Option<String>,
}

impl Database {
    pub async fn renew_worker(&self, id: &str, description: &str) -> Result<()> {
        let query = "INSERT INTO workers (id, description, renewed_at) VALUES ($1, $2, $3) \
                     ON CONFLICT (id) DO UPDATE SET renewed_at = $3";
        let query = sqlx::query(query).bind(id).bind(description).bind(now());
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    pub async fn remove_worker(&self, id: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM workers WHERE id = $1").bind(id);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    pub async fn worker_renewals(&self) -> Result<Vec<Renewal>> {
        Ok(sqlx::query_as("SELECT id, renewed_at FROM workers").fetch_all(&self.readers).await?)
    }

    pub async fn workers(&self) -> Result<Vec<WorkerRow>> {
        let query = "SELECT w.id, w.description, t.id AS task_id, t.tenant FROM workers w \
                     LEFT JOIN tasks t ON t.state = 'running' AND t.worker_id = w.id \
                     ORDER BY w.id, t.started_at DESC";
        let mut workers: Vec<WorkerRow> = sqlx::query_as(query).fetch_all(&self.readers).await?;
        // A claim whose answer was lost names its worker until its lease runs out.
        workers.dedup_by(|later, first| later.id == first.id);
        Ok(workers)
    }
}

//! Checkpoints, their files, and the parts of those.

use std::collections::HashSet;

use sqlx::FromRow;

use super::{Page, Records, Transaction, now};
use crate::server::error::{Refusal, Result, not_found};

#[derive(FromRow)]
pub struct CheckpointRow {
    pub id: String,
    pub name: Option<String>,
    pub state: String,
    pub created_at: i64,
}

#[derive(Clone)]
pub struct StoredFile {
    pub path: String,
    /// Absent while parts are still arriving.
    pub sha256: Option<String>,
    pub parts: Vec<Part>,
}

impl StoredFile {
    pub fn in_one_part(path: String, blob: String, bytes: u64, sha256: String) -> Self {
        Self {
            path,
            sha256: Some(sha256.clone()),
            parts: vec![Part { number: 1, blob, bytes, sha256 }],
        }
    }

    pub fn blobs(files: &[Self]) -> HashSet<String> {
        files.iter().flat_map(|file| &file.parts).map(|part| part.blob.clone()).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }
}

#[derive(Clone)]
pub struct Part {
    pub number: u64,
    pub blob: String,
    pub bytes: u64,
    pub sha256: String,
}

pub struct NewCheckpoint {
    pub id: String,
    pub name: Option<String>,
    pub files: Vec<StoredFile>,
}

impl Records {
    /// Records an upload that stays until it is deleted.
    pub async fn insert_checkpoint(&self, checkpoint: &NewCheckpoint) -> Result<()> {
        let mut transaction = self.begin().await?;
        insert(&mut transaction, checkpoint, true).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn checkpoint(&self, id: &str) -> Result<CheckpointRow> {
        let query =
            sqlx::query_as("SELECT id, name, state, created_at FROM checkpoints WHERE id = $1");
        query
            .bind(id)
            .fetch_optional(&self.readers)
            .await?
            .ok_or_else(|| not_found("checkpoint", id))
    }

    pub async fn checkpoints(&self, page: &Page) -> Result<Vec<CheckpointRow>> {
        let query = "SELECT id, name, state, created_at FROM checkpoints WHERE id < $1 ORDER BY id DESC LIMIT $2";
        Ok(sqlx::query_as(query)
            .bind(page.upper_bound())
            .bind(page.limit as i64)
            .fetch_all(&self.readers)
            .await?)
    }

    /// In order of path.
    pub async fn files(&self, checkpoint_id: &str) -> Result<Vec<StoredFile>> {
        let query = "SELECT p.path, f.sha256, p.number, p.blob, p.bytes, p.sha256 FROM parts p \
                     LEFT JOIN files f ON f.checkpoint_id = p.checkpoint_id AND f.path = p.path \
                     WHERE p.checkpoint_id = $1 ORDER BY p.path, p.number";
        let rows: Vec<(String, Option<String>, i64, String, i64, String)> =
            sqlx::query_as(query).bind(checkpoint_id).fetch_all(&self.readers).await?;
        let mut files = Vec::<StoredFile>::new();
        for (path, file_sha256, number, blob, bytes, sha256) in rows {
            let part = Part { number: number as u64, blob, bytes: bytes as u64, sha256 };
            match files.last_mut().filter(|file| file.path == path) {
                Some(file) => file.parts.push(part),
                None => files.push(StoredFile { path, sha256: file_sha256, parts: vec![part] }),
            }
        }
        Ok(files)
    }

    /// Returns the blobs that are now free.
    pub async fn delete_checkpoint(&self, id: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        let query = "SELECT t.kind, t.id, t.state FROM task_checkpoints c JOIN tasks t ON t.id = c.task_id \
                     WHERE c.checkpoint_id = $1 AND (t.state IN ('queued', 'running') OR t.output_checkpoint_id = $1) \
                     ORDER BY t.id DESC LIMIT 1";
        let user: Option<(String, String, String)> =
            sqlx::query_as(query).bind(id).fetch_optional(&mut *transaction).await?;
        if let Some((kind, task, state)) = user {
            return Err(Refusal::CheckpointInUse.because(match state.as_str() {
                "succeeded" => format!("checkpoint `{id}` is the result of job `{task}`; delete that job instead"),
                _ => format!("checkpoint `{id}` is the input of {kind} `{task}`, which is {state}; wait for it or cancel it"),
            }));
        }
        let blobs =
            remove(&mut transaction, id).await?.ok_or_else(|| not_found("checkpoint", id))?;
        transaction.commit().await?;
        Ok(blobs)
    }
}

pub(super) async fn insert(
    transaction: &mut Transaction,
    checkpoint: &NewCheckpoint,
    pinned: bool,
) -> Result<()> {
    let state = if checkpoint.files.is_empty() { "open" } else { "complete" };
    sqlx::query(
        "INSERT INTO checkpoints (id, name, state, pinned, created_at) VALUES ($1, $2, $3, $4, $5)",
    )
    .bind(&checkpoint.id)
    .bind(&checkpoint.name)
    .bind(state)
    .bind(i64::from(pinned))
    .bind(now())
    .execute(&mut **transaction)
    .await?;
    for file in &checkpoint.files {
        insert_file(transaction, &checkpoint.id, file).await?;
    }
    Ok(())
}

pub(super) async fn insert_file(
    transaction: &mut Transaction,
    checkpoint_id: &str,
    file: &StoredFile,
) -> Result<()> {
    if let Some(sha256) = &file.sha256 {
        let query =
            sqlx::query("INSERT INTO files (checkpoint_id, path, sha256) VALUES ($1, $2, $3)");
        query.bind(checkpoint_id).bind(&file.path).bind(sha256).execute(&mut **transaction).await?;
    }
    for part in &file.parts {
        sqlx::query("INSERT INTO parts (checkpoint_id, path, number, blob, bytes, sha256) VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(checkpoint_id)
            .bind(&file.path)
            .bind(part.number as i64)
            .bind(&part.blob)
            .bind(part.bytes as i64)
            .bind(&part.sha256)
            .execute(&mut **transaction)
            .await?;
    }
    Ok(())
}

/// Returns its blobs, or `None` if it did not exist.
async fn remove(transaction: &mut Transaction, id: &str) -> Result<Option<Vec<String>>> {
    let parts = sqlx::query_scalar("DELETE FROM parts WHERE checkpoint_id = $1 RETURNING blob");
    let blobs = parts.bind(id).fetch_all(&mut **transaction).await?;
    let deleted = sqlx::query("DELETE FROM checkpoints WHERE id = $1")
        .bind(id)
        .execute(&mut **transaction)
        .await?;
    Ok((deleted.rows_affected() > 0).then_some(blobs))
}

pub(super) async fn hold(
    transaction: &mut Transaction,
    task_id: &str,
    checkpoint_id: &str,
) -> Result<()> {
    let query = "INSERT INTO task_checkpoints (task_id, checkpoint_id) SELECT $1, id FROM checkpoints WHERE id = $2";
    let held =
        sqlx::query(query).bind(task_id).bind(checkpoint_id).execute(&mut **transaction).await?;
    if held.rows_affected() == 0 { Err(not_found("checkpoint", checkpoint_id)) } else { Ok(()) }
}

/// Lets go of a task's checkpoints, and removes those that nothing else keeps. Returns their blobs.
pub(super) async fn release(transaction: &mut Transaction, task_id: &str) -> Result<Vec<String>> {
    let query = sqlx::query_scalar(
        "DELETE FROM task_checkpoints WHERE task_id = $1 RETURNING checkpoint_id",
    );
    let released: Vec<String> = query.bind(task_id).fetch_all(&mut **transaction).await?;
    let mut blobs = Vec::new();
    for id in released {
        let query = "SELECT id FROM checkpoints WHERE id = $1 AND pinned = 0 \
                     AND NOT EXISTS (SELECT 1 FROM task_checkpoints WHERE checkpoint_id = $1)";
        if sqlx::query(query).bind(&id).fetch_optional(&mut **transaction).await?.is_some() {
            blobs.extend(remove(transaction, &id).await?.unwrap_or_default());
        }
    }
    Ok(blobs)
}

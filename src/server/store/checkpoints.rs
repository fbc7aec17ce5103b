//! Checkpoints, their files, and the parts of those.

use sqlx::{AnyExecutor, FromRow};

use super::records::Transaction;
use super::{Blob, Page, Part, ROW_BYTES, Records, StoredFile, now};
use crate::server::error::{Error, Refusal, Result, not_found};

#[derive(FromRow)]
pub struct CheckpointRow {
    pub id: String,
    pub name: Option<String>,
    pub state: String,
    pub created_at: i64,
    pub used_at: i64,
}

#[derive(FromRow)]
struct PartRow {
    path: String,
    number: i64,
    file_sha256: Option<String>,
    blob: String,
    bytes: i64,
    sha256: String,
    checksums: Option<String>,
    damaged_at: Option<i64>,
}

/// This says whose checksums to load, since they take 80 kB for each gigabyte.
#[derive(Clone, Copy)]
pub enum ToRead<'a> {
    All,
    File(&'a str),
    Nothing,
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
        transaction.insert_checkpoint(checkpoint, true).await?;
        transaction.commit().await
    }

    pub async fn checkpoint(&self, id: &str) -> Result<CheckpointRow> {
        self.checkpoint_in(&self.database.readers, id).await
    }

    pub async fn find_checkpoint(&self, id: &str) -> Result<Option<CheckpointRow>> {
        match self.checkpoint(id).await {
            Err(Error::Refused { refusal: Refusal::NotFound, .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    pub(super) async fn checkpoint_in(
        &self,
        sql: impl AnyExecutor<'_>,
        id: &str,
    ) -> Result<CheckpointRow> {
        let query = sqlx::query_as("SELECT * FROM checkpoints WHERE id = $1 AND tenant = $2");
        let found = query.bind(id).bind(&self.tenant.name).fetch_optional(sql).await?;
        found.ok_or_else(|| not_found("checkpoint", id))
    }

    pub async fn checkpoints(&self, name: Option<&str>, page: &Page) -> Result<Vec<CheckpointRow>> {
        let query = "SELECT * FROM checkpoints WHERE tenant = $1 AND id < $2 AND ($3 IS NULL OR name = $3) \
                     ORDER BY id DESC LIMIT $4";
        let query = sqlx::query_as(query).bind(&self.tenant.name).bind(page.upper_bound());
        Ok(query.bind(name).bind(page.rows()).fetch_all(&self.database.readers).await?)
    }

    /// Returns the files in order of path. Only the files `to_read` can be read.
    pub async fn files(
        &self,
        checkpoint: &CheckpointRow,
        to_read: ToRead<'_>,
    ) -> Result<Vec<StoredFile>> {
        let query = "SELECT p.path, p.number, f.sha256 AS file_sha256, p.blob, p.bytes, p.sha256, p.damaged_at, \
                     CASE WHEN $2 IS NULL OR p.path = $2 THEN p.checksums ELSE '' END AS checksums FROM parts p \
                     LEFT JOIN files f ON f.checkpoint_id = p.checkpoint_id AND f.path = p.path \
                     WHERE p.checkpoint_id = $1";
        let only = match to_read {
            ToRead::All => None,
            ToRead::File(path) => Some(path),
            ToRead::Nothing => Some(""),
        };
        let query = sqlx::query_as(query).bind(&checkpoint.id).bind(only);
        let mut rows: Vec<PartRow> = query.fetch_all(&self.database.readers).await?;
        // PostgreSQL's order of text depends on its locale.
        rows.sort_by(|a, b| (&a.path, a.number).cmp(&(&b.path, b.number)));
        let mut files = Vec::<StoredFile>::new();
        for row in rows {
            let mut blob = Blob::recorded(row.blob, row.bytes, row.checksums.as_deref());
            blob.is_damaged = row.damaged_at.is_some();
            let part = Part { number: row.number as u64, blob, sha256: row.sha256 };
            match files.last_mut().filter(|file| file.path == row.path) {
                Some(file) => file.parts.push(part),
                None => files.push(StoredFile {
                    path: row.path,
                    sha256: row.file_sha256,
                    parts: vec![part],
                }),
            }
        }
        Ok(files)
    }

    /// Returns the blobs that are now free.
    pub async fn delete_checkpoint(&self, id: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        self.checkpoint_in(transaction.sql(), id).await?;
        // Publishing reads the input, for the model card.
        let query = "SELECT t.kind, t.id, CASE WHEN t.output_checkpoint_id <> $1 THEN 'being published' ELSE t.state END \
                     FROM task_checkpoints c JOIN tasks t ON t.id = c.task_id \
                     WHERE c.checkpoint_id = $1 AND (t.state IN ('queued', 'running') OR t.output_checkpoint_id = $1 \
                     OR EXISTS (SELECT 1 FROM publications p WHERE p.task_id = t.id AND p.finished_at IS NULL)) \
                     ORDER BY t.id DESC LIMIT 1";
        let user: Option<(String, String, String)> =
            sqlx::query_as(query).bind(id).fetch_optional(transaction.sql()).await?;
        if let Some((kind, task, state)) = user {
            return Err(Refusal::CheckpointInUse.because(match state.as_str() {
                "succeeded" => format!("checkpoint `{id}` is the result of job `{task}`; delete that job instead"),
                _ => format!("checkpoint `{id}` is the input of {kind} `{task}`, which is {state}; wait for it or cancel it"),
            }));
        }
        let blobs = transaction.remove_checkpoint(id).await?;
        transaction.commit().await.map(|()| blobs)
    }

    /// Deletes an upload unless it has been used since `time`, and fails the jobs that were waiting for the
    /// rest of it. Returns the blobs that are now free.
    pub async fn expire_checkpoint(&self, id: &str, time: i64) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        if self.checkpoint_in(transaction.sql(), id).await?.used_at >= time {
            return Ok(Vec::new());
        }
        let message = format!("checkpoint `{id}` was never completed, and has expired");
        let failure = serde_json::to_string(&Refusal::MissingInput.because(message).failure())?;
        let query = "UPDATE tasks SET state = 'failed', error = $1, finished_at = $2 \
                     WHERE checkpoint_id = $3 AND state IN ('queued', 'running')";
        sqlx::query(query).bind(failure).bind(now()).bind(id).execute(transaction.sql()).await?;
        let blobs = transaction.remove_checkpoint(id).await?;
        transaction.commit().await.map(|()| blobs)
    }
}

impl Transaction<'_> {
    pub async fn insert_checkpoint(
        &mut self,
        checkpoint: &NewCheckpoint,
        pinned: bool,
    ) -> Result<()> {
        let (state, padding) =
            if checkpoint.files.is_empty() { ("open", ROW_BYTES) } else { ("complete", 0) };
        let query = "INSERT INTO checkpoints (id, tenant, name, state, pinned, created_at, used_at, padding_bytes) \
                     VALUES ($1, $2, $3, $4, $5, $6, $6, $7)";
        let query = sqlx::query(query).bind(&checkpoint.id).bind(self.tenant());
        let query = query.bind(&checkpoint.name).bind(state).bind(i64::from(pinned)).bind(now());
        query.bind(padding).execute(self.sql()).await?;
        self.growth += padding;
        for file in &checkpoint.files {
            self.insert_file(&checkpoint.id, file).await?;
        }
        self.adopt(&StoredFile::blobs(&checkpoint.files)).await
    }

    /// Records that a file is whole, if it has its digest.
    pub async fn insert_digest(&mut self, checkpoint_id: &str, file: &StoredFile) -> Result<()> {
        if let Some(sha256) = &file.sha256 {
            let query =
                sqlx::query("INSERT INTO files (checkpoint_id, path, sha256) VALUES ($1, $2, $3)");
            query.bind(checkpoint_id).bind(&file.path).bind(sha256).execute(self.sql()).await?;
        }
        Ok(())
    }

    pub async fn insert_file(&mut self, checkpoint_id: &str, file: &StoredFile) -> Result<()> {
        self.insert_digest(checkpoint_id, file).await?;
        for part in &file.parts {
            let padding = (ROW_BYTES - part.blob.bytes as i64).max(0);
            self.growth += part.blob.bytes as i64 + padding;
            let query = "INSERT INTO parts (checkpoint_id, path, number, blob, bytes, sha256, checksums, padding_bytes) \
                         VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
            let query =
                sqlx::query(query).bind(checkpoint_id).bind(&file.path).bind(part.number as i64);
            let query = query.bind(&part.blob.name).bind(part.blob.bytes as i64).bind(&part.sha256);
            query.bind(part.blob.checksums.encode()).bind(padding).execute(self.sql()).await?;
        }
        Ok(())
    }

    /// Removes the parts of a checkpoint, or only those with this path and number. Returns their blobs.
    pub async fn remove_parts(
        &mut self,
        id: &str,
        path: Option<&str>,
        number: Option<i64>,
    ) -> Result<Vec<String>> {
        let query = "DELETE FROM parts WHERE checkpoint_id = $1 AND ($2 IS NULL OR path = $2) \
                     AND ($3 IS NULL OR number = $3) RETURNING blob, bytes + padding_bytes";
        let query = sqlx::query_as::<_, (String, i64)>(query).bind(id).bind(path).bind(number);
        let (blobs, sizes): (_, Vec<_>) = query.fetch_all(self.sql()).await?.into_iter().unzip();
        self.growth -= sizes.iter().sum::<i64>();
        Ok(blobs)
    }

    async fn remove_checkpoint(&mut self, id: &str) -> Result<Vec<String>> {
        let blobs = self.remove_parts(id, None, None).await?;
        self.delete_cache(id).await?;
        self.delete_charged("DELETE FROM checkpoints WHERE id = $1 RETURNING padding_bytes", id)
            .await?;
        Ok(blobs)
    }

    /// Puts off the checkpoint's expiry. Fails unless it is the tenant's own.
    pub async fn mark_used(&mut self, id: &str) -> Result<()> {
        let query =
            sqlx::query("UPDATE checkpoints SET used_at = $1 WHERE id = $2 AND tenant = $3");
        let marked = query.bind(now()).bind(id).bind(self.tenant()).execute(self.sql());
        if marked.await?.rows_affected() == 0 { Err(not_found("checkpoint", id)) } else { Ok(()) }
    }

    pub async fn hold_checkpoint(&mut self, task_id: &str, checkpoint_id: &str) -> Result<()> {
        self.mark_used(checkpoint_id).await?;
        // A reused result can be its job's input too, as when F32 is cast to F32 again.
        let query = "INSERT INTO task_checkpoints (task_id, checkpoint_id) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        sqlx::query(query).bind(task_id).bind(checkpoint_id).execute(self.sql()).await?;
        Ok(())
    }

    /// Lets go of a task's checkpoints, and removes those that nothing else keeps. Returns their blobs.
    pub async fn release_checkpoints(&mut self, task_id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "DELETE FROM task_checkpoints WHERE task_id = $1 RETURNING checkpoint_id",
        );
        let released: Vec<String> = query.bind(task_id).fetch_all(self.sql()).await?;
        let mut blobs = Vec::new();
        for id in released {
            let query = "SELECT id FROM checkpoints WHERE id = $1 AND pinned = 0 \
                         AND NOT EXISTS (SELECT 1 FROM task_checkpoints WHERE checkpoint_id = $1)";
            if sqlx::query(query).bind(&id).fetch_optional(self.sql()).await?.is_some() {
                blobs.extend(self.remove_checkpoint(&id).await?);
            }
        }
        Ok(blobs)
    }
}

//! The files that a running attempt has finished.

use super::{Blob, Database, Records, State, StoredFile, TaskRow};
use crate::server::error::Result;
use crate::transfer::digests::FileInfo;

impl TaskRow {
    /// No row has attempt 0, so a task that is not running has no finished files.
    fn running_attempt(&self) -> i64 {
        if self.state == State::Running { self.attempt } else { 0 }
    }
}

impl Database {
    /// `file` has one part. Nothing is recorded unless the attempt still holds the task.
    pub async fn record_finished_file(&self, task: &TaskRow, file: &StoredFile) -> Result<()> {
        let query = "INSERT INTO finished_files (task_id, attempt, path, blob, bytes, sha256, checksums) \
                     SELECT id, attempt, $3, $4, $5, $6, $7 FROM tasks \
                     WHERE id = $1 AND attempt = $2 AND state = 'running' \
                     ON CONFLICT (task_id, path) DO UPDATE SET attempt = $2, blob = $4, bytes = $5, \
                     sha256 = $6, checksums = $7";
        let part = &file.parts[0];
        let query = sqlx::query(query).bind(&task.id).bind(task.attempt).bind(&file.path);
        let query = query.bind(&part.blob.name).bind(part.blob.bytes as i64).bind(&part.sha256);
        Ok(query.bind(part.blob.checksums.encode()).execute(&self.writer).await.map(drop)?)
    }

    /// Removes the rows of an attempt that has ended, and any that a crash left before it.
    pub async fn forget_finished_files(&self, task: &TaskRow) -> Result<()> {
        let query = sqlx::query("DELETE FROM finished_files WHERE task_id = $1 AND attempt <= $2");
        Ok(query.bind(&task.id).bind(task.attempt).execute(&self.writer).await.map(drop)?)
    }
}

impl Records {
    /// Returns the files in order of path.
    pub async fn finished_files(&self, task: &TaskRow) -> Result<Vec<FileInfo>> {
        let query =
            "SELECT path, bytes, sha256 FROM finished_files WHERE task_id = $1 AND attempt = $2";
        let query = sqlx::query_as(query).bind(&task.id).bind(task.running_attempt());
        let mut rows: Vec<(String, i64, String)> = query.fetch_all(&self.database.readers).await?;
        rows.sort();
        let info = |(path, bytes, sha256)| FileInfo { path, bytes: bytes as u64, sha256 };
        Ok(rows.into_iter().map(info).collect())
    }

    pub async fn finished_file(&self, task: &TaskRow, path: &str) -> Result<Option<StoredFile>> {
        let query = "SELECT blob, bytes, sha256, checksums FROM finished_files \
                     WHERE task_id = $1 AND attempt = $2 AND path = $3";
        let query = sqlx::query_as(query).bind(&task.id).bind(task.running_attempt()).bind(path);
        let row: Option<(String, i64, String, String)> =
            query.fetch_optional(&self.database.readers).await?;
        Ok(row.map(|(blob, bytes, sha256, checksums)| {
            let blob = Blob::recorded(blob, bytes, Some(&checksums));
            StoredFile::in_one_part(path.to_owned(), blob, sha256)
        }))
    }
}

//! A checkpoint that is still open: changes to it, and what has arrived.

use std::collections::HashSet;

use super::records::Transaction;
use super::{Blob, CheckpointRow, Part, Records, StoredFile, now};
use crate::engine::base::names::excerpt;
use crate::server::error::{Error, Refusal, Result, not_found};

const MAX_FILES: i64 = 10_000;
const MAX_PARTS: i64 = 100_000;
const JUST_USED_MILLISECONDS: u64 = 100;

pub fn changed_meanwhile() -> Error {
    Refusal::CheckpointOpen
        .because("a file changed while the checkpoint was being completed; complete it again")
}

impl CheckpointRow {
    pub fn is_open(&self) -> bool {
        self.state == "open"
    }
}

impl Records {
    async fn begin_on_open(&self, id: &str) -> Result<Transaction<'_>> {
        let mut transaction = self.begin().await?;
        if !self.checkpoint_in(transaction.sql(), id).await?.is_open() {
            let message = format!("checkpoint `{id}` is complete, and can no longer change");
            return Err(Refusal::CheckpointComplete.because(message));
        }
        transaction.mark_used(id).await.map(|()| transaction)
    }

    /// Fails unless the checkpoint is open, and puts off its being taken for abandoned.
    pub async fn keep_open(&self, id: &str) -> Result<()> {
        // A tenant's transactions take turns, and the parts of a quick upload would queue for theirs.
        let checkpoint = self.checkpoint(id).await?;
        if checkpoint.is_open() && now().abs_diff(checkpoint.used_at) < JUST_USED_MILLISECONDS {
            return Ok(());
        }
        self.begin_on_open(id).await?.commit().await
    }

    /// `file` has one part. With a digest it is whole, and replaces every part of that path. Returns
    /// the blobs that it replaces.
    pub async fn put_part(
        &self,
        id: &str,
        file: &StoredFile,
        max_bytes: u64,
    ) -> Result<Vec<String>> {
        let mut transaction = self.begin_on_open(id).await?;
        let number = file.sha256.is_none().then_some(file.parts[0].number as i64);
        let replaced = transaction.remove_from_file(id, &file.path, number).await?;
        transaction.insert_file(id, file).await?;
        transaction.adopt([&file.parts[0].blob.name]).await?;
        let query = "SELECT COUNT(DISTINCT path), COUNT(*), CAST(SUM(bytes) AS BIGINT) FROM parts WHERE checkpoint_id = $1";
        let (files, parts, bytes): (i64, i64, i64) =
            sqlx::query_as(query).bind(id).fetch_one(transaction.sql()).await?;
        if files > MAX_FILES || parts > MAX_PARTS || bytes as u64 > max_bytes {
            let limits = format!("{MAX_FILES} files, {MAX_PARTS} parts and {max_bytes} bytes");
            return Err(Refusal::TooLarge.because(format!("a checkpoint holds up to {limits}")));
        }
        transaction.commit().await?;
        Ok(replaced)
    }

    pub async fn count_parts(&self, checkpoint: &CheckpointRow) -> Result<i64> {
        let query = sqlx::query_scalar("SELECT COUNT(*) FROM parts WHERE checkpoint_id = $1");
        Ok(query.bind(&checkpoint.id).fetch_one(&self.database.readers).await?)
    }

    /// Returns, in order, the stored parts that come after those that the `file` has.
    pub async fn later_parts(
        &self,
        checkpoint: &CheckpointRow,
        file: &StoredFile,
    ) -> Result<Vec<Part>> {
        let query = "SELECT number, blob, bytes, checksums, sha256 FROM parts \
                     WHERE checkpoint_id = $1 AND path = $2 AND number > $3 ORDER BY number";
        let last = file.parts.last().map_or(0, |part| part.number as i64);
        let query = sqlx::query_as(query).bind(&checkpoint.id).bind(&file.path).bind(last);
        let rows: Vec<(i64, String, i64, Option<String>, String)> =
            query.fetch_all(&self.database.readers).await?;
        let parts = rows.into_iter().map(|(number, blob, bytes, checksums, sha256)| Part {
            number: number as u64,
            blob: Blob::recorded(blob, bytes, checksums.as_deref()),
            sha256,
        });
        Ok(parts.collect())
    }

    pub async fn remove_file(&self, id: &str, path: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin_on_open(id).await?;
        let blobs = transaction.remove_from_file(id, path, None).await?;
        transaction.commit().await?;
        if blobs.is_empty() { Err(not_found("file", &excerpt(path))) } else { Ok(blobs) }
    }

    /// Replaces the files that were `checked` by the `sealed` ones, unless they have changed since.
    /// Returns the blobs that are now free.
    pub async fn seal(
        &self,
        id: &str,
        checked: &[StoredFile],
        sealed: &[StoredFile],
    ) -> Result<Vec<String>> {
        let mut transaction = self.begin_on_open(id).await?;
        sqlx::query("DELETE FROM files WHERE checkpoint_id = $1")
            .bind(id)
            .execute(transaction.sql())
            .await?;
        let query = sqlx::query_scalar("SELECT blob FROM parts WHERE checkpoint_id = $1");
        let current = HashSet::from_iter(query.bind(id).fetch_all(transaction.sql()).await?);
        if current != StoredFile::blobs(checked) {
            return Err(changed_meanwhile());
        }
        // Unless an archive was unpacked, the parts' rows are right already.
        let kept = StoredFile::blobs(sealed);
        if kept == current {
            for file in sealed {
                transaction.insert_digest(id, file).await?;
            }
        } else {
            transaction.remove_parts(id, None, None).await?;
            for file in sealed {
                transaction.insert_file(id, file).await?;
            }
            transaction.adopt(kept.difference(&current)).await?;
        }
        sqlx::query("UPDATE checkpoints SET state = 'complete' WHERE id = $1")
            .bind(id)
            .execute(transaction.sql())
            .await?;
        transaction.commit().await?;
        Ok(current.difference(&kept).cloned().collect())
    }
}

impl Transaction<'_> {
    /// Removes one part, or with no number all of them. A file that was sent whole goes in any case.
    async fn remove_from_file(
        &mut self,
        id: &str,
        path: &str,
        number: Option<i64>,
    ) -> Result<Vec<String>> {
        let whole = sqlx::query("DELETE FROM files WHERE checkpoint_id = $1 AND path = $2")
            .bind(id)
            .bind(path);
        let was_whole = whole.execute(self.sql()).await?.rows_affected() > 0;
        self.remove_parts(id, Some(path), number.filter(|_| !was_whole)).await
    }
}

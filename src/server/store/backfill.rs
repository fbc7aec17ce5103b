//! The part of migration 7 that reads blobs: it gives checksums to what schemas 1 to 3 stored.
//!
//! Each step selects the rows that it has yet to change, and changes each in one transaction. So the
//! backfill goes on where a crash stopped it, and any number of processes may run it at once. A blob
//! that cannot be trusted gets no checksums, and so fails every read.

use std::io;

use super::{Blob, BlobReader, Blobs, Checksums, Database, Part, Records, Tenant};
use crate::engine::base::Warning;
use crate::server::error::Result;

const PARTS: &str = "SELECT blob, bytes, sha256, path FROM parts \
                     WHERE checksums IS NULL AND damaged_at IS NULL";
const REPORTS: &str = "SELECT DISTINCT report_blob, tenant FROM tasks \
                       WHERE report_blob IS NOT NULL AND report_checksums IS NULL";

impl Database {
    pub async fn needs_backfill(&self) -> Result<bool> {
        let any_row = |query| sqlx::query(query).fetch_optional(&self.readers);
        Ok(any_row(PARTS).await?.is_some() || any_row(REPORTS).await?.is_some())
    }

    pub async fn backfill(&self, blobs: &Blobs) -> Result<()> {
        let parts: Vec<(_, _, _, String)> = sqlx::query_as(PARTS).fetch_all(&self.readers).await?;
        if !parts.is_empty() {
            tracing::info!("reading {} stored files once, to give them checksums", parts.len());
        }
        for (name, bytes, sha256, path) in parts {
            let part = Part { number: 1, blob: Blob::recorded(name, bytes, None), sha256 };
            let reader = blobs.reader();
            let read = reader.verify(&path, &part).await;
            if let Some(checksums) = self.unless_damaged(&reader, &part.blob.name, read).await? {
                self.mark_whole(&part.blob.name, &checksums).await?;
            }
        }
        // The warnings come before the reports, since an old result is known by its report's lack of
        // checksums.
        self.warn_of_damaged_inputs().await?;
        let reports: Vec<(String, String)> =
            sqlx::query_as(REPORTS).fetch_all(&self.readers).await?;
        for (blob, tenant) in reports {
            let reader = blobs.reader();
            let read = reader.read_old_report(&blob).await;
            if let Some(json) = self.unless_damaged(&reader, &blob, read).await? {
                self.record_report(&tenant, &blob, &json).await?;
            }
        }
        Ok(())
    }

    /// An outage or a lack of permission says nothing about a blob, so it stays an error.
    async fn unless_damaged<T>(
        &self,
        reader: &BlobReader,
        blob: &str,
        read: io::Result<T>,
    ) -> Result<Option<T>> {
        match read {
            Err(error)
                if reader.check_undamaged().is_err() || error.kind() == io::ErrorKind::NotFound =>
            {
                // The reader tries to record the damage too, but goes on if it cannot.
                self.mark_damaged(blob).await.map(|()| None)
            }
            read => Ok(Some(read?)),
        }
    }

    /// Schemas 1 to 3 did not check a job's input. It may have been whole then, but nothing can show that.
    async fn warn_of_damaged_inputs(&self) -> Result<()> {
        let message = "an earlier release made this result without checking its input, which \
                       has since been found damaged; upload the input and submit the job again";
        let warning = serde_json::to_string(&Warning::new("input_damaged", message))?;
        let query = r#"UPDATE tasks SET input_damaged = 0, cache_key = NULL, outcome = REPLACE(REPLACE(outcome,
                '"warnings":[{', '"warnings":[' || $1 || ',{'), '"warnings":[]', '"warnings":[' || $1 || ']')
            WHERE report_blob IS NOT NULL AND report_checksums IS NULL
            AND outcome NOT LIKE '%"code":"input_damaged"%'
            AND (input_damaged <> 0 OR output_checkpoint_id IN (
                SELECT t.output_checkpoint_id FROM tasks t JOIN parts p ON p.checkpoint_id = t.checkpoint_id
                WHERE t.cached = 0 AND p.damaged_at IS NOT NULL))
            RETURNING id"#;
        for id in
            sqlx::query_scalar::<_, String>(query).bind(warning).fetch_all(&self.writer).await?
        {
            tracing::warn!(job.id = id, "the job's input is damaged, so its result may be wrong");
        }
        Ok(())
    }

    /// The report is charged even if that takes its tenant over the quota.
    async fn record_report(&self, tenant: &str, blob: &str, json: &[u8]) -> Result<()> {
        let tenant = Tenant { max_stored_bytes: None, ..self.tenant(tenant).await? };
        let records = Records::new(self.clone(), tenant);
        let (bytes, checksums) = (json.len() as i64, Checksums::of(json).encode());
        let mut transaction = records.begin().await?;
        let query = "UPDATE tasks SET report_bytes = $1, report_checksums = $2 \
                     WHERE report_blob = $3 AND report_checksums IS NULL";
        let query = sqlx::query(query).bind(bytes).bind(checksums).bind(blob);
        if query.execute(transaction.sql()).await?.rows_affected() > 0 {
            transaction.growth += bytes;
        }
        transaction.commit().await
    }
}

//! `quantd verify`. It reads all that is stored, and may run beside the servers.

use std::collections::HashSet;

use anyhow::ensure;
use futures::TryStreamExt;
use serde::de::IgnoredAny;

use super::terminal;
use crate::render::Style;
use crate::server::config::StorageConfig;
use crate::server::error::Result;
use crate::server::node;
use crate::server::store::{Blob, BlobReader, Blobs, Database, Part, Records, TaskRow, ToRead};

struct Verification {
    database: Database,
    blobs: Blobs,
    checked_bytes: u64,
    findings: usize,
}

pub async fn run(config: StorageConfig) -> anyhow::Result<()> {
    config.database.require_existing()?;
    let (database, blobs) = node::open_storage(&config).await?;
    let mut verification = Verification { database, blobs, checked_bytes: 0, findings: 0 };
    for (id, tenant) in verification.database.all_checkpoints().await? {
        verification.check_checkpoint(&id, &tenant).await?;
    }
    verification.check_results().await?;
    let Verification { database, checked_bytes, findings, .. } = verification;
    database.close().await;
    ensure!(findings == 0, "{findings} of the stored files and results cannot be trusted");
    terminal::print(&format!("all {checked_bytes} stored bytes are whole"))
}

/// Whether the bytes that `reader` has read are whole. Those that were deleted meanwhile count as such.
fn is_whole(reader: &BlobReader, outcome: std::io::Result<()>) -> Result<bool> {
    match outcome {
        _ if reader.check_undamaged().is_err() => Ok(false),
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(true),
    }
}

impl Verification {
    fn found(&mut self, columns: [&str; 4]) -> anyhow::Result<()> {
        self.findings += 1;
        terminal::print(&columns.map(|text| Style::Text.escape(text)).join("\t"))
    }

    async fn check_checkpoint(&mut self, id: &str, tenant: &str) -> anyhow::Result<()> {
        let records = Records::new(self.database.clone(), self.database.tenant(tenant).await?);
        let Some(checkpoint) = records.find_checkpoint(id).await? else { return Ok(()) };
        for file in records.files(&checkpoint, ToRead::All).await? {
            let mut is_whole = true;
            for part in &file.parts {
                is_whole &= self.check_part(&file.path, part).await?;
            }
            if !is_whole {
                self.found(["damaged_file", tenant, id, &file.path])?;
            }
        }
        Ok(())
    }

    /// The SHA-256 alone decides, so a part that was restored from a backup is cleared.
    async fn check_part(&mut self, path: &str, part: &Part) -> Result<bool> {
        let blob = Blob { checksums: None, is_damaged: false, ..part.blob.clone() };
        let reader = self.blobs.reader();
        let verified = reader.verify(path, &Part { blob, ..part.clone() }).await;
        if let Ok(checksums) = &verified
            && (part.blob.is_damaged || part.blob.checksums.as_ref() != Some(checksums))
        {
            self.database.mark_whole(&part.blob.name, checksums).await?;
        }
        self.checked_bytes += part.blob.bytes;
        is_whole(&reader, verified.map(drop))
    }

    async fn check_results(&mut self) -> anyhow::Result<()> {
        let (mut last, mut whole_reports) = (String::new(), HashSet::new());
        while let Some(job) = self.database.next_result(&last).await? {
            if whole_reports.contains(&job.report_blob) || self.check_report(&job).await? {
                whole_reports.insert(job.report_blob);
            } else {
                self.found(["damaged_report", &job.tenant, &job.id, ""])?;
            }
            if job.input_damaged != 0 {
                let input = job.checkpoint_id.unwrap_or_default();
                self.found(["input_damaged", &job.tenant, &job.id, &input])?;
            }
            last = job.id;
        }
        Ok(())
    }

    /// An earlier release's report has no digest, and only has to be JSON.
    async fn check_report(&mut self, job: &TaskRow) -> Result<bool> {
        let (reader, mut json) = (self.blobs.reader(), Vec::new());
        let read = async {
            let file = reader.report(job).await?;
            let pieces = reader.stream(&file, 0..file.bytes());
            pieces.map_ok(|piece| json.extend_from_slice(&piece)).try_collect().await
        };
        let outcome = read.await;
        let is_json = outcome.is_err() || serde_json::from_slice::<IgnoredAny>(&json).is_ok();
        self.checked_bytes += json.len() as u64;
        Ok(is_whole(&reader, outcome)? && is_json)
    }
}

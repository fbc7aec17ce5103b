//! `quantd verify`. It reads all that is stored, and may run beside the servers.

use std::collections::HashSet;

use anyhow::ensure;
use futures::TryStreamExt;

use super::terminal;
use crate::render::Style;
use crate::server::config::StorageConfig;
use crate::server::error::Result;
use crate::server::node;
use crate::server::store::{BlobReader, Blobs, Database, Part, Records, TaskRow, ToRead};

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
    verification.check_reports().await?;
    let Verification { database, checked_bytes, findings, .. } = verification;
    database.close().await;
    ensure!(findings == 0, "{findings} of the stored files and reports cannot be trusted");
    terminal::print(&format!("all {checked_bytes} stored bytes are whole"))
}

/// Returns whether the bytes that `reader` has read are whole. A blob that was deleted meanwhile counts as
/// whole.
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

    async fn check_part(&mut self, path: &str, part: &Part) -> Result<bool> {
        let reader = self.blobs.reader();
        let verified = reader.verify(path, part).await;
        if let Ok(checksums) = &verified
            && (part.blob.is_damaged || part.blob.checksums != *checksums)
        {
            self.database.mark_whole(&part.blob.name, checksums).await?;
        }
        self.checked_bytes += part.blob.bytes;
        is_whole(&reader, verified.map(drop))
    }

    async fn check_reports(&mut self) -> anyhow::Result<()> {
        let (mut last, mut whole_reports) = (String::new(), HashSet::new());
        while let Some(job) = self.database.next_result(&last).await? {
            if whole_reports.contains(&job.report_blob) || self.check_report(&job).await? {
                whole_reports.insert(job.report_blob);
            } else {
                self.found(["damaged_report", &job.tenant, &job.id, ""])?;
            }
            last = job.id;
        }
        Ok(())
    }

    async fn check_report(&mut self, job: &TaskRow) -> Result<bool> {
        let (reader, file) = (self.blobs.reader(), job.report());
        let read = reader.stream(&file, 0..file.bytes()).try_for_each(async |_| Ok(())).await;
        self.checked_bytes += file.bytes();
        is_whole(&reader, read)
    }
}

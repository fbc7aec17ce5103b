//! Fills in the rows of one comparison.

use std::sync::Arc;

use crate::engine::base::Progress;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::compare::{ROW_PROGRESS, Row};
use crate::engine::report::Check;
use crate::server::error::Result;
use crate::server::service::{Job, RowRequest, Service};
use crate::server::store::{Completion, Kind, TaskRow};

pub async fn run(
    service: &Arc<Service>,
    task: &TaskRow,
    progress: &Arc<Progress>,
) -> Result<Completion> {
    let requests: Vec<RowRequest> = serde_json::from_str(&task.request)?;
    progress
        .expect(ROW_PROGRESS * requests.iter().filter(|row| row.job_id.is_none()).count() as u64);
    let mut rows = Vec::new();
    for RowRequest { name, job_id, original_id, quantized_id, max_bytes } in requests {
        let row = Row {
            name: name.unwrap_or_default(),
            job_id,
            original_id,
            quantized_id,
            max_bytes,
            ..Row::default()
        };
        let mut row = match row.job_id.clone() {
            Some(id) => of_job(
                row,
                service.records.find_task(Kind::Job, &id).await?.map(Job::from_row).transpose()?,
            ),
            None => of_pair(row, service, progress).await?,
        };
        if row.name.is_empty() {
            row.name = format!("row {}", rows.len() + 1);
        }
        rows.push(row.judged());
    }
    Ok(Completion { outcome: Some(serde_json::to_string(&rows)?), ..Completion::default() })
}

fn of_job(mut row: Row, job: Option<Job>) -> Row {
    let Some(job) = job else {
        return Row { passed: Some(false), note: Some("the job was deleted".into()), ..row };
    };
    if row.name.is_empty() {
        row.name = job.name.unwrap_or_default();
    }
    (row.original_id, row.quantized_id) = (job.checkpoint_id, job.output_checkpoint_id);
    row.scheme = job.options["scheme"].as_str().map(str::to_owned);
    row.max_bytes = row.max_bytes.or(job.options["limits"]["max_bytes"].as_u64());
    let Some(summary) = job.summary else {
        let note = job.error.map_or("the job was cancelled".into(), |error| {
            format!("the job failed: {}", error.detail)
        });
        return Row { passed: Some(false), note: Some(note), ..row };
    };
    let missed: Vec<_> =
        job.checks.iter().filter(|check| !check.passed).map(Check::describe).collect();
    Row {
        original_bytes: Some(summary.sizes.original_bytes),
        quantized_bytes: Some(summary.sizes.output_bytes),
        errors: summary.errors,
        model_quality: job.model_quality,
        passed: job.checks.iter().map(|check| check.passed).min(),
        note: (!missed.is_empty()).then(|| missed.join("; ")),
        ..row
    }
}

async fn of_pair(row: Row, service: &Arc<Service>, progress: &Arc<Progress>) -> Result<Row> {
    let original = open(service, row.original_id.as_deref()).await?;
    let quantized = open(service, row.quantized_id.as_deref()).await?;
    let progress = progress.clone();
    let measure = move || row.measured(original.as_ref(), quantized.as_ref(), &progress);
    Ok(tokio::task::spawn_blocking(measure).await??)
}

async fn open(service: &Arc<Service>, id: Option<&str>) -> Result<Option<Checkpoint>> {
    let Some(id) = id else { return Ok(None) };
    service.open_checkpoint(&service.checked_files(id).await?, None).await.map(Some)
}

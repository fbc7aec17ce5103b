//! Fills in the rows of one comparison.

use std::sync::Arc;

use futures::future::OptionFuture;

use super::attempt::Attempt;
use crate::engine::base::Progress;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::compare::{ROW_PROGRESS, Row};
use crate::engine::job::Pair;
use crate::engine::model::PASSAGE_TOKENS;
use crate::engine::options::{Options, Text};
use crate::server::error::Result;
use crate::server::service::{Job, RowRequest, Service, attached};
use crate::server::store::{Completion, Kind};

pub async fn run(attempt: &Attempt<'_>) -> Result<Completion> {
    let Attempt { service, task, tracker, .. } = attempt;
    let requests: Vec<RowRequest> = serde_json::from_str(&task.request)?;
    let pairs = requests.iter().filter(|row| row.job_id.is_none());
    tracker.progress.expect(ROW_PROGRESS * pairs.count() as u64);
    let evaluation_text =
        service.records.texts(&task.id).await?.remove("evaluation_text").map(Text);
    let options = Arc::new(Options { evaluation_text, ..Options::default() });
    let mut rows = Vec::new();
    for RowRequest { name, job_id, original_id, quantized_id, max_bytes, evaluate } in requests {
        let row = Row {
            name: name.unwrap_or_default(),
            job_id,
            original_id,
            quantized_id,
            max_bytes,
            ..Row::default()
        };
        let (mut row, adapter_id) = match &row.job_id {
            Some(id) => {
                let stored = service.records.find_task(Kind::Job, id).await?;
                let job = stored.map(Job::from_row).transpose()?;
                let adapter_id = job.as_ref().and_then(|job| job.adapter_id.clone());
                (of_job(row, job), adapter_id)
            }
            None => (of_pair(row, service, &tracker.progress).await?, None),
        };
        // The job's own evaluation is preferred if it used the same text, since it includes the rounding of
        // activations.
        let is_other_text = |text: &str| text != "builtin" || options.evaluation_text.is_some();
        row.embedding_quality.take_if(|own| evaluate && is_other_text(&own.text));
        let stale = row.model_quality.take_if(|own| {
            let is_cut_short =
                own.plain_kl_divergence.is_some() && own.sequence_length < PASSAGE_TOKENS as u64;
            let is_builtin = own.text == "builtin" && own.grade.is_some() && !is_cut_short;
            evaluate && (!is_builtin || options.evaluation_text.is_some())
        });
        if evaluate && (stale.is_some() || row.grade().is_none()) {
            row = evaluated(row, adapter_id, options.clone(), attempt).await?;
        }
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
    row.output_quality = job.output_quality;
    row.embedding_quality = job.embedding_quality;
    row.of_result(&summary, job.model_quality, &job.checks, &job.warnings)
}

async fn of_pair(row: Row, service: &Service, progress: &Arc<Progress>) -> Result<Row> {
    let open = |id| open(service, id, None);
    let original = OptionFuture::from(row.original_id.as_deref().map(open)).await.transpose()?;
    let quantized = OptionFuture::from(row.quantized_id.as_deref().map(open)).await.transpose()?;
    let progress = progress.clone();
    let measure = move || row.measured(original.as_ref(), quantized.as_ref(), &progress);
    Ok(tokio::task::spawn_blocking(measure).await??)
}

/// The original of a job that had an adapter is its input with that merged in.
async fn evaluated(
    row: Row,
    adapter_id: Option<String>,
    options: Arc<Options>,
    Attempt { service, device, tracker, .. }: &Attempt<'_>,
) -> Result<Row> {
    let (Some(original_id), Some(quantized_id)) =
        &(row.original_id.clone(), row.quantized_id.clone())
    else {
        return Ok(row);
    };
    for id in [original_id, quantized_id].into_iter().chain(&adapter_id) {
        if service.records.find_checkpoint(id).await?.is_none() {
            let note = format!("not evaluated: checkpoint `{id}` was deleted");
            return Ok(row.noting(note));
        }
    }
    let original = open(service, original_id, adapter_id.as_deref()).await?;
    let quantized = open(service, quantized_id, None).await?;
    let (device, progress) = (device.clone(), tracker.progress.clone());
    let run = move |pair: &Pair| device.with(|device| device.evaluate(pair, &progress));
    let evaluate = move || row.evaluated([&original, &quantized], &options, run);
    Ok(tokio::task::spawn_blocking(evaluate).await??)
}

async fn open(service: &Service, id: &str, adapter_id: Option<&str>) -> Result<Checkpoint> {
    let mut files = service.complete_files(id).await?;
    if let Some(id) = adapter_id {
        files.extend(attached(service.complete_files(id).await?));
    }
    service.open_checkpoint(&files, None).await
}

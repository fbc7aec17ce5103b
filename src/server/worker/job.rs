//! Runs one job: the engine reads blobs and writes blobs.

use std::sync::Arc;

use futures::future::OptionFuture;

use super::attempt::Attempt;
use super::batch::{BatchFiles, start_waiting_jobs};
use super::destination::BlobDestination;
use super::layers::BlobLayers;
use crate::engine::base::error::Error as EngineError;
use crate::engine::checkpoint::InputFile;
use crate::engine::io::{LayerStore, WrittenFile};
use crate::engine::job::cache_keys::{batch_cache_key, calibration_cache_key};
use crate::engine::job::{Outcome, Work};
use crate::engine::options::{CalibrationText, Options};
use crate::engine::plan::{Hardware, Plan};
use crate::engine::report::Report;
use crate::server::admission::WorkKind;
use crate::server::error::Result;
use crate::server::service::{JobOutcome, Staging, StoredRequest, attached, with_samples};
use crate::server::store::{Completion, NewCalibrationCache, NewCheckpoint, StoredFile, new_id};
use crate::transfer::digests::result_key;
use crate::transfer::sources::Listing;

/// Returns the share of a job's progress that fetching its source stands for. Running a model takes far
/// longer.
fn fetch_share(options: &Options) -> f64 {
    if options.runs_model() { 0.02 } else { 0.5 }
}

/// Returns `None` if a stored result has ended the job. Files that are still `arriving` have no digests
/// yet, so the cache is then the caller's to look up and to key.
pub async fn run(
    attempt: &Attempt<'_>,
    StoredRequest { mut options, adapter_id, samples_id, publishing, .. }: StoredRequest,
    arriving: Option<Vec<InputFile>>,
) -> Result<Option<Completion>> {
    let Attempt { service, task, device, staging, tracker, .. } = attempt;
    let is_early = arriving.is_some();
    let listing: Option<Listing> = task.source.as_deref().map(serde_json::from_str).transpose()?;
    let (input_id, files, start) = match (task.checkpoint_id.clone(), &listing) {
        (None, Some(listing)) => {
            let NewCheckpoint { id, files, .. } =
                import(attempt, listing, fetch_share(&options)).await?;
            (id, files, fetch_share(&options))
        }
        (Some(id), _) if is_early => (id, Vec::new(), 0.0),
        (id, _) => {
            let id = id.unwrap_or_default();
            (id.clone(), service.complete_files(&id).await?, 0.0)
        }
    };
    let adapter = match &adapter_id {
        Some(id) => attached(service.complete_files(id).await?),
        None => Vec::new(),
    };
    let adapter_digests = StoredFile::digests(&adapter);
    let samples = OptionFuture::from(samples_id.as_deref().map(|id| service.stored_samples(id)));
    let files = with_samples([files, adapter].concat(), samples.await.transpose()?);
    let (kind, hardware) = device.with(|device| {
        let any = Hardware { reads_weights: true, ..Hardware::any(device.processor()) };
        Ok((device.kind(), if options.runs_model() { device.hardware()? } else { any }))
    })?;
    let ignored = listing.map(|listing| listing.ignored).unwrap_or_default();
    let is_reused = async |key: &str| {
        let may_reuse = task.handling().cache && !is_early;
        Result::<_>::Ok(may_reuse && service.records.complete_from_cache(task, key).await?)
    };
    // Only its plan tells whether a job that may calibrate does so, and on how many tokens.
    let early_key = (!options.needs_calibration_text())
        .then(|| result_key(StoredFile::digests(&files), &ignored, &options, None));
    if let Some(key) = &early_key
        && is_reused(key).await?
    {
        return Ok(None);
    }
    let inputs = arriving.unwrap_or_else(|| service.input_files(&files));
    let work = WorkKind::StoredHeaders;
    let plan =
        service.plan_files(work, (inputs, ignored.clone()), &mut options, &publishing, hardware);
    let mut plan = plan.await?.runnable()?;
    // A graph runs on its samples whatever the effort.
    let kind = (options.runs_model() || plan.graph.is_some()).then_some(kind);
    if is_early && kind.is_some() {
        // The files have been replaced since the job was accepted.
        return Err(EngineError::Cancelled.into());
    }
    if plan.adapter.is_some() {
        plan.check_name(&service.records.checkpoint(&input_id).await?.name.unwrap_or_default());
    }
    let batch_cache =
        task.batch_id.clone().zip(kind.as_deref()).map(|(batch_id, kind)| BatchFiles {
            result_bytes: plan.file_bytes().max(plan.original_bytes),
            service: service.clone(),
            batch_id,
            job_id: task.id.clone(),
            digest: batch_cache_key(&options, kind),
        });
    let calibration_key = kind.as_ref().and_then(|kind| plan.calibration_key(kind));
    let key =
        result_key(StoredFile::digests(&files), &ignored, &options, calibration_key.as_deref());
    if early_key.as_ref() != Some(&key) && is_reused(&key).await? {
        return Ok(None);
    }
    let layers = reserve_room(attempt, &plan, &key).await?;
    let samples_text = plan.calibrating().is_some_and(|it| it.source == CalibrationText::Sampled);
    if task.batch_id.is_some() && !samples_text {
        start_waiting_jobs(service, &task.id).await?;
    }
    let digest =
        kind.and_then(|kind| calibration_cache_key(&plan, &options, adapter_digests, &kind));
    let calibration_cache = match &digest {
        Some(digest) => service.records.calibration_cache(&input_id, digest).await?,
        None => None,
    };

    tracker.begin(plan.tensors.iter().map(|planned| planned.tensor.stored_bytes).sum(), start..1.0);
    let (progress, name, device) = (tracker.progress.clone(), task.name.clone(), device.clone());
    let destination = BlobDestination::new(service, task, staging, plan.file_bytes());
    let saves = layers.reader.clone();
    let compute = move || {
        let (scratch, calibration_cache) =
            (&device.node.blobs.scratch(), calibration_cache.as_ref());
        let work = Work {
            plan: &plan,
            destination: &destination,
            scratch,
            progress: &progress,
            calibration_cache,
            layers: Some(&layers),
            batch_cache: batch_cache.as_ref().map(|files| files as &dyn LayerStore),
        };
        let Outcome { files, report, calibration_cache } =
            device.with(|device| device.run(work))?;
        device.node.metrics.count_stages(&report.stages);
        let calibration_cache = calibration_cache.zip(digest).map(|(calibration_cache, digest)| {
            NewCalibrationCache::new(input_id, digest, &calibration_cache)
        });
        let completion = completion(&destination, &files, report, name)?;
        Ok(Completion {
            cache_key: Some(key),
            calibration_cache: calibration_cache.transpose()?,
            ..completion
        })
    };
    // The stages' spans belong under the task's, which names the job.
    let span = tracing::Span::current();
    let completion = tokio::task::spawn_blocking(move || span.in_scope(compute)).await?;
    if saves.check_undamaged().is_err() {
        // The next attempt starts from the first layer.
        service.node.blobs.delete(service.records.release_layers(&task.id).await?).await;
        return Err(EngineError::Cancelled.into());
    }
    completion.map(Some)
}

/// Refuses a job whose result would not fit. Returns the store for its finished layers.
async fn reserve_room(
    Attempt { service, task, .. }: &Attempt<'_>,
    plan: &Plan,
    key: &str,
) -> Result<BlobLayers> {
    let saved = match plan.calibrating() {
        Some(_) => service.records.saved_layers(&task.id).await?,
        None => Vec::new(),
    };
    // The result replaces the saved layers in the quota.
    let saved_bytes = saved.iter().map(|file| file.blob().bytes).sum();
    service.records.tenant.check_room(plan.file_bytes().saturating_sub(saved_bytes))?;
    let reserved_bytes = plan.file_bytes() + plan.scratch_bytes();
    service.check_disk(reserved_bytes)?;
    Ok(BlobLayers {
        service: service.clone(),
        task: (*task).clone(),
        digest: key.to_owned(),
        saved,
        reader: service.node.blobs.reader(),
        reserved_bytes,
    })
}

/// Puts the user's texts back into the options.
pub async fn stored_request(Attempt { service, task, .. }: &Attempt<'_>) -> Result<StoredRequest> {
    let mut request: StoredRequest = serde_json::from_str(&task.request)?;
    let options = &mut request.options;
    options.unstated = request.unstated.unwrap_or_default();
    if options.texts_mut().next().is_some() {
        let mut texts = service.records.texts(&task.id).await?;
        for (name, text) in options.texts_mut() {
            // The texts are gone only if another attempt has ended the job.
            *text = texts.remove(name).ok_or(EngineError::Cancelled)?;
        }
    }
    Ok(request)
}

/// Once it is recorded, the fetched checkpoint serves later attempts, and other jobs too.
async fn import(
    Attempt { service, task, tracker, .. }: &Attempt<'_>,
    listing: &Listing,
    share: f64,
) -> Result<NewCheckpoint> {
    let staging = Arc::new(Staging::new(service));
    let needed = listing.files.iter().filter(|file| !listing.ignored.contains(&file.path));
    tracker.begin(needed.map(|file| file.bytes).sum(), 0.0..share);
    let files = service.import(listing, &staging, &tracker.progress).await?;
    service.open_checkpoint(&files, None).await?;
    let input = NewCheckpoint { id: new_id(), name: Some(listing.source.clone()), files };
    if !service.records.attach_input(task, &input).await? {
        return Err(EngineError::Cancelled.into());
    }
    staging.keep(&input.files);
    Ok(input)
}

fn completion(
    destination: &BlobDestination,
    files: &[WrittenFile],
    report: Report,
    name: Option<String>,
) -> Result<Completion> {
    let stored_report = destination.store_json(&report)?;
    let files = files.iter().map(|file| destination.stored(file)).collect::<Result<Vec<_>, _>>()?;
    let Report {
        summary, model_quality, output_quality, embedding_quality, warnings, checks, ..
    } = report;
    let listed = files.iter().filter_map(StoredFile::info).collect();
    let outcome = JobOutcome {
        files: listed,
        summary: Some(summary),
        model_quality,
        output_quality,
        embedding_quality,
        warnings,
        checks,
    };
    Ok(Completion {
        outcome: Some(serde_json::to_string(&outcome)?),
        output: Some(NewCheckpoint { id: new_id(), name, files }),
        report: Some(stored_report),
        ..Completion::default()
    })
}

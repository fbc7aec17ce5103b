//! Runs one job: the engine reads blobs and writes blobs.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::runtime::Handle;

use super::ChosenDevice;
use super::attempt::Attempt;
use crate::engine::error::Error as EngineError;
use crate::engine::io::{Destination, FileSink};
use crate::engine::options::Options;
use crate::engine::report::Report;
use crate::engine::run::{Outcome, Work};
use crate::server::error::Result;
use crate::server::service::{FileInfo, JobOutcome, Origin, Staging, cache_key};
use crate::server::sources::Listing;
use crate::server::store::{BlobWriter, Completion, NewCheckpoint, StoredFile, new_id};

/// The part of a job's progress that fetching its source stands for.
const FETCH_SHARE: f64 = 0.5;

/// Returns `None` if a stored result has ended the job.
pub async fn run(
    attempt: &Attempt<'_>,
    devices: &Arc<Mutex<ChosenDevice>>,
) -> Result<Option<Completion>> {
    let Attempt { service, task, staging, gauge } = attempt;
    let options: Options = serde_json::from_str(&task.request)?;
    let listing: Option<Listing> = task.source.as_deref().map(serde_json::from_str).transpose()?;
    let (files, start) = match (&task.checkpoint_id, &listing) {
        (None, Some(listing)) => (import(attempt, listing).await?, FETCH_SHARE),
        (id, _) => (service.complete_files(id.as_deref().unwrap_or_default()).await?, 0.0),
    };
    let ignored = listing.map(|listing| listing.ignored).unwrap_or_default();
    let key = cache_key(&files, &ignored, &options);
    if task.handling().cache && service.records.complete_from_cache(task, &key).await? {
        return Ok(None);
    }
    let plan = service
        .plan_files(Origin::Store, service.input_files(&files), ignored, options)
        .await?
        .runnable()?;
    service.check_space(plan.file_bytes())?;
    gauge.begin(plan.tensors.iter().map(|planned| planned.tensor.stored_bytes).sum(), start..1.0);
    let (devices, progress, scratch) =
        (devices.clone(), gauge.progress.clone(), service.node.blobs.scratch());
    let (name, wanted) = (task.name.clone(), task.wanted_device);
    let destination = BlobDestination { staging: staging.clone(), blobs: Mutex::default() };
    let compute = move || {
        let work =
            Work { plan: &plan, destination: &destination, scratch: &scratch, progress: &progress };
        let mut devices = devices.lock().unwrap_or_else(PoisonError::into_inner);
        let device = devices.best_for(wanted);
        let device =
            device.ok_or_else(|| EngineError::Device(format!("this worker has no {wanted}")))?;
        let outcome = device.run(work)?;
        destination.into_completion(outcome, name, key)
    };
    tokio::task::spawn_blocking(compute).await?.map(Some)
}

/// Once it is recorded, the fetched checkpoint serves later attempts, and other jobs too.
async fn import(
    Attempt { service, task, gauge, .. }: &Attempt<'_>,
    listing: &Listing,
) -> Result<Vec<StoredFile>> {
    let staging = Arc::new(Staging::new(service));
    let needed = listing.files.iter().filter(|file| !listing.ignored.contains(&file.path));
    gauge.begin(needed.map(|file| file.bytes).sum(), 0.0..FETCH_SHARE);
    let files = service.import(listing, &staging, &gauge.progress).await?;
    service.open_checkpoint(&files, None).await?;
    let input = NewCheckpoint { id: new_id(), name: Some(listing.source.clone()), files };
    if !service.records.attach_input(task, &input).await? {
        return Err(EngineError::Cancelled.into());
    }
    staging.keep(&input.files);
    Ok(input.files)
}

struct BlobDestination {
    staging: Arc<Staging>,
    /// The blob of each output path.
    blobs: Mutex<HashMap<String, String>>,
}

impl BlobDestination {
    fn sink(&self) -> io::Result<(String, Box<BlobSink>)> {
        let runtime = self.staging.runtime().clone();
        let (blob, writer) = runtime.block_on(self.staging.create())?;
        Ok((blob, Box::new(BlobSink { writer, runtime })))
    }

    fn into_completion(
        self,
        Outcome { files, report }: Outcome,
        name: Option<String>,
        cache_key: String,
    ) -> Result<Completion> {
        let (report_blob, mut sink) = self.sink()?;
        sink.write(serde_json::to_vec(&report)?)?;
        sink.finish()?;
        let mut blobs = self.blobs.into_inner().unwrap_or_else(PoisonError::into_inner);
        let files: Vec<_> = (files.into_iter())
            .filter_map(|file| {
                Some(StoredFile::in_one_part(
                    file.path.clone(),
                    blobs.remove(&file.path)?,
                    file.bytes,
                    file.sha256,
                ))
            })
            .collect();
        let Report { summary, warnings, checks, .. } = report;
        let listed = files.iter().filter_map(FileInfo::of).collect();
        let outcome = JobOutcome { files: listed, summary: Some(summary), warnings, checks };
        Ok(Completion {
            error: None,
            outcome: Some(serde_json::to_string(&outcome)?),
            output: Some(NewCheckpoint { id: new_id(), name, files }),
            report_blob: Some(report_blob),
            cache_key: Some(cache_key),
        })
    }
}

impl Destination for BlobDestination {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>> {
        let (blob, sink) = self.sink()?;
        self.blobs.lock().unwrap_or_else(PoisonError::into_inner).insert(path.to_owned(), blob);
        Ok(sink)
    }
}

/// Lets the engine's threads write to the asynchronous store.
struct BlobSink {
    writer: BlobWriter,
    runtime: Handle,
}

impl FileSink for BlobSink {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.runtime.block_on(self.writer.write(bytes.into()))
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.runtime.block_on(self.writer.finish())
    }
}

//! Runs one job: the engine reads blobs and writes blobs.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::runtime::Handle;

use crate::engine::error::Error as EngineError;
use crate::engine::io::{Destination, FileSink};
use crate::engine::options::Options;
use crate::engine::report::Report;
use crate::engine::run::{Device, Outcome, Progress, Work};
use crate::server::error::Result;
use crate::server::service::{FileInfo, JobOutcome, Service, Staging};
use crate::server::sources::Listing;
use crate::server::store::{BlobWriter, Completion, NewCheckpoint, StoredFile, TaskRow, new_id};

pub async fn run(
    service: &Arc<Service>,
    device: &Arc<Mutex<Device>>,
    task: &TaskRow,
    staging: &Arc<Staging>,
    progress: &Arc<Progress>,
) -> Result<Completion> {
    let options: Options = serde_json::from_str(&task.request)?;
    let listing: Option<Listing> = task.source.as_deref().map(serde_json::from_str).transpose()?;
    let files = match (&task.checkpoint_id, &listing) {
        (None, Some(listing)) => import(service, task, listing, progress).await?,
        (id, _) => service.complete_files(id.as_deref().unwrap_or_default()).await?,
    };
    let ignored = listing.map(|listing| listing.ignored).unwrap_or_default();
    let plan =
        service.plan_files(service.input_files(&files), ignored, options).await?.runnable()?;
    service.check_space(plan.file_bytes())?;
    let (service, device, progress, name) =
        (service.clone(), device.clone(), progress.clone(), task.name.clone());
    let destination = BlobDestination { staging: staging.clone(), blobs: Mutex::default() };
    tokio::task::spawn_blocking(move || {
        let work = Work {
            plan: &plan,
            destination: &destination,
            scratch: service.blobs.scratch(),
            progress: &progress,
        };
        let outcome = device.lock().unwrap_or_else(PoisonError::into_inner).run(work)?;
        destination.into_completion(outcome, name)
    })
    .await?
}

/// Once it is recorded, the fetched checkpoint serves later attempts, and other jobs too.
async fn import(
    service: &Arc<Service>,
    task: &TaskRow,
    listing: &Listing,
    progress: &Arc<Progress>,
) -> Result<Vec<StoredFile>> {
    let staging = Arc::new(Staging::new(service));
    let files = service.import(listing, &staging, progress).await?;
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
    fn sink(&self) -> (String, Box<BlobSink>) {
        let (blob, writer) = self.staging.create();
        (blob, Box::new(BlobSink { writer, runtime: self.staging.runtime().clone() }))
    }

    fn into_completion(
        self,
        Outcome { files, report }: Outcome,
        name: Option<String>,
    ) -> Result<Completion> {
        let (report_blob, mut sink) = self.sink();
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
        })
    }
}

impl Destination for BlobDestination {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>> {
        let (blob, sink) = self.sink();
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

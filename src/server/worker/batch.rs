//! Keeps what the jobs of a batch share in blobs, which go when the batch ends.

use std::io;
use std::sync::Arc;

use crate::engine::base::error::Result as EngineResult;
use crate::engine::io::{Fill, LayerStore, Source};
use crate::engine::job::is_sampled_text;
use crate::server::error::Result;
use crate::server::service::{BlobSink, Service, Staging};
use crate::server::store::{SavedLayer, StoredFile};

pub struct BatchFiles {
    pub service: Arc<Service>,
    pub batch_id: String,
    pub job_id: String,
    /// This is the [`crate::engine::job::cache_keys::batch_cache_key`].
    pub digest: String,
    /// Each of the batch's results is assumed to need at most this much.
    pub result_bytes: u64,
}

/// Starts the jobs that waited for this one to fetch their input or to sample their text.
pub async fn start_waiting_jobs(service: &Service, job_id: &str) -> Result<()> {
    let waiting = service.records.start_waiting_jobs(job_id).await?;
    waiting.iter().for_each(|id| service.node.dispatch(id));
    Ok(())
}

impl BatchFiles {
    /// The digest in the name lets workers of different kinds keep their files side by side.
    fn full_name(&self, name: &str) -> String {
        format!("{name}-{}", self.digest)
    }

    async fn record(&self, file: &SavedLayer, staging: &Staging) -> Result<()> {
        if self.service.records.share_file(&self.batch_id, file, self.result_bytes).await? {
            staging.keep_all();
        }
        if is_sampled_text(&file.name) {
            start_waiting_jobs(&self.service, &self.job_id).await?;
        }
        Ok(())
    }
}

impl LayerStore for BatchFiles {
    fn open(&self, name: &str) -> EngineResult<Option<Arc<dyn Source>>> {
        self.service.reader.runtime.block_on(async {
            let all = self.service.records.saved_layers(&self.batch_id).await;
            let all = all.map_err(io::Error::other)?;
            let found = all.iter().find(|file| file.name == self.full_name(name));
            let file = found.map(|file| StoredFile::of_blob(name, file.blob()));
            // The job's own reader would fail the job on damage, but a damaged shared file costs only time.
            Ok(self.service.node.blobs.reader().sources(file.as_slice()).pop())
        })
    }

    fn put(&self, name: &str, bytes: u64, fill: Fill) -> EngineResult<()> {
        self.service.check_disk(bytes).map_err(io::Error::other)?;
        let staging = Staging::new(&self.service);
        let mut sink = BlobSink::new(&staging, Some(bytes))?;
        fill(&mut sink)?;
        let file = SavedLayer::new(self.full_name(name), self.digest.clone(), sink.finish()?);
        Ok(staging.runtime.block_on(self.record(&file, &staging)).map_err(io::Error::other)?)
    }
}

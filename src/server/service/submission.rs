//! Takes a job in: plans it, and queues it if nothing stands in its way.

use std::sync::Arc;

use super::adapters::{StoredRequest, attached};
use super::request::{Input, take_texts};
use super::{JobRequest, Service, cache_key, header_work};
use crate::engine::checkpoint::{Checkpoint, InputFile};
use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::server::admission::Work;
use crate::server::error::{Refusal, Result};
use crate::server::sources::Listing;
use crate::server::store::{
    DeviceClass, Handling, Idempotency, Kind, NewCheckpoint, NewTask, StoredFile, new_id,
};

/// A job's input, ready to have its headers read.
pub struct Located {
    /// `None` for an archive at a source, which has to be fetched before it can be read.
    pub files: Option<Vec<InputFile>>,
    /// An input is one of these two.
    pub stored: Option<Vec<StoredFile>>,
    pub listing: Option<Listing>,
}

impl Service {
    pub(super) async fn locate(&self, input: &Input) -> Result<Located> {
        let stored = |files: Vec<_>| Located {
            files: Some(self.input_files(&files)),
            stored: Some(files),
            listing: None,
        };
        match input {
            Input::Stored(id) => Ok(stored(self.complete_files(id).await?)),
            Input::Sent(files) => Ok(stored(files.clone())),
            Input::Source(source) => {
                let mut listing = self.node.sources.list(source).await?;
                let needed = self.needed_from(&listing).await?;
                listing.ignored = needed.ignored;
                let files = (!needed.is_archive).then_some(needed.files);
                Ok(Located { files, stored: None, listing: Some(listing) })
            }
        }
    }

    /// `ignored` are the files of a source that are not among `files`.
    pub async fn plan_files(
        &self,
        work: Work,
        files: Vec<InputFile>,
        ignored: Vec<String>,
        options: Options,
    ) -> Result<Plan> {
        self.compute(work, move || {
            let mut checkpoint = Checkpoint::open_at(files, options.state_key.as_deref())?;
            checkpoint.ignored_files.extend(ignored);
            Plan::new(checkpoint, &options)
        })
        .await
    }

    fn check_handling(&self, Handling { device, webhook_url, .. }: &Handling) -> Result<()> {
        let lacks = |devices: &Vec<_>| *device != DeviceClass::Auto && !devices.contains(device);
        if self.node.only_devices.get().is_some_and(lacks) {
            let message =
                format!("this server has no worker for `device={device}`; GET /workers says why");
            return Err(Refusal::NoSuchDevice.because(message));
        }
        webhook_url.iter().try_for_each(|url| self.node.webhook_hosts.check(url).map(drop))
    }

    /// Refuses a job whose plan has a blocker, and settles the defaults that depend on the model.
    /// Returns its source's listing, and its cache key if no worker has to be known for that.
    async fn vet(
        self: &Arc<Self>,
        request: &mut JobRequest<'_>,
    ) -> Result<(Option<Listing>, Option<String>)> {
        self.check_handling(&request.handling)?;
        let Located { files, stored, listing } = self.locate_base(request).await?;
        let adapter = attached(self.adapter_files(request).await?);
        let stored = stored.map(|stored| [stored, adapter.clone()].concat());
        let files = files.map(|files| [files, self.input_files(&adapter)].concat());
        let key =
            stored.filter(|_| request.handling.cache && !request.options.needs_calibration_text());
        let key = key.map(|stored| cache_key(&stored, &[], &request.options, None));
        let is_done = match &key {
            Some(key) => self.records.has_result(key).await?,
            None => false,
        };
        if let Some(files) = files.filter(|_| !is_done) {
            let work = header_work(listing.as_ref());
            let plan = self.plan_files(work, files, Vec::new(), request.options.clone()).await?;
            let sent =
                request.adapter.iter().chain([&request.input]).map(Input::sent_bytes).sum::<u64>();
            let plan = plan.runnable()?;
            self.records.tenant.check_room(sent + plan.file_bytes())?;
            self.check_disk(plan.file_bytes() + plan.scratch_bytes())?;
            request.options.calibration = plan.calibrating().map(|planned| planned.source.clone());
        }
        Ok((listing, key))
    }

    /// Returns the job's id.
    pub async fn submit_job(
        self: &Arc<Self>,
        mut request: JobRequest<'_>,
        idempotency_key: Option<String>,
    ) -> Result<String> {
        let idempotency = idempotency_key.map(|key| Idempotency { key, digest: request.digest() });
        if let Some(repeated) = &idempotency
            && let Some(id) = self.records.earlier_task(repeated).await?
        {
            return Ok(id);
        }
        let (listing, cache_key) = self.vet(&mut request).await?;
        let JobRequest { name, input, adapter, mut options, handling, upload } = request;
        let texts = take_texts(&mut options);
        let mut uploads = Vec::new();
        let mut id_of = |input| match input {
            Input::Stored(id) => Some(id),
            Input::Source(_) => None,
            Input::Sent(files) => {
                let id = new_id();
                uploads.push(NewCheckpoint { id: id.clone(), name: name.clone(), files });
                Some(id)
            }
        };
        let (checkpoint_id, adapter_id) = (id_of(input), adapter.and_then(id_of));
        let reads = checkpoint_id.iter().chain(&adapter_id).cloned().collect();
        let staging = upload.staging.clone();
        let task = NewTask {
            id: new_id(),
            kind: Kind::Job,
            name,
            request: serde_json::to_string(&StoredRequest { options, adapter_id })?,
            texts,
            handling,
            idempotency,
            source: listing.as_ref().map(serde_json::to_string).transpose()?,
            reads,
            checkpoint_id,
            uploads,
            cache_key,
            awaits: [].into(),
        };
        self.commit(|service| async move {
            let id = service.records.insert_task(&task).await?;
            if id == task.id {
                task.uploads.iter().for_each(|upload| staging.keep(&upload.files));
            }
            tracing::info!(job.id = id, "job accepted");
            service.node.dispatch(&id);
            Ok(id)
        })
        .await
    }
}

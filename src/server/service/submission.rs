//! Takes a job in: plans it, and queues it if nothing stands in its way.

use std::sync::Arc;

use super::inputs::LocatedModel;
use super::lengths::needs_complete;
use super::request::{InputSpec, Inputs, JobSettings, StoredRequest};
use super::{JobRequest, Service, Staging, header_work, naming};
use crate::engine::checkpoint::InputFile;
use crate::engine::options::Options;
use crate::engine::plan::{Hardware, Plan};
use crate::server::admission::WorkKind;
use crate::server::error::{Refusal, Result};
use crate::server::store::{
    DeviceClass, Handling, Idempotency, Kind, NewCheckpoint, NewPublication, NewTask, StoredFile,
    new_id,
};
use crate::transfer::digests::{result_key, take_texts};
use crate::transfer::publish::{Address, Publishing};

/// This holds a request's model, adapter and samples together, with the ids that they have or will get.
pub struct ResolvedInputs {
    pub located: LocatedModel,
    /// This is the model's own name, for a job that is given none.
    name: Option<String>,
    checkpoint_id: Option<String>,
    adapter_id: Option<String>,
    samples_id: Option<String>,
    uploads: Vec<NewCheckpoint>,
}

impl Service {
    /// `ignored` are the files of a source that are not among `files`. The `options` are left as
    /// [`Publishing::plan`] has settled them.
    pub async fn plan_files(
        &self,
        work: WorkKind,
        (files, ignored): (Vec<InputFile>, Vec<String>),
        options: &mut Options,
        publishing: &Publishing,
        hardware: Hardware,
    ) -> Result<Plan> {
        let (mut settled, publishing) = (options.clone(), publishing.clone());
        let planning = self.compute(work, move || {
            publishing.plan(files, ignored, &mut settled, hardware).map(|plan| (plan, settled))
        });
        let plan;
        (plan, *options) = planning.await?;
        Ok(plan)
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

    /// Refuses a destination that the tenant may not use.
    pub(super) fn check_destinations(
        &self,
        publishing: &Publishing,
    ) -> Result<Vec<NewPublication>> {
        let check = |address: &Address| {
            let publisher = self.node.destinations.publisher(&self.records.tenant.name, address)?;
            Ok(NewPublication { destination: address.to_string(), place: publisher.key(address) })
        };
        publishing.addresses()?.iter().map(check).collect()
    }

    /// Finds the inputs. An adapter that is at a source is fetched.
    pub(super) async fn resolve(
        self: &Arc<Self>,
        inputs: &mut Inputs<'_>,
    ) -> Result<ResolvedInputs> {
        let mut located = self.locate_base(inputs).await?;
        let name = match &inputs.input {
            InputSpec::Stored(id) => self.records.checkpoint(id).await?.name,
            InputSpec::Source(source) => Some(source.clone()),
            InputSpec::Sent(_) => None,
        };
        let name = match (name, located.files.clone()) {
            (None, Some(files)) => {
                let archive = inputs.upload.archive.clone();
                let name = move || Result::<_>::Ok(naming::of_files(&files, archive.as_deref()));
                self.compute(WorkKind::StoredHeaders, name).await?
            }
            (name, _) => name.map(|name| naming::of_label(&name)),
        };
        self.attach(inputs, &mut located).await?;
        let mut uploads = Vec::new();
        let mut id_of = |input: &InputSpec| match input {
            InputSpec::Stored(id) => Some(id.clone()),
            InputSpec::Source(_) => None,
            InputSpec::Sent(files) => {
                let id = new_id();
                uploads.push(NewCheckpoint { id: id.clone(), name: None, files: files.clone() });
                Some(id)
            }
        };
        let checkpoint_id = id_of(&inputs.input);
        let adapter_id = inputs.adapter.as_ref().and_then(&mut id_of);
        let samples_id = inputs.samples.as_ref().and_then(&mut id_of);
        Ok(ResolvedInputs { located, name, checkpoint_id, adapter_id, samples_id, uploads })
    }

    pub(super) fn check_settings(&self, settings: &JobSettings) -> Result<()> {
        self.check_handling(&settings.handling)?;
        self.check_destinations(&settings.publishing).map(drop)
    }

    /// Refuses a job whose plan has a blocker, and settles the defaults that depend on the model.
    /// Returns its cache key if no worker has to be known for that.
    pub(super) async fn validate_plan(
        &self,
        resolved: &ResolvedInputs,
        settings: &mut JobSettings,
    ) -> Result<Option<String>> {
        let LocatedModel { files, stored, listing, lengths, storage_paths, unused_graph } =
            &resolved.located;
        let JobSettings { options, handling, publishing, .. } = settings;
        publishing.check_inputs(storage_paths)?;
        unused_graph.check(options)?;
        let cached = stored.as_ref().filter(|_| handling.cache);
        let key_of = |options: &Options| {
            cached.map(|stored| result_key(StoredFile::digests(stored), &[], options, None))
        };
        let mut key = key_of(options);
        let needs_plan = match &key {
            Some(_) if options.needs_calibration_text() => true,
            Some(key) => publishing.affects_plan()? || !self.records.has_result(key).await?,
            None => true,
        };
        if let Some(files) = files.clone().filter(|_| needs_plan) {
            let missing = |file: &InputFile| file.source.size() - file.source.readable();
            let to_come = lengths.as_ref().map_or(0, |_| files.iter().map(missing).sum());
            let work = header_work(listing.as_ref());
            let inputs = (files, Vec::new());
            let plan = self.plan_files(work, inputs, options, publishing, Hardware::default());
            let plan = plan.await?.runnable()?;
            if lengths.is_some() && (!options.can_start_early() || plan.graph.is_some()) {
                return Err(needs_complete("a job that runs the model or fits a size"));
            }
            key = key_of(options).filter(|_| !plan.depends_on_device());
            publishing.check_plan(&plan)?;
            let sent =
                resolved.uploads.iter().flat_map(|upload| &upload.files).map(StoredFile::bytes);
            self.records.tenant.check_room(sent.sum::<u64>() + to_come + plan.file_bytes())?;
            self.check_disk(plan.file_bytes() + plan.scratch_bytes())?;
            options.calibration = plan.calibrating().map(|planned| planned.source.clone());
        }
        Ok(key)
    }

    /// Returns the job's id.
    pub async fn submit_job(
        self: &Arc<Self>,
        JobRequest { mut inputs, mut settings }: JobRequest<'_>,
        idempotency_key: Option<String>,
    ) -> Result<String> {
        let idempotency =
            idempotency_key.map(|key| Idempotency { key, digest: inputs.digest(&settings) });
        if let Some(id) = self.records.earlier_task(idempotency.as_ref()).await? {
            return Ok(id);
        }
        self.check_settings(&settings)?;
        let mut resolved = self.resolve(&mut inputs).await?;
        let cache_key = self.validate_plan(&resolved, &mut settings).await?;
        settings.name = resolved.named(settings.name);
        let task = NewTask { idempotency, cache_key, ..resolved.task(self, settings)? };
        self.queue(vec![task], inputs.upload.staging.clone()).await
    }

    /// Returns the last task's id, or that of the task which its idempotency key has made meanwhile.
    pub(super) async fn queue(
        self: &Arc<Self>,
        tasks: Vec<NewTask>,
        staging: Arc<Staging>,
    ) -> Result<String> {
        self.commit(|service| async move {
            let id = service.records.insert_tasks(&tasks).await?;
            for task in tasks.iter().filter(|_| tasks.iter().any(|task| task.id == id)) {
                task.uploads.iter().for_each(|upload| staging.keep(&upload.files));
                tracing::info!(job.id = task.id, "{} accepted", task.kind);
                service.node.dispatch(&task.id);
            }
            Ok(id)
        })
        .await
    }
}

impl ResolvedInputs {
    /// Gives the uploads the request's name, or else the model's, and returns that.
    pub fn named(&mut self, given: Option<String>) -> Option<String> {
        let name = given.or(self.name.take());
        self.uploads.iter_mut().for_each(|upload| upload.name.clone_from(&name));
        name
    }

    /// The first task that is made brings the uploads.
    pub fn task(
        &mut self,
        service: &Service,
        JobSettings { name, mut options, handling, publishing }: JobSettings,
    ) -> Result<NewTask> {
        let texts = take_texts(&mut options);
        let destinations = service.check_destinations(&publishing)?;
        let Self { checkpoint_id, adapter_id, samples_id, .. } = &*self;
        let reads =
            [checkpoint_id, adapter_id, samples_id].into_iter().flatten().cloned().collect();
        let request = StoredRequest {
            unstated: self.located.files.is_none().then_some(options.unstated),
            options,
            adapter_id: adapter_id.clone(),
            samples_id: samples_id.clone(),
            lengths: self.located.lengths.clone(),
            publishing,
        };
        Ok(NewTask {
            texts,
            handling,
            source: self.located.listing.as_ref().map(serde_json::to_string).transpose()?,
            reads,
            checkpoint_id: self.checkpoint_id.clone(),
            uploads: std::mem::take(&mut self.uploads),
            destinations,
            ..NewTask::new(Kind::Job, name, serde_json::to_string(&request)?)
        })
    }
}

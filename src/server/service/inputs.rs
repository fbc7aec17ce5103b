//! Finds a request's model, adapter and samples. However an adapter arrives, it is stored as a checkpoint of its
//! own, which the job holds.

use std::sync::Arc;

use super::lengths::{Lengths, check_lengths, check_starts, needs_complete, stand_in};
use super::request::{InputSpec, Inputs};
use super::samples::{has_only_samples, with_samples};
use super::{Service, attached, header_work};
use crate::engine::base::error::{Error as EngineError, Fault, invalid};
use crate::engine::checkpoint::{InputFile, SAMPLES, base_of_lone_adapter};
use crate::server::error::{Error, Refusal, Result};
use crate::server::store::{StoredFile, ToRead};
use crate::transfer::sources::{Listing, UnusedGraph};
use crate::transfer::storage_path::StoragePath;

pub struct LocatedModel {
    /// This is `None` for an archive at a source, which has to be fetched before it can be read.
    pub files: Option<Vec<InputFile>>,
    /// The model is `stored`, at the source of a `listing`, or still on its way to these `lengths`.
    pub stored: Option<Vec<StoredFile>>,
    pub listing: Option<Listing>,
    pub lengths: Option<Lengths>,
    /// The files are in these places, or were fetched from them.
    pub storage_paths: Vec<StoragePath>,
    pub unused_graph: UnusedGraph,
}

impl Service {
    async fn locate(&self, input: &InputSpec) -> Result<LocatedModel> {
        let stored = |files: Vec<_>, storage_paths| LocatedModel {
            files: Some(self.input_files(&files)),
            stored: Some(files),
            listing: None,
            lengths: None,
            storage_paths,
            unused_graph: UnusedGraph::default(),
        };
        match input {
            InputSpec::Stored(id) => {
                let files = self.complete_files(id).await?;
                if has_only_samples(&files) {
                    let problem = format!("`{id}` holds only samples, so it goes in `samples_id`");
                    return Err(invalid("checkpoint_id", problem).into());
                }
                Ok(stored(files, self.origin_of(id).await?))
            }
            InputSpec::Sent(files) => Ok(stored(files.clone(), Vec::new())),
            InputSpec::Source(source) => {
                let mut listing = self.list_model(source).await?;
                let needed = self.needed_from(&listing).await?;
                listing.ignored.extend(needed.ignored);
                let storage_paths = listing.storage_paths(&needed.files);
                let unused_graph = UnusedGraph::of(source, &listing, &needed.files);
                let files = needed.archive.is_none().then_some(needed.files);
                Ok(LocatedModel {
                    files,
                    stored: None,
                    listing: Some(listing),
                    lengths: None,
                    storage_paths,
                    unused_graph,
                })
            }
        }
    }

    /// Finds the model of a job that gives `lengths`, if its checkpoint is still open.
    async fn locate_open(&self, inputs: &Inputs<'_>) -> Result<Option<LocatedModel>> {
        let Some(lengths) = &inputs.lengths else { return Ok(None) };
        let InputSpec::Stored(id) = &inputs.input else {
            return Err(invalid("lengths", "applies to a job with a `checkpoint_id`").into());
        };
        let checkpoint = self.records.checkpoint(id).await?;
        let mut stored = self.records.files(&checkpoint, ToRead::All).await?;
        if !checkpoint.is_open() {
            return check_lengths(&stored, lengths).map(|()| None);
        }
        if inputs.adapter.is_some() || inputs.samples.is_some() {
            return Err(needs_complete("a job with an adapter or samples"));
        }
        self.check_upload_size(lengths.values().copied().fold(0, u64::saturating_add))?;
        stored.iter_mut().for_each(StoredFile::cut_at_gap);
        check_starts(&stored, lengths)?;
        let mut files = self.input_files(&stored);
        for file in &mut files {
            file.source = stand_in(file.path.clone(), file.source.clone(), lengths[&file.path]);
        }
        Ok(Some(LocatedModel {
            files: Some(files),
            stored: None,
            listing: None,
            lengths: Some(lengths.clone()),
            storage_paths: self.origin_of(id).await?,
            unused_graph: UnusedGraph::default(),
        }))
    }

    async fn list_model(&self, source: &str) -> Result<Listing> {
        let mut listing = self.sources().list(source).await?;
        if let Some(graph) = self.sources().lone_graph(&listing)? {
            let paths =
                self.compute(header_work(Some(&listing)), move || graph.data_paths()).await?;
            self.sources().add_data(&mut listing, paths).await?;
        }
        Ok(listing)
    }

    /// A checkpoint that was fetched is named for its source.
    async fn origin_of(&self, checkpoint_id: &str) -> Result<Vec<StoragePath>> {
        let name = self.records.checkpoint(checkpoint_id).await?.name;
        Ok(Vec::from_iter(name.as_deref().and_then(StoragePath::of)))
    }

    /// Finds the request's model. If that is an adapter by itself, it becomes the request's adapter, and
    /// the base that it names becomes the model.
    pub(super) async fn locate_base(&self, inputs: &mut Inputs<'_>) -> Result<LocatedModel> {
        if let Some(located) = self.locate_open(inputs).await? {
            return Ok(located);
        }
        let located = self.locate(&inputs.input).await?;
        let Some(files) = located.files.clone().filter(|_| inputs.adapter.is_none()) else {
            return Ok(located);
        };
        let work = header_work(located.listing.as_ref());
        let Some(base) = self.compute(work, move || base_of_lone_adapter(&files)).await? else {
            return Ok(located);
        };
        inputs.adapter = Some(std::mem::replace(&mut inputs.input, InputSpec::Source(base)));
        self.locate(&inputs.input).await.map_err(|error: Error| {
            let message = format!(
                "this is an adapter, and the base model that it names cannot be had: {error}. Send the \
                 base as the input and this as `adapter`, and quantd merges the two"
            );
            let is_users = match error {
                Error::Refused { refusal: Refusal::Overloaded | Refusal::NotReady, .. } => false,
                Error::Refused { .. } | Error::Engine(EngineError::Input { .. }) => true,
                _ => false,
            };
            if is_users { Fault::AdapterOnly.because(message).into() } else { error }
        })
    }

    /// Adds the request's adapter and samples to its model.
    pub(super) async fn attach(
        self: &Arc<Self>,
        inputs: &mut Inputs<'_>,
        located: &mut LocatedModel,
    ) -> Result<()> {
        self.attach_adapter(inputs, located).await?;
        let samples = match &inputs.samples {
            Some(InputSpec::Stored(id)) => self.stored_samples(id).await?,
            Some(InputSpec::Sent(sent)) => sent[0].clone(),
            _ => return Ok(()),
        };
        if let Some(files) = &mut located.files {
            files.retain(|file| file.path != SAMPLES);
            files.extend(self.input_files(std::slice::from_ref(&samples)));
        }
        located.stored = located.stored.take().map(|files| with_samples(files, Some(samples)));
        Ok(())
    }

    /// Adds the request's adapter to its model. One that is at a source is fetched. It is small, so the
    /// request waits for that.
    async fn attach_adapter(
        self: &Arc<Self>,
        inputs: &mut Inputs<'_>,
        LocatedModel { files, stored, storage_paths, .. }: &mut LocatedModel,
    ) -> Result<()> {
        let adapter = attached(match &inputs.adapter {
            None => return Ok(()),
            Some(InputSpec::Stored(id)) => {
                storage_paths.extend(self.origin_of(id).await?);
                self.complete_files(id).await?
            }
            Some(InputSpec::Sent(sent)) => sent.clone(),
            Some(InputSpec::Source(source)) => {
                let listing = self.sources().list(source).await?;
                storage_paths
                    .extend(listing.storage_paths(&self.needed_from(&listing).await?.files));
                let sent = self.import(&listing, &inputs.upload.staging, &Arc::default()).await?;
                inputs.adapter = Some(InputSpec::Sent(sent.clone()));
                sent
            }
        });
        files.iter_mut().for_each(|files| files.extend(self.input_files(&adapter)));
        stored.iter_mut().for_each(|stored| stored.extend_from_slice(&adapter));
        Ok(())
    }
}

//! Takes a job in: reads its request, plans it, and queues it if nothing stands in its way.

use std::sync::Arc;

use serde_json::Value;

use super::{Service, Upload};
use crate::engine::checkpoint::{Checkpoint, InputFile};
use crate::engine::error::Result as EngineResult;
use crate::engine::options::{Fields, FromField, Options, invalid};
use crate::engine::plan::Plan;
use crate::server::error::{Refusal, Result};
use crate::server::sources::Listing;
use crate::server::store::{Kind, NewCheckpoint, NewTask, new_id};

const MAX_NAME_CHARACTERS: usize = 256;

/// A label of the user's choosing.
pub struct Name(pub String);

impl FromField for Name {
    fn from_field(key: &str, value: Value) -> EngineResult<Self> {
        let name = String::from_field(key, value)?;
        if name.chars().count() > MAX_NAME_CHARACTERS {
            return Err(invalid(key, format!("is longer than {MAX_NAME_CHARACTERS} characters")));
        }
        Ok(Self(name))
    }
}

pub enum Input<'a> {
    Stored(String),
    Sent(&'a Upload),
    Source(String),
}

pub struct JobRequest<'a> {
    pub name: Option<String>,
    pub input: Input<'a>,
    pub options: Options,
}

impl<'a> JobRequest<'a> {
    pub fn new(mut fields: Fields, upload: &'a Upload) -> Result<Self> {
        let name = fields.take::<Name>("name")?.map(|name| name.0);
        let stored = fields
            .take::<String>("checkpoint_id")?
            .map(|id| Input::Stored(id.trim().to_lowercase()));
        let source =
            fields.take::<String>("source")?.map(|source| Input::Source(source.trim().to_owned()));
        let options = Options::from_fields(fields)?;
        let mut inputs =
            [stored, source, (!upload.files.is_empty()).then_some(Input::Sent(upload))]
                .into_iter()
                .flatten();
        match (inputs.next(), inputs.next()) {
            (Some(input), None) => Ok(Self { name, input, options }),
            (Some(_), Some(_)) => Err(invalid("file", "it, `checkpoint_id` and `source` cannot be combined").into()),
            (None, _) => Err(Refusal::MissingInput.because("send a `file`, as in curl -F file=@model.safetensors, or name a `checkpoint_id` or a `source`")),
        }
    }

    /// Finds a mistake in the fields that have arrived, before a long upload is waited for.
    pub fn check_so_far(mut fields: Fields) -> Result<()> {
        for key in ["name", "checkpoint_id", "source", "lengths"] {
            fields.take::<String>(key)?;
        }
        Ok(Options::read(fields).map(drop)?)
    }
}

/// A job's input, ready to have its headers read.
pub struct Located {
    /// `None` for an archive at a source, which has to be fetched before it can be read.
    pub files: Option<Vec<InputFile>>,
    pub listing: Option<Listing>,
}

impl Service {
    pub(super) async fn locate(&self, input: &Input<'_>) -> Result<Located> {
        let stored = |files: &[_]| Located { files: Some(self.input_files(files)), listing: None };
        match input {
            Input::Stored(id) => Ok(stored(&self.complete_files(id).await?)),
            Input::Sent(upload) => Ok(stored(&upload.files)),
            Input::Source(source) => {
                let mut listing = self.sources.list(source).await?;
                let needed = self.needed_from(&listing).await?;
                listing.ignored = needed.ignored;
                Ok(Located {
                    files: (!needed.is_archive).then_some(needed.files),
                    listing: Some(listing),
                })
            }
        }
    }

    /// `ignored` are the files of a source that are not among `files`.
    pub async fn plan_files(
        &self,
        files: Vec<InputFile>,
        ignored: Vec<String>,
        options: Options,
    ) -> Result<Plan> {
        self.read_headers(move || {
            let mut checkpoint = Checkpoint::open_at(files, options.state_key.as_deref())?;
            checkpoint.ignored_files.extend(ignored);
            Plan::new(checkpoint, &options)
        })
        .await
    }

    /// Queues a job, unless its plan has a blocker. Returns its id.
    pub async fn submit_job(
        self: &Arc<Self>,
        JobRequest { name, input, options }: JobRequest<'_>,
    ) -> Result<String> {
        let (Located { files, listing }, request) =
            (self.locate(&input).await?, serde_json::to_string(&options)?);
        if let Some(files) = files {
            self.check_space(
                self.plan_files(files, Vec::new(), options).await?.runnable()?.file_bytes(),
            )?;
        }
        let (checkpoint_id, upload, staging) = match input {
            Input::Stored(id) => (Some(id), None, None),
            Input::Source(_) => (None, None, None),
            Input::Sent(sent) => {
                let upload =
                    NewCheckpoint { id: new_id(), name: name.clone(), files: sent.files.clone() };
                (Some(upload.id.clone()), Some(upload), Some(sent.staging.clone()))
            }
        };
        let (source, reads) = (
            listing.as_ref().map(serde_json::to_string).transpose()?,
            checkpoint_id.iter().cloned().collect(),
        );
        let task = NewTask {
            id: new_id(),
            kind: Kind::Job,
            name,
            request,
            source,
            checkpoint_id,
            upload,
            reads,
            awaits: [].into(),
        };
        self.commit(|service| async move {
            service.records.insert_task(&task).await?;
            if let Some((staging, upload)) = staging.zip(task.upload) {
                staging.keep(&upload.files);
            }
            tracing::info!(job.id = task.id, "job accepted");
            Ok(task.id)
        })
        .await
    }
}

//! A request for a job, and the digests by which a repeat of it is known.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::samples::{is_samples, take_samples_id};
use super::upload::detached;
use super::{Lengths, Upload};
use crate::engine::base::error::{Result as EngineResult, invalid};
use crate::engine::options::{Fields, FromField, Options, Unstated};
use crate::server::error::{Refusal, Result};
use crate::server::store::{Handling, StoredFile};
use crate::transfer::digests::sha256;
use crate::transfer::publish::Publishing;
use crate::transfer::sources::hub_source;

pub(super) const MAX_NAME_CHARACTERS: usize = 256;
const INPUT_KEYS: [&str; 3] = ["file", "checkpoint_id", "source"];
const ADAPTER_KEYS: [&str; 3] = ["adapter", "adapter_id", "adapter_source"];
const SAMPLES_KEYS: [&str; 2] = ["samples", "samples_id"];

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

/// Turns an id or a page's address on the Hub into an `hf://` source.
fn spelled_out(source: &str) -> String {
    hub_source(source.trim()).unwrap_or_else(|| source.trim().to_owned())
}

pub enum InputSpec {
    Stored(String),
    Sent(Vec<StoredFile>),
    Source(String),
}

impl InputSpec {
    /// `keys` are the fields for files, for a stored checkpoint and for a source.
    fn read(
        fields: &mut Fields,
        keys: [&'static str; 3],
        sent: Vec<StoredFile>,
    ) -> Result<Option<Self>> {
        let [files, id, source] = keys;
        let given = [
            fields.take::<String>(id)?.map(|id| Self::Stored(id.trim().to_lowercase())),
            fields.take::<String>(source)?.map(|given| Self::Source(spelled_out(&given))),
            (!sent.is_empty()).then_some(Self::Sent(sent)),
        ];
        let mut given = given.into_iter().flatten();
        match (given.next(), given.next()) {
            (input, None) => Ok(input),
            _ => {
                Err(invalid(files, format!("it, `{id}` and `{source}` cannot be combined")).into())
            }
        }
    }

    fn identity(&self) -> Value {
        match self {
            Self::Stored(id) | Self::Source(id) => json!(id),
            Self::Sent(files) => StoredFile::digests(files),
        }
    }
}

/// A job, or all the jobs of a batch, start from these.
pub struct Inputs<'a> {
    pub input: InputSpec,
    pub adapter: Option<InputSpec>,
    pub samples: Option<InputSpec>,
    /// With these, a job may name a checkpoint that is still open.
    pub lengths: Option<Lengths>,
    pub upload: &'a Upload,
}

pub struct JobSettings {
    pub name: Option<String>,
    pub options: Options,
    pub handling: Handling,
    pub publishing: Publishing,
}

pub struct JobRequest<'a> {
    pub inputs: Inputs<'a>,
    pub settings: JobSettings,
}

/// A job's row keeps this much of its request.
#[derive(Serialize, Deserialize)]
pub struct StoredRequest {
    #[serde(flatten)]
    pub options: Options,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples_id: Option<String>,
    /// A job has these if its checkpoint was still open when it was accepted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lengths: Option<Lengths>,
    /// A job that was accepted without a plan has yet to settle the defaults that depend on its model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unstated: Option<Unstated>,
    #[serde(flatten)]
    pub publishing: Publishing,
}

impl<'a> Inputs<'a> {
    /// Has `read_rest` take the other fields, so that a mistake in those is named before a missing input.
    pub(super) fn with<T>(
        mut fields: Fields,
        upload: &'a Upload,
        read_rest: impl FnOnce(Fields) -> Result<T>,
    ) -> Result<(Self, T)> {
        let (samples, files): (Vec<_>, _) = upload.files.iter().cloned().partition(is_samples);
        let samples = match (take_samples_id(&mut fields)?, samples.is_empty()) {
            (id, true) => id.map(InputSpec::Stored),
            (None, false) => Some(InputSpec::Sent(samples)),
            _ => return Err(invalid("samples", "it and `samples_id` cannot be combined").into()),
        };
        let [model, adapter] = detached(files);
        let input = InputSpec::read(&mut fields, INPUT_KEYS, model)?;
        let adapter = InputSpec::read(&mut fields, ADAPTER_KEYS, adapter)?;
        if fields.take::<String>(ADAPTER_KEYS[0])?.is_some() {
            let problem = "takes files, as in curl -F adapter=@adapter_model.safetensors; a name goes in `adapter_id` or `adapter_source`";
            return Err(invalid(ADAPTER_KEYS[0], problem).into());
        }
        let rest = read_rest(fields)?;
        let input = input.ok_or_else(|| {
            Refusal::MissingInput.because("send a `file`, as in curl -F file=@model.safetensors, or name a `checkpoint_id` or a `source`")
        })?;
        Ok((Self { input, adapter, samples, lengths: None, upload }, rest))
    }

    /// The digest depends neither on how the request was spelled nor on its multipart boundary.
    pub(super) fn digest(&self, settings: &JobSettings) -> String {
        let JobSettings { name, options, handling, publishing } = settings;
        let facts = [json!(name), self.input.identity(), json!(options), json!(handling)];
        let optional = [
            self.adapter.as_ref().map(InputSpec::identity),
            publishing.destination.as_ref().map(|_| json!(publishing)),
            self.samples.as_ref().map(|samples| json!({"samples": samples.identity()})),
            self.lengths.as_ref().map(|lengths| json!({"lengths": lengths})),
        ];
        let facts = Value::from_iter(facts.into_iter().chain(optional.into_iter().flatten()));
        sha256(facts.to_string())
    }
}

impl JobSettings {
    pub(super) fn new(mut fields: Fields) -> Result<Self> {
        fields.refuse(
            &[&INPUT_KEYS[1..], &ADAPTER_KEYS, &SAMPLES_KEYS, &["jobs"]].concat(),
            |_| {
                "belongs to a batch as a whole, and so goes at the top of a request to /batches"
                    .into()
            },
        )?;
        let name = fields.take::<Name>("name")?.map(|name| name.0);
        let (handling, publishing) = (read_handling(&mut fields)?, Publishing::read(&mut fields)?);
        Ok(Self { name, options: Options::from_fields(fields)?, handling, publishing })
    }
}

impl<'a> JobRequest<'a> {
    pub fn new(mut fields: Fields, upload: &'a Upload) -> Result<Self> {
        let lengths = fields.take("lengths")?;
        let (inputs, settings) = Inputs::with(fields, upload, JobSettings::new)?;
        settings.publishing.check_relevance()?;
        Ok(Self { inputs: Inputs { lengths, ..inputs }, settings })
    }

    /// Finds a mistake in the fields that have arrived, before a long upload is waited for.
    pub fn check_so_far(mut fields: Fields) -> Result<()> {
        for key in ["name", "checkpoint_id", "source", "lengths"].into_iter().chain(ADAPTER_KEYS) {
            fields.take::<String>(key)?;
        }
        take_samples_id(&mut fields)?;
        read_handling(&mut fields)?;
        Publishing::read(&mut fields)?;
        Ok(Options::read(fields).map(drop)?)
    }
}

fn read_handling(fields: &mut Fields) -> Result<Handling> {
    let usual = Handling::default();
    Ok(Handling {
        device: fields.take("device")?.unwrap_or(usual.device),
        priority: fields.take("priority")?.unwrap_or(usual.priority),
        cache: fields.take("cache")?.unwrap_or(usual.cache),
        webhook_url: fields.take::<String>("webhook_url")?.map(|url| url.trim().to_owned()),
    })
}

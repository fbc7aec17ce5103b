//! A job's wish to have its result published, and the files that this sends.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{FileInfo, Job, Service, StoredRequest, timestamp};
use crate::engine::base::Warning;
use crate::engine::base::error::{Result as EngineResult, invalid};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::{Checkpoint, is_projector};
use crate::engine::options::{Fields, Format, Options, Runtime};
use crate::engine::plan::{Hardware, Plan};
use crate::engine::report::Report;
use crate::server::admission::Work;
use crate::server::error::Result;
use crate::server::publish::{Address, Card, Origin, Package, PackagedFile, is_hub_id};
use crate::server::site::Site;
use crate::server::store::{Kind, PublicationRow, PublicationState, StoredFile};

const MAX_DESTINATIONS: usize = 8;
/// A larger file can be sent to the Hub, and fetched from it, only with Xet.
const MAX_HUB_FILE_BYTES: u64 = 50_000_000_000;
/// This leaves room for a header.
const HUB_SHARD_BYTES: u64 = 48_000_000_000;

/// The options that say where a result goes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Publishing {
    /// Where to publish the result once its verdict passes, if the operator allows it: an absolute
    /// path, `s3://bucket/prefix`, `hf://org/name` or `ollama://name:tag`. Up to 8, between commas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// Replace the model that a destination holds.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub overwrite: bool,
    /// The original's id on the Hub, as `org/name`, for the model card. By default it is taken from
    /// an `hf://` source, or from the adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_model: Option<String>,
}

/// A result's way to one destination.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Publication {
    pub destination: String,
    pub state: PublicationState,
    pub attempts: u64,
    /// Why the last attempt failed, or why there is none.
    pub error: Option<String>,
    #[schema(format = DateTime)]
    pub finished_at: Option<String>,
}

impl From<PublicationRow> for Publication {
    fn from(row: PublicationRow) -> Self {
        Self {
            destination: row.destination,
            state: row.state,
            attempts: row.attempts as u64,
            error: row.error,
            finished_at: row.finished_at.map(timestamp),
        }
    }
}

impl Publishing {
    /// Checks each option by itself.
    pub fn read(fields: &mut Fields) -> EngineResult<Self> {
        let publishing = Self {
            destination: fields.take("destination")?,
            overwrite: fields.take("overwrite")?.unwrap_or_default(),
            base_model: fields.take::<String>("base_model")?.map(|id| id.trim().to_owned()),
        };
        if let Some(id) = publishing.base_model.as_deref().filter(|id| !is_hub_id(id)) {
            return Err(invalid(
                "base_model",
                format!("expected org/name, found `{}`", excerpt(id)),
            ));
        }
        let addresses = publishing.addresses()?;
        publishing.with_addresses(&addresses)
    }

    pub fn check_relevance(&self) -> EngineResult<()> {
        let given = [("overwrite", self.overwrite), ("base_model", self.base_model.is_some())];
        match given.into_iter().find(|(_, given)| *given && self.destination.is_none()) {
            Some((key, _)) => Err(invalid(key, "applies to a job that has a `destination`")),
            None => Ok(()),
        }
    }

    pub fn addresses(&self) -> EngineResult<Vec<Address>> {
        let listed = self.destination.iter().flat_map(|list| list.split(','));
        listed.take(MAX_DESTINATIONS + 1).map(Address::parse).collect()
    }

    /// For one of several results.
    pub fn labelled(self, label: &str) -> EngineResult<Self> {
        let addresses = self.addresses()?.into_iter().map(|address| address.labelled(label));
        self.with_addresses(&addresses.collect::<EngineResult<Vec<_>>>()?)
    }

    fn with_addresses(self, addresses: &[Address]) -> EngineResult<Self> {
        if addresses.len() > MAX_DESTINATIONS {
            return Err(invalid(
                "destination",
                format!("names more than {MAX_DESTINATIONS} places"),
            ));
        }
        check_distinct(addresses)?;
        let list = Vec::from_iter(addresses.iter().map(Address::to_string)).join(",");
        Ok(Self { destination: (!list.is_empty()).then_some(list), ..self })
    }

    /// Plans a job. If a file would be too large for the Hub, this sets `max_shard_bytes`, except for
    /// Ollama, which is not known to load a split file.
    pub fn plan(
        &self,
        checkpoint: Checkpoint,
        options: &mut Options,
        hardware: Hardware,
    ) -> EngineResult<Plan> {
        let may_split = self.goes_to_hub()?
            && !self.goes_to_ollama()?
            && options.runtime != Some(Runtime::Ollama)
            && options.format != Format::Burnpack
            && options.max_shard_bytes.is_none();
        if may_split {
            let plan = Plan::new(checkpoint.clone(), options, hardware)?;
            if plan.files.iter().all(|file| plan.bounded(file.bytes()) <= MAX_HUB_FILE_BYTES) {
                return Ok(plan);
            }
            options.max_shard_bytes = Some(HUB_SHARD_BYTES);
        }
        Plan::new(checkpoint, options, hardware)
    }

    /// Whether a destination may change the plan, or refuse it.
    pub fn bears_on_plan(&self) -> EngineResult<bool> {
        Ok(self.goes_to_hub()? || self.goes_to_ollama()?)
    }

    /// Refuses a result that one of its destinations could not use.
    pub fn check_plan(&self, plan: &Plan) -> EngineResult<()> {
        match plan.findings.objections.get(&Runtime::Ollama) {
            Some(reason) if self.goes_to_ollama()? => {
                Err(invalid("destination", format!("the result would not suit Ollama: {reason}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a destination that holds any of the job's `inputs`.
    pub fn check_inputs(&self, inputs: &[Site]) -> EngineResult<()> {
        self.addresses()?.iter().try_for_each(|address| check_inputs(address, inputs))
    }

    /// Present if one of the result's files will not reach one of its destinations.
    pub fn warning(&self, files: &[FileInfo]) -> Option<Warning> {
        let is_lost =
            self.goes_to_ollama().ok()? && files.iter().any(|file| is_projector(&file.path));
        let message = "Ollama gets the language model alone, which takes neither images nor audio";
        is_lost.then(|| Warning::new("projector_not_published", message, Vec::new()))
    }

    fn goes_to_hub(&self) -> EngineResult<bool> {
        Ok(self.addresses()?.iter().any(|address| matches!(address, Address::Hub { .. })))
    }

    fn goes_to_ollama(&self) -> EngineResult<bool> {
        Ok(self.addresses()?.iter().any(|address| matches!(address, Address::Ollama { .. })))
    }
}

fn check_inputs(address: &Address, inputs: &[Site]) -> EngineResult<()> {
    if address.site().is_some_and(|site| inputs.iter().any(|input| site.holds(input))) {
        let problem = "holds the job's own model or adapter, which publishing would destroy";
        return Err(invalid("destination", format!("`{address}` {problem}")));
    }
    Ok(())
}

pub(super) fn check_distinct(addresses: &[Address]) -> EngineResult<()> {
    for (index, address) in addresses.iter().enumerate() {
        if let Some(other) =
            addresses[..index].iter().find(|other| other.holds(address) || address.holds(other))
        {
            let problem = if other == address {
                "is named twice".into()
            } else {
                format!("overlaps `{other}`")
            };
            return Err(invalid("destination", format!("`{address}` {problem}")));
        }
    }
    Ok(())
}

impl Service {
    /// What to publish of a job that has succeeded, and whether that may replace another model.
    pub async fn package(self: &Arc<Self>, id: &str, address: &Address) -> Result<(Package, bool)> {
        let row = self.records.task(Kind::Job, id).await?;
        let StoredRequest { options, adapter_id, publishing } = serde_json::from_str(&row.request)?;
        let report = self.reader.sources(&[self.reader.report(&row).await?]).remove(0);
        let Job { name, source, checkpoint_id, output_checkpoint_id, .. } = Job::from_row(row)?;
        let (input_id, result_id) =
            (checkpoint_id.unwrap_or_default(), output_checkpoint_id.unwrap_or_default());
        // A link may have changed since the job was accepted.
        check_inputs(address, source.as_deref().and_then(Site::of).as_slice())?;
        // A checkpoint that was fetched is named for its source.
        let source = source.or(self.records.checkpoint(&input_id).await?.name).unwrap_or_default();
        let input = self.input_files(&self.checked_files(&input_id).await?);
        let report = self.compute(Work::WholeFiles, move || Report::read_without_tensors(&report));
        let report = report.await?;
        let adapter = match &adapter_id {
            Some(id) => self.input_files(&self.checked_files(id).await?),
            None => Vec::new(),
        };
        let result = self.checked_files(&result_id).await?;
        let packaged = |(file, source): (&StoredFile, _)| PackagedFile {
            path: file.path.clone(),
            sha256: file.sha256.clone().unwrap_or_default(),
            source,
        };
        let files = Vec::from_iter(result.iter().zip(self.reader.sources(&result)).map(packaged));
        let address = address.clone();
        let pack = move || -> Result<_> {
            // A job on an archive at a source was accepted without a plan.
            let ollama = report.runtimes.iter().find(|fit| fit.runtime == Runtime::Ollama);
            if let (Address::Ollama { .. }, Some(reason)) =
                (&address, ollama.and_then(|fit| fit.reason.as_ref()))
            {
                return Err(invalid(
                    "destination",
                    format!("the result does not suit Ollama: {reason}"),
                )
                .into());
            }
            let origin = &Origin::of(input, &adapter, publishing.base_model.as_deref(), &source)?;
            let title = name.as_deref().unwrap_or("A quantized model");
            let card = Card {
                title,
                origin,
                options: &options,
                report: &report,
                files: &files,
                address: &address,
            }
            .render()?;
            Ok((Package::new(files, card), publishing.overwrite))
        };
        let packed = self.compute(Work::StoredHeaders, pack).await;
        self.ticket.iter().for_each(|ticket| ticket.release_parsing());
        packed
    }
}

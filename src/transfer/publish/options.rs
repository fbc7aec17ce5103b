//! The options that say where a result is published, and what those destinations ask of a job.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Address, is_hub_id};
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::InputFile;
use crate::engine::families::{is_encoder, open_checkpoint};
use crate::engine::options::{Fields, Options, Runtime, Scheme};
use crate::engine::plan::{Hardware, Plan};
use crate::transfer::storage_path::StoragePath;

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

impl Publishing {
    /// Checks each option by itself.
    pub fn read(fields: &mut Fields) -> Result<Self> {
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

    pub fn check_relevance(&self) -> Result<()> {
        let given = [("overwrite", self.overwrite), ("base_model", self.base_model.is_some())];
        match given.into_iter().find(|(_, given)| *given && self.destination.is_none()) {
            Some((key, _)) => Err(invalid(key, "applies to a job that has a `destination`")),
            None => Ok(()),
        }
    }

    pub fn addresses(&self) -> Result<Vec<Address>> {
        let listed = self.destination.iter().flat_map(|list| list.split(','));
        listed.take(MAX_DESTINATIONS + 1).map(Address::parse).collect()
    }

    /// Returns the options for one of several results.
    pub fn labelled(self, label: &str) -> Result<Self> {
        let addresses = self.addresses()?.into_iter().map(|address| address.labelled(label));
        self.with_addresses(&addresses.collect::<Result<Vec<_>>>()?)
    }

    fn with_addresses(self, addresses: &[Address]) -> Result<Self> {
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

    /// Plans a job on the files, beside which their source has the `ignored` ones. If a file would be too
    /// large for the Hub, this sets `max_shard_bytes`.
    pub fn plan(
        &self,
        files: Vec<InputFile>,
        ignored: Vec<String>,
        options: &mut Options,
        hardware: Hardware,
    ) -> Result<Plan> {
        let mut checkpoint = open_checkpoint(files, options.state_key.as_deref())?;
        checkpoint.ignored_files.extend(ignored);
        if checkpoint.onnx.is_some() {
            options.settle_for_graph()?;
        } else if is_encoder(&checkpoint) {
            options.settle_for_encoder()?;
        }
        if checkpoint.is_narrow_release() {
            options.settle_for_release();
        }
        let may_split =
            self.goes_to_hub()? && options.format.has_shards() && options.max_shard_bytes.is_none();
        if may_split {
            let plan = Plan::new(checkpoint.clone(), options, hardware)?;
            if plan.files.iter().all(|file| plan.bounded(file.bytes()) <= MAX_HUB_FILE_BYTES) {
                return Ok(plan);
            }
            options.max_shard_bytes = Some(HUB_SHARD_BYTES);
        }
        Plan::new(checkpoint, options, hardware)
    }

    /// Returns whether a destination may change the plan, or refuse it.
    pub fn affects_plan(&self) -> Result<bool> {
        Ok(self.goes_to_hub()? || self.goes_to_ollama()?)
    }

    /// Refuses a result that one of its destinations could not use.
    pub fn check_plan(&self, plan: &Plan) -> Result<()> {
        match plan.findings.unsupported.get(&Runtime::Ollama) {
            Some(reason) if self.goes_to_ollama()? => {
                Err(invalid("destination", format!("the result would not suit Ollama: {reason}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a destination that holds any of the job's `inputs`.
    pub fn check_inputs(&self, inputs: &[StoragePath]) -> Result<()> {
        self.addresses()?.iter().try_for_each(|address| address.check_holds_none_of(inputs))
    }

    fn goes_to_hub(&self) -> Result<bool> {
        Ok(self.addresses()?.iter().any(|address| matches!(address, Address::Hub { .. })))
    }

    fn goes_to_ollama(&self) -> Result<bool> {
        Ok(self.addresses()?.iter().any(|address| matches!(address, Address::Ollama { .. })))
    }
}

pub fn check_distinct(addresses: &[Address]) -> Result<()> {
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

/// Returns the labels that tell a batch's results apart in names and destinations: each scheme, numbered if
/// it recurs.
pub fn labels(schemes: &[Scheme]) -> Vec<String> {
    let label = |(index, scheme)| match schemes[..index]
        .iter()
        .filter(|&earlier| earlier == scheme)
        .count()
    {
        0 => format!("{scheme}"),
        count => format!("{scheme}-{}", count + 1),
    };
    schemes.iter().enumerate().map(label).collect()
}

//! Which runtimes load a result. Each format adds what it knows of its own.

use candle_core::DType;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Plan;
use crate::engine::base::error::Fault;
use crate::engine::base::names::{self, Named};
use crate::engine::options::{Card, Options, Runtime};
use crate::engine::recipe::{Action, PlannedTensor};
use crate::engine::runtimes::{tested, version_numbers};

/// Whether one runtime loads the result.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RuntimeFit {
    pub runtime: Runtime,
    /// True only where results of this kind have been seen to load.
    pub loads: bool,
    /// Why not.
    pub reason: Option<String>,
    /// The least version that was seen to load such a result, or for Ollama a later one that its
    /// source shows the result to need. Null if the runtime does not load it, or reads it through
    /// quantd's own code.
    pub version: Option<String>,
    /// The cards on which the runtime cannot run a result that it loads on others.
    #[serde(default)]
    pub unsupported_cards: Vec<Card>,
}

impl RuntimeFit {
    /// Lists the runtimes that load the result, for a message.
    pub fn loading(all: &[Self]) -> String {
        let names = Vec::from_iter(all.iter().filter(|fit| fit.loads).map(Self::describe));
        if names.is_empty() { "no runtime that quantd knows".to_owned() } else { names.join(", ") }
    }

    fn describe(&self) -> String {
        let version = self.version.as_ref().map(|version| format!(" {version}"));
        let cards = Vec::from_iter(self.unsupported_cards.iter().map(|card| card.name()));
        let cards = (!cards.is_empty()).then(|| format!(" (not on {})", cards.join(" or ")));
        format!("{}{}{}", self.runtime, version.unwrap_or_default(), cards.unwrap_or_default())
    }
}

/// candle lacks BOOL, I8 and U16, but `quantd::load` widens them.
fn suits_candle(planned: &PlannedTensor) -> bool {
    let dtype = planned.tensor.dtype;
    !matches!(planned.action, Action::Keep)
        || [Dtype::BOOL, Dtype::I8, Dtype::U16].contains(&dtype)
        || DType::try_from(dtype).is_ok()
}

impl Plan {
    /// This runs before the target's own checks, since only a runtime's first reason is kept.
    pub(super) fn check_format(&mut self, Options { format, .. }: &Options) {
        for &runtime in Runtime::ALL.iter().filter(|runtime| !runtime.formats().contains(format)) {
            let own = runtime.formats()[0];
            let reason = format!(
                "it does not read format={format}; use format={own} and one of its schemes"
            );
            self.findings.mark_unsupported(runtime, &reason);
        }
        if let Some(planned) = self.tensors.iter().find(|planned| !suits_candle(planned)) {
            let (dtype, name) = (planned.tensor.dtype, names::excerpt(&planned.tensor.name));
            self.findings
                .mark_unsupported(Runtime::Candle, &format!("it has no type {dtype} for `{name}`"));
        }
    }

    pub(super) fn check_runtime(&mut self, options: &Options) {
        let unsupported =
            options.runtime.and_then(|runtime| self.findings.unsupported.get_key_value(&runtime));
        if let Some((runtime, reason)) = unsupported {
            let message = format!("the result would not suit {runtime}: {reason}");
            self.findings.block(Fault::UnsupportedRuntime, message);
        }
    }

    fn least_version(&self, runtime: Runtime) -> Option<&'static str> {
        let needed = self.findings.needed_versions.iter().filter(|(of, _)| *of == runtime);
        let versions = needed.map(|&(_, version)| version).chain([tested::version(runtime)]);
        versions.filter(|it| !it.is_empty()).max_by_key(|version| version_numbers(version))
    }

    pub fn runtimes(&self) -> Vec<RuntimeFit> {
        let fit = |&runtime: &Runtime| {
            let refusal =
                || self.findings.is_blocked().then(|| "the job would be refused".to_owned());
            let reason = self.findings.unsupported.get(&runtime).cloned().or_else(refusal);
            let loads = reason.is_none();
            let version = self.least_version(runtime).filter(|_| loads).map(String::from);
            let cards = self.findings.unsupported_cards.get(&runtime).filter(|_| loads);
            let unsupported_cards = cards.into_iter().flatten().copied().collect();
            RuntimeFit { runtime, loads, reason, version, unsupported_cards }
        };
        Runtime::ALL.iter().map(fit).collect()
    }
}

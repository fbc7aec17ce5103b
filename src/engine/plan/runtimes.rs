//! Which runtimes load a result. Each format adds what it knows of its own.

use candle_core::DType;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Plan;
use crate::engine::base::error::Fault;
use crate::engine::base::names::{self, Named};
use crate::engine::options::{Options, Runtime};
use crate::engine::recipe::{Action, PlannedTensor};

/// Whether one runtime loads the result.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RuntimeFit {
    pub runtime: Runtime,
    /// True only where results of this kind have been seen to load.
    pub loads: bool,
    /// Why not.
    pub reason: Option<String>,
}

impl RuntimeFit {
    /// Lists the names of the runtimes that load the result, for a message.
    pub fn loading(all: &[Self]) -> String {
        let names =
            Vec::from_iter(all.iter().filter(|fit| fit.loads).map(|fit| fit.runtime.name()));
        if names.is_empty() { "no runtime that quantd knows".to_owned() } else { names.join(", ") }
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

    pub fn runtimes(&self) -> Vec<RuntimeFit> {
        let fit = |&runtime: &Runtime| {
            let refusal =
                || self.findings.is_blocked().then(|| "the job would be refused".to_owned());
            let reason = self.findings.unsupported.get(&runtime).cloned().or_else(refusal);
            RuntimeFit { runtime, loads: reason.is_none(), reason }
        };
        Runtime::ALL.iter().map(fit).collect()
    }
}

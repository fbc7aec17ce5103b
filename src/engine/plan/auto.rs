//! `effort=auto`: calibrates a model that can be run, and rounds any other plainly.

use super::{Hardware, Plan};
use crate::engine::base::error::{Error, Result};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::options::{Effort, Options};
use crate::engine::recipe::PlannedTensor;

pub fn plan(checkpoint: Checkpoint, options: &Options, hardware: Hardware) -> Result<Plan> {
    let plain = Options { effort: Effort::Search, ..options.clone() };
    if checkpoint.onnx.is_some() {
        let options = if checkpoint.samples.is_some() { options } else { &plain };
        return Plan::as_asked(checkpoint, options, hardware);
    }
    let is_model = match checkpoint.gguf {
        Some(_) => options.writes_gguf(),
        None => checkpoint.config.is_some(),
    };
    // Whoever sends an importance matrix wants it to be used.
    if !is_model || (checkpoint.imatrix.is_some() && plain.takes_imatrix()) {
        return Plan::as_asked(checkpoint, &plain, hardware);
    }
    let obstacle = match Plan::as_asked(checkpoint.clone(), options, hardware) {
        Err(Error::Input { message, .. }) => Some(message),
        Err(error) => return Err(error),
        Ok(plan) if plan.findings.is_blocked() => Some(plan.findings.blockers[0].message.clone()),
        Ok(plan) if !gains_from_calibration(&plan) => None,
        Ok(plan) => match lack_of_memory(&plan, hardware) {
            None => return Ok(plan),
            lack => lack,
        },
    };
    let mut plan = Plan::as_asked(checkpoint, &plain, hardware)?;
    if let Some(obstacle) = obstacle.filter(|_| !plan.findings.is_blocked()) {
        let cause = obstacle.split(". ").next().unwrap_or_default();
        let message =
            format!("the model is not calibrated, and plain rounding loses more: {cause}");
        plan.findings.warn("rounded_plainly", message);
    }
    Ok(plan)
}

/// A release's own 4-bit codes may be carried over, and leave only 8-bit tensors to be rounded.
fn gains_from_calibration(plan: &Plan) -> bool {
    let matrices =
        plan.model.iter().flat_map(|model| model.calibrated_matrices(&plan.tensors)).flatten();
    let mut calibrated = matrices.map(|matrix| &plan.tensors[matrix.tensor]);
    plan.budget.is_some() || calibrated.any(PlannedTensor::is_under_8_bits)
}

fn lack_of_memory(plan: &Plan, hardware: Hardware) -> Option<String> {
    let needed = plan.model.as_ref()?.memory_bytes;
    (needed > hardware.free_bytes).then(|| {
        let (needed, free) = (needed.div_ceil(1 << 20), hardware.free_bytes >> 20);
        format!("it needs {needed} MiB of memory, and this worker has {free} MiB free")
    })
}

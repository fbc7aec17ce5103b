//! Which values that are not finite, or too large, fail a job.

use crate::engine::base::Reason;
use crate::engine::base::error::{Fault, Result};
use crate::engine::kernels::{Measured, NonFinite};
use crate::engine::recipe::{Action, PlannedTensor};
use crate::engine::tensor::Tensor;

/// How PyTorch's modules name what they learn.
const PARAMETERS: [&str; 6] = ["weight", "bias", "gamma", "beta", "running_mean", "running_var"];

/// GPT-2 calls its causal mask `bias`.
fn is_weight(Tensor { name, shape, .. }: &Tensor) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    let is_mask = name.contains("mask") || (last == "bias" && shape.len() > 2);
    (PARAMETERS.contains(&last) || last.starts_with("weight_") || last.ends_with("_weight"))
        && !is_mask
}

/// A mask or another buffer may hold infinities, and so may whatever a rule keeps. NaN passes only in
/// what is no weight, and only with such a rule or where nothing says that this is a model.
pub fn check(planned: &PlannedTensor, measured: &Measured, has_config: bool) -> Result<()> {
    let PlannedTensor { tensor, action, reason, .. } = planned;
    let Measured { errors, passed_on: NonFinite { nan, infinite }, .. } = measured;
    let name = &tensor.name;
    let is_kept_by_rule = matches!(action, Action::Keep) && *reason == Some(Reason::Rule);
    let refused = match (is_weight(tensor), is_kept_by_rule) {
        _ if planned.is_quantized() || tensor.is_quantized() => errors.non_finite,
        // What overflows in a cast is infinite too, and has its own message.
        (true, false) => nan + infinite.saturating_sub(errors.overflowed),
        (true, true) => *nan,
        (false, false) if has_config => *nan,
        (false, _) => 0,
    };
    if refused > 0 {
        return Err(Fault::NonFiniteWeights.because(format!(
            "tensor `{name}` has {refused} values that are NaN or infinite; repair the checkpoint or, if \
             this is a mask, give it a `keep` rule"
        )));
    }
    match action.scheme_name() {
        Some(scheme) if errors.overflowed > 0 => Err(Fault::ValueOverflow.because(format!(
            "tensor `{name}` has {} values too large for {scheme}; give it a wider scheme or a `keep` rule",
            errors.overflowed
        ))),
        _ => Ok(()),
    }
}

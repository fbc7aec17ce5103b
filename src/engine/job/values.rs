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
/// a buffer that is among `kept_by_name`, since a model's parameters can have any name.
pub fn check(
    planned: &PlannedTensor,
    measured: &Measured,
    kept_by_name: Option<&[String]>,
) -> Result<()> {
    let PlannedTensor { tensor, action, reason, .. } = planned;
    let Measured { errors, passed_on: NonFinite { nan, infinite }, .. } = measured;
    let name = &tensor.name;
    let is_kept_by_rule = matches!(action, Action::Keep) && *reason == Some(Reason::Rule);
    let exempt = kept_by_name.filter(|_| !is_weight(tensor));
    let refused = match (is_weight(tensor), is_kept_by_rule) {
        _ if planned.is_quantized() || tensor.is_quantized() => errors.non_finite,
        // What overflows in a cast is infinite too, and has its own message.
        (true, false) => nan + infinite.saturating_sub(errors.overflowed),
        _ if exempt.is_some_and(|names| names.contains(name)) => 0,
        _ => *nan,
    };
    if refused > 0 {
        let otherwise = match exempt {
            Some(_) => {
                " or, if it is meant to hold them, give it a `keep` rule with its whole name"
            }
            None if *nan == 0 && !is_kept_by_rule => {
                " or, if this is a mask, give it a `keep` rule"
            }
            None => "",
        };
        return Err(Fault::NonFiniteWeights.because(format!(
            "tensor `{name}` has {refused} values that are NaN or infinite; repair the checkpoint{otherwise}"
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

//! Plain words about what went badly in a job that still succeeded.

use super::TensorReport;
use crate::engine::base::{Warning, names};
use crate::engine::kernels::{Measured, ScaleSums};
use crate::engine::recipe::PlannedTensor;

/// This is an error of a quarter of the weights' size. 4-bit schemes reach about 20 dB, 2-bit ones under
/// 10.
const HIGH_ERROR_BELOW_DB: f64 = 12.0;

/// Returns the tensors below a signal-to-noise ratio, worst first.
pub fn below(tensors: &[TensorReport], decibels: f64) -> Vec<&TensorReport> {
    let mut found: Vec<_> =
        tensors.iter().filter(|tensor| tensor.errors.badness() > -decibels).collect();
    found.sort_by(|a, b| b.errors.badness().total_cmp(&a.errors.badness()));
    found
}

/// Returns `None` unless some weights have under 8 bits.
pub fn not_evaluated(tensors: &[PlannedTensor]) -> Option<Warning> {
    let message = "under 8 bits, a small error in the weights can still change a model's answers, so check them: \
                   with evaluate=true for a language model or an embedder, or with the Python package's `measure_drift` on inputs of your own";
    tensors
        .iter()
        .any(PlannedTensor::is_under_8_bits)
        .then(|| Warning::new("not_evaluated", message))
}

pub fn high_error(tensors: &[TensorReport]) -> Option<Warning> {
    let affected = below(tensors, HIGH_ERROR_BELOW_DB);
    let worst = affected.first()?;
    let message = format!(
        "this scheme destroys the weights of {} tensors: their error is over 25% of their size, and \
         {:.0}% at worst (`{}`). The model is unlikely to work unless it was trained for this \
         scheme; int8 and int4 lose far less",
        affected.len(),
        100.0 * worst.errors.relative_error.unwrap_or(1.0),
        worst.decision.name,
    );
    let names = affected.iter().map(|tensor| tensor.decision.name.clone()).collect();
    Some(Warning::about("high_error", message, names))
}

pub fn about(tensors: &[TensorReport], measured: &[Measured]) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let with_nan = tensors.iter().zip(measured).filter(|(_, measured)| measured.passed_on.nan > 0);
    let with_nan = Vec::from_iter(with_nan.map(|(tensor, _)| tensor.decision.name.clone()));
    if !with_nan.is_empty() {
        let message =
            format!("these buffers keep their NaN, as their rules ask: {}", names::list(&with_nan));
        warnings.push(Warning::about("nan_kept", message, with_nan));
    }
    let mut count_blocks = |code, blocks: fn(&ScaleSums) -> u64, problem| {
        let affected =
            || tensors.iter().zip(measured).filter(|(_, measured)| blocks(&measured.scales) > 0);
        let total: u64 = affected().map(|(_, measured)| blocks(&measured.scales)).sum();
        if total > 0 {
            let names = affected().map(|(tensor, _)| tensor.decision.name.clone()).collect();
            warnings.push(Warning::about(code, format!("{total} blocks {problem}"), names));
        }
    };
    count_blocks(
        "scale_underflow",
        |s| s.floored,
        "need a scale below the range of its type, so they lose precision",
    );
    count_blocks(
        "scale_saturation",
        |s| s.saturated,
        "need a scale above the range of its type, so their largest weights are clipped",
    );
    warnings
}

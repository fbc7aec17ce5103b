//! Finds how large a model's activations get, which decides the scales that a server rounds them with.

use std::collections::HashMap;
use std::sync::Mutex;

use super::{Batch, Model, Runner, Sequences, batch_tokens};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Progress, lock};
use crate::engine::math::Math;
use crate::engine::spec::Activation;

/// The largest magnitude of each activation. An expert that no token reached has no entries.
pub type Peaks = HashMap<Activation, f32>;

pub fn activation_peaks<M: Math>(
    math: &M,
    model: &Model,
    text: &Sequences,
    progress: &Progress,
) -> Result<Peaks> {
    let peaks = Mutex::new(Peaks::new());
    let note = |activation, values: &M::Matrix| {
        let peak = math.peak(values)?;
        if !peak.is_finite() {
            let message = "the model computes NaN or infinity on the calibration text";
            return Err(Fault::NonFiniteWeights.because(message));
        }
        lock(&peaks).entry(activation).and_modify(|known| *known = known.max(peak)).or_insert(peak);
        Ok(None)
    };
    let mut runner = Runner::new(math, model, text.length, progress)?;
    runner.hook = Some(&note);
    let mut batches = Batch::of_text(text, batch_tokens(text.tokens.len()));
    runner.run_body(&mut batches)?;
    let spec = model.spec();
    for batch in &batches {
        note(Activation::InputOf(spec.head_weight()), batch.get(spec.head_input))?;
    }
    Ok(std::mem::take(&mut lock(&peaks)))
}

//! Finds how large a model's activations get, which decides the scales that a server rounds them with.

use std::collections::HashMap;
use std::sync::Mutex;

use super::{Batch, Model, Runner, Sequences, batch_tokens};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{Progress, lock};
use crate::engine::math::Math;
use crate::engine::spec::{Activation, Layer, ModelSpec};

/// The largest magnitude of each activation. An expert that no token reached has no entries.
pub type Peaks = HashMap<Activation, f32>;

fn not_finite(spec: &ModelSpec, activation: Activation) -> Error {
    let place = match activation {
        Activation::InputOf(weight) => format!("before it reaches `{}`", spec.weights[weight].name),
        Activation::Queries(id) | Activation::Keys(id) | Activation::Values(id) => {
            let attends = |layer: &Layer| layer.steps.iter().any(|step| step.output.id == id);
            // The body begins with the embedding.
            let layer = spec.body.iter().skip(1).take_while(|layer| !attends(layer)).count();
            format!("in the queries, keys or values of layer {layer}")
        }
    };
    let message = format!("the model computes NaN or infinity {place}; repair the checkpoint");
    Fault::NonFiniteWeights.because(message)
}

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
            return Err(not_finite(model.spec(), activation));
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

//! Finds how large a model's activations get, which decides the scales that a server rounds them with.

use std::collections::HashMap;
use std::sync::Mutex;

use super::{Batch, Model, Runner, Sequences, batch_tokens};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{Progress, lock};
use crate::engine::math::{Extent, Math};
use crate::engine::spec::{Activation, Layer, ModelSpec};

/// Blocks of NVFP4 have so many values.
const BLOCK: usize = 16;
/// The small blocks are looked for in about so many rows of a batch.
const SAMPLED_ROWS: usize = 32;

/// How large each activation gets. An expert that no token reached has no entries.
pub type Peaks = HashMap<Activation, Extent>;

/// Returns the root mean square that all but a hundredth of the blocks reach. Blocks of zeros need no scale.
fn small_block<M: Math>(math: &M, values: &M::Matrix, width: usize) -> Result<f32> {
    let rows = math.elements(values) / width;
    let rows = Vec::from_iter((0..rows as u32).step_by(rows.div_ceil(SAMPLED_ROWS) | 1));
    let mut inverses =
        math.download(&math.inverse_rms(&math.select_rows(values, &rows)?, BLOCK, 0.0)?)?;
    inverses.retain(|inverse| inverse.is_finite());
    let place = inverses.len() * 99 / 100;
    Ok(if inverses.is_empty() {
        f32::INFINITY
    } else {
        inverses.select_nth_unstable_by(place, f32::total_cmp).1.recip()
    })
}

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
        let width = match activation {
            Activation::InputOf(weight) => Some(model.spec().weights[weight].columns()),
            _ => None,
        };
        let width = width.filter(|width| width.is_multiple_of(BLOCK));
        let small_block =
            width.map_or(Ok(f32::INFINITY), |width| small_block(math, values, width))?;
        let found = Extent { peak, small_block };
        lock(&peaks)
            .entry(activation)
            .and_modify(|known| *known = known.with(found))
            .or_insert(found);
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

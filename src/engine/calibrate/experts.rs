//! Calibrates each expert as a small layer of its own, on the tokens that the quantized model sends it.

use super::helpers::in_order;
use super::sequential::{Activations, Pass};
use crate::engine::base::error::Result;
use crate::engine::math::Quantizing;
use crate::engine::model::{Batch, Route};
use crate::engine::spec::{Expert, Experts, ModelSpec};

/// An expert may get fewer tokens than its matrices have columns, which leaves its Hessians blind
/// in most directions. So it is also shown this many tokens for each column, whatever their routes.
/// Together they count as one routed token for each column, and so fade as real ones come.
const TOP_UP: usize = 2;
/// An expert with so many routed tokens for each column needs no others.
const WELL_FED: usize = 16;

/// The routed tokens and then the others. A routed token's error counts as much as the router weighs
/// the expert's output.
fn shown(spec: &ModelSpec, expert: &Expert, route: &Route, tokens: usize) -> Route {
    let columns = expert.layer.matrices().map(|id| spec.weights[id].columns()).max().unwrap_or(1);
    let more = if route.rows.len() < WELL_FED * columns { tokens.min(TOP_UP * columns) } else { 0 };
    // Rows go by position and then by sequence. An even step could meet only some sequences.
    let row = |number: usize| (number * tokens / more + number % (tokens / more)) as u32;
    let squares: f32 = route.weights.iter().map(|weight| weight * weight).sum();
    let typical = (squares / route.rows.len() as f32).sqrt().max(f32::MIN_POSITIVE);
    let weights = route.weights.iter().map(|weight| weight / typical);
    Route {
        rows: route.rows.iter().copied().chain((0..more).map(row)).collect(),
        weights: weights.chain(std::iter::repeat_n((TOP_UP as f32).recip().sqrt(), more)).collect(),
    }
}

/// `sides` are the original model's batches and the quantized one's. Returns each batch's output
/// from the quantized experts.
pub fn calibrate<M: Quantizing>(
    pass: &Pass<M>,
    mixture: &Experts,
    routes: &[Route],
    sides: [&[Batch<M::Matrix>]; 2],
) -> Result<Vec<M::Matrix>> {
    let (runner, math) = (pass.runner, pass.runner.math);
    let tokens = Batch::rows(sides[0]);
    let original = runner.join_batches(sides[0], mixture.input)?;
    let quantized = runner.join_batches(sides[1], mixture.input)?;
    let mut outputs = math.zeros(tokens, mixture.input.width)?;
    let spec = runner.model.spec();
    let experts = mixture.experts.iter().zip(routes);
    let tasks = Vec::from_iter(
        experts.map(|(expert, route)| (expert, route, shown(spec, expert, route, tokens))),
    );
    let most_rows = tasks.iter().map(|(_, _, shown)| shown.rows.len()).max().unwrap_or(0);
    let each_bytes = 2 * runner.model.expert_bytes(&mixture.experts[0], most_rows);
    let fitting = (pass.spare_bytes / each_bytes) as usize;
    in_order(
        math,
        &pass.helpers[..fitting.min(pass.helpers.len())],
        &tasks,
        |math, (expert, _, shown)| {
            let batches = |inputs| {
                let batch =
                    |(rows, _)| Ok(Batch::of_expert(expert, math.select_rows(inputs, rows)?));
                shown.parts().map(batch).collect::<Result<_>>()
            };
            let weights = shown.parts().map(|(_, weights)| math.upload(weights.to_vec(), 1));
            let mut activations = Activations {
                original: batches(&original)?,
                quantized: batches(&quantized)?,
                tokens: shown.rows.len(),
                token_weights: weights.collect::<Result<_>>()?,
            };
            let runner = &runner.for_experts(math);
            let spare_bytes = if fitting == 0 { 0 } else { each_bytes / 2 };
            let alone = Pass { runner, rounding: pass.rounding, helpers: &[], spare_bytes };
            alone.layer(&expert.layer, &mut activations)?;
            Ok(activations.quantized)
        },
        |(expert, route, _), batches| {
            for ((rows, shares), batch) in route.parts().zip(&batches) {
                math.add_rows(&mut outputs, rows, shares, batch.get(expert.output))?;
            }
            math.wait()
        },
    )?;
    drop([original, quantized]);
    runner.split_batches(&outputs, sides[1])
}

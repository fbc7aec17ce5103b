//! Calibrates each expert as a small layer of its own, on the tokens that the quantized model sends it.
//!
//! An expert compensates for its own error, and for what it can of the residual stream's drift from
//! the original's. The experts go in a few waves. The experts of one wave run side by side and
//! share the drift, and the next wave gets what they have left of it.

use super::activations::{Activations, ResidualStream, TokenInfo};
use super::streams::map_in_order;
use crate::engine::base::error::Result;
use crate::engine::math::{Binary, Math, Quantizing};
use crate::engine::model::{Batch, Route, Runner};
use crate::engine::spec::{Expert, Experts, Layer, ModelSpec};

/// An expert may get fewer tokens than its matrices have columns, which leaves its Hessians
/// singular. So it is also shown this many tokens for each column, whatever their routes. Together
/// they count as one routed token for each column, and so fade as real ones come.
const EXTRA_TOKENS: usize = 2;
/// An expert with so many routed tokens for each column needs no others.
const AMPLE_TOKENS: usize = 16;
const WAVES: usize = 4;
/// An expert with a smaller weight for a token can do nothing for it.
const MIN_ROUTING_WEIGHT: f32 = 1e-6;

/// What a mixture of experts is calibrated on. Each matrix has a row for every token.
pub struct MixtureInputs<T> {
    /// The mixture's input in the original model, and in the quantized one.
    pub inputs: [T; 2],
    pub emphasis: Vec<f32>,
    /// The root mean square of the residual stream, in the units of the mixture's output.
    pub residual_rms: Vec<f32>,
    /// What that stream would lack of the original's if the experts had no error, in the same units.
    pub drift: T,
}

impl<T> MixtureInputs<T> {
    /// Puts the rows of several passes one after the other.
    pub fn concatenate(math: &impl Math<Matrix = T>, mut passes: Vec<Self>) -> Result<Self> {
        if passes.len() == 1 {
            return Ok(passes.remove(0));
        }
        let rows = passes[0].emphasis.len();
        let stack = |part: fn(&Self) -> &T| -> Result<T> {
            let mut all =
                math.zeros(passes.len() * rows, math.elements(part(&passes[0])) / rows)?;
            for (number, pass) in passes.iter().enumerate() {
                math.set_rows(&mut all, number * rows, part(pass))?;
            }
            Ok(all)
        };
        Ok(Self {
            inputs: [stack(|it| &it.inputs[0])?, stack(|it| &it.inputs[1])?],
            emphasis: passes.iter().flat_map(|it| &it.emphasis).copied().collect(),
            residual_rms: passes.iter().flat_map(|it| &it.residual_rms).copied().collect(),
            drift: stack(|it| &it.drift)?,
        })
    }
}

/// One expert, with the tokens that it is calibrated on.
struct ExpertTask<'a> {
    expert: &'a Expert,
    route: &'a Route,
    /// This has the routed tokens first, and then the extra ones.
    shown: Route,
    /// The root mean square of the routed tokens' weights.
    typical_weight: f32,
}

impl<'a> ExpertTask<'a> {
    fn new(spec: &ModelSpec, expert: &'a Expert, route: &'a Route, tokens: usize) -> Self {
        let columns = expert.layer.matrices().map(|id| spec.weights[id].columns()).max();
        let columns = columns.unwrap_or(1);
        let has_enough = route.rows.len() >= AMPLE_TOKENS * columns;
        let more = if has_enough { 0 } else { tokens.min(EXTRA_TOKENS * columns) };
        // Rows go by position and then by sequence. An even step could meet only some sequences.
        let row = |number: usize| (number * tokens / more + number % (tokens / more)) as u32;
        let squares: f32 = route.weights.iter().map(|weight| weight * weight).sum();
        let typical_weight =
            if squares > 0.0 { (squares / route.rows.len() as f32).sqrt() } else { 1.0 };
        let others = std::iter::repeat_n(typical_weight / (EXTRA_TOKENS as f32).sqrt(), more);
        let shown = Route {
            rows: route.rows.iter().copied().chain((0..more).map(row)).collect(),
            weights: route.weights.iter().copied().chain(others).collect(),
        };
        Self { expert, route, shown, typical_weight }
    }

    /// A token's error counts as much as the router weighs the expert's output. `sharers` says for
    /// each token how many experts of this wave it goes to.
    fn activations<M: Quantizing>(
        &self,
        math: &M,
        gathered: &MixtureInputs<M::Matrix>,
        sharers: &[u16],
    ) -> Result<Activations<M::Matrix>> {
        let batches = |inputs| {
            let batch =
                |(rows, _)| Ok(Batch::of_expert(self.expert, math.select_rows(inputs, rows)?));
            self.shown.parts().map(batch).collect::<Result<_>>()
        };
        let mut routed_left = self.route.rows.len();
        let info = |(rows, weights): (&[u32], &[f32])| {
            let each = |figure: &dyn Fn(usize, f32) -> f32| {
                let tokens = rows.iter().zip(weights);
                Vec::from_iter(tokens.map(|(&row, &weight)| figure(row as usize, weight)))
            };
            let mut shares = each(&|row, weight| match weight.abs() < MIN_ROUTING_WEIGHT {
                true => 0.0,
                false => (weight * f32::from(sharers[row])).recip(),
            });
            shares[routed_left.min(rows.len())..].fill(0.0);
            routed_left = routed_left.saturating_sub(rows.len());
            let drift = math.select_rows(&gathered.drift, rows)?;
            let shares = math.upload(shares, 1)?;
            let residual = ResidualStream {
                emphasis: each(&|row, _| gathered.emphasis[row]),
                rms: each(&|row, weight| gathered.residual_rms[row] / weight.abs()),
                drift: math.combine(drift, Binary::Multiply, &shares)?,
            };
            let emphasis =
                each(&|row, weight| gathered.emphasis[row] * weight / self.typical_weight);
            Ok(TokenInfo { emphasis, residual: Some(residual) })
        };
        Ok(Activations {
            original: batches(&gathered.inputs[0])?,
            quantized: batches(&gathered.inputs[1])?,
            tokens: self.shown.parts().map(info).collect::<Result<_>>()?,
        })
    }
}

/// Returns the quantized experts' output for all tokens. As many `streams` as fit in `spare_bytes`
/// take an expert each. `calibrate_layer` gets a stream's runner and the bytes that it may spare.
pub fn calibrate<M: Quantizing>(
    runner: &Runner<M>,
    streams: &[M],
    spare_bytes: u64,
    mixture: &Experts,
    routes: &[Route],
    mut gathered: MixtureInputs<M::Matrix>,
    calibrate_layer: impl Fn(
        &Runner<M>,
        u64,
        (&Layer, &Route),
        &mut Activations<M::Matrix>,
    ) -> Result<()>
    + Sync,
) -> Result<M::Matrix> {
    let (math, spec) = (runner.math, runner.model.spec());
    let tokens = gathered.emphasis.len();
    let experts = mixture.experts.iter().zip(routes);
    let tasks =
        Vec::from_iter(experts.map(|(expert, route)| ExpertTask::new(spec, expert, route, tokens)));
    let most_rows = tasks.iter().map(|task| task.shown.rows.len()).max().unwrap_or(0);
    let each_bytes = 2 * runner.model.expert_bytes(&mixture.experts[0], most_rows);
    let fitting = (spare_bytes / each_bytes) as usize;
    let mut outputs = math.zeros(tokens, mixture.input.width)?;
    for wave in tasks.chunks(tasks.len().div_ceil(WAVES)) {
        let mut sharers = vec![0; tokens];
        wave.iter().flat_map(|task| &task.route.rows).for_each(|&row| sharers[row as usize] += 1);
        let mut drift_left = math.copy(&gathered.drift)?;
        map_in_order(
            math,
            &streams[..fitting.min(streams.len())],
            wave,
            |math, task| {
                let mut activations = task.activations(math, &gathered, &sharers)?;
                let runner = &runner.for_experts(math);
                let spare_bytes = if fitting == 0 { 0 } else { each_bytes / 2 };
                calibrate_layer(
                    runner,
                    spare_bytes,
                    (&task.expert.layer, task.route),
                    &mut activations,
                )?;
                Ok([activations.original, activations.quantized])
            },
            |ExpertTask { expert, route, .. }, [original, quantized]| {
                for (number, (rows, weights)) in route.parts().enumerate() {
                    let [wanted, got] =
                        [&original, &quantized].map(|it| it[number].get(expert.output));
                    let negated = Vec::from_iter(weights.iter().map(|weight| -weight));
                    math.add_rows(&mut outputs, rows, weights, got)?;
                    math.add_rows(&mut drift_left, rows, weights, wanted)?;
                    math.add_rows(&mut drift_left, rows, &negated, got)?;
                }
                runner.count(&expert.layer, route.rows.len());
                math.wait()
            },
        )?;
        gathered.drift = drift_left;
    }
    Ok(outputs)
}

//! How long each stage of a job will take, from counts of its operations.
//!
//! The rates were measured on a core of an AMD EPYC with AVX-512, and on an H100.

use super::{CalibrationPlan, EmbeddingPlan, EvaluationPlan, Plan, PlannedModel, Processor};
use crate::engine::base::Stage;
use crate::engine::model::{Model, SENSITIVITY_LENGTH, SENSITIVITY_SEQUENCES, batch_tokens};
use crate::engine::recipe::{Action, PlannedTensor};
use crate::engine::spec::{Layer, Op};

/// A search for the `smallest` result usually tries this many mixes before the one that it keeps.
const USUAL_TRIALS: usize = 4;
/// A backward pass takes about as long as this many forward passes.
const GRADIENT_PASSES: f64 = 5.0;
/// Calibration runs each layer about this many times, in the two models together.
const CALIBRATION_PASSES: f64 = 2.5;
/// Rounding takes this many times as long if errors pass from row to row too, as in YAQA.
const TWO_SIDED_ROUNDING: f64 = 2.0;

/// Each field holds the seconds that one operation of its kind takes.
struct Costs {
    multiply_add: f64,
    /// Evaluation keeps the precision of F32.
    exact_multiply_add: f64,
    /// Factoring, solving and GPTQ run at a lower rate than plain products.
    solver_multiply_add: f64,
    /// This is paid for each value that a step makes, and each logit that is sampled or scored.
    value: f64,
    /// This is paid for launching a step, whatever its size.
    step: f64,
    /// This is paid for each column that GPTQ rounds, whatever its length.
    column: f64,
    /// This is paid for each weight, at each sampled position.
    sampled_weight: f64,
    /// This is paid for each weight that is loaded, or copied to the result.
    moved_weight: f64,
    /// The scale search costs this per weight: in a named scheme, in GGUF's blocks, with a codebook.
    searched_weight: [f64; 3],
}

impl Costs {
    fn of(processor: Processor) -> Self {
        let Processor::Cpu { threads } = processor else {
            return Self {
                multiply_add: 6e-15,
                exact_multiply_add: 2e-14,
                solver_multiply_add: 1e-13,
                value: 4e-12,
                step: 1e-5,
                column: 3e-6,
                sampled_weight: 1e-12,
                moved_weight: 1.5e-10,
                searched_weight: [5e-11, 1e-10, 5e-10],
            };
        };
        let shared = |seconds: f64| seconds / threads as f64;
        Self {
            multiply_add: shared(2.2e-11),
            exact_multiply_add: shared(2.2e-11),
            solver_multiply_add: shared(5e-11),
            value: shared(3e-9),
            step: 2e-5,
            column: 0.0,
            sampled_weight: shared(6e-10),
            moved_weight: shared(2e-9),
            searched_weight: [3e-9, 1.5e-8, 4e-7].map(shared),
        }
    }
}

struct Estimator<'a> {
    costs: Costs,
    model: &'a Model,
}

/// Counts the values that a layer computes for a token, and the steps that it launches for a batch.
fn values_and_steps(layer: &Layer) -> [f64; 2] {
    let mut counts = [0.0; 2];
    for step in layer.steps.iter().filter(|step| !matches!(step.op, Op::Load(_))) {
        counts = [counts[0] + step.output.width as f64, counts[1] + 1.0];
        if let Op::Experts(mixture) = &step.op {
            let [values, steps] = values_and_steps(&mixture.experts[0].layer);
            counts[0] +=
                (values + 2.0 * step.output.width as f64) * mixture.routing.router.top_k as f64;
            counts[1] += (steps + 4.0) * mixture.experts.len() as f64;
        }
    }
    counts
}

impl Estimator<'_> {
    /// Estimates the seconds that the body takes for `tokens` in batches of `batch`.
    fn body(&self, tokens: usize, batch: usize, multiply_add: f64) -> f64 {
        let of_layer = |layer| {
            let [values, steps] = values_and_steps(layer);
            let each =
                self.model.layer_work(layer) as f64 * multiply_add + values * self.costs.value;
            tokens as f64 * each + tokens.div_ceil(batch) as f64 * steps * self.costs.step
        };
        self.model.spec().body.iter().map(of_layer).sum()
    }

    fn head(&self, tokens: usize, multiply_add: f64) -> f64 {
        let spec = self.model.spec();
        let products = self.model.layer_work(&spec.head) as f64 * multiply_add;
        tokens as f64 * (products + 3.0 * spec.vocabulary as f64 * self.costs.value)
    }

    fn loading(&self) -> f64 {
        self.model.parameters as f64 * self.costs.moved_weight
    }

    fn pass(&self, tokens: usize) -> f64 {
        self.loading() + self.body(tokens, batch_tokens(tokens), self.costs.multiply_add)
    }

    fn sampling(&self, tokens: usize, at_once: usize) -> f64 {
        let reads = tokens.div_ceil(at_once) as f64 * self.model.parameters as f64;
        self.loading()
            + self.body(tokens, at_once, self.costs.multiply_add)
            + self.head(tokens, self.costs.multiply_add)
            + reads * self.costs.sampled_weight
    }

    /// Both heads always run, but the original's body only for a job's first result.
    fn evaluation(
        &self,
        EvaluationPlan { tokens, length, .. }: &EvaluationPlan,
        bodies: f64,
    ) -> f64 {
        let cost = self.costs.exact_multiply_add;
        let body = self.loading() + self.body(*tokens, Model::evaluated_at_once(*length), cost);
        bodies * body + 2.0 * self.head(*tokens, cost)
    }

    fn embeddings(&self, EmbeddingPlan { inputs, .. }: &EmbeddingPlan) -> f64 {
        let batch = inputs.tokens() / inputs.count();
        2.0 * (self.loading() + self.body(inputs.tokens(), batch, self.costs.exact_multiply_add))
    }

    /// The estimate leaves out the search for scales, which [`writing`] counts.
    fn calibration(&self, planned: &CalibrationPlan, model: &PlannedModel, plan: &Plan) -> f64 {
        let (spec, costs) = (self.model.spec(), &self.costs);
        let routers = spec.steps().filter_map(|step| match &step.op {
            Op::Experts(mixture) => Some((mixture.routing.router.top_k, mixture.experts.len())),
            _ => None,
        });
        let routed_share = routers.last().map_or(1.0, |(top_k, all)| top_k as f64 / all as f64);
        let rounding = if planned.uses_gradients { TWO_SIDED_ROUNDING } else { 1.0 };
        let mut seconds = CALIBRATION_PASSES * self.pass(planned.tokens);
        seconds += planned.distilled_tokens().map_or(0.0, |it| GRADIENT_PASSES * self.pass(it));
        for (input, matrices) in spec.inputs.iter().zip(model.calibrated_matrices(&plan.tensors)) {
            let rows: usize = matrices.iter().map(|matrix| matrix.height(input.width)).sum();
            let (rows, width) = (rows as f64, input.width as f64);
            let is_experts = spec.weights[input.weights[0]].expert.is_some();
            let tokens = planned.tokens as f64 * if is_experts { routed_share } else { 1.0 };
            let compared = if input.weights.len() == 1 { rows.min(width) } else { width };
            let sums =
                tokens * (width + compared) * (width * costs.multiply_add + 3.0 * costs.value);
            let solving = width * width * (width / 3.0 + compared + rounding * rows);
            let columns = matrices.len() as f64 * width * rounding * costs.column;
            if !matrices.is_empty() {
                seconds += sums + solving * costs.solver_multiply_add + columns;
            }
        }
        seconds
    }
}

fn writing(costs: &Costs, tensors: &[PlannedTensor]) -> f64 {
    let seconds = |planned: &PlannedTensor| {
        let search = match &planned.action {
            Action::Drop | Action::Tie => return 0.0,
            Action::Keep | Action::Convert(_) => 0.0,
            Action::Quantize(_) => costs.searched_weight[0],
            Action::Blocks(recipe) if recipe.kind.codebook().is_none() => costs.searched_weight[1],
            Action::Blocks(_) => costs.searched_weight[2],
        };
        planned.tensor.elements() as f64 * (costs.moved_weight + search)
    };
    tensors.iter().map(seconds).sum()
}

impl Plan {
    /// Returns the stages in order, each with its estimated seconds.
    pub fn schedule(&self) -> Vec<(Stage, f64)> {
        let costs = Costs::of(self.processor);
        let writing = writing(&costs, &self.tensors);
        if let Some(graph) = &self.graph {
            return graph.schedule(self, writing);
        }
        let choices = self.tensors.iter().map(|planned| planned.choices.len()).max().unwrap_or(0);
        let Some(model) = &self.model else {
            let budget = self.budget.as_ref().map(|_| (Stage::Budget, choices as f64 * writing));
            return budget.into_iter().chain([(Stage::Write, writing)]).collect();
        };
        let estimator = Estimator { costs, model: &model.original };
        let mut stages = Vec::new();
        if let Some(planned) = &model.calibration {
            let pass = estimator.pass(planned.tokens);
            let before = [
                (self.smoothing.is_some(), Stage::Smooth, estimator.pass(planned.tokens / 8)),
                (
                    planned.text.is_none(),
                    Stage::Sample,
                    estimator.sampling(planned.tokens, planned.sampled_at_once),
                ),
                (planned.measures_activations, Stage::Activations, pass),
                (planned.uses_gradients, Stage::Gradients, GRADIENT_PASSES * pass),
            ];
            stages.extend(
                before.iter().filter(|it| it.0).map(|&(_, stage, seconds)| (stage, seconds)),
            );
        }
        if self.budget.is_some() {
            let measured_tokens =
                SENSITIVITY_SEQUENCES * SENSITIVITY_LENGTH * model.original.sensitivity_runs() / 2;
            let measuring =
                model.rounding().map_or(0.0, |it| estimator.pass(2 * it.tokens + measured_tokens));
            stages.push((Stage::Budget, measuring + choices as f64 * writing));
        }
        let making = match model.rounding() {
            Some(it) => (Stage::Calibrate, estimator.calibration(it, model, self) + writing),
            None => (Stage::Write, writing),
        };
        let evaluation =
            |bodies| model.evaluation.as_ref().map(|it| estimator.evaluation(it, bodies));
        for round in 0..=self.searched_limit().map_or(0, |_| USUAL_TRIALS) {
            stages.push(making);
            let bodies = if round == 0 && !self.shares_evaluation { 2.0 } else { 1.0 };
            stages.extend(evaluation(bodies).map(|seconds| (Stage::Evaluate, seconds)));
        }
        if let Some(seconds) = model.rounding().and(evaluation(1.0)) {
            stages.extend([(Stage::Baseline, writing), (Stage::Baseline, seconds)]);
        }
        stages
            .extend(model.embeddings.iter().map(|it| (Stage::Evaluate, estimator.embeddings(it))));
        stages
    }

    pub fn estimated_seconds(&self) -> f64 {
        self.schedule().iter().map(|(_, seconds)| seconds).sum()
    }
}

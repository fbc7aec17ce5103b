//! Plans the running of an ONNX graph on its samples: on how many, and in how much memory.

use super::{Plan, Processor};
use crate::engine::base::Stage;
use crate::engine::base::error::{Result, invalid};
use crate::engine::inference::{Samples, check_operators};
use crate::engine::options::{Activations, Effort, Options};
use crate::engine::recipe::{Findings, PlannedTensor};
use crate::engine::targets::onnx::{Onnx, Ranges, Use};
use crate::engine::targets::{Request, Target};

/// A batch has about so many tokens, as [`Samples::tokens_per_sample`] counts them.
const BATCH_TOKENS: u64 = 1024;
/// Samples that fill no whole batch go unused, so a few samples get small batches.
const MIN_BATCHES: u64 = 32;
/// Calibration takes so many tokens if the samples have them, and so does each half of the evaluation.
const TOKENS: u64 = 16_384;
const BEST_TOKENS: u64 = 131_072;
const MIN_SAMPLES: u64 = 16;
/// Each weight is tried alone, on as many samples as so many multiply-adds pay for.
const TRIAL_WORK: u64 = 1 << 33;
const TRIAL_SAMPLES: [u64; 2] = [2, 256];
/// A weight with more inputs is rounded plainly, since its Hessian would take over a gibibyte.
pub const MAX_CALIBRATED_INPUTS: u64 = 16_384;
/// The runtime holds a weight as it arrives, decoded and transposed.
const WEIGHT_COPIES: u64 = 3;
const USUAL_ACTIVATION_BYTES: u64 = 1 << 30;
const MAX_ACTIVATION_BYTES: u64 = 8 << 30;
/// The graph runs on the CPU, where a multiply-add takes so many seconds of one thread.
const MULTIPLY_ADD_SECONDS: f64 = 4e-11;
const THREADS_BESIDE_GPU: usize = 8;

pub struct PlannedGraph {
    pub target: Onnx,
    pub samples: Samples,
    pub batch_size: u64,
    /// These are the numbers of batches for calibration, and for each half of the evaluation.
    pub batches: [u64; 3],
    /// So many of calibration's batches also show what each weight's rounding costs.
    pub trial_batches: usize,
    /// Whether the weights are rounded with GPTQ.
    pub is_calibrated: bool,
    /// Whether the few weights that cause most of the error get wider forms.
    pub widens: bool,
    pub memory_bytes: u64,
    /// The process that runs the graph is stopped at this.
    pub memory_limit: u64,
    /// A sample takes about so many multiply-adds.
    sample_work: u64,
}

/// Refuses the options that need samples, for a job that has none.
fn check_without_samples(options: &Options) -> Result<()> {
    let needs = [
        ("limits", options.limits.bounds_outputs()),
        ("evaluate", options.evaluate),
        ("effort", options.is_calibrated()),
        ("activations", options.activations == Some(Activations::Static)),
    ];
    let problem = "as given, this needs `samples`, which is an .npz or safetensors file with an array for each of \
                   the graph's inputs";
    needs.into_iter().find(|need| need.1).map_or(Ok(()), |(key, _)| Err(invalid(key, problem)))
}

impl PlannedGraph {
    /// Returns `None` for a job that does not run the graph.
    pub(super) fn new(
        request: &Request,
        target: &Onnx,
        tensors: &[PlannedTensor],
        findings: &mut Findings,
    ) -> Result<Option<Self>> {
        let (options, network) = (&request.options, target.network());
        let Some(file) = &request.checkpoint.samples else {
            return check_without_samples(options).map(|()| None);
        };
        if options.scheme.float().is_some() {
            return Err(invalid("samples", "apply to int8 and int4, and not to dequantizing"));
        }
        findings.unless_blocked(check_operators(&network.model))?;
        let samples = Samples::open(&file.source, &network.model, &mut findings.warnings)?;
        let multiplied =
            network.weights.iter().filter(|it| it.sites.iter().any(|it| it.kind != Use::Lookup));
        let widest = multiplied
            .clone()
            .map(|it| it.matrix()[1])
            .filter(|&it| it <= MAX_CALIBRATED_INPUTS)
            .max();
        let tokens = samples.tokens_per_sample();
        let sample_work =
            multiplied.map(|it| it.tensor.elements()).sum::<u64>().saturating_mul(tokens).max(1);
        let trial_samples = (TRIAL_WORK / sample_work).clamp(TRIAL_SAMPLES[0], TRIAL_SAMPLES[1]);
        let free_batch =
            (BATCH_TOKENS / tokens).min(samples.count / MIN_BATCHES).clamp(1, trial_samples);
        let batch_size = samples.fixed_batch.unwrap_or(free_batch);
        let batches_for = |wanted: u64| (wanted / tokens).max(MIN_SAMPLES).div_ceil(batch_size);
        let half = (samples.held_out() / batch_size).min(batches_for(TOKENS));
        let calibration =
            batches_for(if options.effort == Effort::Best { BEST_TOKENS } else { TOKENS });
        let calibration = calibration.min((samples.count - 2 * samples.held_out()) / batch_size);
        let weight_bytes =
            WEIGHT_COPIES * 4 * tensors.iter().map(|it| it.tensor.elements()).sum::<u64>();
        let hessian_bytes =
            widest.filter(|_| options.is_calibrated()).map_or(0, |width| 5 * 4 * width * width);
        Ok(Some(Self {
            target: target.clone(),
            samples,
            batch_size,
            batches: [calibration, half, half],
            trial_batches: trial_samples.div_ceil(batch_size).min(calibration) as usize,
            is_calibrated: options.is_calibrated(),
            widens: !options.strict && options.effort != Effort::Fast && options.budget().is_none(),
            memory_bytes: weight_bytes + hessian_bytes + USUAL_ACTIVATION_BYTES,
            memory_limit: weight_bytes + MAX_ACTIVATION_BYTES,
            sample_work,
        }))
    }

    /// Lays the `plan` out again, with its actions as they now are and with the measured ranges.
    pub fn settle(&self, mut plan: Plan, ranges: &Ranges) -> Result<Plan> {
        for planned in &mut plan.tensors {
            planned.output_bytes = self.target.tensor_bytes(&planned.tensor, &planned.action);
        }
        plan.files = self.target.files(&plan.tensors, ranges)?;
        Ok(plan)
    }

    /// Returns the stages in order, each with its estimated seconds. `writing` is that of plain rounding.
    pub(super) fn schedule(&self, plan: &Plan, writing: f64) -> Vec<(Stage, f64)> {
        /// The Hessians and GPTQ take about as long as so many passes, and each model takes one.
        const CALIBRATION_PASSES: f64 = 7.0;
        const USUAL_ROUNDS: usize = 5;
        let threads = if let Processor::Cpu { threads } = plan.processor {
            threads
        } else {
            THREADS_BESIDE_GPU
        };
        let batch =
            (self.batch_size * self.sample_work) as f64 * MULTIPLY_ADD_SECONDS / threads as f64;
        let [calibration, half, _] = self.batches.map(|count| count as f64 * batch);
        let trials: usize =
            plan.tensors.iter().map(|it| it.choices.len().max(it.is_quantized().into())).sum();
        let trial = self.trial_batches as f64 * batch / 2.0 + writing / 4.0;
        let is_rounded = !self.target.network().rounded_values(&plan.actions()).is_empty();
        let mut stages =
            Vec::from_iter(is_rounded.then_some((Stage::Activations, 2.0 * calibration)));
        stages.extend(
            (self.widens || plan.budget.is_some())
                .then_some((Stage::Budget, trials as f64 * trial)),
        );
        let making = match self.is_calibrated {
            true => (Stage::Calibrate, CALIBRATION_PASSES * calibration + writing),
            false => (Stage::Write, writing),
        };
        for round in 0..if plan.is_search() { USUAL_ROUNDS } else { 1 } {
            stages.extend([making, (Stage::Evaluate, if round == 0 { 4.0 } else { 2.0 } * half)]);
        }
        if self.is_calibrated {
            stages.extend([(Stage::Baseline, writing), (Stage::Baseline, 2.0 * half)]);
        }
        stages
    }
}

//! The stages of a job that runs an ONNX graph: measure the activations, choose the types, calibrate and
//! write, evaluate, and hold the result against plain rounding.

use std::collections::BTreeMap;

use super::files::{self, Written};
use super::graph_quality::GraphEvaluator;
use super::quality::check_memory;
use super::smallest::SizeSearch;
use super::timer::StageTimer;
use super::work::{Lanes, Outcome, Work};
use crate::engine::base::error::Result;
use crate::engine::base::{Reason, Stage, memory};
use crate::engine::calibrate::graph::{GraphPass, Stops, Trials, measure_ranges, widen};
use crate::engine::inference::{Divergence, Interpreter, SampleSets, Values};
use crate::engine::io::{Destination, Scratch};
use crate::engine::math::Quantizing;
use crate::engine::options::{Effort, Limits};
use crate::engine::plan::{Budget, Mixes, Plan, PlannedGraph, finite};
use crate::engine::report::{MixTried, Observed, OutputQuality, Report};
use crate::engine::targets::onnx::Ranges;

/// A calibrated result whose loss is over so many times plain rounding's is not delivered.
const CLEARLY_WORSE: f64 = 1.1;
/// A budget counts a weight's nodes even where it stays in floats and needs none. They take less than this.
const NODE_BYTES: u64 = 4096;

struct GraphRun<'a, M: Quantizing> {
    lanes: Lanes<'a>,
    maths: &'a [M],
    work: Work<'a>,
    graph: &'a PlannedGraph,
    stages: StageTimer<'a>,
    interpreter: Interpreter<'a>,
    samples: Vec<Values>,
    ranges: Ranges,
    evaluator: GraphEvaluator<'a>,
}

/// A result that has been written, and how each half of the evaluation found it.
struct Evaluated {
    written: Written,
    halves: [Divergence; 2],
}

impl Evaluated {
    fn divergence(&self) -> Divergence {
        self.halves[0].clone().merged(&self.halves[1])
    }
}

pub fn run<M: Quantizing>(
    lanes: Lanes,
    maths: &[M],
    work: Work,
    graph: &PlannedGraph,
) -> Result<Outcome> {
    let Work { plan, scratch, progress, .. } = work;
    progress.schedule(plan.schedule());
    check_memory("the host", graph.memory_bytes, memory::available())?;
    // The outputs of a small model can hang on less than TF32 keeps.
    maths.iter().try_for_each(|math| math.allow_fast_products(false))?;
    let SampleSets { calibration, evaluation } =
        graph.samples.draw(graph.batches, graph.batch_size, scratch, progress)?;
    let mut job = GraphRun {
        lanes,
        maths,
        work,
        graph,
        stages: StageTimer { progress, times: Vec::new() },
        interpreter: Interpreter::start(graph.memory_limit, scratch, progress)?,
        samples: calibration,
        ranges: Ranges::new(),
        evaluator: GraphEvaluator::new(graph.target.network(), evaluation),
    };
    job.measure_ranges()?;
    let (mut chosen, mixes_tried) = match &plan.budget {
        Some(budget) => job.fit(budget)?,
        None => (job.widened()?, Vec::new()),
    };
    let (Written { files, measured }, quality) = job.deliver(&mut chosen)?;
    let report = Report::new(
        &chosen,
        &measured,
        Observed::Outputs(OutputQuality { mixes_tried, ..quality }),
    );
    Ok(Outcome {
        files,
        report: Report { stages: job.stages.times, ..report },
        calibration_cache: None,
    })
}

/// Returns the share of its tightest limit that a result uses up, squared so that it adds up as errors do.
fn share_of_limits(limits: &Limits, found: &Divergence) -> f64 {
    let share = |used: f64, allowed: f64| if used == 0.0 { 0.0 } else { used / allowed };
    let error =
        limits.max_output_error.zip(found.relative_error()).map(|(most, it)| share(it, most));
    let changed = limits
        .min_top1_agreement
        .zip(found.agreement())
        .map(|(least, it)| share(1.0 - it, 1.0 - least));
    error.into_iter().chain(changed).fold(0.0, f64::max).powi(2).min(f64::MAX)
}

impl<M: Quantizing> GraphRun<'_, M> {
    fn measure_ranges(&mut self) -> Result<()> {
        let (network, plan) = (self.graph.target.network(), self.work.plan);
        // A budget's plan has the widest choices, of which none rounds anything.
        let narrowest =
            plan.tensors.iter().map(|it| it.choices.first().unwrap_or(&it.action).clone());
        let wanted = network.rounded_values(&Vec::from_iter(narrowest));
        if !wanted.is_empty() {
            let measure = || measure_ranges(&mut self.interpreter, network, &wanted, &self.samples);
            self.ranges =
                self.stages.time(Stage::Activations, self.samples.len() as u64, measure)?;
        }
        Ok(())
    }

    /// Runs `choose` as a stage of about so many trials.
    fn with_trials<T>(
        &mut self,
        count: usize,
        choose: impl FnOnce(&mut Trials) -> Result<T>,
    ) -> Result<T> {
        let (network, samples) =
            (self.graph.target.network(), &self.samples[..self.graph.trial_batches]);
        self.stages.time(Stage::Budget, count as u64, || {
            choose(&mut Trials::new(&mut self.interpreter, network, &self.ranges, samples)?)
        })
    }

    fn widened(&mut self) -> Result<Plan> {
        let (graph, mut plan) = (self.graph, self.work.plan.clone());
        if graph.widens {
            let count = plan.tensors.iter().filter(|planned| planned.is_quantized()).count();
            for (index, action) in self.with_trials(count, |trials| widen(trials, &plan, graph))? {
                (plan.tensors[index].action, plan.tensors[index].reason) =
                    (action, Some(Reason::OutputError));
            }
        }
        graph.settle(plan, &self.ranges)
    }

    fn fit(&mut self, budget: &Budget) -> Result<(Plan, Vec<MixTried>)> {
        let plan = self.work.plan;
        let count = plan.tensors.iter().map(|planned| planned.choices.len()).sum();
        let mixes =
            budget.mixes(&self.with_trials(count, |trials| trials.of_choices(&plan.tensors))?);
        let (size, mut tried) =
            if plan.is_search() { self.search(&mixes)? } else { (budget.limit, Vec::new()) };
        let chosen = self.graph.settle(mixes.fit(size)?, &self.ranges)?;
        tried.iter_mut().for_each(|mix| mix.chosen = mix.output_bytes == chosen.output_bytes());
        Ok((chosen, tried))
    }

    /// Makes and evaluates mixes until it has the size of the smallest that holds the limits.
    fn search(&mut self, mixes: &Mixes) -> Result<(u64, Vec<MixTried>)> {
        let Work { plan: largest, scratch, .. } = self.work;
        let most =
            largest.bounded(largest.output_bytes() + NODE_BYTES * largest.tensors.len() as u64);
        let mut search = SizeSearch::new(mixes.budget.smallest..=most, 1.0);
        let mut tried = BTreeMap::new();
        while let Some(size) = search.next(|size| mixes.estimated_loss(size)) {
            let plan = self.graph.settle(mixes.fit(size)?, &self.ranges)?;
            let bytes = plan.output_bytes();
            let halves = match search.measured_before(bytes) {
                Some(halves) => halves,
                None => {
                    let made = self.make(self.usual_stage(), &plan, &Scratch::new(scratch))?;
                    tried.insert(bytes, MixTried::new(bytes, &made.divergence()));
                    made.halves.map(|half| share_of_limits(&plan.limits, &half))
                }
            };
            search.record(size, bytes, halves);
        }
        Ok((search.chosen(), tried.into_values().collect()))
    }

    fn usual_stage(&self) -> Stage {
        if self.graph.is_calibrated { Stage::Calibrate } else { Stage::Write }
    }

    /// Writes the result. If calibration has done clear harm, the plainly rounded files take the
    /// calibrated ones' place, and the plan says so.
    fn deliver(&mut self, plan: &mut Plan) -> Result<(Written, OutputQuality)> {
        let Work { destination, scratch, .. } = self.work;
        let [calibration, half, _] = self.graph.batches.map(|count| count * self.graph.batch_size);
        let quality = |found: &Divergence| OutputQuality::new(found, [calibration, 2 * half]);
        let mut made = self.make(self.usual_stage(), plan, destination)?;
        if !self.graph.is_calibrated {
            let quality = quality(&made.divergence());
            return Ok((made.written, quality));
        }
        let baseline = self.make(Stage::Baseline, plan, &Scratch::new(scratch))?;
        let (own, plain) = (made.divergence(), baseline.divergence());
        if own.loss() > CLEARLY_WORSE * plain.loss()
            && share_of_limits(&plan.limits, &plain) <= share_of_limits(&plan.limits, &own).max(1.0)
        {
            made.written.files.iter().try_for_each(|file| destination.remove(file))?;
            made = Evaluated { written: self.write(Stage::Write, plan, destination)?, ..baseline };
            plan.effort = Effort::Search;
            let message =
                "calibration made this model's outputs worse, so the result is rounded plainly";
            plan.findings.warn("calibration_discarded", message);
        }
        let plain_relative_error = plain.relative_error().and_then(finite);
        let quality = OutputQuality { plain_relative_error, ..quality(&made.divergence()) };
        Ok((made.written, quality))
    }

    /// Writes a result and evaluates it.
    fn make(
        &mut self,
        stage: Stage,
        plan: &Plan,
        destination: &dyn Destination,
    ) -> Result<Evaluated> {
        let written = self.write(stage, plan, destination)?;
        let Self { stages, interpreter, evaluator, .. } = self;
        let stage = if stage == Stage::Baseline { stage } else { Stage::Evaluate };
        let halves = stages
            .time(stage, 2, || evaluator.evaluate(interpreter, destination, &written.files))?;
        Ok(Evaluated { written, halves })
    }

    /// Any stage but `Calibrate` rounds plainly.
    fn write(
        &mut self,
        stage: Stage,
        plan: &Plan,
        destination: &dyn Destination,
    ) -> Result<Written> {
        let Self { lanes, maths, stages, interpreter, samples, ranges, .. } = self;
        let (network, actions) = (self.graph.target.network(), &plan.actions());
        let stops = &if stage == Stage::Calibrate {
            Stops::new(network, actions)
        } else {
            Stops::default()
        };
        let pass = GraphPass { maths, network, actions, ranges, stops };
        let weights: u64 = plan.tensors.iter().map(|planned| planned.tensor.elements()).sum();
        let work = Work { plan, destination, ..self.work };
        let (written, ()) = stages.time(stage, weights + pass.work(), || {
            files::write(lanes, work, &stops.matrices, |finished| {
                pass.run(interpreter, samples, finished)
            })
        })?;
        Ok(written)
    }
}

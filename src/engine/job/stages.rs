//! The stages of a job: sample a text, measure the activations, find the gradients, choose the types,
//! calibrate and write, evaluate, and hold the result against plain rounding. Most jobs only write.

use std::borrow::Cow;

use super::batch_cache::BatchCache;
use super::files::{self, Written};
use super::graph;
use super::quality::{Evaluator, check_memory, evaluate_embeddings};
use super::smallest::SizeSearch;
use super::timer::StageTimer;
use super::work::{Lanes, Outcome, Work};
use crate::engine::base::Stage;
use crate::engine::base::error::Result;
use crate::engine::calibrate::{Calibration, TokensPerExpert, estimate_losses};
use crate::engine::io::{Destination, Scratch, WrittenFile};
use crate::engine::math::Gradients;
use crate::engine::model::{
    Evaluation, Peaks, Random, Runner, Sequences, activation_peaks, sample,
};
use crate::engine::plan::{CalibrationPlan, Mixes, Plan};
use crate::engine::report::{
    CalibrationUsed, EmbeddingQuality, ExpertTokens, Judged, Observed, Report,
};

/// A calibrated result whose KL divergence is over so many times plain rounding's is not delivered.
/// Anything closer may be chance, or a loss on this text for a gain on the calibration's own kind.
const CLEARLY_WORSE: f64 = 1.05;

struct JobRun<'a, M: Gradients> {
    lanes: Lanes<'a>,
    /// The first stream runs the model.
    maths: &'a [M],
    work: Work<'a>,
    stages: StageTimer<'a>,
    calibration: Option<Calibration<'a, M>>,
    /// These are the peaks of the activations that get a fixed scale.
    peaks: Option<Peaks>,
    evaluator: Option<Evaluator<'a, M>>,
    routed: TokensPerExpert,
}

pub fn run<M: Gradients>(lanes: Lanes, maths: &[M], work: Work) -> Result<Outcome> {
    let Work { plan, progress, .. } = work;
    if let Some(planned) = &plan.graph {
        return graph::run(lanes, maths, work, planned);
    }
    progress.schedule(plan.schedule());
    maths.iter().try_for_each(|math| math.allow_fast_products(true))?;
    if let Some(model) = &plan.model {
        check_memory(lanes.device_id, model.memory_bytes, maths[0].free_bytes()?)?;
    }
    // Saved layers would belong to one of a search's mixes.
    let work = Work { layers: work.layers.filter(|_| plan.searched_limit().is_none()), ..work };
    let mut job = JobRun {
        lanes,
        maths,
        work,
        stages: StageTimer { progress, times: Vec::new() },
        calibration: None,
        peaks: None,
        evaluator: Evaluator::new(&maths[0], work),
        routed: TokensPerExpert::new(),
    };
    super::smoothing::measure(&maths[0], plan, &mut job.stages)?;
    let used = job.begin_calibration()?;
    let (chosen, sizes_tried) = match (job.measure()?, plan.searched_limit()) {
        (None, _) => (Cow::Borrowed(plan), Vec::new()),
        (Some(mixes), None) => (Cow::Owned(mixes.fit(mixes.budget.limit)?), Vec::new()),
        (Some(mixes), Some(limit)) => {
            let search = job.search(&mixes, limit)?;
            (Cow::Owned(mixes.fit(search.chosen())?), search.sizes_tried())
        }
    };
    let chosen = job.with_activation_scales(chosen);
    let (Written { files, measured }, judged) = job.deliver(&chosen)?;
    let embeddings = job.evaluate_embeddings(&chosen, &files)?;
    let experts =
        job.routed.into_iter().map(|(layer, tokens)| ExpertTokens { layer: layer as u64, tokens });
    let discarded_kl_divergence = judged.as_ref().and_then(Judged::discarded_kl_divergence);
    let calibration = used.map(|used| CalibrationUsed {
        experts: experts.collect(),
        discarded_kl_divergence,
        ..used
    });
    let report = Report::new(&chosen, &measured, Observed::Model(judged, embeddings));
    let report = Report { calibration, sizes_tried, stages: job.stages.times, ..report };
    Ok(Outcome {
        files,
        report,
        calibration_cache: job.calibration.map(|calibration| calibration.cache),
    })
}

impl<'a, M: Gradients> JobRun<'a, M> {
    fn begin_calibration(&mut self) -> Result<Option<CalibrationUsed>> {
        let Work { plan, progress, calibration_cache, layers, batch_cache, .. } = self.work;
        let Some((model, planned)) = plan.model.as_deref().zip(plan.calibrating()) else {
            return Ok(None);
        };
        let batch = BatchCache(batch_cache);
        let mut reused_notes = calibration_cache.is_some();
        let sampled_text = |runner: &Runner<M>, cached: Option<Sequences>| {
            if let Some(text) = batch.sampled_text(planned)? {
                reused_notes = true;
                return Ok(text);
            }
            let work = model.original.work(planned.tokens);
            let write = || sample(runner, planned.sampling(), Random::default());
            let text = cached.map_or_else(|| self.stages.time(Stage::Sample, work, write), Ok)?;
            batch.store_sampled_text(planned, &text).map(|()| text)
        };
        let runner = Runner::new(&self.maths[0], &model.original, planned.length, progress)?;
        let calibration =
            Calibration::begin(runner, model, planned, calibration_cache, layers, sampled_text)?;
        let used = CalibrationUsed {
            text: planned.source.name().to_owned(),
            data_set: planned.data_set.clone(),
            tokens: calibration.text.tokens.len() as u64,
            reused_notes,
            resumed_layers: calibration.resumed_layers(),
            discarded_kl_divergence: None,
            experts: Vec::new(),
        };
        self.calibration = Some(calibration);
        Ok(Some(used))
    }

    /// Learns all that does not depend on the types. Returns what a budget can choose from.
    fn measure(&mut self) -> Result<Option<Mixes<'a>>> {
        let Work { plan, progress, scratch, .. } = self.work;
        let asks = |wanted: fn(&CalibrationPlan) -> bool| plan.calibrating().is_some_and(wanted);
        if let Some(it) = self.calibration.as_ref().filter(|_| asks(|it| it.measures_activations)) {
            let peaks = || activation_peaks(&self.maths[0], &it.model.original, &it.text, progress);
            self.peaks = Some(self.stages.time(Stage::Activations, it.pass_work(), peaks)?);
        }
        let mut calibration = self.calibration.as_mut().filter(|_| asks(|it| it.rounds_weights));
        if let Some(it) = calibration.as_mut().filter(|_| asks(|it| it.uses_gradients)) {
            self.stages.time(Stage::Gradients, it.fisher_work(), || it.measure_fisher(scratch))?;
        }
        let Some(budget) = &plan.budget else { return Ok(None) };
        let work = calibration.as_ref().map_or(0, |it| it.sensitivity_work());
        self.stages.time(Stage::Budget, work, || {
            calibration.iter_mut().try_for_each(|it| it.measure_sensitivity())?;
            let measured = calibration.as_ref().map(|measured| (measured.model, &measured.cache));
            Ok(Some(budget.mixes(&estimate_losses(plan, measured, progress)?)))
        })
    }

    /// Makes and evaluates mixes until it has the smallest that holds the limit.
    fn search(&mut self, mixes: &Mixes, limit: f64) -> Result<SizeSearch> {
        let mut search =
            SizeSearch::new(mixes.budget.smallest..=self.work.plan.output_bytes(), limit);
        while let Some(size) = search.next(|size| mixes.estimated_loss(size)) {
            let plan = mixes.fit(size)?;
            let bytes = plan.output_bytes();
            let halves = match search.measured_before(bytes) {
                Some(halves) => halves,
                None => {
                    let plan = self.with_activation_scales(Cow::Owned(plan));
                    let trial = &Scratch::new(self.work.scratch);
                    let written = self.write(self.usual_stage(), &plan, trial)?;
                    self.evaluate(Stage::Evaluate, &plan, trial, &written)?.finite()?.halves
                }
            };
            search.record(size, bytes, halves);
        }
        Ok(search)
    }

    fn with_activation_scales<'p>(&self, mut plan: Cow<'p, Plan>) -> Cow<'p, Plan> {
        if let Some(peaks) = &self.peaks {
            plan.to_mut().fix_activation_scales(peaks);
        }
        plan
    }

    /// The stage in which the job's result is made.
    fn usual_stage(&self) -> Stage {
        let is_calibrated = self.work.plan.calibrating().is_some_and(|it| it.rounds_weights);
        if is_calibrated { Stage::Calibrate } else { Stage::Write }
    }

    /// Writes the result of a plan whose types are settled. If calibration has done clear harm, the
    /// plainly rounded files take the calibrated ones' place.
    fn deliver(&mut self, plan: &Plan) -> Result<(Written, Option<Judged>)> {
        let destination = self.work.destination;
        let stage = self.usual_stage();
        let written = self.write(stage, plan, destination)?;
        if self.evaluator.is_none() {
            return Ok((written, None));
        }
        let own = self.evaluate(Stage::Evaluate, plan, destination, &written)?;
        if stage == Stage::Write {
            return Ok((written, Some(Judged::Plain(own.finite()?))));
        }
        let plan = &plan.rounded_plainly();
        let scratch = Scratch::new(self.work.scratch);
        let baseline = self.write(Stage::Baseline, plan, &scratch)?;
        let plain = self.evaluate(Stage::Baseline, plan, &scratch, &baseline)?;
        drop(scratch);
        if own.kl_divergence <= CLEARLY_WORSE * plain.kl_divergence {
            let judged = Judged::Calibrated { result: own.finite()?, plain: plain.kl_divergence };
            return Ok((written, Some(judged)));
        }
        written.files.iter().try_for_each(|file| destination.remove(file))?;
        let judged = Judged::Discarded { result: plain, calibrated: own.kl_divergence };
        Ok((self.write(Stage::Write, plan, destination)?, Some(judged)))
    }

    /// Calibrated tensors are written as they are made, so that is one stage. Any other stage rounds plainly.
    fn write(
        &mut self,
        stage: Stage,
        plan: &Plan,
        destination: &dyn Destination,
    ) -> Result<Written> {
        let Self { lanes, maths, stages, calibration, routed, .. } = self;
        let work = Work { plan, destination, ..self.work };
        let calibration = calibration.as_mut().filter(|_| stage == Stage::Calibrate);
        let weights: u64 = plan.tensors.iter().map(|planned| planned.tensor.elements()).sum();
        let count = weights + calibration.as_ref().map_or(0, |it| it.quantizing_work());
        let model = plan.model.as_ref().filter(|_| calibration.is_some());
        let matrices =
            model.map(|model| model.calibrated_matrices(&plan.tensors)).unwrap_or_default();
        maths[0].allow_fast_products(true)?;
        let (written, found) = stages.time(stage, count, || {
            files::write(lanes, work, &matrices, |finished| {
                calibration.map(|it| it.quantize(&maths[1..], &matrices, finished)).transpose()
            })
        })?;
        found.into_iter().for_each(|found| *routed = found);
        Ok(written)
    }

    fn evaluate_embeddings(
        &mut self,
        plan: &Plan,
        files: &[WrittenFile],
    ) -> Result<Option<EmbeddingQuality>> {
        let Some(model) = plan.model.as_deref() else { return Ok(None) };
        let Some(planned) = &model.embeddings else { return Ok(None) };
        let work = Work { plan, ..self.work };
        let evaluate = || evaluate_embeddings(&self.maths[0], work, (model, planned), files);
        self.stages
            .time(Stage::Evaluate, 2 * model.original.work(planned.inputs.tokens()), evaluate)
            .map(Some)
    }

    fn evaluate(
        &mut self,
        stage: Stage,
        plan: &Plan,
        destination: &dyn Destination,
        written: &Written,
    ) -> Result<Evaluation> {
        let evaluator =
            self.evaluator.as_mut().expect("calibration and a limit on KL imply an evaluator");
        self.stages
            .time(stage, evaluator.work(), || evaluator.evaluate(plan, destination, &written.files))
    }
}

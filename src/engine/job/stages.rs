//! The stages of a job: sample a text, measure the activations, find the gradients, choose the types,
//! calibrate and write, evaluate. Most jobs only write.

use std::borrow::Cow;
use std::time::Instant;

use super::quality::{self, check_memory};
use super::shared::Shared;
use super::smallest::{Search, USUAL_TRIALS};
use super::{Device, Outcome, Work, files};
use crate::engine::base::error::Result;
use crate::engine::calibrate::{Calibration, Routed, Start, damages};
use crate::engine::io::{Destination, Scratch, WrittenFile};
use crate::engine::math::Gradients;
use crate::engine::model::{Evaluation, HiddenStates, Peaks, activation_peaks};
use crate::engine::plan::{Calibrating, Mixes, Plan};
use crate::engine::report::{CalibrationUsed, ExpertTokens, ModelQuality, Report, StageTime};

#[derive(Default)]
struct Stages(Vec<StageTime>);

impl Stages {
    /// Runs a stage in a span of its own, and adds to the time that it has taken.
    fn time<T>(&mut self, stage: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = tracing::info_span!("stage", stage).entered();
        let start = Instant::now();
        let result = body()?;
        let seconds = start.elapsed().as_secs_f64();
        tracing::info!(seconds, "stage finished");
        match self.0.iter_mut().find(|earlier| earlier.stage == stage) {
            Some(earlier) => earlier.seconds += seconds,
            None => self.0.push(StageTime { stage: stage.to_owned(), seconds }),
        }
        Ok(result)
    }
}

struct Job<'a, M: Gradients> {
    device: &'a mut Device,
    /// The first runs the model.
    maths: &'a [M],
    work: Work<'a>,
    stages: Stages,
    calibration: Option<Calibration<'a, M>>,
    /// Of the activations that get a fixed scale.
    peaks: Option<Peaks>,
    /// The original's on the evaluation text, once it has been run.
    expected: Option<HiddenStates>,
}

/// One set of result files.
struct Made {
    files: Vec<WrittenFile>,
    report: Report,
    evaluation: Option<Evaluation>,
    routed: Routed,
}

pub fn run<M: Gradients>(device: &mut Device, maths: &[M], work: Work) -> Result<Outcome> {
    let Work { plan, progress, .. } = work;
    let rounds = plan.searched_limit().map_or(1, |_| USUAL_TRIALS + 1);
    progress.expect(rounds * plan.tensors.iter().map(|it| it.tensor.elements()).sum::<u64>());
    maths.iter().try_for_each(|math| math.allow_tf32(true))?;
    if let Some(model) = &plan.model {
        check_memory(device, model.memory_bytes, maths[0].free_bytes()?)?;
        let evaluated = model.evaluation.as_ref().map_or(0, |(text, _)| text.tokens.len());
        progress.expect((1 + rounds) * model.original.work(evaluated));
    }
    // Saved layers would belong to one of a search's mixes.
    let work = Work { layers: work.layers.filter(|_| rounds == 1), ..work };
    let stages = Stages::default();
    let mut job =
        Job { device, maths, work, stages, calibration: None, peaks: None, expected: None };
    let used = job.begin_calibration(rounds)?;
    let (chosen, sizes_tried) = match (job.measure()?, plan.searched_limit()) {
        (None, _) => (Cow::Borrowed(plan), Vec::new()),
        (Some(mixes), None) => (Cow::Owned(mixes.fit(mixes.budget.limit)?), Vec::new()),
        (Some(mixes), Some(limit)) => {
            let search = job.search(&mixes, limit)?;
            (Cow::Owned(mixes.fit(search.chosen())?), search.sizes_tried())
        }
    };
    let Made { files, report, routed, .. } = job.make(chosen, work.destination)?;
    let experts =
        routed.into_iter().map(|(layer, tokens)| ExpertTokens { layer: layer as u64, tokens });
    let calibration = used.map(|used| CalibrationUsed { experts: experts.collect(), ..used });
    let report = Report { calibration, sizes_tried, stages: job.stages.0, ..report };
    Ok(Outcome { files, report, notes: job.calibration.map(|calibration| calibration.notes) })
}

impl<'a, M: Gradients> Job<'a, M> {
    /// The model will be quantized so many `rounds`.
    fn begin_calibration(&mut self, rounds: u64) -> Result<Option<CalibrationUsed>> {
        let Work { plan, progress, notes, layers, shared, .. } = self.work;
        let Some((model, planned)) = plan.model.as_deref().zip(plan.calibrating()) else {
            return Ok(None);
        };
        let (mut start, shared) = (Start::new(notes, layers)?, Shared(shared));
        let offered = if planned.text.is_none() { shared.sampled_text(planned)? } else { None };
        let was_offered = offered.is_some();
        offered.into_iter().for_each(|text| start.adopt(text));
        progress.expect(start.work(model, planned, plan.budget.is_some(), rounds));
        let (samples, math) = (start.samples(planned), &self.maths[0]);
        let begin = || Calibration::begin(math, model, planned, start, progress);
        let calibration = if samples { self.stages.time("sample", begin) } else { begin() }?;
        if planned.text.is_none() && !was_offered {
            shared.offer_sampled_text(planned, &calibration.text)?;
        }
        let used = CalibrationUsed {
            text: planned.source.name().to_owned(),
            tokens: calibration.text.tokens.len() as u64,
            reused_notes: notes.is_some() || was_offered,
            resumed_layers: calibration.resumed_layers(),
            experts: Vec::new(),
        };
        self.calibration = Some(calibration);
        Ok(Some(used))
    }

    /// Learns all that does not depend on the types. Returns what a budget can choose from.
    fn measure(&mut self) -> Result<Option<Mixes<'a>>> {
        let Work { plan, progress, scratch, .. } = self.work;
        let asks = |wanted: fn(&Calibrating) -> bool| plan.calibrating().is_some_and(wanted);
        if let Some(it) = self.calibration.as_ref().filter(|_| asks(|it| it.measures_activations)) {
            let peaks = || activation_peaks(&self.maths[0], &it.model.original, &it.text, progress);
            self.peaks = Some(self.stages.time("activations", peaks)?);
        }
        let mut calibration = self.calibration.as_mut().filter(|_| asks(|it| it.rounds_weights));
        if let Some(calibration) = calibration.as_mut().filter(|_| asks(|it| it.uses_gradients)) {
            self.stages.time("gradients", || calibration.measure_fisher(scratch))?;
        }
        let Some(budget) = &plan.budget else { return Ok(None) };
        self.stages.time("budget", || {
            calibration.iter_mut().try_for_each(|it| it.probe())?;
            let probed = calibration.as_ref().map(|probed| (probed.model, &probed.notes));
            Ok(Some(budget.mixes(&damages(plan, probed, progress)?)))
        })
    }

    /// Makes and evaluates mixes until it has the smallest that holds the limit.
    fn search(&mut self, mixes: &Mixes, limit: f64) -> Result<Search> {
        let mut search = Search::new(mixes.budget.smallest..=self.work.plan.output_bytes(), limit);
        while let Some(size) = search.next(|size| mixes.damage(size)) {
            let plan = mixes.fit(size)?;
            let bytes = plan.output_bytes();
            let halves = match search.measured_before(bytes) {
                Some(halves) => halves,
                None => {
                    let made = self.make(Cow::Owned(plan), &Scratch::new(self.work.scratch))?;
                    made.evaluation.expect("a limit on KL divergence implies `evaluate`").halves
                }
            };
            search.record(size, bytes, halves);
        }
        Ok(search)
    }

    /// Writes a plan whose types are settled, and evaluates the files if the job asks for that.
    fn make(&mut self, mut plan: Cow<Plan>, destination: &dyn Destination) -> Result<Made> {
        let Self { device, maths, stages, calibration, expected, .. } = self;
        if let Some(peaks) = &self.peaks {
            plan.to_mut().fix_activation_scales(peaks);
        }
        let work = Work { plan: &plan, destination, ..self.work };
        let calibration = calibration.as_mut().filter(|it| it.model.rounding().is_some());
        maths[0].allow_tf32(true)?;
        // Calibrated tensors are written as they are made, so that is one stage.
        let (files, measured, routed) =
            stages.time(if calibration.is_some() { "calibrate" } else { "write" }, || {
                files::write(device, work, |calibrated| {
                    calibration.map(|it| it.quantize(&maths[1..], calibrated)).transpose()
                })
            })?;
        let (mut evaluation, mut quality) = (None, None);
        if let Some(model) = &plan.model
            && let Some((text, source)) = &model.evaluation
        {
            let evaluate = || quality::of_written(&maths[0], work, model, text, &files, expected);
            let found = evaluation.insert(stages.time("evaluate", evaluate)?);
            quality = Some(ModelQuality::new(found, source, text.length));
        }
        let report = Report::new(&plan, &measured, quality);
        Ok(Made { files, report, evaluation, routed: routed.unwrap_or_default() })
    }
}

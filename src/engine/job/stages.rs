//! The stages of a job: sample a text, measure the activations, find the gradients, choose the types,
//! calibrate and write, evaluate. Most jobs only write.

use std::borrow::Cow;
use std::time::Instant;

use super::{Device, Outcome, Work, files};
use crate::engine::base::error::{Fault, Result};
use crate::engine::calibrate::{Calibration, Start, damages};
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile};
use crate::engine::io::WrittenFile;
use crate::engine::math::{Gradients, Math};
use crate::engine::model::{Runner, activation_peaks, evaluate};
use crate::engine::plan::{Calibrating, Plan, PlannedModel};
use crate::engine::report::{CalibrationUsed, ExpertTokens, ModelQuality, Report, StageTime};

#[derive(Default)]
struct Stages(Vec<StageTime>);

impl Stages {
    /// Runs a stage in a span of its own, and notes how long it took.
    fn time<T>(&mut self, stage: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = tracing::info_span!("stage", stage).entered();
        let start = Instant::now();
        let result = body()?;
        let seconds = start.elapsed().as_secs_f64();
        tracing::info!(seconds, "stage finished");
        self.0.push(StageTime { stage: stage.to_owned(), seconds });
        Ok(result)
    }
}

/// The first of `maths` runs the model.
pub fn run<M: Gradients>(device: &mut Device, maths: &[M], work: Work) -> Result<Outcome> {
    let math = &maths[0];
    let model = work.plan.model.as_deref();
    let mut stages = Stages::default();
    work.progress.expect(work.plan.tensors.iter().map(|planned| planned.tensor.elements()).sum());
    maths.iter().try_for_each(|math| math.allow_tf32(true))?;
    if let Some(model) = model {
        check_memory(device, model.memory_bytes, math.free_bytes()?)?;
        let evaluated = model.evaluation.as_ref().map_or(0, |(text, _)| text.tokens.len());
        work.progress.expect(2 * model.original.work(evaluated));
    }
    let mut calibration = begin_calibration(math, work, &mut stages)?;
    let used = work.plan.calibrating().zip(calibration.as_ref()).map(|(planned, calibration)| {
        CalibrationUsed {
            text: planned.source.name().to_owned(),
            tokens: calibration.text.tokens.len() as u64,
            reused_notes: work.notes.is_some(),
            resumed_layers: calibration.resumed_layers(),
            experts: Vec::new(),
        }
    });
    let plan = settle(math, work, calibration.as_mut(), &mut stages)?;
    let work = Work { plan: &plan, ..work };
    let only_measured = calibration.take_if(|it| it.model.rounding().is_none()).map(|it| it.notes);
    // Calibrated tensors are written as they are made, so that is one stage.
    let (files, measured, learned) =
        stages.time(if calibration.is_some() { "calibrate" } else { "write" }, || {
            files::write(device, work, |calibrated| {
                calibration.map(|it| it.quantize(&maths[1..], calibrated)).transpose()
            })
        })?;
    let (notes, routed) = learned.unzip();
    let experts = routed
        .into_iter()
        .flatten()
        .map(|(layer, tokens)| ExpertTokens { layer: layer as u64, tokens });
    let used = used.map(|used| CalibrationUsed { experts: experts.collect(), ..used });
    let quality = model.map(|model| measure_quality(math, work, model, &files, &mut stages));
    let report = Report::new(work.plan, &measured, quality.transpose()?.flatten());
    let notes = notes.or(only_measured);
    Ok(Outcome { files, report: Report { calibration: used, stages: stages.0, ..report }, notes })
}

/// Settles all that the plan left open: the scales of activations, and a budget's types.
fn settle<'a, M: Gradients>(
    math: &M,
    work: Work<'a>,
    calibration: Option<&mut Calibration<M>>,
    stages: &mut Stages,
) -> Result<Cow<'a, Plan>> {
    let asks = |wanted: fn(&Calibrating) -> bool| work.plan.calibrating().is_some_and(wanted);
    let peaks = calibration.as_ref().filter(|_| asks(|it| it.measures_activations)).map(|it| {
        stages.time("activations", || {
            activation_peaks(math, &it.model.original, &it.text, work.progress)
        })
    });
    let peaks = peaks.transpose()?;
    let mut calibration = calibration.filter(|_| asks(|it| it.rounds_weights));
    if let Some(calibration) = calibration.as_mut().filter(|_| asks(|it| it.uses_gradients)) {
        stages.time("gradients", || calibration.measure_fisher(work.scratch))?;
    }
    let mut plan = Cow::Borrowed(work.plan);
    if let Some(budget) = &work.plan.budget {
        plan = Cow::Owned(stages.time("budget", || {
            calibration.iter_mut().try_for_each(|it| it.probe())?;
            let probed = calibration.as_ref().map(|probed| (probed.model, &probed.notes));
            budget.fit(&damages(work.plan, probed, work.progress)?)
        })?);
    }
    if let Some(peaks) = peaks {
        plan.to_mut().fix_activation_scales(&peaks);
    }
    Ok(plan)
}

fn begin_calibration<'a, M: Gradients>(
    math: &'a M,
    work: Work<'a>,
    stages: &mut Stages,
) -> Result<Option<Calibration<'a, M>>> {
    let Some((model, planned)) = work.plan.model.as_deref().zip(work.plan.calibrating()) else {
        return Ok(None);
    };
    let start = Start::new(work.notes, work.layers)?;
    work.progress.expect(start.work(model, planned, work.plan.budget.is_some()));
    let samples = start.samples(planned);
    let begin = || Calibration::begin(math, model, planned, start, work.progress);
    if samples { stages.time("sample", begin) } else { begin() }.map(Some)
}

fn check_memory(device: &Device, needed: u64, free: u64) -> Result<()> {
    if needed <= free {
        return Ok(());
    }
    Err(Fault::InsufficientMemory.because(format!(
        "running this model needs {} MiB on {}, and {} MiB are free; use a larger worker, or effort=search without evaluate",
        needed.div_ceil(1 << 20),
        device.id,
        free >> 20
    )))
}

/// `None` unless the job asks for it.
fn measure_quality<M: Math>(
    math: &M,
    work: Work,
    model: &PlannedModel,
    files: &[WrittenFile],
    stages: &mut Stages,
) -> Result<Option<ModelQuality>> {
    let Some((text, source)) = &model.evaluation else { return Ok(None) };
    let evaluation = stages.time("evaluate", || {
        let mut written = Vec::new();
        for file in files.iter().filter(|file| describes_weights(work.plan, &file.path)) {
            written
                .push(InputFile { path: file.path.clone(), source: work.destination.open(file)? });
        }
        let written = Checkpoint::open(written)?;
        let (result, formats) = (model.result(&written)?, work.plan.activation_formats(&written)?);
        let round = |activation, values: &M::Matrix| {
            formats.get(&activation).map(|&it| math.round_activations(values, it)).transpose()
        };
        math.allow_tf32(false)?;
        let runner = |model| Runner::new(math, model, text.length, work.progress);
        let mut served = runner(&result)?;
        served.hook = Some(&round);
        evaluate([runner(&model.original)?, served], text)
    })?;
    Ok(Some(ModelQuality::new(&evaluation, source, text.length)))
}

fn describes_weights(plan: &Plan, path: &str) -> bool {
    let holds_weights = plan.files.iter().any(|file| file.path == path && !file.tensors.is_empty());
    holds_weights || path == CONFIG || path.ends_with(".index.json")
}

//! The stages of a job: sample a text, choose the types, calibrate and write, evaluate. Most jobs
//! only write.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};

use serde::{Deserialize, Serialize};

use super::calibrate::Calibrated;
use super::damage::damages;
use super::pool::Pool;
use super::{Device, Outcome, Work, files};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::lock;
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile};
use crate::engine::io::WrittenFile;
use crate::engine::math::Math;
use crate::engine::model::{Input, Runner, Sequences, evaluate};
use crate::engine::plan::{Calibrating, Plan, PlannedModel};
use crate::engine::report::{CalibrationUsed, ModelQuality, Report};

/// What calibration learns of a model, whatever the scheme. With the notes of an earlier job on the
/// same checkpoint, text and device, a job gives the same bytes sooner.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Notes {
    pub sampled: Option<Sequences>,
    /// For each of the model's inputs. Empty until they have been surveyed.
    pub importance: Vec<Vec<f32>>,
    /// Empty until a job with a budget has probed the model.
    pub sensitivities: BTreeMap<String, f64>,
}

/// A calibration that has its text.
struct Calibration<'a, M: Math> {
    model: &'a PlannedModel,
    runner: Runner<'a, M>,
    text: Sequences,
    notes: Notes,
}

impl<'a, M: Math> Calibration<'a, M> {
    fn begin(
        math: &'a M,
        work: Work<'a>,
        model: &'a PlannedModel,
        planned: &Calibrating,
    ) -> Result<Self> {
        let (original, mut notes) = (&model.original, work.notes.cloned().unwrap_or_default());
        let (pass, has_budget) = (original.work(planned.tokens), work.plan.budget.is_some());
        let stages = [
            (planned.text.is_none() && notes.sampled.is_none(), pass),
            (has_budget && notes.importance.is_empty(), pass),
            (has_budget && notes.sensitivities.is_empty(), original.probing_work()),
            (true, pass),
        ];
        work.progress
            .expect(stages.iter().filter(|(is_due, _)| *is_due).map(|(_, work)| work).sum());
        let runner = Runner::new(math, original, work.progress)?;
        let text = match planned.text.as_ref().or(notes.sampled.as_ref()) {
            Some(text) => text.clone(),
            None => notes.sampled.insert(runner.sample(planned.tokens)?).clone(),
        };
        Ok(Self { model, runner, text, notes })
    }

    /// Completes the notes with what choosing types needs.
    fn probe(&mut self) -> Result<()> {
        let Self { runner, text, notes, .. } = self;
        if notes.importance.is_empty() {
            runner.survey(text, |input| {
                notes.importance.push(input.statistics(runner.math)?.product_importance);
                Ok(())
            })?;
        }
        if notes.sensitivities.is_empty() {
            notes.sensitivities = runner.sensitivities(text)?;
        }
        Ok(())
    }

    /// Runs the text, while each of the `helpers` takes an input at a time and rounds its readers.
    fn quantize(
        self,
        helpers: &[M],
        work: Work,
        pool: &Pool,
        calibrated: &Calibrated,
    ) -> Result<Notes> {
        let Self { model, runner, text, notes } = self;
        let spare = runner.math.free_bytes()?.saturating_sub(model.memory_bytes);
        let helpers =
            helpers.iter().take(1 + (spare / 2 / model.original.rounding_bytes()) as usize);
        let (sender, inputs) = mpsc::sync_channel::<Input<M::Matrix>>(0);
        let (inputs, importance) = (Arc::new(Mutex::new(inputs)), Mutex::new(BTreeMap::new()));
        let round = |math: &M, input: Input<M::Matrix>| {
            let (number, places) =
                (input.number, Vec::from_iter(input.readers.iter().map(|name| model.places[name])));
            let statistics = input.statistics(math)?;
            for index in places.into_iter().filter(|&index| calibrated.expects(index)) {
                calibrated.add((math, pool), work, index, &statistics)?;
            }
            lock(&importance).insert(number, statistics.product_importance);
            Ok(())
        };
        let mut results = std::thread::scope(|scope| {
            let spawn = |math| {
                let (inputs, round) = (inputs.clone(), &round);
                let help = move || {
                    std::iter::from_fn(|| lock(&inputs).recv().ok())
                        .try_for_each(|input| round(math, input))
                };
                scope.spawn(move || work.progress.cancel_on_failure(help))
            };
            let threads = Vec::from_iter(helpers.map(spawn));
            // So that sending fails once every helper has.
            drop(inputs);
            let surveyed =
                runner.survey(&text, move |input| sender.send(input).or(Err(Error::Cancelled)));
            let helped =
                threads.into_iter().map(|thread| thread.join().unwrap_or(Err(Error::Cancelled)));
            Vec::from_iter(helped.chain([surveyed]))
        });
        results.sort_by_key(|result| matches!(result, Err(Error::Cancelled)));
        results.into_iter().collect::<Result<()>>()?;
        let importance = std::mem::take(&mut *lock(&importance)).into_values().collect();
        Ok(Notes { importance, ..notes })
    }
}

/// The first of `maths` runs the model.
pub fn run<M: Math>(device: &mut Device, maths: &[M], work: Work) -> Result<Outcome> {
    let (math, model) = (&maths[0], work.plan.model.as_deref());
    work.progress.expect(work.plan.tensors.iter().map(|planned| planned.tensor.elements()).sum());
    maths.iter().try_for_each(|math| math.allow_tf32(true))?;
    if let Some(model) = model {
        check_memory(device, model.memory_bytes, math.free_bytes()?)?;
        let evaluated = model.evaluation.as_ref().map_or(0, |(text, _)| text.tokens.len());
        work.progress.expect(2 * model.original.work(evaluated));
    }
    let planned = model.zip(work.plan.calibrating());
    let calibration =
        planned.map(|(model, planned)| Calibration::begin(math, work, model, planned));
    let (mut calibration, mut fitted) = (calibration.transpose()?, None);
    if let Some(budget) = &work.plan.budget {
        calibration.iter_mut().try_for_each(Calibration::probe)?;
        let probed =
            calibration.as_ref().map(|calibration| (calibration.model, &calibration.notes));
        fitted = Some(budget.fit(&damages(work, probed)?)?);
    }
    let work = Work { plan: fitted.as_ref().unwrap_or(work.plan), ..work };
    let used =
        planned.zip(calibration.as_ref()).map(|((_, planned), calibration)| CalibrationUsed {
            text: planned.source.name().to_owned(),
            tokens: calibration.text.tokens.len() as u64,
            reused_notes: work.notes.is_some(),
        });
    let (files, measured, notes) = files::write(device, work, |pool, calibrated| {
        calibration.map(|it| it.quantize(&maths[1..], work, pool, calibrated)).transpose()
    })?;
    let quality = model.map(|model| measure_quality(math, work, model, &files)).transpose()?;
    let report =
        Report { calibration: used, ..Report::new(work.plan, &measured, quality.flatten()) };
    Ok(Outcome { files, report, notes })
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
) -> Result<Option<ModelQuality>> {
    let Some((text, source)) = &model.evaluation else { return Ok(None) };
    let mut stored = Vec::new();
    for file in files.iter().filter(|file| describes_weights(work.plan, &file.path)) {
        stored.push(InputFile { path: file.path.clone(), source: work.destination.open(file)? });
    }
    let result = model.result(work.plan, Checkpoint::open(stored)?)?;
    math.allow_tf32(false)?;
    let runner = |model| Runner::new(math, model, work.progress);
    evaluate([runner(&model.original)?, runner(&result)?], text, source).map(Some)
}

fn describes_weights(plan: &Plan, path: &str) -> bool {
    let holds_weights = plan.files.iter().any(|file| file.path == path && !file.tensors.is_empty());
    holds_weights || path == CONFIG || path.ends_with(".index.json")
}

//! The stages of a job that runs its model or has a budget: sample, choose, calibrate, write, evaluate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calibrate::Calibrated;
use super::damage::damages;
use super::{Device, Outcome, Work};
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile};
use crate::engine::error::{Fault, Result};
use crate::engine::io::WrittenFile;
use crate::engine::kernels::math::Math;
use crate::engine::model::{Runner, Sequences, evaluate};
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
        math.allow_rough_products(true)?;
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
            runner.survey(text, |_, statistics| {
                notes.importance.push(statistics.importance);
                Ok(())
            })?;
        }
        if notes.sensitivities.is_empty() {
            notes.sensitivities = runner.sensitivities(text)?;
        }
        Ok(())
    }

    fn quantize(
        mut self,
        device: &mut Device,
        work: Work,
        calibrated: &mut Calibrated,
    ) -> Result<Notes> {
        self.notes.importance.clear();
        self.runner.survey(&self.text, |names, statistics| {
            for name in names {
                let index = self.model.places[name];
                calibrated.add((self.runner.math, &mut device.lanes), work, index, &statistics)?;
            }
            self.notes.importance.push(statistics.importance);
            Ok(())
        })?;
        Ok(self.notes)
    }
}

pub fn run<M: Math>(device: &mut Device, math: &M, work: Work) -> Result<Outcome> {
    let model = work.plan.model.as_deref();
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
    let mut calibrated = Calibrated::new(work);
    let notes = calibration.map(|calibration| calibration.quantize(device, work, &mut calibrated));
    let notes = notes.transpose()?;
    let (files, measured) = device.write(work, &calibrated)?;
    drop(calibrated);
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
    math.allow_rough_products(false)?;
    let runner = |model| Runner::new(math, model, work.progress);
    evaluate([runner(&model.original)?, runner(&result)?], text, source).map(Some)
}

fn describes_weights(plan: &Plan, path: &str) -> bool {
    let holds_weights = plan.files.iter().any(|file| file.path == path && !file.tensors.is_empty());
    holds_weights || path == CONFIG || path.ends_with(".index.json")
}

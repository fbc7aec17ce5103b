//! Runs a text through the model, and uses what it shows to round the weights and choose their types.

mod damage;
mod finished;
mod gptq;
mod hessian;
mod sensitivity;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};

use serde::{Deserialize, Serialize};

pub use damage::damages;
pub use finished::Calibrated;
pub use hessian::Routed;

use self::hessian::Hessian;
use super::base::error::{Error, Result};
use super::base::{Progress, lock};
use super::encode::Pool;
use super::math::Math;
use super::model::{Runner, Sequences};
use super::plan::{Calibrating, PlannedModel};

/// What calibration learns of a model, whatever the scheme. With the notes of an earlier job on the
/// same checkpoint, text and device, a job gives the same bytes sooner.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Notes {
    pub sampled: Option<Sequences>,
    /// For each input of a representative weight. Empty until they have been surveyed.
    pub importance: Vec<Vec<f32>>,
    /// By the name of each representative weight. Empty until a budget has probed the model.
    pub sensitivities: BTreeMap<String, f64>,
}

/// A calibration that has its text.
pub struct Calibration<'a, M: Math> {
    pub model: &'a PlannedModel,
    runner: Runner<'a, M>,
    pub text: Sequences,
    pub notes: Notes,
}

impl Notes {
    /// What a calibration that starts with these notes adds to the progress.
    pub fn work_left(&self, model: &PlannedModel, planned: &Calibrating, has_budget: bool) -> u64 {
        let pass = model.original.work(planned.tokens);
        let stages = [
            (planned.text.is_none() && self.sampled.is_none(), pass),
            (has_budget && self.importance.is_empty(), pass),
            (has_budget && self.sensitivities.is_empty(), sensitivity::work(&model.original)),
            (true, pass),
        ];
        stages.iter().filter(|(is_due, _)| *is_due).map(|(_, work)| work).sum()
    }
}

impl<'a, M: Math> Calibration<'a, M> {
    /// Has the model write the text, unless the plan or the notes have one.
    pub fn begin(
        math: &'a M,
        model: &'a PlannedModel,
        planned: &Calibrating,
        mut notes: Notes,
        progress: &'a Progress,
    ) -> Result<Self> {
        let runner = Runner::new(math, &model.original, planned.length, progress)?;
        let text = match planned.text.as_ref().or(notes.sampled.as_ref()) {
            Some(text) => text.clone(),
            None => notes.sampled.insert(runner.sample(planned.tokens, planned.length)?).clone(),
        };
        Ok(Self { model, runner, text, notes })
    }

    /// Completes the notes with what choosing types needs.
    pub fn probe(&mut self) -> Result<()> {
        let Self { runner, text, notes, .. } = self;
        if notes.importance.is_empty() {
            let mut importance = BTreeMap::new();
            hessian::survey(runner, text, |hessian| {
                if hessian.is_representative {
                    importance.insert(
                        hessian.input,
                        hessian.factor(runner.math, runner.progress)?.product_importance,
                    );
                }
                Ok(())
            })?;
            notes.importance = importance.into_values().collect();
        }
        if notes.sensitivities.is_empty() {
            notes.sensitivities = sensitivity::measure(runner, text)?;
        }
        Ok(())
    }

    /// Runs the text, while each of the `helpers` takes an input at a time and rounds its readers.
    pub fn quantize(
        self,
        helpers: &[M],
        pool: &Pool,
        calibrated: &Calibrated,
    ) -> Result<(Notes, Routed)> {
        let Self { model, runner, text, notes } = self;
        let spare = runner.math.free_bytes()?.saturating_sub(model.memory_bytes);
        let helpers =
            helpers.iter().take(1 + (spare / 2 / model.original.rounding_bytes()) as usize);
        let (sender, hessians) = mpsc::sync_channel::<Hessian<M::Matrix>>(0);
        let hessians = Arc::new(Mutex::new(hessians));
        let importance = Mutex::new(BTreeMap::new());
        let round = |math: &M, hessian: Hessian<M::Matrix>| {
            let Hessian { input, is_representative, .. } = hessian;
            let factored = hessian.factor(math, runner.progress)?;
            for reader in calibrated.readers(input) {
                gptq::quantize(math, pool, calibrated, reader, &factored)?;
            }
            lock(&importance)
                .extend(is_representative.then_some((input, factored.product_importance)));
            Ok(())
        };
        let mut routed = Routed::new();
        let mut results = std::thread::scope(|scope| {
            let spawn = |math| {
                let (hessians, round) = (hessians.clone(), &round);
                let help = move || {
                    std::iter::from_fn(|| lock(&hessians).recv().ok())
                        .try_for_each(|hessian| round(math, hessian))
                };
                scope.spawn(move || runner.progress.cancel_on_failure(help))
            };
            let threads = Vec::from_iter(helpers.map(spawn));
            // So that sending fails once every helper has.
            drop(hessians);
            let send = move |hessian| sender.send(hessian).or(Err(Error::Cancelled));
            let surveyed = hessian::survey(&runner, &text, send).map(|found| routed = found);
            let helped =
                threads.into_iter().map(|thread| thread.join().unwrap_or(Err(Error::Cancelled)));
            Vec::from_iter(helped.chain([surveyed]))
        });
        results.sort_by_key(|result| matches!(result, Err(Error::Cancelled)));
        results.into_iter().collect::<Result<()>>()?;
        let importance = std::mem::take(&mut *lock(&importance)).into_values().collect();
        Ok((Notes { importance, ..notes }, routed))
    }
}

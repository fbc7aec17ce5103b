//! Runs a text through the model, and uses what it shows to round the weights and choose their types.

mod damage;
mod experts;
mod finished;
mod gptq;
mod helpers;
mod hessian;
mod importance;
mod sensitivity;
mod sequential;
mod stops;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use damage::damages;
pub use finished::Calibrated;

use self::gptq::Rounding;
use self::sequential::{Activations, Pass};
use super::base::Progress;
use super::base::error::Result;
use super::encode::Pool;
use super::math::Math;
use super::model::{BATCH_TOKENS, Batch, Runner, Sequences};
use super::plan::{Calibrating, PlannedModel};

/// Quantizing the layers takes about as long as running the text so many times.
const QUANTIZING_RUNS: usize = 4;

/// For each layer with experts, how many tokens went to each of them.
pub type Routed = BTreeMap<usize, Vec<u64>>;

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
            (true, QUANTIZING_RUNS as u64 * pass),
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
            notes.importance = importance::survey(runner, text)?;
        }
        if notes.sensitivities.is_empty() {
            notes.sensitivities = sensitivity::measure(runner, text)?;
        }
        Ok(())
    }

    /// Quantizes layer after layer. The `helpers` round the parts of a matrix, or take an expert each.
    pub fn quantize(
        self,
        helpers: &[M],
        pool: &Pool,
        calibrated: &Calibrated,
    ) -> Result<(Notes, Routed)> {
        let Self { model, runner, text, notes } = self;
        let spare = runner.math.free_bytes()?.saturating_sub(model.memory_bytes);
        let fitting = 1 + (spare / 4 / model.original.rounding_bytes()) as usize;
        let pass = Pass {
            runner: &runner,
            rounding: &Rounding { pool, calibrated },
            helpers: &helpers[..fitting.min(helpers.len())],
            spare_bytes: spare / 2,
        };
        let tokens = text.tokens.len();
        let batches = || Batch::of_text(&text, BATCH_TOKENS);
        let mut activations = Activations {
            original: batches(),
            quantized: batches(),
            tokens,
            token_weights: Vec::new(),
        };
        let mut routed = Routed::new();
        for (number, layer) in model.original.spec().body.iter().enumerate() {
            let counts = pass.layer(layer, &mut activations)?;
            if !counts.is_empty() {
                // The body begins with the embedding.
                routed.insert(number - 1, counts);
            }
            runner.count(QUANTIZING_RUNS * tokens);
        }
        pass.head(activations)?;
        Ok((notes, routed))
    }
}

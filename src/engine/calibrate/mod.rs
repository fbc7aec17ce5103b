//! Runs a text through the model, and uses what it shows to round the weights and choose their types.

mod damage;
mod experts;
mod finished;
mod fisher;
mod gptq;
mod helpers;
mod hessian;
mod importance;
mod resume;
mod sensitivity;
mod sequential;
mod slab;
mod stops;
mod yaqa;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use damage::damages;
pub use finished::Calibrated;

use self::fisher::Fisher;
use self::gptq::Rounding;
use self::importance::Surveyed;
use self::resume::{Saved, Saver, State};
use self::sequential::{Activations, Pass};
use super::base::Progress;
use super::base::error::Result;
use super::io::LayerStore;
use super::math::Gradients;
use super::model::{Batch, Runner, Sequences, batch_tokens};
use super::plan::{Calibrating, PlannedModel};
use super::spec::{ModelSpec, WeightId};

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
    inputs: Vec<Surveyed>,
    /// By the name of each representative weight. Empty until a budget has probed the model.
    sensitivities: BTreeMap<String, f64>,
    /// Takes the place of some of those after a backward pass. `None` until a budget has had one.
    by_gradients: Option<BTreeMap<String, f64>>,
}

impl Notes {
    /// The readers of each input that was surveyed.
    fn surveyed<'a>(
        &'a self,
        spec: &'a ModelSpec,
    ) -> impl Iterator<Item = (&'a [WeightId], &'a Surveyed)> {
        let readers = spec.inputs.iter().map(|input| &input.readers[..]);
        readers.filter(|readers| spec.weights[readers[0]].is_representative()).zip(&self.inputs)
    }

    /// A job that has no backward pass never uses an earlier job's.
    fn sensitivity(&self, weight: &str, uses_gradients: bool) -> f64 {
        let refined = self.by_gradients.as_ref().filter(|_| uses_gradients);
        *refined.and_then(|refined| refined.get(weight)).unwrap_or(&self.sensitivities[weight])
    }
}

/// What a calibration starts from.
pub struct Start<'a> {
    notes: Notes,
    saved: Option<Saved>,
    saver: Saver<'a>,
}

/// A calibration that has its text.
pub struct Calibration<'a, M: Gradients> {
    pub model: &'a PlannedModel,
    runner: Runner<'a, M>,
    pub text: Sequences,
    pub notes: Notes,
    fisher: Option<Fisher>,
    saved: Option<Saved>,
    saver: Saver<'a>,
}

impl<'a> Start<'a> {
    /// `notes` are an earlier job's. The `store` may have an earlier attempt at this one.
    pub fn new(notes: Option<&Notes>, store: Option<&'a dyn LayerStore>) -> Result<Self> {
        let saved = store.map(Saved::open).transpose()?.flatten();
        let notes = saved.as_ref().map(|saved| &saved.state.notes).or(notes);
        Ok(Self { notes: notes.cloned().unwrap_or_default(), saved, saver: Saver::new(store) })
    }

    pub fn samples(&self, planned: &Calibrating) -> bool {
        planned.text.is_none() && self.notes.sampled.is_none()
    }

    /// Takes the text that another job has sampled.
    pub fn adopt(&mut self, sampled: Sequences) {
        self.notes.sampled = Some(sampled);
    }

    /// What the calibration adds to the progress, if it quantizes the model so many times.
    pub fn work(
        &self,
        model: &PlannedModel,
        planned: &Calibrating,
        has_budget: bool,
        rounds: u64,
    ) -> u64 {
        let pass = model.original.work(planned.tokens);
        let has_budget = has_budget && planned.rounds_weights;
        let stages = [
            (self.samples(planned), pass),
            (planned.measures_activations, pass),
            (has_budget && self.notes.inputs.is_empty(), pass),
            (has_budget && self.notes.sensitivities.is_empty(), sensitivity::work(&model.original)),
            (planned.uses_gradients, fisher::RUNS as u64 * pass),
            (planned.rounds_weights, rounds * QUANTIZING_RUNS as u64 * pass),
        ];
        stages.iter().filter(|(is_due, _)| *is_due).map(|(_, work)| work).sum()
    }
}

impl<'a, M: Gradients> Calibration<'a, M> {
    /// Has the model write the text, unless the plan or the notes have one.
    pub fn begin(
        math: &'a M,
        model: &'a PlannedModel,
        planned: &Calibrating,
        Start { mut notes, saved, saver }: Start<'a>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let runner = Runner::new(math, &model.original, planned.length, progress)?;
        let text = match planned.text.as_ref().or(notes.sampled.as_ref()) {
            Some(text) => text.clone(),
            None => {
                let text = runner.sample(planned.tokens, planned.length, planned.turns.as_ref())?;
                notes.sampled.insert(text).clone()
            }
        };
        Ok(Self { model, runner, text, notes, fisher: None, saved, saver })
    }

    /// How many of the numbered layers an earlier attempt finished.
    pub fn resumed_layers(&self) -> Option<u64> {
        let finished = self.saved.as_ref()?.state.next - 1;
        Some(finished.min(self.model.original.spec().layer_count) as u64)
    }

    /// Completes the notes with what choosing types needs.
    pub fn probe(&mut self) -> Result<()> {
        let Self { runner, text, notes, fisher, .. } = self;
        if notes.inputs.is_empty() {
            notes.inputs = importance::survey(runner, text)?;
        }
        if notes.sensitivities.is_empty() {
            notes.sensitivities = sensitivity::measure(runner, text)?;
        }
        // An attempt that resumes has gradients for only some layers, but its notes have these.
        if let Some(fisher) = fisher.as_ref().filter(|_| notes.by_gradients.is_none()) {
            notes.by_gradients = Some(sensitivity::by_gradients(runner, fisher, notes)?);
        }
        Ok(())
    }

    /// Runs the backward pass, for the layers that are still to be quantized.
    pub fn measure_fisher(&mut self, scratch: &Path) -> Result<()> {
        let first_layer = self.saved.as_ref().map_or(0, |saved| saved.state.next);
        let spare =
            self.runner.math.free_bytes()?.saturating_sub(self.model.original.backward_bytes());
        self.fisher =
            Some(Fisher::measure(&self.runner, &self.text, first_layer, spare / 2, scratch)?);
        Ok(())
    }

    /// Quantizes layer after layer. The `helpers` round the parts of a matrix, or take an expert each.
    pub fn quantize(&mut self, helpers: &[M], calibrated: &Calibrated) -> Result<Routed> {
        let Self { model, runner, text, notes, fisher, saved, saver } = self;
        let spare = runner.math.free_bytes()?.saturating_sub(model.memory_bytes);
        let fitting = 1 + (spare / 4 / model.original.rounding_bytes()) as usize;
        let pass = Pass {
            runner,
            rounding: &Rounding { calibrated, fisher: fisher.as_ref() },
            helpers: &helpers[..fitting.min(helpers.len())],
            spare_bytes: spare / 2,
        };
        let tokens = text.tokens.len();
        let batches = || Batch::of_text(text, batch_tokens(tokens));
        let mut activations = Activations {
            original: batches(),
            quantized: batches(),
            tokens,
            token_weights: Vec::new(),
        };
        let mut state = match saved.take() {
            Some(saved) => saved.restore(runner, &mut activations, calibrated)?,
            None => State::new(notes.clone()),
        };
        runner.count(QUANTIZING_RUNS * tokens * state.next);
        while let Some(layer) = model.original.spec().body.get(state.next) {
            let counts = pass.layer(layer, &mut activations)?;
            if !counts.is_empty() {
                // The body begins with the embedding.
                state.routed.insert(state.next - 1, counts);
            }
            state.next += 1;
            runner.count(QUANTIZING_RUNS * tokens);
            saver.save_if_due(runner.math, &mut state, &activations, calibrated)?;
        }
        pass.head(activations)?;
        Ok(state.routed)
    }
}

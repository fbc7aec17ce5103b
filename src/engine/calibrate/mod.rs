//! Runs a text through the model, and uses what it shows to round the weights and choose their types.

mod damage;
mod experts;
mod finished;
mod first_tokens;
mod fisher;
mod gptq;
mod helpers;
mod hessian;
mod importance;
mod regression;
mod resume;
mod sensitivity;
mod sequential;
mod slab;
mod stops;
mod weighing;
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
use self::weighing::TokenInfo;
use super::base::Progress;
use super::base::error::Result;
use super::io::LayerStore;
use super::math::Gradients;
use super::model::{
    Batch, FIRST_TOKENS_AT_ONCE, Random, Route, Runner, Sequences, batch_tokens, first_token_count,
};
use super::plan::{Calibrating, PlannedModel};
use super::spec::{ModelSpec, WeightId};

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
    planned: &'a Calibrating,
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
}

impl<'a, M: Gradients> Calibration<'a, M> {
    /// Has the model write the text, unless the plan or the notes have one.
    pub fn begin(
        math: &'a M,
        model: &'a PlannedModel,
        planned: &'a Calibrating,
        Start { mut notes, saved, saver }: Start<'a>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let runner = Runner::new(math, &model.original, planned.length, progress)?;
        let text = match planned.text.as_ref().or(notes.sampled.as_ref()) {
            Some(text) => text.clone(),
            None => {
                let text = runner.sample(planned.sampling(), Random::default())?;
                notes.sampled.insert(text).clone()
            }
        };
        Ok(Self { model, planned, runner, text, notes, fisher: None, saved, saver })
    }

    /// How many of the numbered layers an earlier attempt finished.
    pub fn resumed_layers(&self) -> Option<u64> {
        let finished = self.saved.as_ref()?.state.next - 1;
        Some(finished.min(self.model.original.spec().layer_count) as u64)
    }

    /// What running the text once adds to the progress.
    pub fn pass_work(&self) -> u64 {
        self.model.original.work(self.text.tokens.len())
    }

    pub fn quantizing_work(&self) -> u64 {
        self.pass_work() + self.model.original.work(first_token_count(self.text.tokens.len()))
    }

    pub fn fisher_work(&self) -> u64 {
        fisher::RUNS as u64 * self.pass_work()
    }

    pub fn probing_work(&self) -> u64 {
        u64::from(self.notes.inputs.is_empty()) * self.pass_work()
            + u64::from(self.notes.sensitivities.is_empty())
                * sensitivity::work(&self.model.original)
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

    /// The text's batches, and then those of the first tokens. Also returns how many are the text's.
    fn activations(&self) -> (Activations<M::Matrix>, usize) {
        let (text, planned) = (&self.text, self.planned);
        let mut batches = Batch::of_text(text, batch_tokens(text.tokens.len()));
        let of_text = batches.len();
        if planned.safeguards.weighs_tokens {
            let vocabulary = self.model.original.spec().vocabulary;
            let first = first_tokens::choose(text, vocabulary, planned.prefix);
            batches.extend(Batch::of_text(&first, FIRST_TOKENS_AT_ONCE));
        }
        let info = |(number, batch): (usize, &Batch<_>)| {
            let emphasis = if number < of_text { 1.0 } else { first_tokens::EMPHASIS };
            TokenInfo { emphasis: vec![emphasis; batch.tokens.len()], stream: None }
        };
        let tokens = batches.iter().enumerate().map(info).collect();
        (Activations { original: batches.clone(), quantized: batches, tokens }, of_text)
    }

    /// Quantizes layer after layer. The `helpers` round the parts of a matrix, or take an expert each.
    pub fn quantize(&mut self, helpers: &[M], calibrated: &Calibrated) -> Result<Routed> {
        let (mut activations, batches_of_text) = self.activations();
        let Self { model, planned, runner, text, notes, fisher, saved, saver } = self;
        let spare = runner.math.free_bytes()?.saturating_sub(model.memory_bytes);
        let fitting = 1 + (spare / 4 / model.original.rounding_bytes()) as usize;
        let pass = Pass {
            runner,
            rounding: &Rounding { calibrated, fisher: fisher.as_ref() },
            safeguards: planned.safeguards,
            helpers: &helpers[..fitting.min(helpers.len())],
            spare_bytes: spare / 2,
        };
        let mut state = match saved.take() {
            Some(saved) => saved.restore(runner, &mut activations, calibrated)?,
            None => State::new(notes.clone()),
        };
        let (body, tokens) = (&model.original.spec().body, text.tokens.len());
        let finished = body[..state.next].iter().map(|layer| model.original.layer_work(layer));
        runner.progress.skip((tokens + first_token_count(tokens)) as u64 * finished.sum::<u64>());
        while let Some(layer) = body.get(state.next) {
            let routes = pass.layer(layer, &mut activations)?;
            if !routes.is_empty() {
                let of_text =
                    |route: &Route| route.rows.partition_point(|&row| row < tokens as u32);
                // The body begins with the embedding.
                state
                    .routed
                    .insert(state.next - 1, routes.iter().map(|it| of_text(it) as u64).collect());
            }
            state.next += 1;
            saver.save_if_due(runner.math, &mut state, &activations, calibrated)?;
        }
        // No token attends to what the head makes of the first one.
        activations.tokens.truncate(batches_of_text);
        pass.head(activations)?;
        Ok(state.routed)
    }
}

//! Takes one job's calibration through its stages.

use std::path::Path;

use super::activations::{Activations, TokenInfo};
use super::cache::CalibrationCache;
use super::finished::FinishedTensors;
use super::fisher::{self, Fisher};
use super::matrices::MatrixQuantizer;
use super::resume::{EarlierAttempt, SavedState, Saver, TokensPerExpert};
use super::sequential::SequentialPass;
use super::{distillation, draft, first_tokens, passes, rounding, sensitivity, statistics};
use crate::engine::base::error::Result;
use crate::engine::io::LayerStore;
use crate::engine::math::Gradients;
use crate::engine::model::{
    Batch, FIRST_TOKENS_AT_ONCE, Route, Runner, Sequences, batch_tokens, first_token_count,
};
use crate::engine::plan::{CalibratedMatrix, CalibrationPlan, PlannedModel};

pub struct Calibration<'a, M: Gradients> {
    pub model: &'a PlannedModel,
    planned: &'a CalibrationPlan,
    runner: Runner<'a, M>,
    pub text: Sequences,
    pub cache: CalibrationCache,
    fisher: Option<Fisher>,
    saved: Option<EarlierAttempt>,
    saver: Saver<'a>,
}

impl<'a, M: Gradients> Calibration<'a, M> {
    /// The `cache` is an earlier job's, and the `store` may have an earlier attempt at this job.
    /// Unless the plan has a text, `sampled_text` is asked for one, and given any that is cached.
    pub fn begin(
        runner: Runner<'a, M>,
        model: &'a PlannedModel,
        planned: &'a CalibrationPlan,
        cache: Option<&CalibrationCache>,
        store: Option<&'a dyn LayerStore>,
        sampled_text: impl FnOnce(&Runner<M>, Option<Sequences>) -> Result<Sequences>,
    ) -> Result<Self> {
        let saved = store.map(EarlierAttempt::open).transpose()?.flatten();
        let cache = saved.as_ref().map(|saved| &saved.state.cache).or(cache);
        let mut cache = cache.cloned().unwrap_or_default();
        let text = match &planned.text {
            Some(text) => text.clone(),
            None => {
                let text = sampled_text(&runner, cache.sampled.take())?;
                cache.sampled.insert(text).clone()
            }
        };
        let saver = Saver::new(store);
        Ok(Self { model, planned, runner, text, cache, fisher: None, saved, saver })
    }

    /// How many of the numbered layers an earlier attempt finished.
    pub fn resumed_layers(&self) -> Option<u64> {
        Some(self.model.original.spec().layers_before(self.saved.as_ref()?.state.next) as u64)
    }

    /// What running the text once adds to the progress.
    pub fn pass_work(&self) -> u64 {
        self.model.original.work(self.text.tokens.len())
    }

    pub fn quantizing_work(&self) -> u64 {
        let tokens = self.text.tokens.len();
        let of_draft = self.model.draft.as_ref().map_or(0, |draft| draft.model.work(tokens));
        let distilled = distillation::RUNS * self.planned.distilled_tokens().unwrap_or(0);
        self.pass_work()
            + self.model.original.work(first_token_count(tokens) + distilled)
            + of_draft
    }

    pub fn fisher_work(&self) -> u64 {
        fisher::RUNS as u64 * self.pass_work()
    }

    pub fn sensitivity_work(&self) -> u64 {
        u64::from(self.cache.inputs.is_empty()) * self.pass_work()
            + u64::from(self.cache.sensitivities.is_empty())
                * sensitivity::work(&self.model.original)
    }

    /// Completes the cache with what choosing types needs.
    pub fn measure_sensitivity(&mut self) -> Result<()> {
        let Self { runner, text, cache, fisher, .. } = self;
        if cache.inputs.is_empty() {
            cache.inputs = statistics::measure(runner, text)?;
        }
        if cache.sensitivities.is_empty() {
            cache.sensitivities = sensitivity::measure(runner, text)?;
        }
        // A resumed attempt has gradients for only some layers, but its cache has these figures.
        if let Some(fisher) = fisher.as_ref().filter(|_| cache.by_gradients.is_none()) {
            cache.by_gradients = Some(sensitivity::by_gradients(runner, fisher, cache)?);
        }
        Ok(())
    }

    /// Runs the backward pass, for the layers that are still to be quantized.
    pub fn measure_fisher(&mut self, scratch: &Path) -> Result<()> {
        let first_layer = self.saved.as_ref().map_or(0, |saved| saved.state.next);
        let needed = self.model.original.backward_bytes(self.text.tokens.len());
        let spare = self.runner.math.free_bytes()?.saturating_sub(needed);
        self.fisher =
            Some(Fisher::measure(&self.runner, &self.text, first_layer, spare / 2, scratch)?);
        Ok(())
    }

    /// Returns the text's batches followed by the first tokens', and how many are the text's.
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
            TokenInfo::plain(vec![emphasis; batch.tokens.len()])
        };
        let tokens = batches.iter().enumerate().map(info).collect();
        (Activations { original: batches.clone(), quantized: batches, tokens }, of_text)
    }

    /// Quantizes the model, and distils it if the plan says so. [`Self::round`] explains the arguments.
    pub fn quantize(
        &mut self,
        streams: &[M],
        matrices: &[Vec<CalibratedMatrix>],
        finished: &FinishedTensors,
    ) -> Result<TokensPerExpert> {
        let Some(added) = &self.planned.distillation else {
            return self.round(streams, matrices, finished);
        };
        finished.hold_back();
        let routed = self.round(streams, matrices, finished)?;
        let (runner, text) = (&self.runner, self.text.mixed_with(added));
        let needed = runner.model.distillation_bytes(text.tokens.len());
        let spare = runner.math.free_bytes()?.saturating_sub(needed);
        let own = &matrices[..runner.model.spec().inputs.len()];
        finished.release(distillation::distil(runner, &text, own, finished, spare / 2)?);
        Ok(routed)
    }

    /// Quantizes layer after layer. The `streams` round the slabs of a matrix, or take an expert
    /// each. `matrices` has an entry for each of the spec's inputs.
    fn round(
        &mut self,
        streams: &[M],
        matrices: &[Vec<CalibratedMatrix>],
        finished: &FinishedTensors,
    ) -> Result<TokensPerExpert> {
        let (mut activations, batches_of_text) = self.activations();
        let Self { model, planned, runner, text, cache, fisher, saved, saver } = self;
        let spare = runner.math.free_bytes()?.saturating_sub(model.memory_bytes);
        let fitting = 1 + (spare / 4 / model.original.rounding_bytes()) as usize;
        let safeguards = planned.safeguards;
        let quantizer = MatrixQuantizer {
            math: runner.math,
            streams: &streams[..fitting.min(streams.len())],
            method: &*rounding::choose(fisher.as_ref()),
            finished,
            bounds_shifts: safeguards.checks_shifts,
        };
        let pass = SequentialPass {
            runner,
            matrices,
            quantizer,
            safeguards,
            spare_bytes: spare / 2,
            given_shift: None,
        };
        let mut state = match saved.take() {
            Some(saved) => saved.restore(runner, &mut activations, finished)?,
            None => SavedState::new(cache.clone()),
        };
        let spec = model.original.spec();
        let body = &spec.body;
        let tokens = text.tokens.len();
        let done = body[..state.next].iter().map(|layer| model.original.layer_work(layer));
        runner.progress.skip((tokens + first_token_count(tokens)) as u64 * done.sum::<u64>());
        let from_text =
            |route: &Route| route.rows.partition_point(|&row| row < tokens as u32) as u64;
        let last = body.len() - 1;
        while state.next < last {
            let passes = spec.passes_from(state.next);
            let mut abreast = passes::starts(runner, &passes, activations)?;
            for (offset, position) in passes[0].clone().enumerate() {
                let layers = passes.iter().map(|pass| &body[pass.start + offset]);
                let routes = pass.layer(layers.zip(&mut abreast))?;
                if !routes.is_empty() {
                    state.routed.insert(
                        spec.layers_before(position),
                        routes.iter().map(from_text).collect(),
                    );
                }
            }
            activations = abreast.swap_remove(passes.len() - 1);
            state.next = passes[passes.len() - 1].end;
            saver.save_if_due(runner.math, &mut state, &activations, finished)?;
        }
        // No token attends to what the rest makes of the first one. Nothing is saved from here on, since a
        // draft may read what the final norm does.
        activations.truncate(batches_of_text);
        let states = spec.draft_input.unwrap_or(spec.head_input);
        let for_draft = |main: &_| draft::inputs(&model.draft.as_ref()?.model, main, states);
        let before_norm = for_draft(&activations);
        pass.layer([(&body[last], &mut activations)])?;
        let draft_inputs = before_norm.or_else(|| for_draft(&activations));
        pass.head(activations)?;
        if let Some((planned, inputs)) = model.draft.as_ref().zip(draft_inputs) {
            let runner = &Runner::new(runner.math, &planned.model, text.length, runner.progress)?;
            let quantizer = MatrixQuantizer { method: &*rounding::choose(None), ..pass.quantizer };
            let matrices = &matrices[spec.inputs.len()..];
            draft::calibrate(&SequentialPass { runner, matrices, quantizer, ..pass }, inputs)?;
        }
        Ok(state.routed)
    }
}

//! Runs a quantized model beside its original: a job's own result, or any pair of checkpoints.

use std::sync::Arc;

use super::batch_cache::BatchCache;
use super::work::Work;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Progress, Warning};
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile, Quantization};
use crate::engine::families::open_checkpoint;
use crate::engine::io::{Destination, WrittenFile};
use crate::engine::math::Math;
use crate::engine::model::{
    Evaluation, HiddenStates, Model, Random, Runner, Sampling, Sequences, evaluate,
    evaluation_work, sample,
};
use crate::engine::options::Options;
use crate::engine::plan::{EvaluationPlan, Plan, PlannedModel, Texts};
use crate::engine::report::ModelQuality;
use crate::engine::targets::{gguf, mlx};

pub(super) fn check_memory(device_id: &str, needed: u64, free: u64) -> Result<()> {
    if needed <= free {
        return Ok(());
    }
    Err(Fault::InsufficientMemory.because(format!(
        "running this model needs {} MiB on {device_id}, and {} MiB are free; use a larger worker, or effort=search without evaluate or samples",
        needed.div_ceil(1 << 20),
        free >> 20
    )))
}

/// Evaluates each result that a job makes, on one text.
pub(super) struct Evaluator<'a, M: Math> {
    math: &'a M,
    work: Work<'a>,
    model: &'a PlannedModel,
    planned: &'a EvaluationPlan,
    /// The text, and the original's outputs on it, once they have been needed.
    known: Option<(Sequences, HiddenStates)>,
}

impl<'a, M: Math> Evaluator<'a, M> {
    /// Returns `None` for a job that does not evaluate.
    pub fn new(math: &'a M, work: Work<'a>) -> Option<Self> {
        let model = work.plan.model.as_deref()?;
        Some(Self { math, work, model, planned: model.evaluation.as_ref()?, known: None })
    }

    /// What the next evaluation adds to the progress.
    pub fn work(&self) -> u64 {
        let first = u64::from(self.planned.text.is_none()) + 2;
        let bodies = if self.known.is_some() { 1 } else { first };
        evaluation_work(&self.model.original, self.planned.tokens, bodies)
    }

    /// Reads the `files` back, and rounds activations as their server will.
    pub fn evaluate(
        &mut self,
        plan: &Plan,
        destination: &dyn Destination,
        files: &[WrittenFile],
    ) -> Result<Evaluation> {
        let (math, progress) = (self.math, self.work.progress);
        let mut written = Vec::new();
        for file in files.iter().filter(|file| describes_weights(plan, &file.path)) {
            written.push(InputFile { path: file.path.clone(), source: destination.open(file)? });
        }
        let written = open_checkpoint(written, None)?;
        let result = self.model.result(&written)?;
        let formats = plan.activation_formats(&written)?;
        let round = |activation, values: &M::Matrix| {
            formats.get(&activation).map(|&it| math.round_activations(values, it)).transpose()
        };
        math.allow_tf32(false)?;
        let runner = |model| Runner::new(math, model, self.planned.length, progress);
        let original = runner(&self.model.original)?;
        let mut served = runner(&result)?;
        served.hook = Some(&round);
        let known = self.known.take().map_or_else(|| self.run_original(&original), Ok)?;
        let (text, expected) = self.known.insert(known);
        evaluate([original, served], expected, text)
    }

    fn run_original(&self, original: &Runner<M>) -> Result<(Sequences, HiddenStates)> {
        let EvaluationPlan { ref text, tokens, length, .. } = *self.planned;
        let sampling = Sampling { tokens, length, prefix: None, turns: None };
        let write = || sample(original, sampling, Random::FOR_EVALUATION);
        let text = text.clone().map_or_else(write, Ok)?;
        let mut has_run = false;
        let states = BatchCache(self.work.batch_cache).hidden_states(&text, || {
            has_run = true;
            HiddenStates::of(original, &text)
        })?;
        if !has_run {
            self.work.progress.skip(self.model.original.work(tokens));
        }
        Ok((text, states))
    }
}

fn describes_weights(plan: &Plan, path: &str) -> bool {
    let holds_weights = plan.files.iter().any(|file| file.path == path && !file.tensors.is_empty());
    holds_weights || path == CONFIG || path.ends_with(".index.json")
}

/// An original and a quantized model, whoever made that, with the text to run them on.
pub struct Pair {
    models: [Model; 2],
    planned: EvaluationPlan,
}

impl Pair {
    /// The original's tokenizer serves both. `options` give the text and the length of its sequences.
    pub fn new(original: &Checkpoint, quantized: &Checkpoint, options: &Options) -> Result<Self> {
        let mut original = original.clone();
        let before = own_model(&mut original).map_err(|error| error.in_file("original"))?;
        let after = quantized_model(&original, &before, &mut quantized.clone())?;
        let (expected, found) = (before.spec().vocabulary, after.spec().vocabulary);
        if expected != found {
            let message = format!("the original has {expected} tokens, and the other has {found}");
            return Err(Fault::ShapeMismatch.because(message));
        }
        let planned = Texts::new(&before, options, &original.side_files).evaluating()?;
        Ok(Self { models: [before, after], planned })
    }

    /// The warnings say what the evaluation text leaves out of a data set.
    pub fn warnings(&self) -> Vec<Warning> {
        self.planned.warnings.clone()
    }

    pub(super) fn evaluate<M: Math>(
        &self,
        device_id: &str,
        math: &M,
        progress: &Progress,
    ) -> Result<ModelQuality> {
        let Self { models, planned } = self;
        let text = planned.text.as_ref().expect("only a job's own check is sampled");
        let needed = models[0].evaluation_bytes(text.tokens.len(), text.length);
        check_memory(device_id, needed, math.free_bytes()?)?;
        math.allow_tf32(false)?;
        progress.expect(evaluation_work(&models[0], text.tokens.len(), 2));
        let runner = |model| Runner::new(math, model, text.length, progress);
        let original = runner(&models[0])?;
        let expected = HiddenStates::of(&original, text)?;
        let evaluation = evaluate([original, runner(&models[1])?], &expected, text)?.finite()?;
        Ok(ModelQuality::new(&evaluation, planned))
    }
}

/// The model that a checkpoint's own settings describe.
fn own_model(checkpoint: &mut Checkpoint) -> Result<Model> {
    let recognized = match checkpoint.gguf.clone() {
        Some(metadata) => gguf::recognize(checkpoint, &metadata)?,
        None => mlx::restore_and_recognize(checkpoint, true)?,
    };
    Model::new(Arc::new(recognized), &checkpoint.tensors)?.check_runnable()
}

/// A quantized model runs by its own settings, as it will be served, unless it has none that a
/// family reads.
fn quantized_model(
    original: &Checkpoint,
    model: &Model,
    quantized: &mut Checkpoint,
) -> Result<Model> {
    if quantized.quantization == Quantization::MLX {
        return mlx::model_of(original, model, quantized);
    }
    if quantized.config.is_none() && quantized.gguf.is_none() {
        quantized.config.clone_from(&original.config);
    }
    own_model(quantized)
}

//! Runs a quantized model beside its original: a job's own result, or any pair of checkpoints.

use std::collections::HashMap;
use std::sync::Arc;

use super::batch_cache::BatchCache;
use super::work::Work;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Progress, Warning};
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile, Quantization};
use crate::engine::families::open_checkpoint;
use crate::engine::io::{Destination, WrittenFile};
use crate::engine::math::{ActivationFormat, Math};
use crate::engine::model::embeddings::{self, Agreement};
use crate::engine::model::{
    Evaluation, HiddenStates, Model, Random, Runner, Sampling, Sequences, evaluate,
    evaluation_work, sample,
};
use crate::engine::options::Options;
use crate::engine::plan::{EmbeddingPlan, EvaluationPlan, Plan, PlannedModel, Texts};
use crate::engine::report::{EmbeddingQuality, ModelQuality, PairQuality};
use crate::engine::spec::Activation;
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
        let (result, formats) = read_back(self.model, plan, destination, files)?;
        let round = |activation, values: &M::Matrix| rounded(math, &formats, activation, values);
        math.allow_fast_products(false)?;
        let runner = |model| Runner::new(math, model, self.planned.length, progress);
        let original = runner(plan.unrotated.as_ref().unwrap_or(&self.model.original))?;
        let mut served = runner(&result)?;
        served.hook = Some(&round);
        let known = self.known.take().map_or_else(|| self.run_original(&original), Ok)?;
        let (text, expected) = self.known.insert(known);
        evaluate([original, served], expected, text)
    }

    fn run_original(&self, original: &Runner<M>) -> Result<(Sequences, HiddenStates)> {
        let EvaluationPlan { ref text, tokens, length, .. } = *self.planned;
        let at_once = original.model.sampled_at_once(tokens, length, 0);
        let sampling =
            Sampling { tokens, length, at_once, prefix: None, turns: None, openings: &[] };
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

type Formats = HashMap<Activation, ActivationFormat>;

/// Returns the model that the `files` hold, and how its server rounds activations.
fn read_back(
    model: &PlannedModel,
    plan: &Plan,
    destination: &dyn Destination,
    files: &[WrittenFile],
) -> Result<(Model, Formats)> {
    let mut written = Vec::new();
    for file in files.iter().filter(|file| describes_weights(plan, &file.path)) {
        written.push(InputFile { path: file.path.clone(), source: destination.open(file)? });
    }
    let written = open_checkpoint(written, None)?;
    Ok((model.result(&written)?, plan.activation_formats(&written)?))
}

fn rounded<M: Math>(
    math: &M,
    formats: &Formats,
    activation: Activation,
    values: &M::Matrix,
) -> Result<Option<M::Matrix>> {
    formats.get(&activation).map(|&it| math.round_activations(values, it)).transpose()
}

/// Holds the embeddings or scores of the model in the `files` against the original's.
pub(super) fn evaluate_embeddings<M: Math>(
    math: &M,
    work: Work,
    (model, planned): (&PlannedModel, &EmbeddingPlan),
    files: &[WrittenFile],
) -> Result<EmbeddingQuality> {
    let (result, formats) = read_back(model, work.plan, work.destination, files)?;
    let is_gguf = files.iter().any(|file| file.path.ends_with(".gguf"));
    compare_embeddings(
        math,
        [work.plan.unrotated.as_ref().unwrap_or(&model.original), &result],
        (&formats, is_gguf),
        planned,
        work.progress,
    )
}

/// llama.cpp has no token types, so a GGUF result runs without them.
fn compare_embeddings<M: Math>(
    math: &M,
    [original, result]: [&Model; 2],
    (formats, is_gguf): (&Formats, bool),
    planned: &EmbeddingPlan,
    progress: &Progress,
) -> Result<EmbeddingQuality> {
    let inputs = &planned.inputs;
    let round = |activation, values: &M::Matrix| rounded(math, formats, activation, values);
    math.allow_fast_products(false)?;
    let runner = |model| Runner::new(math, model, inputs.longest(), progress);
    let expected = embeddings::outputs(&runner(original)?, inputs, true)?;
    let mut served = runner(result)?;
    served.hook = Some(&round);
    let found = embeddings::outputs(&served, inputs, !is_gguf)?;
    Ok(EmbeddingQuality::new(&Agreement::new(inputs, [expected, found])?, planned))
}

/// An original and a quantized model, whoever made that, with the text to run them on.
pub struct Pair {
    models: [Model; 2],
    /// This is `None` for a model that predicts no tokens.
    predictions: Option<EvaluationPlan>,
    embeddings: Option<EmbeddingPlan>,
    is_gguf: bool,
    warnings: Vec<Warning>,
}

impl Pair {
    /// The original's tokenizer serves both. `options` give the text and the length of its sequences.
    pub fn new(original: &Checkpoint, quantized: &Checkpoint, options: &Options) -> Result<Self> {
        let mut original = original.clone();
        let mut warnings = Vec::new();
        let before = own_model(&mut original).map_err(|error| error.in_file("original"))?;
        let embeddings = EmbeddingPlan::new(&before, &original, options, &mut warnings)?;
        let after = quantized_model(&original, &before, &mut quantized.clone())?;
        let (expected, found) = (before.spec().vocabulary, after.spec().vocabulary);
        if expected != found {
            let message = format!("the original has {expected} tokens, and the other has {found}");
            return Err(Fault::ShapeMismatch.because(message));
        }
        let predictions = (!before.spec().is_bidirectional)
            .then(|| {
                after
                    .check_predicts()
                    .and_then(|()| Texts::new(&before, options, &original.side_files).evaluating())
            })
            .transpose()?;
        if embeddings.is_some() && !have_same_shapes(&before, &after) {
            return Err(Fault::ShapeMismatch.because("the two models' weights differ in shape"));
        }
        warnings.extend(predictions.iter().flat_map(|planned| planned.warnings.clone()));
        let is_gguf = quantized.gguf.is_some();
        Ok(Self { models: [before, after], predictions, embeddings, is_gguf, warnings })
    }

    /// The warnings say what the evaluation leaves out.
    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings.clone()
    }

    pub(super) fn evaluate<M: Math>(
        &self,
        device_id: &str,
        math: &M,
        progress: &Progress,
    ) -> Result<PairQuality> {
        let [original, _] = &self.models;
        let predicted = self.predictions.iter().map(|it| evaluation_work(original, it.tokens, 2));
        let embedded = self.embeddings.iter().map(|it| 2 * original.work(it.inputs.tokens()));
        progress.expect(predicted.chain(embedded).sum());
        let predictions = |planned| self.predictions(planned, device_id, math, progress);
        let embeddings = |planned: &EmbeddingPlan| {
            let needed =
                original.embedding_bytes(planned.inputs.tokens(), planned.inputs.longest());
            check_memory(device_id, needed, math.free_bytes()?)?;
            compare_embeddings(
                math,
                self.models.each_ref(),
                (&Formats::new(), self.is_gguf),
                planned,
                progress,
            )
        };
        Ok(PairQuality {
            predictions: self.predictions.as_ref().map(predictions).transpose()?,
            embeddings: self.embeddings.as_ref().map(embeddings).transpose()?,
        })
    }

    fn predictions<M: Math>(
        &self,
        planned: &EvaluationPlan,
        device_id: &str,
        math: &M,
        progress: &Progress,
    ) -> Result<ModelQuality> {
        let models = &self.models;
        let text = planned.text.as_ref().expect("only a job's own check is sampled");
        let needed = models[0].evaluation_bytes(text.tokens.len(), text.length);
        check_memory(device_id, needed, math.free_bytes()?)?;
        math.allow_fast_products(false)?;
        let runner = |model| Runner::new(math, model, text.length, progress);
        let original = runner(&models[0])?;
        let expected = HiddenStates::of(&original, text)?;
        let evaluation = evaluate([original, runner(&models[1])?], &expected, text)?.finite()?;
        Ok(ModelQuality::new(&evaluation, planned))
    }
}

/// The same tokens, positions and labels have to suit both models.
fn have_same_shapes(first: &Model, second: &Model) -> bool {
    first.weights.iter().map(|it| &it.shape).eq(second.weights.iter().map(|it| &it.shape))
}

/// The model that a checkpoint's own settings describe.
fn own_model(checkpoint: &mut Checkpoint) -> Result<Model> {
    let recognized = match checkpoint.gguf.clone() {
        Some(metadata) => gguf::recognize(checkpoint, &metadata)?,
        None => mlx::restore_and_recognize(checkpoint, true)?,
    };
    Model::new(Arc::new(recognized), &checkpoint.tensors)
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
    if quantized.gguf.is_some() && model.family().is_encoder() {
        return gguf::model_of(original, quantized);
    }
    if quantized.config.is_none() && quantized.gguf.is_none() {
        quantized.config.clone_from(&original.config);
    }
    own_model(quantized)
}

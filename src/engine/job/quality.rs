//! Runs a quantized model beside its original: a job's own result, or any pair of checkpoints.

use std::sync::Arc;

use super::shared::Shared;
use super::{Device, Work};
use crate::engine::base::Progress;
use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile, Quantization};
use crate::engine::families;
use crate::engine::io::WrittenFile;
use crate::engine::math::Math;
use crate::engine::model::{Evaluation, HiddenStates, Model, Runner, Sequences, evaluate};
use crate::engine::options::Options;
use crate::engine::plan::{Plan, PlannedModel, evaluation_text};
use crate::engine::report::ModelQuality;
use crate::engine::targets::{gguf, mlx};

pub(super) fn check_memory(device: &Device, needed: u64, free: u64) -> Result<()> {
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

/// Reads the `files` back, and rounds activations as their server will. `expected` is kept for the
/// job's next result.
pub(super) fn of_written<M: Math>(
    math: &M,
    work: Work,
    model: &PlannedModel,
    text: &Sequences,
    files: &[WrittenFile],
    expected: &mut Option<HiddenStates>,
) -> Result<Evaluation> {
    let mut written = Vec::new();
    for file in files.iter().filter(|file| describes_weights(work.plan, &file.path)) {
        written.push(InputFile { path: file.path.clone(), source: work.destination.open(file)? });
    }
    let written = Checkpoint::open(written)?;
    let (result, formats) = (model.result(&written)?, work.plan.activation_formats(&written)?);
    let round = |activation, values: &M::Matrix| {
        formats.get(&activation).map(|&it| math.round_activations(values, it)).transpose()
    };
    math.allow_tf32(false)?;
    let runner = |model| Runner::new(math, model, text.length, work.progress);
    let (original, mut served) = (runner(&model.original)?, runner(&result)?);
    served.hook = Some(&round);
    let states = match expected.take() {
        Some(states) => states,
        None => Shared(work.shared).hidden_states(text, || HiddenStates::of(&original, text))?,
    };
    evaluate([original, served], expected.insert(states), text)
}

fn describes_weights(plan: &Plan, path: &str) -> bool {
    let holds_weights = plan.files.iter().any(|file| file.path == path && !file.tensors.is_empty());
    holds_weights || path == CONFIG || path.ends_with(".index.json")
}

/// An original and a quantized model, whoever made that, with the text to run them on.
pub struct Pair {
    models: [Model; 2],
    text: Sequences,
    source: &'static str,
}

impl Pair {
    /// The original's tokenizer serves both. `options` give the text and the length of its sequences.
    pub fn new(original: &Checkpoint, quantized: &Checkpoint, options: &Options) -> Result<Self> {
        let mut original = original.clone();
        let before = own_model(&mut original).map_err(|error| error.in_file("original"))?;
        let after = quantized_model(&original, &before, &mut quantized.clone())?;
        let vocabularies = [before.spec().vocabulary, after.spec().vocabulary];
        if vocabularies[0] != vocabularies[1] {
            let [before, after] = vocabularies;
            let message = format!("the original has {before} tokens, and the other has {after}");
            return Err(Fault::ShapeMismatch.because(message));
        }
        let (text, source) = evaluation_text(before.spec(), &original.side_files, options)?;
        Ok(Self { models: [before, after], text, source })
    }

    pub(super) fn evaluate<M: Math>(
        &self,
        device: &Device,
        math: &M,
        progress: &Progress,
    ) -> Result<ModelQuality> {
        let Self { models, text, source } = self;
        let needed = models[0].evaluation_bytes(text.tokens.len(), text.length);
        check_memory(device, needed, math.free_bytes()?)?;
        math.allow_tf32(false)?;
        progress.expect(2 * models[0].work(text.tokens.len()));
        let runner = |model| Runner::new(math, model, text.length, progress);
        let original = runner(&models[0])?;
        let expected = HiddenStates::of(&original, text)?;
        let evaluation = evaluate([original, runner(&models[1])?], &expected, text)?;
        Ok(ModelQuality::new(&evaluation, source, text.length))
    }
}

/// The model that a checkpoint's own settings describe.
fn own_model(checkpoint: &mut Checkpoint) -> Result<Model> {
    let recognized = match checkpoint.gguf.clone() {
        Some(metadata) => gguf::recognize(checkpoint, &metadata)?,
        None => families::settle(checkpoint)?,
    };
    Model::new(Arc::new(recognized), &checkpoint.tensors)
}

/// It runs by its own settings, as it will be served, unless it has none that a family reads.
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

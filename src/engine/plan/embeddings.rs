//! Plans the evaluation of an embedder's vectors, or of a reranker's scores.

use super::texts::sequence_length;
use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::data_set::{self, DataSetUsed, Read};
use crate::engine::families::reranker;
use crate::engine::model::embeddings::{Inputs, Modules, SearchTexts, max_text_tokens};
use crate::engine::model::{Model, PASSAGE_TOKENS, Task, Tokenizer};
use crate::engine::options::{MIN_LENGTH, Options, Text};
use crate::engine::spec::Op;

const OWN_TEXT_LENGTH: usize = 512;
const PARTLY_EVALUATED: &str = "partly_evaluated";

pub struct EmbeddingPlan {
    pub inputs: Inputs,
    /// The report's name for the text.
    pub source: &'static str,
    pub data_set: Option<DataSetUsed>,
}

impl EmbeddingPlan {
    /// Works like [`Self::new`], for a job that runs the model and may not evaluate it.
    pub(super) fn for_job(
        model: &Model,
        checkpoint: &Checkpoint,
        options: &Options,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<Self>> {
        if model.spec().is_bidirectional && model.task(checkpoint).is_some() {
            check_options(options)?;
        }
        match options.evaluate || options.is_calibrated() {
            true => Self::new(model, checkpoint, options, warnings),
            false => model.check_predicts().map(|()| None),
        }
    }

    /// Returns `None` for a model that is judged by its predictions alone, and refuses one that
    /// can be judged in no way.
    pub fn new(
        model: &Model,
        checkpoint: &Checkpoint,
        options: &Options,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<Self>> {
        let Some(task) = model.task(checkpoint) else {
            return model.check_predicts().map(|()| None);
        };
        if model.spec().is_bidirectional {
            check_mixers(model)?;
            return Self::for_task(task, model, checkpoint, options, warnings).map(Some);
        }
        // The evaluation of the predictions gives the warnings about a data set.
        let mut own = Vec::new();
        let planned = Self::for_task(task, model, checkpoint, options, &mut own);
        warnings.extend(own.into_iter().filter(|warning| warning.code == PARTLY_EVALUATED));
        match planned {
            Err(Error::Input { message, .. }) => {
                let message = format!(
                    "only the predictions are evaluated, and not the model's {task}: {message}"
                );
                warnings.push(Warning::new(PARTLY_EVALUATED, message));
                Ok(None)
            }
            planned => planned.map(Some),
        }
    }

    fn for_task(
        task: Task,
        model: &Model,
        checkpoint: &Checkpoint,
        options: &Options,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let (spec, files) = (model.spec(), &checkpoint.side_files[..]);
        let modules = Modules::of(checkpoint)?;
        let cut = MIN_LENGTH.max(max_text_tokens(files)? as usize);
        let length = sequence_length(spec, options, OWN_TEXT_LENGTH.min(cut))?;
        let (texts, length, source, data_set) = match &options.evaluation_text {
            None => (SearchTexts::builtin(), length.min(PASSAGE_TOKENS), "builtin", None),
            Some(Text(text)) => {
                let Read { text, used, warnings: left_out } =
                    data_set::read("evaluation_text", text, files)?;
                warnings.extend(left_out);
                (SearchTexts::of_lines(&text)?, length, "own", used)
            }
        };
        let texts = if modules.lowercases { texts.in_lower_case() } else { texts };
        let tokenizer = Tokenizer::new(files, spec)?;
        let refuse = |problem: &str| Err(Fault::UnsupportedArchitecture.because(problem));
        let inputs = match (task, modules.pooling_or_usual()) {
            (Task::Reranking, _) if spec.classifies() => {
                Inputs::to_classify(&texts, &tokenizer, length)
            }
            (Task::Reranking, _) if reranker::has_own_classifier(checkpoint) => {
                refuse("quantd does not run a language model's classifier")
            }
            (Task::Reranking, _) => Inputs::to_answer(&texts, &tokenizer),
            (Task::Embedding, Some(pooling)) => {
                Inputs::to_embed(&texts, &tokenizer, length, pooling)
            }
            (Task::Embedding, None) => refuse(
                "quantd pools by one of mean, cls, lasttoken and max, and `modules.json` asks for another way",
            ),
        };
        let inputs = inputs?.fitting(spec)?;
        if let Some(other) = modules.other {
            let message =
                format!("`modules.json` has {other}, and the figures are of the vectors before it");
            warnings.push(Warning::new(PARTLY_EVALUATED, message));
        }
        Ok(Self { inputs, source, data_set })
    }
}

/// Refuses a model with mixers that quantd runs in one direction only.
fn check_mixers(model: &Model) -> Result<()> {
    let is_one_way = |op: &Op| match op {
        Op::Attend { terms, attention, .. } => {
            terms.sinks.is_some()
                || terms.by_distance.is_some()
                || attention.sliding_window.is_some()
        }
        Op::Convolve { .. } | Op::Delay { .. } | Op::Scan { .. } => true,
        _ => false,
    };
    if model.spec().steps().any(|step| is_one_way(&step.op)) {
        model.check_predicts()
    } else {
        Ok(())
    }
}

/// Refuses the options that only a model which predicts tokens can serve.
fn check_options(options: &Options) -> Result<()> {
    if options.needs_calibration_text() {
        return Err(Fault::UnsupportedArchitecture.because(
            "quantd cannot calibrate an encoder, or any model that attends in both directions. \
             Use effort=search, and no fixed scales for activations; evaluate=true says what that loses",
        ));
    }
    if options.limits.max_kl_divergence.is_some() {
        let problem = "this model predicts no tokens, and so has no KL divergence; use evaluate=true, and read `embedding_quality`";
        return Err(invalid("limits.max_kl_divergence", problem));
    }
    Ok(())
}

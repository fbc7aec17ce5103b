//! Runs an embedder or a reranker on queries and documents.

mod agreement;
mod inputs;
mod modules;

pub use agreement::Agreement;
pub use inputs::{Inputs, Readout, SearchTexts};
pub use modules::{Modules, Pooling, max_text_tokens};

use super::{Batch, Loaded, Runner};
use crate::engine::base::error::Result;
use crate::engine::base::names::named_enum;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::families::{Recognized, reranker};
use crate::engine::math::{Math, Window};

const ONE_SEQUENCE: Window = Window { sequences: 1, first_position: 0 };

named_enum! {
    /// What a model is for, unless that is to write text.
    pub enum Task {
        /// It makes a vector of a text.
        Embedding = "embedding",
        /// It scores a pair of texts.
        Reranking = "reranking",
    }
}

impl Task {
    /// Files that cannot be read count as missing. Whatever needs them says what is wrong.
    pub fn of(known: Option<&Recognized>, checkpoint: &Checkpoint) -> Option<Self> {
        if let Some(metadata) = &checkpoint.gguf {
            return match metadata.setting("pooling_type")? {
                number if number == u64::from(reranker::RANK_POOLING) => Some(Self::Reranking),
                number => Pooling::of_gguf(number).map(|_| Self::Embedding),
            };
        }
        let known = known?;
        let pools = || Modules::read(&checkpoint.side_files).is_ok_and(|it| it.pools);
        if known.spec.classifies() || (known.family.gguf.reranks && reranker::is_one(checkpoint)) {
            Some(Self::Reranking)
        } else {
            (known.family.is_encoder() || pools()).then_some(Self::Embedding)
        }
    }
}

/// Returns each input's embedding or scores. Each runs by itself, so none needs padding. Without
/// `has_token_types` every token is of the first type, as in llama.cpp.
pub fn outputs<M: Math>(
    runner: &Runner<M>,
    inputs: &Inputs,
    has_token_types: bool,
) -> Result<Vec<Vec<f64>>> {
    let batch = |(tokens, types): &(Vec<u32>, Vec<u32>)| {
        let mut batch = Batch::new(tokens.clone(), ONE_SEQUENCE);
        batch.token_types = if has_token_types { types.clone() } else { Vec::new() };
        batch
    };
    let mut batches = Vec::from_iter(inputs.sequences.iter().map(batch));
    runner.run_body(&mut batches)?;
    let spec = runner.model.spec();
    if let Readout::Pooled(pooling) = inputs.readout {
        let states = batches.iter().map(|batch| runner.math.download(batch.get(spec.head_input)));
        return states.map(|states| Ok(pooling.apply(&states?, spec.head_input.width))).collect();
    }
    let head = runner.load(&spec.head)?;
    batches.iter().map(|batch| scores(runner, &head, batch, inputs.readout)).collect()
}

fn scores<M: Math>(
    runner: &Runner<M>,
    head: &Loaded<M>,
    batch: &Batch<M::Matrix>,
    readout: Readout,
) -> Result<Vec<f64>> {
    let input = runner.model.spec().head_input;
    let row = if matches!(readout, Readout::Answers(_)) { batch.tokens.len() - 1 } else { 0 };
    let mut token = Batch::new(vec![batch.tokens[row]], ONE_SEQUENCE);
    token.set(input, runner.math.select_rows(batch.get(input), &[row as u32])?);
    let logits = runner.math.download(&*runner.logits(head, &token)?)?;
    Ok(match readout {
        Readout::Answers([yes, no]) => vec![f64::from(logits[yes as usize] - logits[no as usize])],
        _ => logits.into_iter().map(f64::from).collect(),
    })
}

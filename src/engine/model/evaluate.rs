//! Holds a result's predictions against the original's.

use std::io::{BufRead, Write};

use super::{Batch, Runner, Sequences};
use crate::engine::base::error::{Fault, Result};
use crate::engine::io::{read_item, write_item};
use crate::engine::math::{Math, Score};

/// Neighbouring tokens fare alike, so the uncertainty is taken from the means of runs of them.
const RUN_TOKENS: usize = 64;

/// Means over the predictions that were compared.
pub struct Evaluation {
    pub kl_divergence: f64,
    pub standard_error: f64,
    /// The KL divergence over every other run of tokens, and over the runs between those.
    pub halves: [f64; 2],
    pub top1_agreement: f64,
    /// The original's, and the result's.
    pub perplexities: [f64; 2],
    pub predictions: usize,
}

/// What a model's head makes its logits from: for each sequence, the values by their ids. They stand
/// for the logits, which are a hundred times as large.
pub struct HiddenStates(Vec<Vec<(usize, Vec<f32>)>>);

impl HiddenStates {
    pub fn of<M: Math>(runner: &Runner<M>, text: &Sequences) -> Result<Self> {
        let download = |batch: Batch<M::Matrix>| {
            batch.ids().map(|id| Ok((id, runner.math.download(batch.by_id(id))?))).collect()
        };
        through_body(runner, text)?.into_iter().map(download).collect::<Result<_>>().map(Self)
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().flatten().map(|(_, floats)| size_of_val(&floats[..]) as u64).sum()
    }

    /// The ids and lengths as CBOR, and then the values as little-endian F32.
    pub fn write(&self, file: &mut dyn Write) -> Result<()> {
        let outline = |values: &Vec<(usize, Vec<f32>)>| {
            Vec::from_iter(values.iter().map(|(id, floats)| (*id, floats.len())))
        };
        write_item(file, &Vec::from_iter(self.0.iter().map(outline)))?;
        for (_, floats) in self.0.iter().flatten() {
            file.write_all(bytemuck::cast_slice(floats))?;
        }
        Ok(())
    }

    pub fn read(file: &mut dyn BufRead) -> Result<Self> {
        let outline: Vec<Vec<(usize, usize)>> = read_item(file)?;
        let mut read = |(id, length)| {
            let mut floats = vec![0f32; length];
            file.read_exact(bytemuck::cast_slice_mut(&mut floats))?;
            Ok((id, floats))
        };
        let sequences =
            outline.into_iter().map(|values| values.into_iter().map(&mut read).collect());
        sequences.collect::<Result<_>>().map(Self)
    }
}

fn through_body<M: Math>(runner: &Runner<M>, text: &Sequences) -> Result<Vec<Batch<M::Matrix>>> {
    let mut batches = Batch::of_text(text, 1);
    runner.run_body(&mut batches).map(|()| batches)
}

/// `expected` are the original's on this text.
pub fn evaluate<M: Math>(
    [original, result]: [Runner<M>; 2],
    expected: &HiddenStates,
    text: &Sequences,
) -> Result<Evaluation> {
    let mut before = Batch::of_text(text, 1);
    for (batch, values) in before.iter_mut().zip(&expected.0) {
        for (id, floats) in values {
            let value = original.value(*id);
            batch.set(value, original.math.upload(floats.clone(), value.width)?);
        }
    }
    let outputs = before.into_iter().zip(through_body(&result, text)?);
    let heads =
        [original.load(&original.model.spec().head)?, result.load(&result.model.spec().head)?];
    let mut scores = Vec::new();
    for ((before, after), tokens) in outputs.zip(text.tokens.chunks(text.length)) {
        let logits = [original.logits(&heads[0], &before)?, result.logits(&heads[1], &after)?];
        // The last token predicts none, so its row is scored against any, and left out.
        let next = [&tokens[1..], &[0]].concat();
        scores.extend(&original.math.score([&logits[0], &logits[1]], &next)?[..text.length - 1]);
    }
    let divergence = |scores: &[Score]| mean(scores, |score| score.kl_divergence);
    let perplexity =
        |model: usize| mean(&scores, |score| score.negative_log_likelihood[model]).exp();
    let (kl_divergence, perplexities) = (divergence(&scores), [perplexity(0), perplexity(1)]);
    if !(kl_divergence + perplexities[0] + perplexities[1]).is_finite() {
        let which = if perplexities[0].is_finite() { "result" } else { "original model" };
        let message = format!("the {which} computes NaN or infinity on the evaluation text");
        return Err(Fault::NonFiniteWeights.because(message));
    }
    let runs: Vec<_> =
        scores.chunks_exact(RUN_TOKENS.min(scores.len() / 4)).map(divergence).collect();
    let spread: f64 = runs.iter().map(|run| (run - kl_divergence).powi(2)).sum();
    let half = |first: usize| {
        let runs = runs[first..].iter().step_by(2);
        (runs.clone().sum::<f64>() / runs.len() as f64).max(0.0)
    };
    Ok(Evaluation {
        halves: [half(0), half(1)],
        kl_divergence: kl_divergence.max(0.0),
        standard_error: (spread / (runs.len() * (runs.len() - 1)) as f64).sqrt(),
        top1_agreement: mean(&scores, |score| score.agreement),
        perplexities,
        predictions: scores.len(),
    })
}

fn mean(scores: &[Score], figure: impl Fn(&Score) -> f32) -> f64 {
    scores.iter().map(|score| f64::from(figure(score))).sum::<f64>() / scores.len() as f64
}

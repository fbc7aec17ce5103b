//! Holds a result's predictions against the original's.

use std::io::{BufRead, Write};

use super::activations::activation_peaks;
use super::{Batch, Model, Runner, Sequences};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::io::{read_item, write_item};
use crate::engine::math::{Math, Score};

/// Neighbouring tokens fare alike, so the uncertainty is taken from the means of runs of them.
const RUN_TOKENS: usize = 64;

/// Means over the predictions that were compared.
pub struct Evaluation {
    /// This is infinite if the result computes NaN or infinity.
    pub kl_divergence: f64,
    /// The KL divergence of each sequence.
    pub sequences: Vec<f64>,
    pub standard_error: f64,
    /// The KL divergence over every other run of tokens, and over the runs between those.
    pub halves: [f64; 2],
    pub top1_agreement: f64,
    /// The original's perplexity comes first.
    pub perplexities: [f64; 2],
    pub predictions: usize,
}

pub(super) fn not_finite(model: &str) -> Error {
    let message = format!("the {model} computes NaN or infinity on the evaluation text");
    Fault::NonFiniteWeights.because(message)
}

impl Evaluation {
    /// Refuses a result that computes NaN or infinity.
    pub fn finite(self) -> Result<Self> {
        if self.kl_divergence.is_finite() { Ok(self) } else { Err(not_finite("result")) }
    }
}

/// What a model's head makes its logits from: for each batch, the values by their ids. They stand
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

    /// Writes the ids and lengths as CBOR, and then the values as little-endian F32.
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

fn batches<T>(text: &Sequences) -> Vec<Batch<T>> {
    Batch::of_text(text, Model::evaluated_at_once(text.length))
}

/// What an evaluation adds to the progress if it runs so many models' `bodies`, and both heads.
pub fn evaluation_work(model: &Model, tokens: usize, bodies: u64) -> u64 {
    bodies * model.work(tokens) + 2 * model.layer_work(&model.spec().head) * tokens as u64
}

fn through_body<M: Math>(runner: &Runner<M>, text: &Sequences) -> Result<Vec<Batch<M::Matrix>>> {
    let mut batches = batches(text);
    runner.run_body(&mut batches).map(|()| batches)
}

/// `expected` are the original's hidden states on this text.
pub fn evaluate<M: Math>(
    [original, result]: [Runner<M>; 2],
    expected: &HiddenStates,
    text: &Sequences,
) -> Result<Evaluation> {
    let mut before = batches(text);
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
    for (before, after) in outputs {
        let logits = [original.logits(&heads[0], &before)?, result.logits(&heads[1], &after)?];
        // The last tokens predict none, so their rows are scored against any, and left out.
        let sequences = before.at.sequences;
        let next = [&before.tokens[sequences..], &vec![0; sequences]].concat();
        let found = original.math.score([&logits[0], &logits[1]], &next)?;
        for sequence in 0..sequences {
            scores.extend(found[sequence..].iter().step_by(sequences).take(text.length - 1));
        }
        original.count(heads[0].layer, 2 * next.len());
    }
    let divergence = |scores: &[Score]| mean(scores, |score| score.kl_divergence);
    let perplexity =
        |model: usize| mean(&scores, |score| score.negative_log_likelihood[model]).exp();
    let kl_divergence = divergence(&scores);
    let perplexities = [perplexity(0), perplexity(1)];
    if !perplexities[0].is_finite() {
        // This pass fails with the place at which the values arose, unless that is the head.
        activation_peaks(original.math, original.model, text, original.progress)?;
        return Err(not_finite("original model"));
    }
    let is_finite = (kl_divergence + perplexities[1]).is_finite();
    let runs: Vec<_> =
        scores.chunks_exact(RUN_TOKENS.min(scores.len() / 4)).map(divergence).collect();
    let spread: f64 = runs.iter().map(|run| (run - kl_divergence).powi(2)).sum();
    let half = |first: usize| {
        let runs = runs[first..].iter().step_by(2);
        (runs.clone().sum::<f64>() / runs.len() as f64).max(0.0)
    };
    Ok(Evaluation {
        halves: [half(0), half(1)],
        kl_divergence: if is_finite { kl_divergence.max(0.0) } else { f64::INFINITY },
        sequences: scores.chunks(text.length - 1).map(|it| divergence(it).max(0.0)).collect(),
        standard_error: (spread / (runs.len() * (runs.len() - 1)) as f64).sqrt(),
        top1_agreement: mean(&scores, |score| score.agreement),
        perplexities,
        predictions: scores.len(),
    })
}

fn mean(scores: &[Score], figure: impl Fn(&Score) -> f32) -> f64 {
    scores.iter().map(|score| f64::from(figure(score))).sum::<f64>() / scores.len() as f64
}

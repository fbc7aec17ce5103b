//! Holds a result's predictions against the original's.

use super::{Batch, Runner, Sequences};
use crate::engine::base::error::{Fault, Result};
use crate::engine::math::{Math, Score};

/// Neighbouring tokens fare alike, so the uncertainty is taken from the means of runs of them.
const RUN_TOKENS: usize = 64;

/// Means over the predictions that were compared.
pub struct Evaluation {
    pub kl_divergence: f64,
    pub standard_error: f64,
    pub top1_agreement: f64,
    /// The original's, and the result's.
    pub perplexities: [f64; 2],
    pub predictions: usize,
}

pub fn evaluate<M: Math>(
    [original, result]: [Runner<M>; 2],
    text: &Sequences,
) -> Result<Evaluation> {
    let through_body = |runner: &Runner<M>| {
        let mut batches = Batch::of_text(text, 1);
        runner.run_body(&mut batches).map(|()| batches)
    };
    let outputs = through_body(&original)?.into_iter().zip(through_body(&result)?);
    let head = &original.model.spec().head;
    let heads = [original.load(head)?, result.load(head)?];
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
    Ok(Evaluation {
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

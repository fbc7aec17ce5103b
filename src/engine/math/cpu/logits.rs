//! What is done with one row of logits.

use super::vectors::largest;
use crate::engine::math::Score;

pub fn sample(logits: &[f32], draw: f32) -> u32 {
    let (top, mut total) = (largest(logits), 0.0);
    let accumulate = |logit: &f32| {
        total += f64::from((logit - top).exp());
        total
    };
    let totals: Vec<_> = logits.iter().map(accumulate).collect();
    totals.partition_point(|&so_far| so_far <= f64::from(draw) * total).min(logits.len() - 1) as u32
}

pub fn score(logits: [&[f32]; 2], next: u32) -> Score {
    let tops = logits.map(largest);
    let (mut totals, mut gap) = ([0.0f64; 2], 0.0);
    for (&original, &result) in logits[0].iter().zip(logits[1]) {
        let shifted = [original - tops[0], result - tops[1]];
        let weights = shifted.map(|logit| f64::from(logit.exp()));
        totals = [totals[0] + weights[0], totals[1] + weights[1]];
        gap += weights[0] * f64::from(shifted[0] - shifted[1]);
    }
    let favourite = |model: usize| logits[model].iter().position(|&logit| logit == tops[model]);
    let loss =
        |model: usize| totals[model].ln() as f32 + tops[model] - logits[model][next as usize];
    Score {
        kl_divergence: (gap / totals[0] + (totals[1] / totals[0]).ln()) as f32,
        agreement: f32::from(favourite(0) == favourite(1)),
        negative_log_likelihood: [loss(0), loss(1)],
    }
}

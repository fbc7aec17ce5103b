//! Holds a result's embeddings or scores against the original's.

use super::{Inputs, Readout};
use crate::engine::base::error::Result;
use crate::engine::model::evaluate::not_finite;

/// This stands in for a sum of squares of 0, by which nothing can be divided.
const LEAST_SQUARES: f64 = 1e-30;

pub struct Agreement {
    /// Each text has the cosine of its two embeddings here. A reranker has none.
    pub cosines: Vec<f64>,
    /// The norm of the changes, over that of the original outputs' distances from their mean.
    pub centred_error: f64,
    /// The mean over the queries of Spearman's correlation between the two rankings.
    pub rank_correlation: f64,
    pub top1_agreement: f64,
}

impl Agreement {
    /// The original's `outputs` come first.
    pub fn new(inputs: &Inputs, mut outputs: [Vec<Vec<f64>>; 2]) -> Result<Self> {
        for (outputs, model) in outputs.iter().zip(["original model", "result"]) {
            if !outputs.iter().flatten().all(|value| value.is_finite()) {
                return Err(not_finite(model));
            }
        }
        let embeds = matches!(inputs.readout, Readout::Pooled(_));
        let mut cosines = Vec::new();
        if embeds {
            outputs.iter_mut().flatten().for_each(|vector| normalize(vector));
            let pairs = outputs[0].iter().zip(&outputs[1]);
            cosines.extend(pairs.map(|(before, after)| dot(before, after).clamp(-1.0, 1.0)));
        }
        let [before, after] = outputs.each_ref().map(|outputs| {
            // A classifier with two labels has the relevant one last.
            let scores = if embeds {
                similarities(outputs)
            } else {
                outputs.iter().map(|it| it[it.len() - 1]).collect()
            };
            Vec::from_iter(scores.chunks(inputs.candidates).map(ranks))
        });
        let mean = |figure: fn(&[usize], &[usize]) -> f64| {
            before.iter().zip(&after).map(|(a, b)| figure(a, b)).sum::<f64>() / before.len() as f64
        };
        Ok(Self {
            cosines,
            centred_error: centred_error(&outputs),
            rank_correlation: mean(spearman),
            top1_agreement: mean(|a, b| a.iter().zip(b).any(|ranks| ranks == (&0, &0)).into()),
        })
    }
}

fn dot(first: &[f64], second: &[f64]) -> f64 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

fn normalize(vector: &mut [f64]) {
    let length = dot(vector, vector).max(LEAST_SQUARES).sqrt();
    vector.iter_mut().for_each(|value| *value /= length);
}

/// Returns the first query's similarity to each document, then the second's, and so on.
fn similarities(embeddings: &[Vec<f64>]) -> Vec<f64> {
    let documents = || embeddings.iter().skip(1).step_by(2);
    embeddings.iter().step_by(2).flat_map(|query| documents().map(|it| dot(query, it))).collect()
}

/// The highest score has the rank 0, and equal scores rank in order.
fn ranks(scores: &[f64]) -> Vec<usize> {
    let rank = |(own, score): (usize, &f64)| {
        let is_ahead = |&(at, other): &(usize, &f64)| other > score || (other == score && at < own);
        scores.iter().enumerate().filter(is_ahead).count()
    };
    scores.iter().enumerate().map(rank).collect()
}

fn spearman(first: &[usize], second: &[usize]) -> f64 {
    let squares: usize = first.iter().zip(second).map(|(a, b)| a.abs_diff(*b).pow(2)).sum();
    1.0 - 6.0 * squares as f64 / (first.len().pow(3) - first.len()) as f64
}

/// Many embedders put all texts in a narrow cone, where even a useless result has a cosine near 1.
fn centred_error([before, after]: &[Vec<Vec<f64>>; 2]) -> f64 {
    let (mut changes, mut spread) = (0.0, 0.0);
    for column in 0..before[0].len() {
        let mean = before.iter().map(|row| row[column]).sum::<f64>() / before.len() as f64;
        for (before, after) in before.iter().zip(after) {
            changes += (after[column] - before[column]).powi(2);
            spread += (before[column] - mean).powi(2);
        }
    }
    (changes / spread.max(LEAST_SQUARES)).sqrt()
}

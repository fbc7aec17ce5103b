//! The steps of a model that are not matrix products.

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use crate::engine::kernels::cpu::LANES;
use crate::engine::math::{Score, Window};

/// Sums in lanes, which the compiler may not do by itself.
#[inline(always)]
pub fn dot(first: &[f32], second: &[f32]) -> f32 {
    let ((first, first_tail), (second, second_tail)) =
        (first.as_chunks::<LANES>(), second.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (first, second) in first.iter().zip(second) {
        sums = std::array::from_fn(|lane| sums[lane] + first[lane] * second[lane]);
    }
    let tail: f32 = first_tail.iter().zip(second_tail).map(|(a, b)| a * b).sum();
    let four: [f32; 4] =
        std::array::from_fn(|at| (sums[at] + sums[at + 8]) + (sums[at + 4] + sums[at + 12]));
    (four[0] + four[2]) + (four[1] + four[3]) + tail
}

#[inline(always)]
pub fn add_multiple(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

pub fn normalize(run: &[f32], gains: &[f32], epsilon: f32, output: &mut [f32]) {
    let factor = (dot(run, run) / run.len() as f32 + epsilon).sqrt().recip();
    for ((output, value), gain) in output.iter_mut().zip(run).zip(gains) {
        *output = value * factor * gain;
    }
}

pub fn rotate(heads: &[f32], turns: &[f32], output: &mut [f32]) {
    let half = turns.len() / 2;
    for (head, output) in heads.chunks(turns.len()).zip(output.chunks_mut(turns.len())) {
        for at in 0..half {
            let (cosine, sine) = (turns[at], turns[half + at]);
            output[at] = head[at] * cosine - head[half + at] * sine;
            output[half + at] = head[half + at] * cosine + head[at] * sine;
        }
    }
}

pub fn gate(gates: &[f32], values: &[f32], output: &mut [f32]) {
    for ((output, gate), value) in output.iter_mut().zip(gates).zip(values) {
        *output = gate / (1.0 + (-gate).exp()) * value;
    }
}

pub fn draw(logits: &[f32], chance: f32) -> u32 {
    let (top, mut total) = (largest(logits), 0.0);
    let accumulate = |logit: &f32| {
        total += f64::from((logit - top).exp());
        total
    };
    let totals: Vec<_> = logits.iter().map(accumulate).collect();
    totals.partition_point(|&so_far| so_far <= f64::from(chance) * total).min(logits.len() - 1)
        as u32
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
    let surprise =
        |model: usize| totals[model].ln() as f32 + tops[model] - logits[model][next as usize];
    Score {
        divergence: (gap / totals[0] + (totals[1] / totals[0]).ln()) as f32,
        agreement: f32::from(favourite(0) == favourite(1)),
        surprise: [surprise(0), surprise(1)],
    }
}

pub struct Attention<'a> {
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub width: usize,
    pub key_width: usize,
    pub head_dim: usize,
    pub at: Window,
}

impl Attention<'_> {
    /// Goes sequence by sequence, so that its keys and values stay in the cache.
    pub fn run(&self) -> Vec<f32> {
        let (mut output, level) = (vec![0.0; self.queries.len()], Level::new());
        let mut rows: Vec<_> = output.chunks_mut(self.width).enumerate().collect();
        rows.sort_by_key(|(row, _)| row % self.at.sequences);
        rows.into_par_iter().for_each_init(Vec::new, |weights, (row, output)| {
            dispatch!(level, _simd => self.attend(row, weights, output));
        });
        output
    }

    #[inline(always)]
    fn attend(&self, row: usize, weights: &mut Vec<f32>, output: &mut [f32]) {
        let Self { width, key_width, head_dim, at, .. } = *self;
        let (seen, sharing) = (at.first_position + row / at.sequences + 1, width / key_width);
        let start = |position: usize| (position * at.sequences + row % at.sequences) * key_width;
        let key_heads = (0..key_width).step_by(head_dim);
        let key_heads = key_heads.flat_map(|first| std::iter::repeat_n(first, sharing));
        let (key_heads, scale) = (key_heads.collect::<Vec<_>>(), (head_dim as f32).sqrt().recip());
        weights.resize(key_heads.len() * seen, 0.0);
        for position in 0..seen {
            let queries = self.queries[row * width..].chunks_exact(head_dim);
            for (head, (first, query)) in key_heads.iter().zip(queries).enumerate() {
                let key = &self.keys[start(position) + first..][..head_dim];
                weights[head * seen + position] = dot(query, key) * scale;
            }
        }
        for weights in weights.chunks_mut(seen) {
            let top = largest(weights);
            weights.iter_mut().for_each(|weight| *weight = (*weight - top).exp());
            let share = weights.iter().sum::<f32>().recip();
            weights.iter_mut().for_each(|weight| *weight *= share);
        }
        for position in 0..seen {
            let outputs = output.chunks_exact_mut(head_dim);
            for (head, (first, output)) in key_heads.iter().zip(outputs).enumerate() {
                let value = &self.values[start(position) + first..][..head_dim];
                add_multiple(output, weights[head * seen + position], value);
            }
        }
    }
}

//! Causal attention, and its gradients.
//!
//! A pair is one key head of one sequence. A task takes a pair, and first gathers its keys and values,
//! which lie far apart. Every product is then a sum of whole rows, with no sum across a vector.

use std::ops::Range;

use candle_core::Tensor;
use fearless_simd::{Level, Simd, dispatch};
use rayon::prelude::*;

use super::matrices::with_values;
use super::score_terms::{Terms, with_terms};
use super::vectors::{add_multiple, combine_rows, dot, softmax};
use crate::engine::base::error::Result;
use crate::engine::math::{AttentionSettings, Qkv, ScoreTerms, Window};

/// In sampling, a task takes at most so many pairs.
const MAX_PAIRS: usize = 24;

pub struct CpuAttention<'a> {
    pub inputs: Qkv<&'a [f32]>,
    /// These are the widths of one pair's part of a token's row.
    pub widths: Qkv<usize>,
    pub terms: Terms<'a>,
    pub attention: AttentionSettings,
    pub at: Window,
    pub pairs: usize,
}

/// Shows `visit` attention's inputs as slices.
pub fn with_attention<T>(
    Qkv { queries, keys, values }: Qkv<&Tensor>,
    terms: ScoreTerms<&Tensor>,
    (attention, at): (AttentionSettings, Window),
    visit: impl FnOnce(CpuAttention) -> Result<T>,
) -> Result<T> {
    let key_heads = keys.dim(1)? / attention.head_dim;
    let widths = Qkv { queries: queries.dim(1)?, keys: keys.dim(1)?, values: values.dim(1)? };
    let (widths, pairs) = (widths.map(|width| width / key_heads), at.sequences * key_heads);
    with_terms(terms, |terms| {
        with_values([queries, keys, values], |[queries, keys, values]| {
            let inputs = Qkv { queries, keys, values };
            visit(CpuAttention { inputs, widths, terms, attention, at, pairs })
        })?
    })
}

/// Cuts a matrix into each pair's parts, which have this `width`, in the order of their positions.
fn by_pair(values: &mut [f32], width: usize, pairs: usize) -> Vec<Vec<&mut [f32]>> {
    let mut all = Vec::from_iter((0..pairs).map(|_| Vec::new()));
    values.chunks_mut(width).enumerate().for_each(|(slot, part)| all[slot % pairs].push(part));
    all
}

/// One pair's keys or values.
struct Gathered {
    by_position: Vec<f32>,
    width: usize,
    /// This has a row for each of the `width` columns.
    transposed: Vec<f32>,
    positions: usize,
}

impl Gathered {
    fn new(values: &[f32], width: usize, [pair, pairs]: [usize; 2], positions: usize) -> Self {
        let mut by_position = Vec::with_capacity(positions * width);
        let rows = values[pair * width..].chunks(pairs * width).take(positions);
        rows.for_each(|row| by_position.extend_from_slice(&row[..width]));
        let column = |col: usize| by_position[col..].iter().step_by(width).copied();
        Self { transposed: (0..width).flat_map(column).collect(), by_position, width, positions }
    }

    /// Finds the dot products of `vector` with the rows that are `seen`.
    #[inline(always)]
    fn dots(&self, simd: impl Simd, vector: &[f32], seen: &Range<usize>, dots: &mut Vec<f32>) {
        dots.resize(seen.len(), 0.0);
        combine_rows(simd, vector, &self.transposed[seen.start..], self.positions, dots);
    }

    /// Adds up the rows that are `seen`, each times its weight.
    #[inline(always)]
    fn mix(&self, simd: impl Simd, weights: &[f32], seen: &Range<usize>, sums: &mut [f32]) {
        combine_rows(simd, weights, &self.by_position[seen.start * self.width..], self.width, sums);
    }
}

impl CpuAttention<'_> {
    fn sharing(&self) -> usize {
        self.widths.queries / self.widths.keys
    }

    pub fn output_width(&self) -> usize {
        self.pairs / self.at.sequences * self.sharing() * self.widths.values
    }

    /// How many positions have queries.
    fn count(&self) -> usize {
        self.inputs.queries.len() / self.widths.queries / self.pairs
    }

    fn gather(&self, pair: usize) -> [Gathered; 2] {
        let Self { inputs, widths, pairs, .. } = *self;
        let positions = self.at.first_position + self.count();
        [(inputs.keys, widths.keys), (inputs.values, widths.values)]
            .map(|(values, width)| Gathered::new(values, width, [pair, pairs], positions))
    }

    /// Which positions the queries of the `number`th position see.
    fn seen(&self, number: usize) -> Range<usize> {
        let end = self.at.first_position + number + 1;
        end.saturating_sub(self.attention.sliding_window.unwrap_or(end))..end
    }

    /// A slot is one query head of one token.
    fn slots(&self, pair: usize, number: usize) -> Range<usize> {
        let first = (number * self.pairs + pair) * self.sharing();
        first..first + self.sharing()
    }

    fn query(&self, slot: usize) -> &[f32] {
        &self.inputs.queries[slot * self.widths.keys..][..self.widths.keys]
    }

    /// Turns a slot's dot products with the keys into its softmax weights.
    #[inline(always)]
    fn weigh(&self, slot: usize, dots: &mut [f32]) {
        dots.iter_mut().for_each(|dot| *dot *= self.attention.scale);
        self.terms.add_bias(slot, dots);
        softmax(dots, self.terms.sink(slot));
    }

    #[inline(always)]
    fn round(&self, weights: &mut [f32]) {
        if let Some(format) = self.attention.weight_format {
            let exact = weights.to_vec();
            format.round(&exact, weights);
        }
    }

    pub fn run(&self) -> Vec<f32> {
        let (width, level) = (self.sharing() * self.widths.values, Level::new());
        let mut output = vec![0.0; self.count() * self.pairs * width];
        if self.count() == 1 {
            let run = self.pairs.div_ceil(4 * rayon::current_num_threads()).min(MAX_PAIRS);
            output.par_chunks_mut(run * width).enumerate().for_each(|(number, outputs)| {
                let pairs = number * run..number * run + outputs.len() / width;
                dispatch!(level, _simd => self.attend_once(pairs, outputs));
            });
        } else {
            let pairs = by_pair(&mut output, width, self.pairs).into_par_iter().enumerate();
            pairs.for_each(
                |(pair, mut outputs)| dispatch!(level, simd => self.attend(simd, pair, &mut outputs)),
            );
        }
        output
    }

    #[inline(always)]
    fn attend(&self, simd: impl Simd, pair: usize, outputs: &mut [&mut [f32]]) {
        let ([keys, values], mut weights) = (self.gather(pair), Vec::new());
        for (number, outputs) in outputs.iter_mut().enumerate() {
            let seen = self.seen(number);
            for (slot, output) in self.slots(pair, number).zip(outputs.chunks_mut(values.width)) {
                keys.dots(simd, self.query(slot), &seen, &mut weights);
                self.weigh(slot, &mut weights);
                self.round(&mut weights);
                values.mix(simd, &weights, &seen, output);
            }
        }
    }

    /// For a single position, gathering would take longer than all the rest. Reading the cache is most of
    /// the work, so this takes neighbouring pairs, whose parts of it lie side by side.
    #[inline(always)]
    fn attend_once(&self, own: Range<usize>, outputs: &mut [f32]) {
        let Self { inputs, widths, pairs, .. } = *self;
        let (seen, sharing) = (self.seen(0), self.sharing());
        let slots = own.start * sharing..own.end * sharing;
        let mut weights = vec![0.0; slots.len() * seen.len()];
        for (at, position) in seen.clone().enumerate() {
            for pair in own.clone() {
                let key = &inputs.keys[(position * pairs + pair) * widths.keys..][..widths.keys];
                for slot in pair * sharing..(pair + 1) * sharing {
                    weights[(slot - slots.start) * seen.len() + at] = dot(self.query(slot), key);
                }
            }
        }
        for (slot, weights) in slots.zip(weights.chunks_mut(seen.len())) {
            self.weigh(slot, weights);
            self.round(weights);
        }
        for (at, position) in seen.clone().enumerate() {
            for (number, pair) in own.clone().enumerate() {
                let value = &inputs.values[(position * pairs + pair) * widths.values..];
                for member in number * sharing..(number + 1) * sharing {
                    let output = &mut outputs[member * widths.values..][..widths.values];
                    add_multiple(output, weights[member * seen.len() + at], value);
                }
            }
        }
    }

    /// Returns the gradients of the inputs, from the `gradient` of the output.
    pub fn gradients(&self, gradient: &[f32]) -> Qkv<Vec<f32>> {
        let Self { widths, pairs, .. } = *self;
        let mut found = self.inputs.map(|input| vec![0.0; input.len()]);
        let queries = by_pair(&mut found.queries, widths.queries, pairs);
        let keys = by_pair(&mut found.keys, widths.keys, pairs);
        let values = by_pair(&mut found.values, widths.values, pairs);
        let level = Level::new();
        (queries, keys, values).into_par_iter().enumerate().for_each(
            |(pair, (queries, keys, values))| {
                let found = Qkv { queries, keys, values };
                dispatch!(level, simd => self.differentiate(simd, pair, gradient, found));
            },
        );
        found
    }

    #[inline(always)]
    fn differentiate(
        &self,
        simd: impl Simd,
        pair: usize,
        gradient: &[f32],
        mut found: Qkv<Vec<&mut [f32]>>,
    ) {
        let [keys, values] = self.gather(pair);
        let (mut weights, mut slopes) = (Vec::new(), Vec::new());
        let mut of_keys = vec![0.0; keys.by_position.len()];
        let mut of_values = vec![0.0; values.by_position.len()];
        for (number, of_queries) in found.queries.iter_mut().enumerate() {
            let seen = self.seen(number);
            for (slot, of_query) in self.slots(pair, number).zip(of_queries.chunks_mut(keys.width))
            {
                let (query, of_output) =
                    (self.query(slot), &gradient[slot * values.width..][..values.width]);
                keys.dots(simd, query, &seen, &mut weights);
                self.weigh(slot, &mut weights);
                values.dots(simd, of_output, &seen, &mut slopes);
                let mean = dot(&weights, &slopes);
                for (slope, weight) in slopes.iter_mut().zip(&weights) {
                    *slope = weight * (*slope - mean) * self.attention.scale;
                }
                keys.mix(simd, &slopes, &seen, of_query);
                for ((position, &weight), &slope) in seen.clone().zip(&weights).zip(&slopes) {
                    add_multiple(&mut of_values[position * values.width..], weight, of_output);
                    add_multiple(&mut of_keys[position * keys.width..], slope, query);
                }
            }
        }
        for (parts, sums) in [(found.keys, of_keys), (found.values, of_values)] {
            let rows = sums.chunks(parts[0].len());
            parts.into_iter().zip(rows).for_each(|(part, row)| part.copy_from_slice(row));
        }
    }
}

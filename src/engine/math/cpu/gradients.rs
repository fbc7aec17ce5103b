//! The backward pass's own operations, on the CPU.

use candle_core::Tensor;
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use super::score_terms::{Terms, with_terms};
use super::vectors::{add_multiple, dot, softmax};
use super::{CpuMath, map_rows, matrix, with_values};
use crate::engine::base::error::Result;
use crate::engine::math::{AttentionSettings, Gradients, Qkv, ScoreTerms, Unary};

impl Gradients for CpuMath {
    fn loss_gradient(&self, logits: &Tensor, labels: &[u32]) -> Result<Tensor> {
        map_rows([logits, logits], logits.dim(1)?, |number, logits, _, gradient| {
            gradient.copy_from_slice(logits);
            softmax(gradient, f32::NEG_INFINITY);
            gradient[labels[number] as usize] -= 1.0;
        })
    }

    fn matmul_gradient(&self, gradient: &Tensor, weights: &Tensor) -> Result<Tensor> {
        Ok(gradient.matmul(weights)?)
    }

    fn function_gradient(
        &self,
        gradient: Tensor,
        values: &Tensor,
        function: Unary,
    ) -> Result<Tensor> {
        let cols = values.dim(1)?;
        map_rows([&gradient, values], cols, |number, gradient, values, output| {
            for ((output, gradient), &value) in
                output.iter_mut().zip(gradient).zip(&values[number * cols..])
            {
                *output = gradient * function.derivative(value);
            }
        })
    }

    fn attention_gradients(
        &self,
        gradient: &Tensor,
        inputs: Qkv<&Tensor>,
        terms: ScoreTerms<&Tensor>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Result<Qkv<Tensor>> {
        let Qkv { queries, keys, values } = inputs;
        let key_heads = keys.dim(1)? / attention.head_dim;
        let slots = keys.dim(0)? * key_heads;
        let mut found = inputs.map(|input| vec![0.0; input.elem_count()]);
        with_terms(terms, |terms| {
            with_values([gradient, queries, keys, values], |[gradient, queries, keys, values]| {
                let inputs = Qkv { queries, keys, values };
                let widths = inputs.map(|input| input.len() / slots);
                let pairs = sequences * key_heads;
                AttentionBackward { gradient, inputs, widths, terms, attention, pairs }
                    .run(&mut found);
            })
        })?;
        Ok(Qkv {
            queries: matrix(found.queries, queries.dim(1)?)?,
            keys: matrix(found.keys, keys.dim(1)?)?,
            values: matrix(found.values, values.dim(1)?)?,
        })
    }
}

/// A pair is one key head of one sequence, and a slot is one position of a pair.
struct AttentionBackward<'a> {
    gradient: &'a [f32],
    inputs: Qkv<&'a [f32]>,
    /// These are the widths of one slot.
    widths: Qkv<usize>,
    terms: Terms<'a>,
    attention: AttentionSettings,
    pairs: usize,
}

impl AttentionBackward<'_> {
    fn run(&self, found: &mut Qkv<Vec<f32>>) {
        let mut pairs = Vec::from_iter((0..self.pairs).map(|_| Vec::new()));
        let queries = found.queries.chunks_mut(self.widths.queries);
        let keys = found.keys.chunks_mut(self.widths.keys);
        let values = found.values.chunks_mut(self.widths.values);
        for (slot, ((queries, keys), values)) in queries.zip(keys).zip(values).enumerate() {
            pairs[slot % self.pairs].push(Qkv { queries, keys, values });
        }
        let level = Level::new();
        pairs.into_par_iter().enumerate().for_each(|(pair, mut found)| {
            for position in 0..found.len() {
                for member in 0..self.widths.queries / self.widths.keys {
                    dispatch!(level, _simd => self.add_query(pair, position, member, &mut found));
                }
            }
        });
    }

    /// `member` is one of the query heads that share the pair's keys.
    #[inline(always)]
    fn add_query(
        &self,
        pair: usize,
        position: usize,
        member: usize,
        found: &mut [Qkv<&mut [f32]>],
    ) {
        let Self { inputs, widths, pairs, .. } = *self;
        let AttentionSettings { head_dim, scale, sliding_window, .. } = self.attention;
        let sharing = widths.queries / widths.keys;
        let head = (position * pairs + pair) * sharing + member;
        let query = &inputs.queries[head * head_dim..][..head_dim];
        let gradient = &self.gradient[head * widths.values..][..widths.values];
        let key = |seen: usize| &inputs.keys[(seen * pairs + pair) * head_dim..][..head_dim];
        let value =
            |seen: usize| &inputs.values[(seen * pairs + pair) * widths.values..][..widths.values];
        let seen =
            (position + 1).saturating_sub(sliding_window.unwrap_or(usize::MAX))..position + 1;

        let (mut weights, mut weight_gradients) = (vec![0.0; seen.len()], vec![0.0; seen.len()]);
        for (at, seen) in seen.clone().enumerate() {
            weights[at] = dot(query, key(seen)) * scale;
            weight_gradients[at] = dot(gradient, value(seen));
        }
        self.terms.add_bias(head, &mut weights);
        softmax(&mut weights, self.terms.sink(head));
        let mean = dot(&weights, &weight_gradients);
        for ((seen, weight), of_weight) in seen.zip(weights).zip(weight_gradients) {
            let of_score = weight * (of_weight - mean) * scale;
            add_multiple(found[seen].values, weight, gradient);
            add_multiple(found[seen].keys, of_score, query);
            add_multiple(&mut found[position].queries[member * head_dim..], of_score, key(seen));
        }
    }
}

//! Convolutions and recurrences, which mix the tokens of a sequence.

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use super::vectors::add_multiple;
use crate::engine::math::Qkv;

pub fn convolve(values: &[f32], cols: usize, taps: &[f32], spacing: usize) -> Vec<f32> {
    let count = taps.len() / cols;
    let mut output = vec![0.0; values.len() - (count - 1) * spacing * cols];
    output.par_chunks_mut(cols).enumerate().for_each(|(row, sums)| {
        for tap in 0..count {
            let terms = values[(row + tap * spacing) * cols..].iter().zip(taps.chunks(count));
            sums.iter_mut().zip(terms).for_each(|(sum, (value, taps))| *sum += value * taps[tap]);
        }
    });
    output
}

pub struct Recurrence<'a> {
    pub inputs: Qkv<&'a [f32]>,
    pub decays: &'a [f32],
    /// Only the delta rule has rates.
    pub rates: &'a [f32],
    pub sequences: usize,
    pub heads: usize,
    pub value_dim: usize,
}

impl Recurrence<'_> {
    pub fn run(&self, state: &mut [f32]) -> Vec<f32> {
        let mut output = vec![0.0; self.inputs.values.len()];
        let value_dim = self.value_dim;
        let pairs = self.sequences * self.heads;
        let mut outputs: Vec<_> = (0..pairs).map(|_| Vec::new()).collect();
        for (slot, values) in output.chunks_mut(value_dim).enumerate() {
            outputs[slot % pairs].push((slot, values));
        }
        let level = Level::new();
        state.par_chunks_mut(state.len() / pairs).zip(outputs).for_each(|(state, outputs)| {
            let mut update = vec![0.0; value_dim];
            for (slot, output) in outputs {
                dispatch!(level, _simd => self.step(slot, state, &mut update, output));
            }
        });
        output
    }

    /// A slot is one head of one token.
    #[inline(always)]
    fn step(&self, slot: usize, state: &mut [f32], update: &mut [f32], output: &mut [f32]) {
        let value_dim = output.len();
        let key_dim = state.len() / value_dim;
        let slots = self.inputs.values.len() / value_dim;
        let sharing = slots * key_dim / self.inputs.keys.len();
        let query = &self.inputs.queries[slot / sharing * key_dim..][..key_dim];
        let key = &self.inputs.keys[slot / sharing * key_dim..][..key_dim];
        let count = self.decays.len() / slots;
        for (part, decay) in state.chunks_mut(state.len() / count).zip(&self.decays[slot * count..])
        {
            part.iter_mut().for_each(|entry| *entry *= decay);
        }
        update.copy_from_slice(&self.inputs.values[slot * value_dim..][..value_dim]);
        if let Some(rate) = self.rates.get(slot) {
            for (row, key) in state.chunks(value_dim).zip(key) {
                add_multiple(update, -key, row);
            }
            update.iter_mut().for_each(|entry| *entry *= rate);
        }
        for ((row, &key), &query) in state.chunks_mut(value_dim).zip(key).zip(query) {
            add_multiple(row, key, update);
            add_multiple(output, query, row);
        }
    }
}

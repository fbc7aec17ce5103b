//! Dense algebra on the CPU. A matrix is a tensor of candle's, whose values plain loops work on.

mod attention;
mod both_ways;
mod cholesky;
mod gptq;
mod gradients;
mod integers;
mod logits;
mod matrices;
mod mixers;
mod products;
mod quantizing;
mod rows;
mod score_terms;
mod vectors;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Tensor};
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use self::attention::with_attention;
use self::integers::Tiles;
use self::matrices::{change_rows, map_rows, matrix, or_empty, with_values, with_values_mut};
use self::products::{CpuWeights, Lines};
use super::{
    ActivationFormat, AttentionSettings, Binary, Math, Qkv, Runs, Score, ScoreTerms, Segment,
    Unary, Window, activations,
};
use crate::engine::base::error::{Error, Result};
use crate::engine::base::memory;
use crate::engine::scheme::FloatType;
use crate::engine::tensor::FloatReader;

/// Values that one task converts or combines.
const TASK: usize = 1 << 16;

/// This backend works on the threads of the current rayon pool.
pub struct CpuMath {
    integers: Option<Tiles>,
    allows_fast_products: AtomicBool,
}

impl Default for CpuMath {
    /// Without optimisation the integer products are far slower than candle's, which is always optimised.
    fn default() -> Self {
        let usual = Self::with_integers();
        Self { integers: usual.integers.filter(|_| !cfg!(debug_assertions)), ..usual }
    }
}

impl CpuMath {
    pub fn with_integers() -> Self {
        Self { integers: Tiles::all().next(), allows_fast_products: false.into() }
    }

    /// Returns `None` if products are to be of floats.
    fn tiles(&self) -> Option<Tiles> {
        self.integers.filter(|_| self.allows_fast_products.load(Ordering::Relaxed))
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Device(format!("candle reported: {error}"))
    }
}

impl Math for CpuMath {
    type Matrix = Tensor;
    type Weights = CpuWeights;

    fn free_bytes(&self) -> Result<u64> {
        Ok(memory::available())
    }

    /// The weights may be held as 16-bit integers too.
    fn weight_bytes(&self, _: FloatType) -> usize {
        size_of::<f32>() + size_of::<i16>()
    }

    fn allow_fast_products(&self, allowed: bool) -> Result<()> {
        self.allows_fast_products.store(allowed, Ordering::Relaxed);
        Ok(())
    }

    fn elements(&self, matrix: &Tensor) -> usize {
        matrix.elem_count()
    }

    fn zeros(&self, rows: usize, cols: usize) -> Result<Tensor> {
        Ok(Tensor::zeros((rows, cols), DType::F32, &Device::Cpu)?)
    }

    fn upload(&self, values: Vec<f32>, cols: usize) -> Result<Tensor> {
        matrix(values, cols)
    }

    fn load(&self, tensor: &FloatReader, rows: Range<usize>, cols: usize) -> Result<Tensor> {
        let mut values = vec![0.0; rows.len() * cols];
        let tasks = values.par_chunks_mut(TASK).enumerate();
        tasks.try_for_each_init(Default::default, |buffers, (task, values)| {
            let start = (rows.start * cols + task * TASK) as u64;
            let read = tensor.read_f32(start..start + values.len() as u64, buffers);
            read.map(|read| values.copy_from_slice(read))
        })?;
        matrix(values, cols)
    }

    fn download(&self, matrix: &Tensor) -> Result<Vec<f32>> {
        with_values([matrix], |[values]| values.to_vec())
    }

    fn load_weights(&self, tensor: &FloatReader, cols: usize) -> Result<CpuWeights> {
        Ok(self.load(tensor, 0..tensor.view.elements() as usize / cols, cols)?.into())
    }

    fn copy(&self, matrix: &Tensor) -> Result<Tensor> {
        Ok(matrix.copy()?)
    }

    fn look_up(&self, embedding: &CpuWeights, tokens: &[u32]) -> Result<Tensor> {
        self.select_rows(&embedding.floats, tokens)
    }

    fn select_rows(&self, matrix: &Tensor, rows: &[u32]) -> Result<Tensor> {
        Ok(matrix.index_select(&Tensor::new(rows, &Device::Cpu)?, 0)?)
    }

    fn set_rows(&self, matrix: &mut Tensor, first: usize, rows: &Tensor) -> Result<()> {
        Ok(matrix.slice_set(rows, 0, first)?)
    }

    fn add_rows(
        &self,
        sums: &mut Tensor,
        rows: &[u32],
        factors: &[f32],
        terms: &Tensor,
    ) -> Result<()> {
        let cols = sums.dim(1)?;
        with_values([terms], |[terms]| {
            with_values_mut(sums, |sums| {
                for ((&row, &factor), terms) in rows.iter().zip(factors).zip(terms.chunks(cols)) {
                    vectors::add_multiple(&mut sums[row as usize * cols..], factor, terms);
                }
            })
        })?
    }

    fn mix_rows(
        &self,
        terms: &Tensor,
        rows: &[u32],
        factors: &[f32],
        count: usize,
    ) -> Result<Tensor> {
        let cols = terms.dim(1)?;
        let mut output = self.zeros(rows.len() / count, cols)?;
        with_values([terms], |[terms]| {
            change_rows!(output, |number, sums| for at in number * count..(number + 1) * count {
                vectors::add_multiple(sums, factors[at], &terms[rows[at] as usize * cols..]);
            })
        })??;
        Ok(output)
    }

    fn rearrange(&self, matrix: &Tensor, runs: Runs) -> Result<Tensor> {
        map_rows([matrix, matrix], runs.width_after(matrix.dim(1)?), |_, row, _, output| {
            rows::rearrange(row, runs, output);
        })
    }

    fn join(&self, [first, second]: [&Tensor; 2], runs: usize) -> Result<Tensor> {
        let rows = first.dim(0)?;
        let parts = [first.reshape((rows * runs, ()))?, second.reshape((rows * runs, ()))?];
        Ok(Tensor::cat(&parts, 1)?.reshape((rows, ()))?)
    }

    fn matmul(&self, inputs: &Tensor, weights: &CpuWeights) -> Result<Tensor> {
        self.project(inputs, weights)
    }

    fn matmul_segments(&self, inputs: &Tensor, segments: &[Segment<CpuWeights>]) -> Result<Tensor> {
        products::by_segment(inputs, segments, |inputs, weights| self.project(inputs, weights))
    }

    fn add_product(&self, sum: &mut Tensor, [left, right]: [&Tensor; 2]) -> Result<()> {
        self.accumulate(sum, [Lines::Rows(left), Lines::Columns(right)])
    }

    fn add_transposed_product(&self, sum: &mut Tensor, factors: [&Tensor; 2]) -> Result<()> {
        self.accumulate(sum, factors.map(Lines::Columns))
    }

    fn elementwise(
        &self,
        mut values: Tensor,
        function: Unary,
        other: Option<(Binary, &Tensor)>,
    ) -> Result<Tensor> {
        let operand = or_empty(other.map(|(_, operand)| operand))?;
        let (count, width) = operand.dims2()?;
        with_values([&operand], |[operand]| {
            change_rows!(values, |number, row| {
                rows::elementwise(row, function);
                if let Some((operation, _)) = other {
                    rows::combine(row, operation, &operand[number % count * width..][..width]);
                }
            })
        })??;
        Ok(values)
    }

    fn rms_norm(
        &self,
        values: &Tensor,
        run: usize,
        gains: Option<&Tensor>,
        epsilon: f32,
    ) -> Result<Tensor> {
        map_rows([values, &or_empty(gains)?], values.dim(1)?, |_, row, gains, output| {
            rows::rms_norm(row, run, epsilon, output);
            if !gains.is_empty() {
                let parts = output.chunks_mut(gains.len());
                parts.for_each(|part| rows::combine(part, Binary::Multiply, gains));
            }
        })
    }

    fn softmax(&self, mut values: Tensor, run: usize) -> Result<Tensor> {
        change_rows!(values, |_, row| for run in row.chunks_mut(run) {
            vectors::softmax(run, f32::NEG_INFINITY);
        })?;
        Ok(values)
    }

    fn inverse_rms(&self, values: &Tensor, run: usize, epsilon: f32) -> Result<Tensor> {
        map_rows([values, values], values.dim(1)? / run, |_, row, _, output| {
            let runs = output.iter_mut().zip(row.chunks(run));
            runs.for_each(|(factor, run)| *factor = rows::inverse_rms(run, epsilon));
        })
    }

    fn peak(&self, values: &Tensor) -> Result<f32> {
        with_values([values], |[values]| activations::peak(values))
    }

    fn round_activations(&self, values: &Tensor, format: ActivationFormat) -> Result<Tensor> {
        map_rows([values, values], values.dim(1)?, |_, row, _, output| format.round(row, output))
    }

    fn rope(&self, heads: Tensor, head_dim: usize, table: &Tensor, at: Window) -> Result<Tensor> {
        let width = table.dim(1)?;
        map_rows([&heads, table], heads.dim(1)?, |row, heads, table, output| {
            let position = at.first_position + row / at.sequences;
            rows::rope(heads, head_dim, &table[position * width..][..width], output);
        })
    }

    fn attend(
        &self,
        inputs: Qkv<&Tensor>,
        terms: ScoreTerms<&Tensor>,
        attention: AttentionSettings,
        at: Window,
    ) -> Result<Tensor> {
        with_attention(inputs, terms, (attention, at), |it| matrix(it.run(), it.output_width()))
    }

    fn attend_both_ways(
        &self,
        inputs: Qkv<&Tensor>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Result<Tensor> {
        both_ways::attend(inputs, attention, sequences)
    }

    fn convolve(&self, values: &Tensor, taps: &Tensor, spacing: usize) -> Result<Tensor> {
        let cols = values.dim(1)?;
        with_values([values, taps], |[values, taps]| {
            matrix(mixers::convolve(values, cols, taps, spacing), cols)
        })?
    }

    fn scan(
        &self,
        inputs: Qkv<&Tensor>,
        decays: &Tensor,
        rates: Option<&Tensor>,
        state: &mut Tensor,
    ) -> Result<Tensor> {
        let (sequences, state_width) = state.dims2()?;
        let heads = rates.unwrap_or(decays).dim(1)?;
        let value_dim = inputs.values.dim(1)? / heads;
        let mut entries = self.download(state)?;
        let all = [inputs.queries, inputs.keys, inputs.values, decays, &or_empty(rates)?];
        let output = with_values(all, |[queries, keys, values, decays, rates]| {
            let inputs = Qkv { queries, keys, values };
            mixers::Recurrence { inputs, decays, rates, sequences, heads, value_dim }
                .run(&mut entries)
        })?;
        *state = matrix(entries, state_width)?;
        matrix(output, inputs.values.dim(1)?)
    }

    fn sample(&self, logits: &Tensor, draws: &[f32]) -> Result<Vec<u32>> {
        let (cols, level) = (logits.dim(1)?, Level::new());
        with_values([logits], |[logits]| {
            let rows = logits.par_chunks(cols).zip(draws);
            rows.map(|(row, &draw)| dispatch!(level, _simd => logits::sample(row, draw))).collect()
        })
    }

    fn score(&self, logits: [&Tensor; 2], next: &[u32]) -> Result<Vec<Score>> {
        let (cols, level) = (logits[0].dim(1)?, Level::new());
        with_values(logits, |[original, result]| {
            let rows = original.par_chunks(cols).zip(result.par_chunks(cols)).zip(next);
            rows.map(|((original, result), &next)| dispatch!(level, _simd => logits::score([original, result], next)))
                .collect()
        })
    }
}

//! Dense algebra on the CPU. candle makes the matrix products, and plain loops do the rest.

mod both_ways;
mod cholesky;
mod gptq;
mod gradients;
mod logits;
mod mixers;
mod quantizing;
mod rows;
mod score_terms;
mod vectors;

use std::ops::Range;

use candle_core::{DType, Device, Storage, Tensor};
use rayon::prelude::*;

use super::{
    ActivationFormat, AttentionSettings, Binary, Math, Qkv, Runs, Score, ScoreTerms, Unary, Window,
    activations,
};
use crate::engine::base::error::{Error, Result};
use crate::engine::base::memory;
use crate::engine::tensor::FloatReader;

/// Values that one task converts or combines.
const TASK: usize = 1 << 16;

/// This backend works on the threads of the current rayon pool.
#[derive(Clone, Copy)]
pub struct CpuMath;

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Device(format!("candle reported: {error}"))
    }
}

fn matrix(values: Vec<f32>, cols: usize) -> Result<Tensor> {
    let rows = values.len() / cols;
    Ok(Tensor::from_vec(values, (rows, cols), &Device::Cpu)?)
}

/// Shows `visit` the values of contiguous matrices, without copying them.
fn with_values<const N: usize, T>(
    matrices: [&Tensor; N],
    visit: impl FnOnce([&[f32]; N]) -> T,
) -> Result<T> {
    let guards = matrices.map(Tensor::storage_and_layout);
    let mut slices = [&[][..]; N];
    for (slice, (storage, layout)) in slices.iter_mut().zip(&guards) {
        let (Storage::Cpu(storage), Some((start, end))) = (&**storage, layout.contiguous_offsets())
        else {
            return Err(Error::Device("a matrix is not contiguous".into()));
        };
        *slice = &storage.as_slice()?[start..end];
    }
    Ok(visit(slices))
}

/// A matrix of `cols` columns with as many rows as the first input. `fill` makes each row from its
/// number, the first input's row and all of the second input.
fn map_rows(
    [first, second]: [&Tensor; 2],
    cols: usize,
    fill: impl Fn(usize, &[f32], &[f32], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let (count, width) = first.dims2()?;
    let mut output = vec![0.0; count * cols];
    with_values([first, second], |[first, second]| {
        let rows = output.par_chunks_mut(cols).zip(first.par_chunks(width)).enumerate();
        rows.with_min_len(TASK.div_ceil(4 * cols))
            .for_each(|(number, (output, first))| fill(number, first, second, output));
    })?;
    matrix(output, cols)
}

fn or_empty(matrix: Option<&Tensor>) -> Result<Tensor> {
    Ok(matrix.cloned().map_or_else(|| Tensor::zeros((0, 1), DType::F32, &Device::Cpu), Ok)?)
}

impl Math for CpuMath {
    type Matrix = Tensor;
    type Weights = Tensor;

    fn free_bytes(&self) -> Result<u64> {
        Ok(memory::available())
    }

    fn allow_tf32(&self, _: bool) -> Result<()> {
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

    fn load_weights(&self, tensor: &FloatReader, cols: usize) -> Result<Tensor> {
        self.load(tensor, 0..tensor.view.elements() as usize / cols, cols)
    }

    fn copy(&self, matrix: &Tensor) -> Result<Tensor> {
        Ok(matrix.copy()?)
    }

    fn look_up(&self, embedding: &Tensor, tokens: &[u32]) -> Result<Tensor> {
        self.select_rows(embedding, tokens)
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
        let factors = matrix(factors.to_vec(), 1)?;
        let terms = terms.narrow(0, 0, rows.len())?.broadcast_mul(&factors)?;
        let rows = Tensor::from_slice(rows, (rows.len(), 1), &Device::Cpu)?;
        Ok(sums.scatter_add_set(&rows.broadcast_as(terms.shape())?.contiguous()?, &terms, 0)?)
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

    fn matmul(&self, inputs: &Tensor, weights: &Tensor) -> Result<Tensor> {
        Ok(inputs.matmul(&weights.t()?)?)
    }

    fn add_product(&self, sum: &mut Tensor, [left, right]: [&Tensor; 2]) -> Result<()> {
        *sum = sum.add(&left.matmul(right)?)?;
        Ok(())
    }

    fn add_transposed_product(&self, sum: &mut Tensor, [left, right]: [&Tensor; 2]) -> Result<()> {
        self.add_product(sum, [&left.t()?, right])
    }

    fn elementwise(
        &self,
        values: Tensor,
        function: Unary,
        other: Option<(Binary, &Tensor)>,
    ) -> Result<Tensor> {
        let operand = other.map_or(&values, |(_, operand)| operand);
        let (count, width) = operand.dims2()?;
        map_rows([&values, operand], values.dim(1)?, |number, row, operand, output| {
            rows::elementwise(row, function, output);
            if let Some((operation, _)) = other {
                rows::combine(output, operation, &operand[number % count * width..][..width]);
            }
        })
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

    fn softmax(&self, values: Tensor, run: usize) -> Result<Tensor> {
        map_rows([&values, &values], values.dim(1)?, |_, row, _, output| {
            output.copy_from_slice(row);
            output.chunks_mut(run).for_each(|run| vectors::softmax(run, f32::NEG_INFINITY));
        })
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
        Qkv { queries, keys, values }: Qkv<&Tensor>,
        terms: ScoreTerms<&Tensor>,
        attention: AttentionSettings,
        at: Window,
    ) -> Result<Tensor> {
        let widths = Qkv { queries: queries.dim(1)?, keys: keys.dim(1)?, values: values.dim(1)? };
        score_terms::with_terms(terms, |terms| {
            with_values([queries, keys, values], |[queries, keys, values]| {
                let inputs = Qkv { queries, keys, values };
                let attending = mixers::CpuAttention { inputs, widths, terms, attention, at };
                matrix(attending.run(), attending.output_width())
            })?
        })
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
        let cols = logits.dim(1)?;
        with_values([logits], |[logits]| {
            let rows = logits.par_chunks(cols).zip(draws);
            rows.map(|(logits, &draw)| logits::sample(logits, draw)).collect()
        })
    }

    fn score(&self, logits: [&Tensor; 2], next: &[u32]) -> Result<Vec<Score>> {
        let cols = logits[0].dim(1)?;
        with_values(logits, |[original, result]| {
            let rows = original.par_chunks(cols).zip(result.par_chunks(cols)).zip(next);
            rows.map(|((original, result), &next)| logits::score([original, result], next))
                .collect()
        })
    }
}

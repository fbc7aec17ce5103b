//! Dense algebra on the CPU. candle makes the matrix products, and plain loops do the rest.

mod feedback;
mod layers;
mod memory;

use std::ops::Range;

use candle_core::{DType, Device, Storage, Tensor};
use rayon::prelude::*;

use super::{Grid, Math, Score, Window};
use crate::engine::base::error::{Error, Result};
use crate::engine::tensor::FloatReader;

/// Values that one task converts or combines.
const TASK: usize = 1 << 16;

/// It works on the threads of the current rayon pool.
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

/// A matrix of the shape of `first`, whose runs of `run` values `fill` makes from their number.
fn map_runs(
    [first, second]: [&Tensor; 2],
    run: usize,
    fill: impl Fn(usize, &[f32], &[f32], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let mut output = vec![0.0; first.elem_count()];
    with_values([first, second], |[first, second]| {
        let runs = output.par_chunks_mut(run).zip(first.par_chunks(run)).enumerate();
        runs.with_min_len(TASK.div_ceil(4 * run))
            .for_each(|(number, (output, first))| fill(number, first, second, output));
    })?;
    matrix(output, first.dim(1)?)
}

impl Math for CpuMath {
    type Matrix = Tensor;

    fn free_bytes(&self) -> Result<u64> {
        Ok(memory::available())
    }

    fn allow_rough_products(&self, _: bool) -> Result<()> {
        Ok(())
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

    fn select_rows(&self, matrix: &Tensor, rows: &[u32]) -> Result<Tensor> {
        Ok(matrix.index_select(&Tensor::new(rows, &Device::Cpu)?, 0)?)
    }

    fn set_rows(&self, matrix: &mut Tensor, first: usize, rows: &Tensor) -> Result<()> {
        Ok(matrix.slice_set(rows, 0, first)?)
    }

    fn multiply(&self, inputs: &Tensor, weights: &Tensor) -> Result<Tensor> {
        Ok(inputs.matmul(&weights.t()?)?)
    }

    fn add(&self, sum: Tensor, other: &Tensor) -> Result<Tensor> {
        Ok(sum.broadcast_add(other)?)
    }

    fn normalize(&self, values: &Tensor, gains: &Tensor, epsilon: f32) -> Result<Tensor> {
        map_runs([values, gains], gains.elem_count(), |_, run, gains, output| {
            layers::normalize(run, gains, epsilon, output);
        })
    }

    fn rotate(&self, heads: Tensor, turns: &Tensor, at: Window) -> Result<Tensor> {
        let head_dim = turns.dim(1)?;
        map_runs([&heads, turns], heads.dim(1)?, |row, heads, turns, output| {
            let position = at.first_position + row / at.sequences;
            layers::rotate(heads, &turns[position * head_dim..][..head_dim], output);
        })
    }

    fn attend(
        &self,
        queries: &Tensor,
        [keys, values]: [&Tensor; 2],
        head_dim: usize,
        at: Window,
    ) -> Result<Tensor> {
        let (width, key_width) = (queries.dim(1)?, keys.dim(1)?);
        let output = with_values([queries, keys, values], |[queries, keys, values]| {
            layers::Attention { queries, keys, values, width, key_width, head_dim, at }.run()
        })?;
        matrix(output, width)
    }

    fn gate(&self, gates: Tensor, values: &Tensor) -> Result<Tensor> {
        let cols = gates.dim(1)?;
        map_runs([&gates, values], cols, |row, gates, values, output| {
            layers::gate(gates, &values[row * cols..], output);
        })
    }

    fn draw(&self, logits: &Tensor, chances: &[f32]) -> Result<Vec<u32>> {
        let cols = logits.dim(1)?;
        with_values([logits], |[logits]| {
            let rows = logits.par_chunks(cols).zip(chances);
            rows.map(|(logits, &chance)| layers::draw(logits, chance)).collect()
        })
    }

    fn score(&self, logits: [&Tensor; 2], next: &[u32]) -> Result<Vec<Score>> {
        let cols = logits[0].dim(1)?;
        with_values(logits, |[original, result]| {
            let rows = original.par_chunks(cols).zip(result.par_chunks(cols)).zip(next);
            rows.map(|((original, result), &next)| layers::score([original, result], next))
                .collect()
        })
    }

    fn add_gram(&self, gram: &mut Tensor, inputs: &Tensor) -> Result<()> {
        *gram = gram.add(&inputs.t()?.matmul(inputs)?)?;
        Ok(())
    }

    fn diagonal(&self, square: &Tensor) -> Result<Vec<f32>> {
        let stride = square.dim(1)? + 1;
        with_values([square], |[values]| values.iter().step_by(stride).copied().collect())
    }

    fn factor(&self, gram: &Tensor, order: &[u32], diagonal: &[f32]) -> Result<Option<Tensor>> {
        feedback::factor(gram, order, diagonal)
    }

    fn round(
        &self,
        weights: &Tensor,
        factor: &Tensor,
        order: &[u32],
        grid: &Grid,
    ) -> Result<Vec<u8>> {
        feedback::round(weights, factor, order, grid)
    }
}

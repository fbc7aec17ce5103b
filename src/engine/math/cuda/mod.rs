//! Dense algebra on a GPU. Everything is queued on one stream, which also orders allocations.
#![expect(unsafe_code, reason = "the CUDA driver, cuBLAS and cuSOLVER are C libraries")]

mod algebra;
mod launch;

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, DeviceRepr};
use rayon::prelude::*;

use self::algebra::{Algebra, Operand};
use self::launch::{Argument, Kernel, function_code, launch};
use super::{
    Attention, Binary, GPTQ_BLOCK, Grid, MAX_POSITIONS, Math, Qkv, Runs, Score, Unary, Window,
};
use crate::engine::base::error::Result;
use crate::engine::base::lock;
use crate::engine::kernels::cuda::{Gpu, Mirrored, Program, THREADS};
use crate::engine::scheme::FloatType;
use crate::engine::tensor::FloatReader;

const WARP: usize = 32;
/// Weights that are uploaded at once, and that one thread reads of them.
const STAGED: usize = 1 << 24;
const READ: usize = 1 << 18;

pub struct CudaMath {
    algebra: Algebra,
    staging: Mutex<Mirrored>,
}

pub struct CudaMatrix {
    values: CudaSlice<f32>,
    rows: usize,
    cols: usize,
}

impl CudaMatrix {
    fn len(&self) -> usize {
        self.values.len()
    }

    fn operand(&self, first_row: usize, is_transposed: bool) -> Operand<'_> {
        let values = self.values.slice(first_row * self.cols..);
        Operand { values, stride: self.cols, is_transposed }
    }
}

impl CudaMath {
    pub fn program() -> Program {
        launch::program()
    }

    /// A matrix may pass from one to another only after the first has waited for its stream, as
    /// every download does.
    pub fn streams(gpu: &Gpu, count: usize) -> Result<Vec<Self>> {
        let module = gpu.load(&Self::program())?;
        let stream = |_| {
            let algebra = Algebra::new(gpu, module.clone())?;
            Ok(Self { staging: Mirrored::new(&algebra.stream)?.into(), algebra })
        };
        (0..count).map(stream).collect()
    }

    pub fn release_memory(&self) -> Result<()> {
        self.algebra.release_memory()
    }

    fn send<T: DeviceRepr>(&self, values: &[T]) -> Result<CudaSlice<T>> {
        Ok(self.algebra.stream.clone_htod(values)?)
    }

    fn fetch<T: DeviceRepr + Pod, U: Pod>(&self, buffer: &CudaSlice<T>) -> Result<Vec<U>> {
        Ok(bytemuck::cast_vec(self.algebra.stream.clone_dtoh(buffer)?))
    }

    /// A matrix for a kernel to fill.
    fn blank(&self, rows: usize, cols: usize) -> Result<CudaMatrix> {
        // SAFETY: any bits are an F32, and only the card reads them.
        Ok(CudaMatrix { values: unsafe { self.algebra.stream.alloc(rows * cols) }?, rows, cols })
    }
}

fn all_below(indices: &[u32], limit: usize) -> bool {
    indices.iter().all(|&index| (index as usize) < limit)
}

impl Math for CudaMath {
    type Matrix = CudaMatrix;
    type Weights = CudaMatrix;

    fn free_bytes(&self) -> Result<u64> {
        self.release_memory()?;
        Ok(self.algebra.stream.context().mem_get_info()?.0 as u64)
    }

    fn allow_tf32(&self, allowed: bool) -> Result<()> {
        self.algebra.allow_tf32(allowed)
    }

    fn zeros(&self, rows: usize, cols: usize) -> Result<CudaMatrix> {
        Ok(CudaMatrix { values: self.algebra.stream.alloc_zeros(rows * cols)?, rows, cols })
    }

    fn upload(&self, values: Vec<f32>, cols: usize) -> Result<CudaMatrix> {
        Ok(CudaMatrix { values: self.send(&values)?, rows: values.len() / cols, cols })
    }

    fn load(&self, tensor: &FloatReader, rows: Range<usize>, cols: usize) -> Result<CudaMatrix> {
        let (mut matrix, mut staging) = (self.blank(rows.len(), cols)?, lock(&self.staging));
        let (stream, width) = (&self.algebra.stream, tensor.float.bytes());
        for first in (0..matrix.len()).step_by(STAGED) {
            let (count, start) = (STAGED.min(matrix.len() - first), rows.start * cols + first);
            let reads = staging.host_mut(count * width)?.par_chunks_mut(READ * width).enumerate();
            reads.try_for_each(|(read, bytes)| tensor.fill((start + read * READ) as u64, bytes))?;
            let queued = if tensor.float == FloatType::F32 {
                let mut target = matrix.values.slice_mut(first..first + count);
                Ok(stream.memcpy_htod(staging.host::<f32>(count)?, &mut target)?)
            } else {
                let is_bf16 = tensor.float == FloatType::Bf16;
                staging.upload(count * width).and_then(|()| {
                    launch!(self, Kernel::new("widen_halves", count); staging.device, is_bf16, matrix, first)
                })
            };
            stream.synchronize()?;
            queued?;
        }
        Ok(matrix)
    }

    fn load_weights(&self, tensor: &FloatReader, cols: usize) -> Result<CudaMatrix> {
        self.load(tensor, 0..tensor.view.elements() as usize / cols, cols)
    }

    fn download(&self, matrix: &CudaMatrix) -> Result<Vec<f32>> {
        self.fetch(&matrix.values)
    }

    fn copy(&self, matrix: &CudaMatrix) -> Result<CudaMatrix> {
        Ok(CudaMatrix { values: matrix.values.try_clone()?, ..*matrix })
    }

    fn look_up(&self, embedding: &CudaMatrix, tokens: &[u32]) -> Result<CudaMatrix> {
        self.select_rows(embedding, tokens)
    }

    fn select_rows(&self, matrix: &CudaMatrix, rows: &[u32]) -> Result<CudaMatrix> {
        assert!(all_below(rows, matrix.rows));
        let output = self.blank(rows.len(), matrix.cols)?;
        let rows = self.send(rows)?;
        launch!(self, Kernel::new("select_rows", output.len()); matrix, matrix.cols, rows, output)?;
        Ok(output)
    }

    fn set_rows(&self, matrix: &mut CudaMatrix, first: usize, rows: &CudaMatrix) -> Result<()> {
        let mut target = matrix.values.slice_mut(first * matrix.cols..);
        Ok(self.algebra.stream.memcpy_dtod(&rows.values, &mut target)?)
    }

    fn add_rows(
        &self,
        sums: &mut CudaMatrix,
        rows: &[u32],
        factors: &[f32],
        terms: &CudaMatrix,
    ) -> Result<()> {
        assert!(all_below(rows, sums.rows) && factors.len() == rows.len());
        assert!(terms.cols == sums.cols && terms.rows >= rows.len());
        let kernel = Kernel::new("add_rows", rows.len() * sums.cols);
        let rows = self.send(rows)?;
        let factors = self.send(factors)?;
        launch!(self, kernel; sums, sums.cols, rows, factors, terms)
    }

    fn rearrange(&self, matrix: &CudaMatrix, runs: Runs) -> Result<CudaMatrix> {
        let output = self.blank(matrix.rows, runs.width_after(matrix.cols))?;
        let kernel = |name| Kernel::new(name, output.len());
        match runs {
            Runs::Slice { run, first, count } => {
                assert!(matrix.cols.is_multiple_of(run) && first + count <= run);
                launch!(self, kernel("slice_runs"); matrix, run, first, count, output)
            }
            Runs::Repeat { run, times } => {
                assert!(matrix.cols.is_multiple_of(run));
                launch!(self, kernel("repeat_runs"); matrix, run, times, output)
            }
            Runs::Sum { run, times } => {
                assert!(matrix.cols.is_multiple_of(run * times));
                launch!(self, kernel("sum_runs"); matrix, run, times, output)
            }
        }?;
        Ok(output)
    }

    fn join(&self, [first, second]: [&CudaMatrix; 2], runs: usize) -> Result<CudaMatrix> {
        assert!(first.rows == second.rows);
        assert!(first.cols.is_multiple_of(runs) && second.cols.is_multiple_of(runs));
        let output = self.blank(first.rows, first.cols + second.cols)?;
        let kernel = Kernel::new("join", output.len());
        launch!(self, kernel; first, first.cols / runs, second, second.cols / runs, output)?;
        Ok(output)
    }

    fn matmul(&self, inputs: &CudaMatrix, weights: &CudaMatrix) -> Result<CudaMatrix> {
        let mut output = self.blank(inputs.rows, weights.rows)?;
        let operands = [inputs.operand(0, false), weights.operand(0, true)];
        let sizes = [inputs.rows, inputs.cols, weights.rows];
        self.algebra.product(operands, sizes, (&mut output.values, weights.rows), 0.0)?;
        Ok(output)
    }

    fn elementwise(
        &self,
        values: CudaMatrix,
        function: Unary,
        other: Option<(Binary, &CudaMatrix)>,
    ) -> Result<CudaMatrix> {
        let (code, parameter) = function_code(function);
        let multiplies = matches!(other, Some((Binary::Multiply, _)));
        let other = other.map(|(_, other)| other);
        let count = other.map_or(1, CudaMatrix::len);
        let run = other.map_or(1, |other| values.cols / other.cols);
        let kernel = Kernel::new("elementwise", values.len());
        launch!(self, kernel; values, code, parameter, other, count, run, multiplies)?;
        Ok(values)
    }

    fn rms_norm(
        &self,
        values: &CudaMatrix,
        run: usize,
        gains: Option<&CudaMatrix>,
        epsilon: f32,
    ) -> Result<CudaMatrix> {
        let gain_count = gains.map_or(run, CudaMatrix::len);
        assert!(gain_count.is_multiple_of(run) && values.cols.is_multiple_of(gain_count));
        let output = self.blank(values.rows, values.cols)?;
        let kernel = Kernel::new("rms_norm", values.len() / run * WARP);
        launch!(self, kernel; values, run, gains, gain_count, epsilon, output)?;
        Ok(output)
    }

    fn rope(
        &self,
        heads: CudaMatrix,
        head_dim: usize,
        table: &CudaMatrix,
        at: Window,
    ) -> Result<CudaMatrix> {
        assert!(at.first_position + heads.rows.div_ceil(at.sequences) <= table.rows);
        assert!(heads.cols.is_multiple_of(head_dim) && table.cols <= head_dim);
        let pairs = table.cols / 2;
        let per_position = at.sequences * heads.cols / head_dim;
        let kernel = Kernel::new("rope", heads.len() / head_dim * pairs);
        launch!(self, kernel; heads, head_dim, per_position, at.first_position, table, pairs)?;
        Ok(heads)
    }

    fn attend(
        &self,
        Qkv { queries, keys, values }: Qkv<&CudaMatrix>,
        sinks: Option<&CudaMatrix>,
        Attention { head_dim, scale, sliding_window }: Attention,
        Window { sequences, first_position }: Window,
    ) -> Result<CudaMatrix> {
        let heads = queries.cols / head_dim;
        let key_heads = keys.cols / head_dim;
        let value_dim = values.cols / key_heads;
        let positions = first_position + queries.rows.div_ceil(sequences);
        assert!(positions <= MAX_POSITIONS && positions * sequences <= keys.rows);
        assert!(keys.rows == values.rows && heads.is_multiple_of(key_heads));
        assert!(head_dim.is_multiple_of(2) && value_dim.is_multiple_of(2));
        assert!(sinks.is_none_or(|sinks| sinks.len() == heads));
        let window = positions.min(sliding_window.unwrap_or(positions));
        let output = self.blank(queries.rows, heads * value_dim)?;
        let shared_bytes = THREADS / WARP * window * size_of::<f32>();
        let kernel = Kernel { name: "attend", threads: queries.rows * heads * WARP, shared_bytes };
        launch!(
            self, kernel; queries, keys, values, sinks, output,
            sequences, first_position, heads, key_heads, head_dim, value_dim, window, scale,
        )?;
        Ok(output)
    }

    fn convolve(
        &self,
        values: &CudaMatrix,
        taps: &CudaMatrix,
        spacing: usize,
    ) -> Result<CudaMatrix> {
        let reach = (taps.cols - 1) * spacing;
        assert!(taps.rows == values.cols && reach < values.rows);
        let output = self.blank(values.rows - reach, values.cols)?;
        let kernel = Kernel::new("convolve", output.len());
        launch!(self, kernel; values, values.cols, taps, taps.cols, spacing, output)?;
        Ok(output)
    }

    fn scan(
        &self,
        Qkv { queries, keys, values }: Qkv<&CudaMatrix>,
        decays: &CudaMatrix,
        rates: Option<&CudaMatrix>,
        state: &mut CudaMatrix,
    ) -> Result<CudaMatrix> {
        let value_dim = values.cols / decays.cols;
        let key_dim = state.cols / values.cols;
        let sharing = decays.cols * key_dim / keys.cols;
        assert!(queries.len() == keys.len() && keys.len() * sharing == decays.len() * key_dim);
        assert!(values.len() == decays.len() * value_dim);
        assert!(rates.is_none_or(|rates| rates.len() == decays.len()));
        let output = self.blank(values.rows, values.cols)?;
        launch!(
            self, Kernel::new("scan", state.rows * values.cols);
            queries, keys, values, decays, rates, state, output,
            decays.len(), sharing, key_dim, value_dim,
        )?;
        Ok(output)
    }

    fn sample(&self, logits: &CudaMatrix, chances: &[f32]) -> Result<Vec<u32>> {
        assert_eq!(chances.len(), logits.rows);
        let chances = self.send(chances)?;
        let tokens = self.blank(logits.rows, 1)?;
        let kernel = Kernel::new("sample", logits.rows * THREADS);
        launch!(self, kernel; logits, logits.cols, chances, tokens)?;
        self.fetch(&tokens.values)
    }

    fn score(&self, [original, result]: [&CudaMatrix; 2], next: &[u32]) -> Result<Vec<Score>> {
        let CudaMatrix { rows, cols, .. } = *original;
        assert!(result.len() == original.len() && next.len() == rows && all_below(next, cols));
        let next = self.send(next)?;
        let scores = self.blank(rows, size_of::<Score>() / 4)?;
        launch!(self, Kernel::new("score", rows * THREADS); original, result, cols, next, scores)?;
        Ok(bytemuck::cast_slice(&self.download(&scores)?).to_vec())
    }

    fn add_hessian(&self, hessian: &mut CudaMatrix, inputs: &CudaMatrix) -> Result<()> {
        let operands = [inputs.operand(0, true), inputs.operand(0, false)];
        let sizes = [inputs.cols, inputs.rows, inputs.cols];
        self.algebra.product(operands, sizes, (&mut hessian.values, hessian.cols), 1.0)
    }

    fn diagonal(&self, square: &CudaMatrix) -> Result<Vec<f32>> {
        assert_eq!(square.rows, square.cols);
        let output = self.blank(1, square.cols)?;
        launch!(self, Kernel::new("diagonal", square.cols); square, output)?;
        self.download(&output)
    }

    fn cholesky(
        &self,
        hessian: &CudaMatrix,
        order: &[u32],
        diagonal: &[f32],
    ) -> Result<Option<CudaMatrix>> {
        let size = order.len();
        assert!(hessian.len() == size * size && diagonal.len() == size && all_below(order, size));
        let order = self.send(order)?;
        let diagonal = self.send(diagonal)?;
        let mut factor = self.blank(size, size)?;
        launch!(self, Kernel::new("reorder", size * size); hessian, size, order, diagonal, factor)?;
        Ok(self.algebra.cholesky(&mut factor.values, size)?.then_some(factor))
    }

    fn gptq(
        &self,
        weights: &CudaMatrix,
        cholesky: &CudaMatrix,
        order: &[u32],
        grid: &Grid,
    ) -> Result<Vec<u8>> {
        let CudaMatrix { rows, cols, .. } = *weights;
        assert!(cholesky.len() == cols * cols && order.len() == cols && all_below(order, cols));
        assert!(grid.lines.len() == rows * cols.div_ceil(grid.group) && grid.levels.len() > 1);
        let order = self.send(order)?;
        let levels = self.send(&grid.levels)?;
        let lines = self.send(grid.lines.as_flattened())?;
        let mut pulls = self.zeros(rows, cols)?;
        let errors = self.blank(rows, GPTQ_BLOCK)?;
        let indices = self.algebra.stream.alloc_zeros::<u8>(rows * cols)?;
        for left in (0..cols).step_by(GPTQ_BLOCK).rev() {
            launch!(
                self, Kernel::new("round_columns", rows * WARP);
                weights, cols, cholesky, order, left,
                lines, grid.group, levels, grid.levels.len(), pulls, errors, indices,
            )?;
            if left > 0 {
                let operands = [errors.operand(0, false), cholesky.operand(left, false)];
                let sizes = [rows, GPTQ_BLOCK.min(cols - left), left];
                self.algebra.product(operands, sizes, (&mut pulls.values, cols), 1.0)?;
            }
        }
        self.fetch(&indices)
    }
}

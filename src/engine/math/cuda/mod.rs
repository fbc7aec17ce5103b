//! Dense algebra on a GPU. Everything is queued on one stream, which also orders allocations.
#![expect(unsafe_code, reason = "the CUDA driver, cuBLAS and cuSOLVER are C libraries")]

mod algebra;

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, DeviceRepr};
use rayon::prelude::*;

use self::algebra::{Algebra, Operand, address};
use super::{FEEDBACK_COLUMNS, Grid, MAX_POSITIONS, Math, Score, Window};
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

    fn address(&self) -> u64 {
        address(&self.values)
    }

    fn operand(&self, first_row: usize, is_transposed: bool) -> Operand<'_> {
        let values = self.values.slice(first_row * self.cols..);
        Operand { values, stride: self.cols, is_transposed }
    }
}

impl CudaMath {
    pub fn program() -> Program {
        let mut program = Program::of_floats(include_str!("math.cu"));
        program.define("int MAX_POSITIONS", MAX_POSITIONS);
        program.define("int FEEDBACK_COLUMNS", FEEDBACK_COLUMNS);
        program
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

    fn launch(
        &self,
        kernel: (&'static str, usize),
        sizes: &[usize],
        buffers: &[u64],
    ) -> Result<()> {
        self.launch_with(kernel, sizes, 0.0, buffers)
    }

    fn launch_with(
        &self,
        kernel: (&'static str, usize),
        sizes: &[usize],
        number: f32,
        buffers: &[u64],
    ) -> Result<()> {
        // SAFETY: each caller below takes the sizes from the buffers that it passes, and asserts
        // whatever else the kernel relies on.
        unsafe { self.algebra.launch(kernel, sizes, number, buffers) }
    }
}

fn all_below(indices: &[u32], limit: usize) -> bool {
    indices.iter().all(|&index| (index as usize) < limit)
}

impl Math for CudaMath {
    type Matrix = CudaMatrix;

    fn free_bytes(&self) -> Result<u64> {
        self.release_memory()?;
        Ok(self.algebra.stream.context().mem_get_info()?.0 as u64)
    }

    fn allow_rough_products(&self, allowed: bool) -> Result<()> {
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
                let sizes = [usize::from(tensor.float == FloatType::Bf16), first];
                let buffers = [address(&staging.device), matrix.address()];
                let uploaded = staging.upload(count * width);
                uploaded.and_then(|()| self.launch(("widen_halves", count), &sizes, &buffers))
            };
            stream.synchronize()?;
            queued?;
        }
        Ok(matrix)
    }

    fn download(&self, matrix: &CudaMatrix) -> Result<Vec<f32>> {
        self.fetch(&matrix.values)
    }

    fn select_rows(&self, matrix: &CudaMatrix, rows: &[u32]) -> Result<CudaMatrix> {
        assert!(all_below(rows, matrix.rows));
        let (output, rows) = (self.blank(rows.len(), matrix.cols)?, self.send(rows)?);
        let buffers = [matrix.address(), address(&rows), output.address()];
        self.launch(("select_rows", output.len()), &[matrix.cols], &buffers).map(|()| output)
    }

    fn set_rows(&self, matrix: &mut CudaMatrix, first: usize, rows: &CudaMatrix) -> Result<()> {
        let mut target = matrix.values.slice_mut(first * matrix.cols..);
        Ok(self.algebra.stream.memcpy_dtod(&rows.values, &mut target)?)
    }

    fn multiply(&self, inputs: &CudaMatrix, weights: &CudaMatrix) -> Result<CudaMatrix> {
        let mut output = self.blank(inputs.rows, weights.rows)?;
        let operands = [inputs.operand(0, false), weights.operand(0, true)];
        let sizes = [inputs.rows, inputs.cols, weights.rows];
        self.algebra.product(operands, sizes, (&mut output.values, weights.rows), 0.0)?;
        Ok(output)
    }

    fn add(&self, sum: CudaMatrix, other: &CudaMatrix) -> Result<CudaMatrix> {
        self.launch(("add", sum.len()), &[other.len()], &[sum.address(), other.address()])?;
        Ok(sum)
    }

    fn normalize(
        &self,
        values: &CudaMatrix,
        gains: &CudaMatrix,
        epsilon: f32,
    ) -> Result<CudaMatrix> {
        let output = self.blank(values.rows, values.cols)?;
        let kernel = ("normalize", values.len() / gains.len() * WARP);
        let buffers = [values, gains, &output].map(CudaMatrix::address);
        self.launch_with(kernel, &[gains.len()], epsilon, &buffers).map(|()| output)
    }

    fn rotate(&self, heads: CudaMatrix, turns: &CudaMatrix, at: Window) -> Result<CudaMatrix> {
        assert!(at.first_position + heads.rows.div_ceil(at.sequences) <= turns.rows);
        assert!(heads.cols.is_multiple_of(turns.cols) && turns.cols.is_multiple_of(2));
        let sizes = [at.sequences * heads.cols, at.first_position, turns.cols];
        self.launch(("rotate", heads.len() / 2), &sizes, &[heads.address(), turns.address()])?;
        Ok(heads)
    }

    fn attend(
        &self,
        queries: &CudaMatrix,
        [keys, values]: [&CudaMatrix; 2],
        head_dim: usize,
        at: Window,
    ) -> Result<CudaMatrix> {
        let (heads, key_heads) = (queries.cols / head_dim, keys.cols / head_dim);
        let positions = at.first_position + queries.rows.div_ceil(at.sequences);
        assert!(positions <= MAX_POSITIONS && positions * at.sequences <= keys.rows);
        assert!(keys.len() == values.len() && heads.is_multiple_of(key_heads));
        let output = self.blank(queries.rows, queries.cols)?;
        let sizes = [at.sequences, at.first_position, heads, key_heads, head_dim];
        let buffers = [queries, keys, values, &output].map(CudaMatrix::address);
        let scale = (head_dim as f32).sqrt().recip();
        self.launch_with(("attend", queries.rows * heads * WARP), &sizes, scale, &buffers)?;
        Ok(output)
    }

    fn gate(&self, gates: CudaMatrix, values: &CudaMatrix) -> Result<CudaMatrix> {
        assert_eq!(gates.len(), values.len());
        self.launch(("gate", gates.len()), &[], &[gates.address(), values.address()])?;
        Ok(gates)
    }

    fn draw(&self, logits: &CudaMatrix, chances: &[f32]) -> Result<Vec<u32>> {
        assert_eq!(chances.len(), logits.rows);
        let (chances, tokens) = (self.send(chances)?, self.blank(logits.rows, 1)?);
        let buffers = [logits.address(), address(&chances), tokens.address()];
        self.launch(("draw", logits.rows * THREADS), &[logits.cols], &buffers)?;
        self.fetch(&tokens.values)
    }

    fn score(&self, [original, result]: [&CudaMatrix; 2], next: &[u32]) -> Result<Vec<Score>> {
        let CudaMatrix { rows, cols, .. } = *original;
        assert!(result.len() == original.len() && next.len() == rows && all_below(next, cols));
        let (next, scores) = (self.send(next)?, self.blank(rows, size_of::<Score>() / 4)?);
        let buffers = [original.address(), result.address(), address(&next), scores.address()];
        self.launch(("score", rows * THREADS), &[cols], &buffers)?;
        Ok(bytemuck::cast_slice(&self.download(&scores)?).to_vec())
    }

    fn add_gram(&self, gram: &mut CudaMatrix, inputs: &CudaMatrix) -> Result<()> {
        let operands = [inputs.operand(0, true), inputs.operand(0, false)];
        let sizes = [inputs.cols, inputs.rows, inputs.cols];
        self.algebra.product(operands, sizes, (&mut gram.values, gram.cols), 1.0)
    }

    fn diagonal(&self, square: &CudaMatrix) -> Result<Vec<f32>> {
        assert_eq!(square.rows, square.cols);
        let output = self.blank(1, square.cols)?;
        self.launch(("diagonal", square.cols), &[], &[square.address(), output.address()])?;
        self.download(&output)
    }

    fn factor(
        &self,
        gram: &CudaMatrix,
        order: &[u32],
        diagonal: &[f32],
    ) -> Result<Option<CudaMatrix>> {
        let size = order.len();
        assert!(gram.len() == size * size && diagonal.len() == size && all_below(order, size));
        let (order, diagonal) = (self.send(order)?, self.send(diagonal)?);
        let mut factor = self.blank(size, size)?;
        let buffers = [gram.address(), address(&order), address(&diagonal), factor.address()];
        self.launch(("reorder", size * size), &[size], &buffers)?;
        Ok(self.algebra.factor(&mut factor.values, size)?.then_some(factor))
    }

    fn round(
        &self,
        weights: &CudaMatrix,
        factor: &CudaMatrix,
        order: &[u32],
        grid: &Grid,
    ) -> Result<Vec<u8>> {
        let CudaMatrix { rows, cols, .. } = *weights;
        assert!(factor.len() == cols * cols && order.len() == cols && all_below(order, cols));
        assert!(grid.lines.len() == rows * cols.div_ceil(grid.group) && grid.levels.len() > 1);
        let (order, levels) = (self.send(order)?, self.send(&grid.levels)?);
        let lines = self.send(grid.lines.as_flattened())?;
        let (mut pulls, errors) = (self.zeros(rows, cols)?, self.blank(rows, FEEDBACK_COLUMNS)?);
        let indices = self.algebra.stream.alloc_zeros::<u8>(rows * cols)?;
        let buffers = [
            weights.address(),
            factor.address(),
            address(&order),
            address(&lines),
            address(&levels),
            pulls.address(),
            errors.address(),
            address(&indices),
        ];
        for left in (0..cols).step_by(FEEDBACK_COLUMNS).rev() {
            let sizes = [cols, left, grid.group, grid.levels.len()];
            self.launch(("round_columns", rows * WARP), &sizes, &buffers)?;
            if left > 0 {
                let operands = [errors.operand(0, false), factor.operand(left, false)];
                let sizes = [rows, FEEDBACK_COLUMNS.min(cols - left), left];
                self.algebra.product(operands, sizes, (&mut pulls.values, cols), 1.0)?;
            }
        }
        self.fetch(&indices)
    }
}

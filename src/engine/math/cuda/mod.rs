//! Dense algebra on a GPU. Everything is queued on one stream, which also orders allocations.
#![expect(unsafe_code, reason = "the CUDA driver, cuBLAS and cuSOLVER are C libraries")]

mod algebra;
mod attention;
mod buffers;
mod gptq;
mod gradients;
mod launch;
mod products;
mod quantizing;
mod scan;
mod solver;
mod stream;

use std::ops::Range;

use self::algebra::Operand;
use self::attention::CudaAttention;
use self::buffers::{CudaMatrix, CudaWeights, Element};
use self::launch::{Argument, Kernel, VALUES_PER_THREAD, WARP, all_below, function_code, launch};
pub use self::stream::CudaMath;
use super::{
    ActivationFormat, ActivationScale, AttentionSettings, Binary, Math, Qkv, Runs, Score,
    ScoreTerms, Segment, Unary, Window, activations,
};
use crate::engine::base::error::Result;
use crate::engine::kernels::cuda::THREADS;
use crate::engine::scheme::FloatType;
use crate::engine::tensor::FloatReader;

/// How many threads share a run of values that is to be summed.
fn team_for(run: usize) -> usize {
    if run < 4 * THREADS { WARP } else { THREADS }
}

impl Math for CudaMath {
    type Matrix = CudaMatrix;
    type Weights = CudaWeights;

    const SEGMENT_ROWS: usize = products::TILE_ROWS;

    fn free_bytes(&self) -> Result<u64> {
        self.release_memory()?;
        Ok(self.algebra.stream.context().mem_get_info()?.0 as u64)
    }

    fn weight_bytes(&self, stored: FloatType) -> usize {
        if self.has_bf16 && stored == FloatType::Bf16 { 2 } else { 4 }
    }

    fn allow_fast_products(&self, allowed: bool) -> Result<()> {
        self.algebra.allow_tf32(allowed)
    }

    fn wait(&self) -> Result<()> {
        Ok(self.algebra.stream.synchronize()?)
    }

    fn elements(&self, matrix: &CudaMatrix) -> usize {
        matrix.len()
    }

    fn zeros(&self, rows: usize, cols: usize) -> Result<CudaMatrix> {
        self.zeroed(rows, cols)
    }

    fn upload(&self, values: Vec<f32>, cols: usize) -> Result<CudaMatrix> {
        Ok(CudaMatrix::new(self.send(&values)?, values.len() / cols, cols))
    }

    fn load(&self, tensor: &FloatReader, rows: Range<usize>, cols: usize) -> Result<CudaMatrix> {
        let buffer = self.read(tensor, rows.start * cols..rows.end * cols, true)?;
        Ok(CudaMatrix::new(buffer, rows.len(), cols))
    }

    fn load_weights(&self, tensor: &FloatReader, cols: usize) -> Result<CudaWeights> {
        let rows = tensor.view.elements() as usize / cols;
        let widens = self.weight_bytes(tensor.float) == Element::F32.bytes();
        let element = if widens { Element::F32 } else { Element::Bf16 };
        Ok(CudaWeights { buffer: self.read(tensor, 0..rows * cols, widens)?, element, rows, cols })
    }

    fn load_all_weights(&self, tensors: &[(FloatReader, usize)]) -> Result<Vec<CudaWeights>> {
        let stays = |tensor: &FloatReader| self.weight_bytes(tensor.float) == tensor.float.bytes();
        let readers = tensors.iter().map(|(tensor, _)| tensor).filter(|tensor| stays(tensor));
        let mut buffers = self.read_all(&Vec::from_iter(readers))?.into_iter();
        let weights = |&(ref tensor, cols): &(FloatReader, usize)| {
            let Some(buffer) = stays(tensor).then(|| buffers.next()).flatten() else {
                return self.load_weights(tensor, cols);
            };
            let element = if tensor.float == FloatType::F32 { Element::F32 } else { Element::Bf16 };
            Ok(CudaWeights { buffer, element, rows: tensor.view.elements() as usize / cols, cols })
        };
        tensors.iter().map(weights).collect()
    }

    fn download(&self, matrix: &CudaMatrix) -> Result<Vec<f32>> {
        self.fetch(matrix.buffer(), matrix.len())
    }

    fn copy(&self, matrix: &CudaMatrix) -> Result<CudaMatrix> {
        let mut copy = self.blank(matrix.rows, matrix.cols)?;
        self.set_rows(&mut copy, 0, matrix).map(|()| copy)
    }

    fn look_up(&self, embedding: &CudaWeights, tokens: &[u32]) -> Result<CudaMatrix> {
        assert!(all_below(tokens, embedding.rows));
        let output = self.blank(tokens.len(), embedding.cols)?;
        let tokens = self.send(tokens)?;
        let name = match embedding.element {
            Element::F32 => "select_rows",
            Element::Bf16 => "select_bf16_rows",
        };
        let kernel = Kernel::new(name, output.rows * THREADS);
        launch!(self, kernel; embedding.buffer, embedding.cols, tokens, output)?;
        Ok(output)
    }

    fn select_rows(&self, matrix: &CudaMatrix, rows: &[u32]) -> Result<CudaMatrix> {
        assert!(all_below(rows, matrix.rows));
        let output = self.blank(rows.len(), matrix.cols)?;
        let rows = self.send(rows)?;
        let kernel = Kernel::new("select_rows", output.rows * THREADS);
        launch!(self, kernel; matrix, matrix.cols, rows, output)?;
        Ok(output)
    }

    fn set_rows(&self, matrix: &mut CudaMatrix, first: usize, rows: &CudaMatrix) -> Result<()> {
        assert!(rows.cols == matrix.cols && first + rows.rows <= matrix.rows);
        let row_bytes = rows.cols * size_of::<f32>();
        let source = rows.buffer().bytes().slice(..rows.rows * row_bytes);
        let mut target = matrix.buffer_mut().bytes_mut().slice_mut(first * row_bytes..);
        Ok(self.algebra.stream.memcpy_dtod(&source, &mut target)?)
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
        let kernel = Kernel::new("add_rows", rows.len() * THREADS);
        let rows = self.send(rows)?;
        let factors = self.send(factors)?;
        launch!(self, kernel; sums.buffer_mut(), sums.cols, rows, factors, terms)
    }

    fn mix_rows(
        &self,
        terms: &CudaMatrix,
        rows: &[u32],
        factors: &[f32],
        count: usize,
    ) -> Result<CudaMatrix> {
        assert!(all_below(rows, terms.rows) && factors.len() == rows.len());
        let output = self.blank(rows.len() / count, terms.cols)?;
        let rows = self.send(rows)?;
        let factors = self.send(factors)?;
        let kernel = Kernel::new("mix_rows", output.rows * THREADS);
        launch!(self, kernel; terms, terms.cols, rows, factors, count, output)?;
        Ok(output)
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
            Runs::Sum { run: 1, times } if times >= WARP => {
                assert!(matrix.cols.is_multiple_of(times));
                let team = team_for(times);
                launch!(self, Kernel::new("sum_values", output.len() * team); matrix, times, team, output)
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

    fn matmul(&self, inputs: &CudaMatrix, weights: &CudaWeights) -> Result<CudaMatrix> {
        self.matmul_segments(inputs, &[Segment { weights, rows: inputs.rows }])
    }

    fn matmul_segments(
        &self,
        inputs: &CudaMatrix,
        segments: &[Segment<CudaWeights>],
    ) -> Result<CudaMatrix> {
        assert_eq!(inputs.cols, segments[0].weights.cols);
        self.project(inputs, segments, Operand::transposed, segments[0].weights.rows)
    }

    fn add_product(&self, sum: &mut CudaMatrix, [left, right]: [&CudaMatrix; 2]) -> Result<()> {
        assert!(left.rows == sum.rows && left.cols == right.rows);
        self.accumulate(sum, Operand::of(left), right)
    }

    fn add_transposed_product(
        &self,
        sum: &mut CudaMatrix,
        [left, right]: [&CudaMatrix; 2],
    ) -> Result<()> {
        assert!(left.cols == sum.rows && left.rows == right.rows);
        self.accumulate(sum, Operand::of(left).transposed(), right)
    }

    fn elementwise(
        &self,
        mut values: CudaMatrix,
        function: Unary,
        other: Option<(Binary, &CudaMatrix)>,
    ) -> Result<CudaMatrix> {
        let (code, parameter) = function_code(function);
        let multiplies = matches!(other, Some((Binary::Multiply, _)));
        let other = other.map(|(_, other)| other);
        let count = other.map_or(1, CudaMatrix::len);
        let run = other.map_or(1, |other| values.cols / other.cols);
        let length = values.len();
        let kernel = Kernel::new("elementwise", length.div_ceil(VALUES_PER_THREAD));
        let buffer = values.buffer_mut();
        launch!(self, kernel; buffer, length, code, parameter, other, count, run, multiplies)?;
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
        let kernel = Kernel::new("rms_norm", values.len() / run * team_for(run));
        launch!(self, kernel; values, run, team_for(run), gains, gain_count, epsilon, output)?;
        Ok(output)
    }

    fn softmax(&self, mut values: CudaMatrix, run: usize) -> Result<CudaMatrix> {
        assert!(values.cols.is_multiple_of(run));
        launch!(self, Kernel::new("softmax", values.len() / run); values.buffer_mut(), run)?;
        Ok(values)
    }

    fn inverse_rms(&self, values: &CudaMatrix, run: usize, epsilon: f32) -> Result<CudaMatrix> {
        assert!(values.cols.is_multiple_of(run));
        let output = self.blank(values.rows, values.cols / run)?;
        let kernel = Kernel::new("inverse_rms", output.len() * team_for(run));
        launch!(self, kernel; values, run, team_for(run), epsilon, output)?;
        Ok(output)
    }

    fn peak(&self, values: &CudaMatrix) -> Result<f32> {
        let output = self.blank(values.rows, 1)?;
        launch!(self, Kernel::new("row_peaks", values.rows * WARP); values, values.cols, output)?;
        Ok(activations::peak(&self.download(&output)?))
    }

    fn round_activations(
        &self,
        values: &CudaMatrix,
        format: ActivationFormat,
    ) -> Result<CudaMatrix> {
        let run = format.run.unwrap_or(values.cols);
        assert!(values.cols.is_multiple_of(run));
        let (scale, stored): (usize, f32) = match format.scale {
            ActivationScale::Peak => (0, 0.0),
            ActivationScale::PowerOfTwo => (1, 0.0),
            ActivationScale::Fixed(step) => (2, step),
            ActivationScale::E4m3(global) => (3, global),
        };
        let (low, high) = format.value.range();
        let [least, relative] = activations::spacing(format.value);
        let output = self.blank(values.rows, values.cols)?;
        let kernel = Kernel::new("round_activations", values.len() / run * WARP);
        launch!(self, kernel; values, run, scale, stored, low, high, least, relative, output)?;
        Ok(output)
    }

    fn rope(
        &self,
        mut heads: CudaMatrix,
        head_dim: usize,
        table: &CudaMatrix,
        at: Window,
    ) -> Result<CudaMatrix> {
        assert!(at.first_position + heads.rows.div_ceil(at.sequences) <= table.rows);
        assert!(heads.cols.is_multiple_of(head_dim) && table.cols <= head_dim);
        let pairs = table.cols / 2;
        let per_position = at.sequences * heads.cols / head_dim;
        let kernel = Kernel::new("rope", heads.len() / head_dim * pairs);
        let buffer = heads.buffer_mut();
        launch!(self, kernel; buffer, head_dim, per_position, at.first_position, table, pairs)?;
        Ok(heads)
    }

    fn attend(
        &self,
        inputs: Qkv<&CudaMatrix>,
        terms: ScoreTerms<&CudaMatrix>,
        attention: AttentionSettings,
        at: Window,
    ) -> Result<CudaMatrix> {
        CudaAttention::new(inputs, terms, attention, at).run(self)
    }

    fn attend_both_ways(
        &self,
        inputs: Qkv<&CudaMatrix>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Result<CudaMatrix> {
        CudaAttention::both_ways(inputs, attention, sequences).run(self)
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
        inputs: Qkv<&CudaMatrix>,
        decays: &CudaMatrix,
        rates: Option<&CudaMatrix>,
        state: &mut CudaMatrix,
    ) -> Result<CudaMatrix> {
        scan::scan(self, inputs, decays, rates, state)
    }

    fn sample(&self, logits: &CudaMatrix, draws: &[f32]) -> Result<Vec<u32>> {
        assert_eq!(draws.len(), logits.rows);
        let draws = self.send(draws)?;
        let tokens = self.blank(logits.rows, 1)?;
        let kernel = Kernel::new("sample", logits.rows * THREADS);
        launch!(self, kernel; logits, logits.cols, draws, tokens)?;
        self.fetch(tokens.buffer(), logits.rows)
    }

    fn score(&self, [original, result]: [&CudaMatrix; 2], next: &[u32]) -> Result<Vec<Score>> {
        let CudaMatrix { rows, cols, .. } = *original;
        assert!(result.len() == original.len() && next.len() == rows && all_below(next, cols));
        let next = self.send(next)?;
        let scores = self.blank(rows, size_of::<Score>() / 4)?;
        launch!(self, Kernel::new("score", rows * THREADS); original, result, cols, next, scores)?;
        self.fetch(scores.buffer(), rows)
    }
}

//! Calibration's own operations, on a GPU.

use super::algebra::{Operand, Product};
use super::buffers::{Buffer, CudaMatrix, CudaWeights, Element};
use super::launch::{Argument, Kernel, VALUES_PER_THREAD, launch};
use super::stream::CudaMath;
use super::{gptq, solver};
use crate::engine::base::error::Result;
use crate::engine::base::{Progress, lock};
use crate::engine::kernels::Lane;
use crate::engine::math::{Binary, Grid, Math, NormalEquations, Observed, Quantizing, Rounded};

/// Rows of a Hessian that one product makes, up to its diagonal. Fewer would leave the card idle.
const HESSIAN_STRIP: usize = 2048;

impl CudaMath {
    pub(super) fn may_narrow(&self) -> bool {
        self.has_bf16 && self.algebra.allows_tf32()
    }

    /// The matrix as BF16, with each row multiplied by its entry in `weights`.
    pub(super) fn narrow(
        &self,
        matrix: &CudaMatrix,
        weights: Option<&CudaMatrix>,
    ) -> Result<Buffer> {
        assert!(weights.is_none_or(|weights| weights.len() == matrix.rows));
        let threads = matrix.len().div_ceil(VALUES_PER_THREAD);
        let output = self.algebra.buffer(threads * VALUES_PER_THREAD * Element::Bf16.bytes())?;
        let kernel = Kernel::new("narrow_rows", threads);
        launch!(self, kernel; matrix, matrix.len(), matrix.cols, weights, output)?;
        Ok(output)
    }

    fn add_lower_half(
        &self,
        hessian: &mut CudaMatrix,
        inputs: Operand,
        tokens: usize,
    ) -> Result<()> {
        let size = hessian.cols;
        let whole = Operand::new(hessian.buffer_mut(), Element::F32, size);
        (0..size).step_by(HESSIAN_STRIP).try_for_each(|first| {
            let end = size.min(first + HESSIAN_STRIP);
            self.algebra.multiply(Product {
                left: inputs.further(first).transposed(),
                right: inputs,
                output: whole.further(first * size),
                sizes: [end - first, tokens, end],
                batch: 1,
                adds: true,
            })
        })
    }
}

impl Quantizing for CudaMath {
    fn add_hessian(&self, hessian: &mut CudaMatrix, inputs: &CudaMatrix) -> Result<()> {
        assert_eq!(hessian.cols, inputs.cols);
        let narrowed = self.may_narrow().then(|| self.narrow(inputs, None)).transpose()?;
        let operand = match &narrowed {
            Some(narrowed) => Operand::new(narrowed, Element::Bf16, inputs.cols),
            None => Operand::of(inputs),
        };
        self.add_lower_half(hessian, operand, inputs.rows)
    }

    fn add_weighted_hessian(
        &self,
        hessian: &mut CudaMatrix,
        inputs: &CudaMatrix,
        weights: &CudaMatrix,
    ) -> Result<()> {
        if !self.may_narrow() {
            return self.add_hessian(
                hessian,
                &self.combine(self.copy(inputs)?, Binary::Multiply, weights)?,
            );
        }
        assert_eq!(hessian.cols, inputs.cols);
        let narrowed = self.narrow(inputs, Some(weights))?;
        self.add_lower_half(
            hessian,
            Operand::new(&narrowed, Element::Bf16, inputs.cols),
            inputs.rows,
        )
    }

    fn add_observed(
        &self,
        sums: &mut NormalEquations<CudaMatrix>,
        observed: Observed<CudaMatrix>,
    ) -> Result<()> {
        if !self.may_narrow() {
            return sums.add_stepwise(self, observed);
        }
        let Observed { inputs, errors, weights } = observed;
        let CudaMatrix { rows: tokens, cols, .. } = *inputs;
        assert!(sums.hessian.cols == cols && sums.products.cols == cols);
        let compared = errors.cols;
        let errors = self.narrow(errors, Some(weights))?;
        let inputs = self.narrow(inputs, Some(weights))?;
        let inputs = Operand::new(&inputs, Element::Bf16, cols);
        self.add_lower_half(&mut sums.hessian, inputs, tokens)?;
        self.algebra.multiply(Product {
            left: Operand::new(&errors, Element::Bf16, compared).transposed(),
            right: inputs,
            output: Operand::new(sums.products.buffer_mut(), Element::F32, cols),
            sizes: [compared, tokens, cols],
            batch: 1,
            adds: true,
        })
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
        progress: &Progress,
    ) -> Result<Option<CudaMatrix>> {
        progress.check()?;
        gptq::cholesky(self, hessian, order, diagonal)
    }

    fn solve(
        &self,
        mut rows: CudaMatrix,
        cholesky: &CudaMatrix,
        progress: &Progress,
    ) -> Result<CudaMatrix> {
        progress.check()?;
        solver::solve(self, &mut rows, cholesky).map(|()| rows)
    }

    fn map_in_lanes<T: Send>(
        &self,
        matrix: &CudaMatrix,
        length: usize,
        work: impl Fn(usize, &mut dyn Lane) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut lane = lock(&self.lane);
        let (all_bytes, run_bytes) = (matrix.len() * size_of::<f32>(), length * size_of::<f32>());
        let in_lane = |(number, first): (usize, usize)| {
            let run = matrix.buffer().bytes().slice(first..all_bytes.min(first + run_bytes));
            // A lane's input is page-locked, so the run passes through it at the speed of the link.
            self.algebra.stream.memcpy_dtoh(&run, lane.input(run.len())?)?;
            self.wait()?;
            work(number, &mut *lane)
        };
        (0..all_bytes).step_by(run_bytes).enumerate().map(in_lane).collect()
    }

    fn gptq(
        &self,
        weights: &CudaMatrix,
        cholesky: &CudaMatrix,
        order: &[u32],
        grid: &Grid,
        progress: &Progress,
    ) -> Result<Rounded<CudaMatrix>> {
        progress.check()?;
        gptq::round(self, weights, cholesky, order, grid)
    }

    fn to_weights(&self, matrix: CudaMatrix) -> Result<CudaWeights> {
        let CudaMatrix { rows, cols, .. } = matrix;
        let (buffer, element) = match self.may_narrow() {
            true => (self.narrow(&matrix, None)?, Element::Bf16),
            false => (matrix.into_buffer(), Element::F32),
        };
        Ok(CudaWeights { buffer, element, rows, cols })
    }
}

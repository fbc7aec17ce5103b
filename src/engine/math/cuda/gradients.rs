//! The backward pass's own operations, on a GPU.

use super::algebra::{Operand, Product};
use super::attention::CudaAttention;
use super::buffers::{CudaMatrix, CudaWeights, Element};
use super::launch::{Argument, Kernel, WARP, all_below, function_code, launch};
use super::stream::CudaMath;
use crate::engine::base::error::{Error, Result};
use crate::engine::kernels::cuda::THREADS;
use crate::engine::math::{
    AdamStep, AttentionSettings, Gradients, Qkv, ScoreTerms, Segment, TUNING_STATE, Unary, Window,
};

/// Returns a kernel with a warp for each group of the weights, and the size of a group.
fn by_group(name: &'static str, weights: &CudaWeights, state: &CudaMatrix) -> (Kernel, usize) {
    let groups = state.cols / TUNING_STATE;
    assert!(state.rows == weights.rows && weights.cols.is_multiple_of(groups));
    (Kernel::new(name, state.rows * groups * WARP), weights.cols / groups)
}

impl Gradients for CudaMath {
    fn loss_gradient(&self, logits: &CudaMatrix, labels: &[u32]) -> Result<CudaMatrix> {
        assert!(labels.len() == logits.rows && all_below(labels, logits.cols));
        let labels = self.send(labels)?;
        let output = self.blank(logits.rows, logits.cols)?;
        let kernel = Kernel::new("loss_gradient", logits.rows * THREADS);
        launch!(self, kernel; logits, logits.cols, labels, output)?;
        Ok(output)
    }

    fn matmul_gradient(
        &self,
        gradient: &CudaMatrix,
        segments: &[Segment<CudaWeights>],
    ) -> Result<CudaMatrix> {
        assert_eq!(gradient.cols, segments[0].weights.rows);
        self.project(gradient, segments, std::convert::identity, segments[0].weights.cols)
    }

    fn weight_gradients(
        &self,
        gradient: &CudaMatrix,
        inputs: &CudaMatrix,
        rows: &[usize],
    ) -> Result<Vec<CudaMatrix>> {
        // The gradient's parts are kept for its product with the weights, which comes next.
        let narrowed = || Ok::<_, Error>((self.narrow(inputs, None)?, self.parts(gradient)?));
        let narrowed = self.may_narrow().then(narrowed).transpose()?;
        let (left, right) = match &narrowed {
            Some((narrowed, parts)) => {
                (parts.operand(0), Operand::new(narrowed, Element::Bf16, inputs.cols))
            }
            None => (Operand::of(gradient), Operand::of(inputs)),
        };
        let mut first = 0;
        let of_segment = |&count: &usize| {
            let output = self.blank(gradient.cols, inputs.cols)?;
            self.algebra.multiply(Product {
                left: left.further(first * gradient.cols).transposed(),
                right: right.further(first * inputs.cols),
                output: Operand::of(&output),
                sizes: [gradient.cols, count, inputs.cols],
                batch: 1,
                adds: false,
            })?;
            first += count;
            Ok(output)
        };
        rows.iter().map(of_segment).collect()
    }

    fn tune_scales(
        &self,
        state: &mut CudaMatrix,
        weights: &CudaWeights,
        gradient: &CudaMatrix,
        step: AdamStep,
    ) -> Result<()> {
        assert!(gradient.rows == weights.rows && gradient.cols == weights.cols);
        let (kernel, group) = by_group("tune_scales", weights, state);
        let (is_bf16, [first, second]) = (weights.element == Element::Bf16, AdamStep::KEPT);
        launch!(self, kernel; weights.buffer, is_bf16, group, state.buffer_mut(), gradient, step.rate, first, second)
    }

    fn with_tuned_scales(&self, weights: &CudaWeights, state: &CudaMatrix) -> Result<CudaWeights> {
        let (kernel, group) = by_group("apply_scales", weights, state);
        let buffer = self.algebra.buffer(weights.rows * weights.cols * weights.element.bytes())?;
        launch!(self, kernel; weights.buffer, weights.element == Element::Bf16, group, state, buffer)?;
        Ok(CudaWeights { buffer, ..*weights })
    }

    fn function_gradient(
        &self,
        mut gradient: CudaMatrix,
        values: &CudaMatrix,
        function: Unary,
    ) -> Result<CudaMatrix> {
        assert_eq!(gradient.len(), values.len());
        let (code, parameter) = function_code(function);
        let kernel = Kernel::new("function_gradient", values.len());
        launch!(self, kernel; gradient.buffer_mut(), values, code, parameter)?;
        Ok(gradient)
    }

    fn attention_gradients(
        &self,
        gradient: &CudaMatrix,
        inputs: Qkv<&CudaMatrix>,
        terms: ScoreTerms<&CudaMatrix>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Result<Qkv<CudaMatrix>> {
        let at = Window { sequences, first_position: 0 };
        CudaAttention::new(inputs, terms, attention, at).gradients(self, gradient)
    }
}

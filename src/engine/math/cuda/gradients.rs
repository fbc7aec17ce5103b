//! The backward pass's own operations, on a GPU.

use super::attention::CudaAttention;
use super::buffers::{CudaMatrix, CudaWeights};
use super::launch::{Argument, Kernel, all_below, function_code, launch};
use super::stream::CudaMath;
use crate::engine::base::error::Result;
use crate::engine::kernels::cuda::THREADS;
use crate::engine::math::{AttentionSettings, Gradients, Qkv, ScoreTerms, Unary, Window};

impl Gradients for CudaMath {
    fn loss_gradient(&self, logits: &CudaMatrix, labels: &[u32]) -> Result<CudaMatrix> {
        assert!(labels.len() == logits.rows && all_below(labels, logits.cols));
        let labels = self.send(labels)?;
        let output = self.blank(logits.rows, logits.cols)?;
        let kernel = Kernel::new("loss_gradient", logits.rows * THREADS);
        launch!(self, kernel; logits, logits.cols, labels, output)?;
        Ok(output)
    }

    fn matmul_gradient(&self, gradient: &CudaMatrix, weights: &CudaWeights) -> Result<CudaMatrix> {
        assert_eq!(gradient.cols, weights.rows);
        self.project(gradient, weights, std::convert::identity, weights.cols)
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

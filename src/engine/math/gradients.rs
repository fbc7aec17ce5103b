//! The operations of a backward pass that the forward ones cannot make.

use super::{AttentionSettings, Qkv, Quantizing, ScoreTerms, Unary};
use crate::engine::base::error::Result;

/// A gradient is that of the loss, and has the shape of the matrix that it is with respect to.
pub trait Gradients: Quantizing {
    /// Differentiates the cross-entropy between each row's softmax and its label.
    fn loss_gradient(&self, logits: &Self::Matrix, labels: &[u32]) -> Result<Self::Matrix>;

    /// Takes a gradient back through [`super::Math::matmul`]: `gradient` times `weights`.
    fn matmul_gradient(
        &self,
        gradient: &Self::Matrix,
        weights: &Self::Weights,
    ) -> Result<Self::Matrix>;

    /// Takes a gradient back through `function`, which was applied to `values`.
    fn function_gradient(
        &self,
        gradient: Self::Matrix,
        values: &Self::Matrix,
        function: Unary,
    ) -> Result<Self::Matrix>;

    /// Takes a gradient back through [`super::Math::attend`], for whole `sequences`. The `terms` get none.
    fn attention_gradients(
        &self,
        gradient: &Self::Matrix,
        inputs: Qkv<&Self::Matrix>,
        terms: ScoreTerms<&Self::Matrix>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Result<Qkv<Self::Matrix>>;
}

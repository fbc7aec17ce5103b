//! The operations of a backward pass that the forward ones cannot make.

use super::{AttentionSettings, Qkv, Quantizing, ScoreTerms, Segment, Unary};
use crate::engine::base::error::Result;

/// For each group of weights, the state of its tuning has what is added to a factor of 1, and the running
/// means of that factor's gradient and of its square.
pub const TUNING_STATE: usize = 3;

/// One step of Adam (Kingma and Ba, 2015). `tune_scales` in `gradients.cu` mirrors it.
#[derive(Clone, Copy)]
pub struct AdamStep {
    /// This allows for the means' start at 0.
    pub(super) rate: f32,
}

impl AdamStep {
    /// How much of each mean a step keeps.
    pub(super) const KEPT: [f32; 2] = [0.9, 0.99];

    /// The first step has the number 1.
    pub fn new(number: usize, rate: f32) -> Self {
        let [first, second] = Self::KEPT.map(|kept| 1.0 - kept.powi(number as i32));
        Self { rate: rate * second.sqrt() / first }
    }

    pub(super) fn apply(self, [change, mean, square]: &mut [f32; TUNING_STATE], gradient: f32) {
        let [first, second] = Self::KEPT;
        *mean = first * *mean + (1.0 - first) * gradient;
        *square = second * *square + (1.0 - second) * gradient * gradient;
        *change -= self.rate * *mean / (square.sqrt() + 1e-20);
    }
}

/// A gradient is that of the loss, and has the shape of the matrix that it is with respect to.
pub trait Gradients: Quantizing {
    /// Differentiates the cross-entropy between each row's softmax and its label.
    fn loss_gradient(&self, logits: &Self::Matrix, labels: &[u32]) -> Result<Self::Matrix>;

    /// Takes a gradient back through [`super::Math::matmul_segments`]: `gradient` times the weights.
    fn matmul_gradient(
        &self,
        gradient: &Self::Matrix,
        segments: &[Segment<Self::Weights>],
    ) -> Result<Self::Matrix>;

    /// Returns the gradient of each segment's weights, given how many `rows` each segment has.
    fn weight_gradients(
        &self,
        gradient: &Self::Matrix,
        inputs: &Self::Matrix,
        rows: &[usize],
    ) -> Result<Vec<Self::Matrix>>;

    /// Moves the factors of the weights' groups against the `gradient` of the weights as they are
    /// with those factors. `state` has a row for each of theirs, with [`TUNING_STATE`] values for each
    /// group, and starts as zeros. The groups are of one size.
    fn tune_scales(
        &self,
        state: &mut Self::Matrix,
        weights: &Self::Weights,
        gradient: &Self::Matrix,
        step: AdamStep,
    ) -> Result<()>;

    /// Multiplies each group of the weights by its factor.
    fn with_tuned_scales(
        &self,
        weights: &Self::Weights,
        state: &Self::Matrix,
    ) -> Result<Self::Weights>;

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

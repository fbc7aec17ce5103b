//! What calibration carries from one layer to the next.

use crate::engine::model::Batch;

/// Both models' values for one set of tokens.
pub struct Activations<T> {
    pub original: Vec<Batch<T>>,
    pub quantized: Vec<Batch<T>>,
    pub tokens: Vec<TokenInfo<T>>,
}

impl<T> Activations<T> {
    pub fn truncate(&mut self, batches: usize) {
        self.original.truncate(batches);
        self.quantized.truncate(batches);
        self.tokens.truncate(batches);
    }
}

/// What is known of one batch's tokens besides their values.
pub struct TokenInfo<T> {
    /// A factor for each token's row.
    pub emphasis: Vec<f32>,
    /// Only an expert's tokens have this. It takes the place of `emphasis` at the expert's output.
    pub residual: Option<ResidualStream<T>>,
}

impl<T> TokenInfo<T> {
    pub fn plain(emphasis: Vec<f32>) -> Self {
        Self { emphasis, residual: None }
    }
}

/// The residual stream that an expert's output is added to, in the units of that output.
pub struct ResidualStream<T> {
    pub emphasis: Vec<f32>,
    /// The root mean square of each token's row.
    pub rms: Vec<f32>,
    /// The part of the stream's drift that this expert is to undo.
    pub drift: T,
}

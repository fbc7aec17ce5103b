//! Dense F32 algebra, to run a model and to quantize it with GPTQ.
//!
//! The operations are small, so that a model's blocks are composed of them on either device.
//!
//! Float sums decide results here, and each backend sums in its own order. So a device repeats its
//! own results exactly, and another device's only closely.

mod activations;
mod cpu;
mod cuda;
mod elementwise;
mod gradients;
mod grid;
mod quantizing;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub use activations::{ActivationFormat, ActivationScale, Extent};
pub use cpu::CpuMath;
pub use cuda::CudaMath;
pub use elementwise::{Binary, Unary};
pub use gradients::{AdamStep, Gradients, TUNING_STATE};
pub use grid::Grid;
pub use quantizing::{GPTQ_BLOCK, NormalEquations, Observed, Quantizing, Rounded};

use super::base::error::Result;
use super::scheme::FloatType;
use super::tensor::FloatReader;

pub const MAX_POSITIONS: usize = 2048;

/// Every matrix is row-major. A matrix of activations has a row for each token: all sequences'
/// first tokens, then their second ones, and so on. A cache of keys thus grows at its end.
///
/// A run is some adjacent columns of a row, such as one head's.
pub trait Math: Sync {
    type Matrix: Send + Sync;
    /// The matrix of a linear layer or an embedding, in whichever type the device multiplies best.
    type Weights: Send + Sync;

    /// The rows of a [`Segment`] have to be a multiple of this.
    const SEGMENT_ROWS: usize = 1;

    /// The memory that is left for matrices.
    fn free_bytes(&self) -> Result<u64>;

    /// What one of the [`Self::Weights`] takes, if it is read as this type.
    fn weight_bytes(&self, stored: FloatType) -> usize;

    /// Lets products round their inputs to about three digits for speed, where the device can.
    fn allow_fast_products(&self, allowed: bool) -> Result<()>;

    /// Returns once all that was asked is done. Only then may another stream of the device read what
    /// this one made, or free what this one read.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn elements(&self, matrix: &Self::Matrix) -> usize;

    fn zeros(&self, rows: usize, cols: usize) -> Result<Self::Matrix>;

    fn upload(&self, values: Vec<f32>, cols: usize) -> Result<Self::Matrix>;

    fn load(&self, tensor: &FloatReader, rows: Range<usize>, cols: usize) -> Result<Self::Matrix>;

    fn load_weights(&self, tensor: &FloatReader, cols: usize) -> Result<Self::Weights>;

    /// Loads matrices, each with its number of columns. Small ones load faster together.
    fn load_all_weights(&self, tensors: &[(FloatReader, usize)]) -> Result<Vec<Self::Weights>> {
        tensors.iter().map(|(tensor, cols)| self.load_weights(tensor, *cols)).collect()
    }

    fn download(&self, matrix: &Self::Matrix) -> Result<Vec<f32>>;

    fn copy(&self, matrix: &Self::Matrix) -> Result<Self::Matrix>;

    fn look_up(&self, embedding: &Self::Weights, tokens: &[u32]) -> Result<Self::Matrix>;

    fn select_rows(&self, matrix: &Self::Matrix, rows: &[u32]) -> Result<Self::Matrix>;

    fn set_rows(&self, matrix: &mut Self::Matrix, first: usize, rows: &Self::Matrix) -> Result<()>;

    /// Adds row `i` of `terms`, times `factors[i]`, to row `rows[i]`. No row is named twice, and
    /// `terms` may have spare rows.
    fn add_rows(
        &self,
        sums: &mut Self::Matrix,
        rows: &[u32],
        factors: &[f32],
        terms: &Self::Matrix,
    ) -> Result<()>;

    /// Each row of the result is the sum of `count` of the `rows` of `terms`, each times its factor.
    fn mix_rows(
        &self,
        terms: &Self::Matrix,
        rows: &[u32],
        factors: &[f32],
        count: usize,
    ) -> Result<Self::Matrix>;

    fn rearrange(&self, matrix: &Self::Matrix, runs: Runs) -> Result<Self::Matrix>;

    /// Cuts the rows of both into `runs` runs, and puts each of the second's after the first's.
    fn join(&self, parts: [&Self::Matrix; 2], runs: usize) -> Result<Self::Matrix>;

    /// `inputs` times the transpose of `weights`.
    fn matmul(&self, inputs: &Self::Matrix, weights: &Self::Weights) -> Result<Self::Matrix>;

    /// Works like [`Self::matmul`], with other weights for each segment of the rows.
    fn matmul_segments(
        &self,
        inputs: &Self::Matrix,
        segments: &[Segment<Self::Weights>],
    ) -> Result<Self::Matrix>;

    fn add_product(&self, sum: &mut Self::Matrix, factors: [&Self::Matrix; 2]) -> Result<()>;

    fn add_transposed_product(
        &self,
        sum: &mut Self::Matrix,
        factors: [&Self::Matrix; 2],
    ) -> Result<()>;

    /// Applies `function` to each value, and then combines it with its counterpart in another
    /// matrix. If that has one row, it serves every row. If it is narrower, each of its columns
    /// serves a run.
    fn elementwise(
        &self,
        values: Self::Matrix,
        function: Unary,
        other: Option<(Binary, &Self::Matrix)>,
    ) -> Result<Self::Matrix>;

    /// Combines two matrices as [`Self::elementwise`] does, with no function.
    fn combine(
        &self,
        values: Self::Matrix,
        operation: Binary,
        other: &Self::Matrix,
    ) -> Result<Self::Matrix> {
        self.elementwise(values, Unary::Identity, Some((operation, other)))
    }

    fn subtract(&self, from: &Self::Matrix, term: Self::Matrix) -> Result<Self::Matrix> {
        self.elementwise(term, Unary::Scale(-1.0), Some((Binary::Add, from)))
    }

    /// RMSNorm of each run. The one row of `gains` is repeated to the width of `values`.
    fn rms_norm(
        &self,
        values: &Self::Matrix,
        run: usize,
        gains: Option<&Self::Matrix>,
        epsilon: f32,
    ) -> Result<Self::Matrix>;

    /// The softmax of each run. It is meant for short runs.
    fn softmax(&self, values: Self::Matrix, run: usize) -> Result<Self::Matrix>;

    /// Returns a column for each run, with the factor that RMSNorm multiplies it by.
    fn inverse_rms(&self, values: &Self::Matrix, run: usize, epsilon: f32) -> Result<Self::Matrix>;

    /// The largest magnitude, or NaN if any value is.
    fn peak(&self, values: &Self::Matrix) -> Result<f32>;

    /// The values that a server gets back from its codes for these.
    fn round_activations(
        &self,
        values: &Self::Matrix,
        format: ActivationFormat,
    ) -> Result<Self::Matrix>;

    /// RoPE. A position's row of `table` holds cosines and then sines. It rotates as many columns
    /// at the start of each head, pairing their first half with their second.
    fn rope(
        &self,
        heads: Self::Matrix,
        head_dim: usize,
        table: &Self::Matrix,
        at: Window,
    ) -> Result<Self::Matrix>;

    /// Causal attention. The keys and values start at position 0, and may have spare rows.
    fn attend(
        &self,
        inputs: Qkv<&Self::Matrix>,
        terms: ScoreTerms<&Self::Matrix>,
        attention: AttentionSettings,
        at: Window,
    ) -> Result<Self::Matrix>;

    /// Attention in which each token sees its whole sequence. It has no window, and rounds no weights.
    fn attend_both_ways(
        &self,
        inputs: Qkv<&Self::Matrix>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Result<Self::Matrix>;

    /// A depthwise convolution without padding. `taps` has a row for each column of `values`, and
    /// neighbouring taps read rows that lie `spacing` apart.
    fn convolve(
        &self,
        values: &Self::Matrix,
        taps: &Self::Matrix,
        spacing: usize,
    ) -> Result<Self::Matrix>;

    /// Linear attention with decay, token by token. `state` has a row for each sequence, which
    /// holds a matrix `S` of keys by values for each head, in the device's own layout.
    ///
    /// `S` is multiplied by the decay and gains `k ⊗ v`, as in Mamba-2. With rates it gains
    /// `k ⊗ rate (v - Sᵀk)` instead, which is the delta rule. The output is `Sᵀq`. Each head of the
    /// queries and keys serves adjacent heads of the values.
    ///
    /// There is a decay for each head. With rates there may be one for each key of each head.
    fn scan(
        &self,
        inputs: Qkv<&Self::Matrix>,
        decays: &Self::Matrix,
        rates: Option<&Self::Matrix>,
        state: &mut Self::Matrix,
    ) -> Result<Self::Matrix>;

    /// Samples a token from each row, given a number from 0 to 1 for each.
    fn sample(&self, logits: &Self::Matrix, draws: &[f32]) -> Result<Vec<u32>>;

    /// Compares two models' logits, row by row. `next` are the tokens that really followed.
    fn score(&self, logits: [&Self::Matrix; 2], next: &[u32]) -> Result<Vec<Score>>;
}

/// Some adjacent rows of a matrix, and the weights that they are multiplied by. The segments of one
/// product cover its rows in order, and their weights have one shape.
pub struct Segment<'a, W> {
    pub weights: &'a W,
    pub rows: usize,
}

/// Which tokens the rows of a matrix stand for.
#[derive(Clone, Copy)]
pub struct Window {
    pub sequences: usize,
    pub first_position: usize,
}

#[derive(Clone, Copy)]
pub struct Qkv<T> {
    pub queries: T,
    pub keys: T,
    pub values: T,
}

impl<T> Qkv<T> {
    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Qkv<U> {
        Qkv { queries: change(self.queries), keys: change(self.keys), values: change(self.values) }
    }
}

/// What attention's softmax is given besides the products of queries and keys.
#[derive(Clone, Copy)]
pub struct ScoreTerms<T> {
    /// A head's sink is one more score, which has no value. There is one row, or a row for each query.
    pub sinks: Option<T>,
    pub by_distance: Option<DistanceBias<T>>,
}

/// A score gains the dot product of its query's `mixes` and the `table`'s row for the distance to its
/// key. Keys beyond the table's last row gain nothing.
#[derive(Clone, Copy)]
pub struct DistanceBias<T> {
    /// Each query has a row, with a run for each head.
    pub mixes: T,
    pub table: T,
}

impl<T> ScoreTerms<T> {
    pub const NONE: Self = Self { sinks: None, by_distance: None };

    pub fn map<U>(self, change: impl Fn(T) -> U) -> ScoreTerms<U> {
        let of_bias = |DistanceBias { mixes, table }| DistanceBias {
            mixes: change(mixes),
            table: change(table),
        };
        ScoreTerms { sinks: self.sinks.map(&change), by_distance: self.by_distance.map(of_bias) }
    }
}

#[derive(Clone, Copy)]
pub struct AttentionSettings {
    /// The width of a query or key head. A value head's may differ. Both are even.
    pub head_dim: usize,
    /// What the products of queries and keys are multiplied by.
    pub scale: f32,
    /// How many positions a token sees, its own included.
    pub sliding_window: Option<usize>,
    /// A server may round each head's softmax weights before it multiplies the values by them.
    /// Gradients ignore this.
    pub weight_format: Option<ActivationFormat>,
}

/// A change to every row, made to each run of `run` columns.
#[derive(Clone, Copy)]
pub enum Runs {
    /// Keeps `count` columns from `first` on.
    Slice {
        run: usize,
        first: usize,
        count: usize,
    },
    Repeat {
        run: usize,
        times: usize,
    },
    /// Adds up `times` neighbouring runs.
    Sum {
        run: usize,
        times: usize,
    },
}

impl Runs {
    pub fn width_after(self, width: usize) -> usize {
        match self {
            Self::Slice { run, count, .. } => width / run * count,
            Self::Repeat { times, .. } => width * times,
            Self::Sum { times, .. } => width / times,
        }
    }
}

/// How one prediction of a model differs from the original's. Mirrors `Score` in `logits.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Score {
    pub kl_divergence: f32,
    /// 1 if both favour the same token, else 0.
    pub agreement: f32,
    /// Each model's loss on the token that really followed.
    pub negative_log_likelihood: [f32; 2],
}

//! Dense F32 algebra, to run a model and to round with feedback.
//!
//! Float sums decide results here, and each backend sums in its own order. So a device repeats its
//! own results exactly, and another device's only closely.

mod cpu;
mod cuda;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub use cpu::CpuMath;
pub use cuda::CudaMath;

use super::base::error::Result;
use super::tensor::FloatReader;

/// The most positions that a sequence may have.
pub const MAX_POSITIONS: usize = 512;
/// Columns that are rounded one by one before a matrix product passes their errors on.
pub const FEEDBACK_COLUMNS: usize = 128;

/// Every matrix is row-major. One of activations has a row for each token: all sequences' first
/// tokens, then their second ones, and so on. A cache of keys thus grows at its end.
pub trait Math: Sync {
    type Matrix: Send + Sync;

    /// The memory that is left for matrices.
    fn free_bytes(&self) -> Result<u64>;

    /// Lets products trade their last 13 bits for speed, where the device can.
    fn allow_rough_products(&self, allowed: bool) -> Result<()>;

    fn zeros(&self, rows: usize, cols: usize) -> Result<Self::Matrix>;

    fn upload(&self, values: Vec<f32>, cols: usize) -> Result<Self::Matrix>;

    /// Some rows of a stored tensor.
    fn load(&self, tensor: &FloatReader, rows: Range<usize>, cols: usize) -> Result<Self::Matrix>;

    fn download(&self, matrix: &Self::Matrix) -> Result<Vec<f32>>;

    fn select_rows(&self, matrix: &Self::Matrix, rows: &[u32]) -> Result<Self::Matrix>;

    fn set_rows(&self, matrix: &mut Self::Matrix, first: usize, rows: &Self::Matrix) -> Result<()>;

    /// `inputs` times the transpose of `weights`.
    fn multiply(&self, inputs: &Self::Matrix, weights: &Self::Matrix) -> Result<Self::Matrix>;

    /// `other` is as large as `sum`, or is one row that is added to each.
    fn add(&self, sum: Self::Matrix, other: &Self::Matrix) -> Result<Self::Matrix>;

    /// RMS normalization of each run that is as long as the one row of `gains`.
    fn normalize(
        &self,
        values: &Self::Matrix,
        gains: &Self::Matrix,
        epsilon: f32,
    ) -> Result<Self::Matrix>;

    /// Turns each head by its position's row of `turns`: the cosines, then the sines.
    fn rotate(&self, heads: Self::Matrix, turns: &Self::Matrix, at: Window)
    -> Result<Self::Matrix>;

    /// Causal attention. The keys and values start at position 0, and may have spare rows.
    fn attend(
        &self,
        queries: &Self::Matrix,
        keys_and_values: [&Self::Matrix; 2],
        head_dim: usize,
        at: Window,
    ) -> Result<Self::Matrix>;

    /// `silu(gates) * values`.
    fn gate(&self, gates: Self::Matrix, values: &Self::Matrix) -> Result<Self::Matrix>;

    /// Samples a token from each row, given a number from 0 to 1 for each.
    fn draw(&self, logits: &Self::Matrix, chances: &[f32]) -> Result<Vec<u32>>;

    /// Compares two models' logits, row by row. `next` are the tokens that really followed.
    fn score(&self, logits: [&Self::Matrix; 2], next: &[u32]) -> Result<Vec<Score>>;

    /// Adds the products of each pair of the inputs' columns.
    fn add_gram(&self, gram: &mut Self::Matrix, inputs: &Self::Matrix) -> Result<()>;

    fn diagonal(&self, square: &Self::Matrix) -> Result<Vec<f32>>;

    /// The lower Cholesky factor of `gram` with its rows and columns in `order`, and `diagonal` in
    /// place of its own. `None` if that is not positive definite. Above its diagonal lies anything.
    fn factor(
        &self,
        gram: &Self::Matrix,
        order: &[u32],
        diagonal: &[f32],
    ) -> Result<Option<Self::Matrix>>;

    /// Rounds the columns from the last in `order` to the first. Each is first moved so as to undo
    /// what the errors so far do to the layer's output. Returns each weight's index in the levels.
    fn round(
        &self,
        weights: &Self::Matrix,
        factor: &Self::Matrix,
        order: &[u32],
        grid: &Grid,
    ) -> Result<Vec<u8>>;
}

/// Which tokens the rows of a matrix stand for.
#[derive(Clone, Copy)]
pub struct Window {
    pub sequences: usize,
    pub first_position: usize,
}

/// How one prediction of a model differs from the original's. Mirrors `Score` in `math.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Score {
    pub divergence: f32,
    /// 1 if both favour the same token, else 0.
    pub agreement: f32,
    /// Each model's negative log-likelihood of the next token.
    pub surprise: [f32; 2],
}

/// The values that the weights of a matrix can take: `step * level - offset`.
pub struct Grid {
    /// At most 256, in ascending order.
    pub levels: Vec<f32>,
    /// Neighbours in a row that share a step and an offset. A row's last group may be short.
    pub group: usize,
    /// Each group's step and offset, row by row.
    pub lines: Vec<[f32; 2]>,
}

impl Grid {
    /// The index of the level that comes nearest to `weight`, and the value that it stands for.
    pub fn nearest(&self, weight: f32, line: [f32; 2]) -> (u8, f32) {
        let [step, offset] = line;
        let scaled = if step == 0.0 { 0.0 } else { (weight + offset) / step };
        let levels = &self.levels;
        let above = levels.partition_point(|&level| level < scaled).clamp(1, levels.len() - 1);
        let index = above - usize::from(scaled - levels[above - 1] < levels[above] - scaled);
        (index as u8, self.value(index as u8, line))
    }

    pub fn value(&self, index: u8, [step, offset]: [f32; 2]) -> f32 {
        step * self.levels[usize::from(index)] - offset
    }
}

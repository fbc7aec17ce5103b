//! The operations that calibration adds to those of a forward pass: least squares, and rounding.

use super::{Binary, Grid, Math};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::kernels::Lane;

/// Columns that GPTQ rounds one by one before a matrix product passes their errors on.
pub const GPTQ_BLOCK: usize = 128;

/// A Hessian is symmetric, so only its lower half is summed and read. Above its diagonal lies anything.
pub trait Quantizing: Math {
    /// Adds `XᵀX`, the products of each pair of the inputs' columns.
    fn add_hessian(&self, hessian: &mut Self::Matrix, inputs: &Self::Matrix) -> Result<()>;

    /// `weights` is a column, with a factor for each row of the inputs.
    fn add_weighted_hessian(
        &self,
        hessian: &mut Self::Matrix,
        inputs: &Self::Matrix,
        weights: &Self::Matrix,
    ) -> Result<()> {
        self.add_hessian(hessian, &self.combine(self.copy(inputs)?, Binary::Multiply, weights)?)
    }

    fn add_observed(
        &self,
        sums: &mut NormalEquations<Self::Matrix>,
        observed: Observed<Self::Matrix>,
    ) -> Result<()> {
        sums.add_stepwise(self, observed)
    }

    fn diagonal(&self, square: &Self::Matrix) -> Result<Vec<f32>>;

    /// The lower Cholesky factor of `hessian` with its rows and columns in `order`, and `diagonal`
    /// in place of its own. `None` if that is not positive definite. Above its diagonal lies
    /// anything.
    fn cholesky(
        &self,
        hessian: &Self::Matrix,
        order: &[u32],
        diagonal: &[f32],
        progress: &Progress,
    ) -> Result<Option<Self::Matrix>>;

    /// `rows` times the inverse of the matrix that has this Cholesky factor.
    fn solve(
        &self,
        rows: Self::Matrix,
        cholesky: &Self::Matrix,
        progress: &Progress,
    ) -> Result<Self::Matrix>;

    /// Cuts a matrix's values into runs of `length`, of which the last may be shorter. `work` gets each
    /// run's number, and a lane of this device that has the run as its input.
    fn map_in_lanes<T: Send>(
        &self,
        matrix: &Self::Matrix,
        length: usize,
        work: impl Fn(usize, &mut dyn Lane) -> Result<T> + Sync,
    ) -> Result<Vec<T>>;

    /// Rounds the columns from the last in `order` to the first. Each is first moved so as to undo
    /// what the errors so far do to the layer's output. For a grid with a codebook, `order` leaves
    /// each vector as it is.
    fn gptq(
        &self,
        weights: &Self::Matrix,
        cholesky: &Self::Matrix,
        order: &[u32],
        grid: &Grid,
        progress: &Progress,
    ) -> Result<Rounded<Self::Matrix>>;

    /// Makes a linear layer of a matrix. [`Math::allow_fast_products`] lets this round it to BF16.
    fn to_weights(&self, matrix: Self::Matrix) -> Result<Self::Weights>;
}

pub struct Rounded<T> {
    /// Each weight's index in the grid's levels.
    pub indices: Vec<u8>,
    /// The values that the indices stand for.
    pub values: T,
}

/// Some tokens of a regression of the output errors `E` on the inputs `X`.
pub struct Observed<'a, T> {
    pub inputs: &'a T,
    pub errors: &'a T,
    /// A column, with a factor for each row of `X` and `E`.
    pub weights: &'a T,
}

/// The sums `XᵀX` and `EᵀX`.
pub struct NormalEquations<T> {
    pub hessian: T,
    pub products: T,
}

impl<T> NormalEquations<T> {
    /// `X` has `inputs` columns, and `E` has `compared` columns.
    pub fn new(math: &impl Math<Matrix = T>, inputs: usize, compared: usize) -> Result<Self> {
        Ok(Self { hessian: math.zeros(inputs, inputs)?, products: math.zeros(compared, inputs)? })
    }

    pub(super) fn add_stepwise(
        &mut self,
        math: &(impl Quantizing<Matrix = T> + ?Sized),
        Observed { inputs, errors, weights }: Observed<T>,
    ) -> Result<()> {
        let weigh = |rows| math.combine(math.copy(rows)?, Binary::Multiply, weights);
        let (inputs, errors) = (weigh(inputs)?, weigh(errors)?);
        math.add_hessian(&mut self.hessian, &inputs)?;
        math.add_transposed_product(&mut self.products, [&errors, &inputs])
    }
}

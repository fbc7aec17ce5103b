//! The Hessian of a linear layer's squared error: `XᵀX` of its inputs on the calibration text.

use crate::engine::base::Progress;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::math::Quantizing;
use crate::engine::scheme::VECTOR;

/// A short text shows chance correlations between inputs. So each input's energy is raised by this
/// share of itself and of the median. The mean would not do: one input can outweigh all the others.
const DAMPING: f32 = 0.1;
/// A head that is also the embedding is read row by row too, where errors cannot cancel. This share
/// of the mean energy stands for that use.
const TIED_DAMPING: f32 = 0.25;
/// A regression is damped too, and the more so the more columns there are for each token.
const RIDGE: f32 = 0.075;
const RIDGE_PER_COLUMN: f32 = 8.0;

/// The Hessian of one input, which one or more matrices share.
pub struct Hessian<'a, M: Quantizing> {
    math: &'a M,
    /// Errors name this weight, which is the first to multiply the input.
    weight_name: &'a str,
    matrix: M::Matrix,
    diagonal: Diagonal,
}

/// The diagonal of a Hessian or of a Fisher matrix. Each entry is a sum of squares, or energy.
pub struct Diagonal {
    energies: Vec<f32>,
    /// The columns, by ascending energy.
    order: Vec<u32>,
    total: f32,
    median: f32,
}

/// The Cholesky factorization of a damped Hessian or Fisher matrix.
pub struct Factorization<T> {
    /// The columns, by ascending energy. They are rounded from the last to the first.
    pub order: Vec<u32>,
    /// See [`Quantizing::cholesky`].
    pub cholesky: T,
    /// The share of the total energy that an error in each column costs, once the columns that are
    /// rounded later have compensated for what they can.
    pub importance: Vec<f32>,
}

impl Diagonal {
    /// Returns `None` unless all entries are finite.
    pub fn new(energies: Vec<f32>) -> Option<Self> {
        let mut order = Vec::from_iter(0..energies.len() as u32);
        order.sort_by(|&a, &b| energies[a as usize].total_cmp(&energies[b as usize]));
        let total = energies.iter().sum::<f32>() + 1e-10;
        let median = energies[order[order.len() / 2] as usize].max(total * 1e-9);
        total.is_finite().then_some(Self { energies, order, total, median })
    }

    /// Raises each entry by a `share` of itself and of the median, and by a share `of_mean`.
    pub fn damped(&self, share: f32, of_mean: f32) -> Vec<f32> {
        let constant = of_mean * self.total / self.order.len() as f32;
        let raise = |energy: &f32| energy + share * (energy + self.median) + constant;
        self.energies.iter().map(raise).collect()
    }

    /// Factors the `matrix` that has this diagonal, with `damped` in the diagonal's place. Returns
    /// `None` if that is not positive definite.
    pub fn factor<M: Quantizing>(
        &self,
        math: &M,
        matrix: &M::Matrix,
        damped: &[f32],
        progress: &Progress,
    ) -> Result<Option<Factorization<M::Matrix>>> {
        let cholesky = math.cholesky(matrix, &self.order, damped, progress)?;
        let Some(cholesky) = cholesky else { return Ok(None) };
        let mut importance = vec![0.0; self.order.len()];
        for (&column, pivot) in self.order.iter().zip(math.diagonal(&cholesky)?) {
            importance[column as usize] = pivot * pivot / self.total;
        }
        Ok(Some(Factorization { order: self.order.clone(), cholesky, importance }))
    }
}

fn not_finite(weight_name: &str) -> Error {
    Fault::NonFiniteWeights.because(format!(
        "the model computes NaN or infinity before it reaches `{weight_name}`; repair the checkpoint"
    ))
}

impl<'a, M: Quantizing> Hessian<'a, M> {
    pub fn new(math: &'a M, weight_name: &'a str, matrix: M::Matrix) -> Result<Self> {
        let diagonal = Diagonal::new(math.diagonal(&matrix)?);
        let diagonal = diagonal.ok_or_else(|| not_finite(weight_name))?;
        Ok(Self { math, weight_name, matrix, diagonal })
    }

    pub fn with_more(mut self, inputs: &M::Matrix) -> Result<Self> {
        self.math.add_hessian(&mut self.matrix, inputs)?;
        Self::new(self.math, self.weight_name, self.matrix)
    }

    /// Has the columns rounded in the order of their vectors' energies, as a codebook needs.
    pub fn keep_vectors_whole(&mut self) {
        let Diagonal { energies, order, .. } = &mut self.diagonal;
        let sums = Vec::from_iter(energies.chunks(VECTOR).map(|vector| vector.iter().sum::<f32>()));
        let vector = |&col: &u32| sums[col as usize / VECTOR];
        order.sort_by(|a, b| vector(a).total_cmp(&vector(b)).then(a.cmp(b)));
    }

    /// `is_tied` is true for a head that serves as the embedding too.
    pub fn factor(&self, is_tied: bool, progress: &Progress) -> Result<Factorization<M::Matrix>> {
        let damped = self.diagonal.damped(DAMPING, if is_tied { TIED_DAMPING } else { 0.0 });
        let factored = self.diagonal.factor(self.math, &self.matrix, &damped, progress)?;
        factored.ok_or_else(|| not_finite(self.weight_name))
    }

    /// The sum of the squares of all inputs.
    pub fn energy(&self) -> f32 {
        self.diagonal.total
    }

    /// Ridge regression: finds the matrix that best predicts `Y` from the inputs, given the
    /// `products` `YᵀX` over so many `tokens`.
    pub fn regress(
        &self,
        products: M::Matrix,
        tokens: usize,
        progress: &Progress,
    ) -> Result<M::Matrix> {
        let columns = self.diagonal.order.len();
        let ridge = RIDGE + RIDGE_PER_COLUMN * columns as f32 / tokens.max(1) as f32;
        let order = Vec::from_iter(0..columns as u32);
        let damped = self.diagonal.damped(ridge, 0.0);
        let cholesky = self.math.cholesky(&self.matrix, &order, &damped, progress)?;
        self.math.solve(products, &cholesky.ok_or_else(|| not_finite(self.weight_name))?, progress)
    }
}

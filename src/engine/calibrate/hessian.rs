//! The Hessian of a linear layer's squared error: `XᵀX` of its inputs on the calibration text.

use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::math::Quantizing;
use crate::engine::model::Runner;
use crate::engine::scheme::VECTOR;

/// A short text shows chance ties between inputs. So each input's energy is raised by this share of
/// itself, and of the median's. The mean would not do: one input can outweigh all the others.
const DAMPING: f32 = 0.05;
/// A head that is also the embedding is read row by row too, where errors cannot cancel. This share
/// of the mean energy stands for that use.
const LOOKUP_DAMPING: f32 = 0.25;
/// The same as [`DAMPING`], for a regression. That fits chance too, and the more so the more columns
/// there are for each token.
const RIDGE: f32 = 0.075;
const RIDGE_PER_COLUMN: f32 = 8.0;

/// Of one input, which one or more matrices read.
pub struct Hessian<'a, M: Quantizing> {
    runner: &'a Runner<'a, M>,
    /// Its number in the spec.
    input: usize,
    matrix: M::Matrix,
    energies: Energies,
}

/// The diagonal of a Hessian.
pub struct Energies {
    each: Vec<f32>,
    /// The columns, from the quietest to the loudest.
    pub order: Vec<u32>,
    total: f32,
    median: f32,
}

impl Energies {
    /// `None` unless all are finite.
    pub fn new(each: Vec<f32>) -> Option<Self> {
        let mut order = Vec::from_iter(0..each.len() as u32);
        order.sort_by(|&a, &b| each[a as usize].total_cmp(&each[b as usize]));
        let total = each.iter().sum::<f32>() + 1e-10;
        let median = each[order[order.len() / 2] as usize].max(total * 1e-9);
        total.is_finite().then_some(Self { each, order, total, median })
    }

    /// Each raised by a `share` of itself and of the median, and by a share `of_mean`.
    pub fn damped(&self, share: f32, of_mean: f32) -> Vec<f32> {
        let constant = of_mean * self.total / self.order.len() as f32;
        self.each.iter().map(|energy| energy + share * (energy + self.median) + constant).collect()
    }

    /// `cholesky` is the factor of their matrix, in their order.
    pub fn factored<M: Quantizing>(
        &self,
        math: &M,
        cholesky: M::Matrix,
    ) -> Result<Factored<M::Matrix>> {
        let mut importance = vec![0.0; self.order.len()];
        for (&column, pivot) in self.order.iter().zip(math.diagonal(&cholesky)?) {
            importance[column as usize] = pivot * pivot / self.total;
        }
        Ok(Factored { order: self.order.clone(), cholesky, importance })
    }
}

/// A damped Hessian, ready for GPTQ.
pub struct Factored<T> {
    /// The columns, from the quietest to the loudest.
    pub order: Vec<u32>,
    /// See [`Quantizing::cholesky`].
    pub cholesky: T,
    /// The share of the input's energy that an error in each column costs, once the quieter
    /// columns have made up for what they can.
    pub importance: Vec<f32>,
}

fn not_finite<M: Quantizing>(runner: &Runner<M>, input: usize) -> Error {
    let spec = runner.model.spec();
    let reader = &spec.weights[spec.inputs[input].readers[0]].name;
    Fault::NonFiniteWeights.because(format!(
        "the model computes NaN or infinity before it reaches `{reader}`; repair the checkpoint"
    ))
}

impl<'a, M: Quantizing> Hessian<'a, M> {
    pub fn new(runner: &'a Runner<'a, M>, input: usize, matrix: M::Matrix) -> Result<Self> {
        let energies = Energies::new(runner.math.diagonal(&matrix)?);
        let energies = energies.ok_or_else(|| not_finite(runner, input))?;
        Ok(Self { runner, input, matrix, energies })
    }

    /// The Hessian of these inputs too.
    pub fn with_more(mut self, inputs: &M::Matrix) -> Result<Self> {
        self.runner.math.add_hessian(&mut self.matrix, inputs)?;
        Self::new(self.runner, self.input, self.matrix)
    }

    /// Has the columns rounded in the order of their vectors' energies, as a codebook needs.
    pub fn keep_vectors_whole(&mut self) {
        let Energies { each, order, .. } = &mut self.energies;
        let sums = Vec::from_iter(each.chunks(VECTOR).map(|vector| vector.iter().sum::<f32>()));
        let vector = |&col: &u32| sums[col as usize / VECTOR];
        order.sort_by(|a, b| vector(a).total_cmp(&vector(b)).then(a.cmp(b)));
    }

    /// `is_lookup` is for a head that serves as the embedding too.
    pub fn factor(&self, is_lookup: bool) -> Result<Factored<M::Matrix>> {
        let damped = self.energies.damped(DAMPING, if is_lookup { LOOKUP_DAMPING } else { 0.0 });
        self.energies.factored(self.runner.math, self.cholesky(&self.energies.order, &damped)?)
    }

    /// The sum of the squares of all inputs.
    pub fn energy(&self) -> f32 {
        self.energies.total
    }

    /// Ridge regression: the matrix that best makes `Y` of the inputs, given `YᵀX` over `tokens`.
    pub fn regress(&self, products: M::Matrix, tokens: usize) -> Result<M::Matrix> {
        let columns = self.energies.order.len();
        let ridge = RIDGE + RIDGE_PER_COLUMN * columns as f32 / tokens.max(1) as f32;
        let order = Vec::from_iter(0..columns as u32);
        let cholesky = self.cholesky(&order, &self.energies.damped(ridge, 0.0))?;
        self.runner.math.solve(products, &cholesky, self.runner.progress)
    }

    fn cholesky(&self, order: &[u32], diagonal: &[f32]) -> Result<M::Matrix> {
        let factor =
            self.runner.math.cholesky(&self.matrix, order, diagonal, self.runner.progress)?;
        factor.ok_or_else(|| not_finite(self.runner, self.input))
    }
}

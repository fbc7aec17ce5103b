//! The methods that round a matrix to a grid. None of them knows a model, a scheme or a format.

mod gptq;
mod yaqa;

use super::fisher::Fisher;
use super::hessian::Factorization;
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::math::{Grid, Quantizing, Rounded};
use crate::engine::spec::WeightId;

/// A matrix to round, with a row for each output and a column for each input.
pub struct RoundingTask<'a, T> {
    /// The weights that the result should behave like.
    pub target: &'a T,
    pub hessian: &'a Factorization<T>,
    /// The values that each weight may take. The scales have been chosen already.
    pub grid: &'a Grid,
    /// Finds which of the model's rows the target holds, for a method that has measured those.
    pub row_places: &'a dyn Fn() -> Result<RowPlaces>,
    pub progress: &'a Progress,
}

/// For each row of each weight, the row of the target that holds it, if any does.
pub type RowPlaces = Vec<(WeightId, Vec<Option<u32>>)>;

/// Several streams call a method at once, each with its own `math`.
pub trait RoundingMethod<M: Quantizing>: Sync {
    fn round(&self, math: &M, task: &RoundingTask<M::Matrix>) -> Result<Rounded<M::Matrix>>;
}

/// Chooses a job's method by what the job has measured.
pub fn choose<M: Quantizing>(fisher: Option<&Fisher>) -> Box<dyn RoundingMethod<M> + '_> {
    match fisher {
        Some(fisher) => Box::new(yaqa::Yaqa { fisher }),
        None => Box::new(gptq::Gptq),
    }
}

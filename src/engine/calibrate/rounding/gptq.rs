//! GPTQ (Frantar et al., 2022): rounds a matrix column by column, and moves the columns that remain
//! so as to undo what each error does to the layer's output.
//!
//! The columns go in order of activation, while the groups stay where the format has them.

use super::{RoundingMethod, RoundingTask};
use crate::engine::base::error::Result;
use crate::engine::math::{Quantizing, Rounded};

pub struct Gptq;

impl<M: Quantizing> RoundingMethod<M> for Gptq {
    fn round(&self, math: &M, task: &RoundingTask<M::Matrix>) -> Result<Rounded<M::Matrix>> {
        let RoundingTask { target, hessian, grid, progress, .. } = *task;
        math.gptq(target, &hessian.cholesky, &hessian.order, grid, progress)
    }
}

//! Calibration's own operations, on the CPU.

use candle_core::Tensor;
use rayon::prelude::*;

use super::products::CpuWeights;
use super::{CpuMath, cholesky, gptq, with_values};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::kernels::Lane;
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::math::{Grid, Math, Quantizing, Rounded};

impl Quantizing for CpuMath {
    fn add_hessian(&self, hessian: &mut Tensor, inputs: &Tensor) -> Result<()> {
        self.add_lower_half(hessian, inputs)
    }

    fn diagonal(&self, square: &Tensor) -> Result<Vec<f32>> {
        let stride = square.dim(1)? + 1;
        with_values([square], |[values]| values.iter().step_by(stride).copied().collect())
    }

    fn cholesky(
        &self,
        hessian: &Tensor,
        order: &[u32],
        diagonal: &[f32],
        progress: &Progress,
    ) -> Result<Option<Tensor>> {
        cholesky::factor(hessian, order, diagonal, progress)
    }

    fn solve(&self, rows: Tensor, cholesky: &Tensor, progress: &Progress) -> Result<Tensor> {
        cholesky::solve(rows, cholesky, progress)
    }

    fn map_in_lanes<T: Send>(
        &self,
        matrix: &Tensor,
        length: usize,
        work: impl Fn(usize, &mut dyn Lane) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let in_lane = |lane: &mut CpuLane, (number, run): (usize, &[f32])| {
            lane.input(size_of_val(run))?.copy_from_slice(bytemuck::cast_slice(run));
            work(number, lane)
        };
        with_values([matrix], |[values]| {
            values.par_chunks(length).enumerate().map_init(CpuLane::default, in_lane).collect()
        })?
    }

    fn gptq(
        &self,
        weights: &Tensor,
        cholesky: &Tensor,
        order: &[u32],
        grid: &Grid,
        progress: &Progress,
    ) -> Result<Rounded<Tensor>> {
        let indices = gptq::round(weights, cholesky, order, grid, progress)?;
        let mut values = vec![0.0; indices.len()];
        grid.decode(0, &indices, order.len(), &mut values);
        Ok(Rounded { indices, values: self.upload(values, order.len())? })
    }

    fn to_weights(&self, matrix: Tensor) -> Result<CpuWeights> {
        Ok(matrix.into())
    }
}

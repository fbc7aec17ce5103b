//! Reaches the values of candle's tensors.

use std::cell::Cell;

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Storage, Tensor};
use rayon::prelude::*;

use super::TASK;
use crate::engine::base::error::{Error, Result};

pub fn matrix(values: Vec<f32>, cols: usize) -> Result<Tensor> {
    let rows = values.len() / cols;
    Ok(Tensor::from_vec(values, (rows, cols), &Device::Cpu)?)
}

/// Shows `visit` the values of contiguous matrices, without copying them.
pub fn with_values<const N: usize, T>(
    matrices: [&Tensor; N],
    visit: impl FnOnce([&[f32]; N]) -> T,
) -> Result<T> {
    let guards = matrices.map(Tensor::storage_and_layout);
    let mut slices = [&[][..]; N];
    for (slice, (storage, layout)) in slices.iter_mut().zip(&guards) {
        let (Storage::Cpu(storage), Some((start, end))) = (&**storage, layout.contiguous_offsets())
        else {
            return Err(Error::Device("a matrix is not contiguous".into()));
        };
        *slice = &storage.as_slice()?[start..end];
    }
    Ok(visit(slices))
}

/// Lets `change` overwrite the values of a contiguous matrix.
pub fn with_values_mut(matrix: &mut Tensor, change: impl FnOnce(&mut [f32])) -> Result<()> {
    struct InPlace<F>(Cell<Option<F>>);

    impl<F: FnOnce(&mut [f32])> InplaceOp1 for InPlace<F> {
        fn name(&self) -> &'static str {
            "in place"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            let (CpuStorage::F32(values), Some((start, end)), Some(change)) =
                (storage, layout.contiguous_offsets(), self.0.take())
            else {
                candle_core::bail!("a matrix is not contiguous");
            };
            change(&mut values[start..end]);
            Ok(())
        }
    }

    Ok(matrix.inplace_op1(&InPlace(Cell::new(Some(change))))?)
}

/// Calls `change` with the number and the values of each row, compiled for the processor's vectors.
macro_rules! change_rows {
    ($matrix:expr, |$number:pat_param, $row:ident| $change:expr) => {{
        let (cols, level) = ($matrix.dim(1)?, fearless_simd::Level::new());
        $crate::engine::math::cpu::matrices::with_values_mut(&mut $matrix, |values| {
            let rows = values.par_chunks_mut(cols).enumerate();
            rows.with_min_len($crate::engine::math::cpu::TASK.div_ceil(4 * cols))
                .for_each(|($number, $row)| fearless_simd::dispatch!(level, _simd => $change));
        })
    }};
}

pub(super) use change_rows;

/// A matrix of `cols` columns with as many rows as the first input. `fill` makes each row from its
/// number, the first input's row and all of the second input.
pub fn map_rows(
    [first, second]: [&Tensor; 2],
    cols: usize,
    fill: impl Fn(usize, &[f32], &[f32], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let (count, width) = first.dims2()?;
    let mut output = vec![0.0; count * cols];
    with_values([first, second], |[first, second]| {
        let rows = output.par_chunks_mut(cols).zip(first.par_chunks(width)).enumerate();
        rows.with_min_len(TASK.div_ceil(4 * cols))
            .for_each(|(number, (output, first))| fill(number, first, second, output));
    })?;
    matrix(output, cols)
}

pub fn or_empty(matrix: Option<&Tensor>) -> Result<Tensor> {
    Ok(matrix.cloned().map_or_else(|| Tensor::zeros((0, 1), DType::F32, &Device::Cpu), Ok)?)
}

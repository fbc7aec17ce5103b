//! The products of linear layers. Their sums are always of F32.

use std::sync::Arc;

use super::algebra::{Operand, Product};
use super::buffers::{CudaMatrix, CudaWeights, Element};
use super::launch::{Argument, Kernel, VALUES_PER_THREAD, launch};
use super::stream::{Bf16Parts, CudaMath};
use crate::engine::base::error::Result;
use crate::engine::base::lock;

/// So many values of BF16 add up to one of F32 exactly.
const EXACT_PARTS: usize = 3;

impl CudaMath {
    /// The latest parts are kept, since several matrices may multiply one input.
    fn parts(&self, matrix: &CudaMatrix) -> Result<Arc<Bf16Parts>> {
        let count = if self.algebra.allows_tf32() { 1 } else { EXACT_PARTS };
        let version = matrix.version();
        let mut latest = lock(&self.latest_parts);
        latest.take_if(|parts| parts.version != version || parts.count != count);
        if let Some(parts) = &*latest {
            return Ok(parts.clone());
        }
        // Tensor cores want their operands aligned.
        let stride = matrix.len().next_multiple_of(128);
        let buffer = self.algebra.buffer(count * stride * Element::Bf16.bytes())?;
        let kernel = Kernel::new("split_floats", matrix.len().div_ceil(VALUES_PER_THREAD));
        launch!(self, kernel; matrix, matrix.len(), count, stride, buffer)?;
        let parts = Bf16Parts { buffer, count, stride, cols: matrix.cols, version };
        Ok(latest.insert(Arc::new(parts)).clone())
    }

    /// `inputs` times the weights, which have `cols` columns once they are turned by `orient`.
    pub(super) fn project<'a>(
        &self,
        inputs: &CudaMatrix,
        weights: &'a CudaWeights,
        orient: fn(Operand<'a>) -> Operand<'a>,
        cols: usize,
    ) -> Result<CudaMatrix> {
        let output = self.blank(inputs.rows, cols)?;
        let multiply = |left, adds| {
            self.algebra.multiply(Product {
                left,
                right: orient(Operand::new(&weights.buffer, weights.element, weights.cols)),
                output: Operand::of(&output),
                sizes: [inputs.rows, inputs.cols, cols],
                batch: 1,
                adds,
            })
        };
        if weights.element == Element::F32 {
            multiply(Operand::of(inputs), false)?;
        } else {
            let parts = self.parts(inputs)?;
            for part in (0..parts.count).rev() {
                multiply(parts.operand(part), part + 1 < parts.count)?;
            }
        }
        Ok(output)
    }

    pub(super) fn accumulate(
        &self,
        sum: &mut CudaMatrix,
        left: Operand,
        right: &CudaMatrix,
    ) -> Result<()> {
        assert_eq!(sum.cols, right.cols);
        let sizes = [sum.rows, right.rows, right.cols];
        let output = Operand::new(sum.buffer_mut(), Element::F32, right.cols);
        let right = Operand::of(right);
        self.algebra.multiply(Product { left, right, output, sizes, batch: 1, adds: true })
    }
}

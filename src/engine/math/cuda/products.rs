//! The products of linear layers. Their sums are always of F32.

use std::sync::Arc;

use super::algebra::{Operand, Product};
use super::buffers::{CudaMatrix, CudaWeights, Element};
use super::launch::{Argument, Kernel, VALUES_PER_THREAD, launch};
use super::stream::{Bf16Parts, CudaMath};
use crate::engine::base::error::Result;
use crate::engine::base::lock;
use crate::engine::math::Segment;

/// So many values of BF16 add up to one of F32 exactly.
const EXACT_PARTS: usize = 3;
/// Short segments are cut into tiles of so many rows, which one batched product takes.
pub const TILE_ROWS: usize = 64;
/// Segments of so many rows, on average, are worth a product each.
const LONG_SEGMENT: usize = 2048;

impl CudaMath {
    /// The latest parts are kept, since several matrices may multiply one input.
    pub(super) fn parts(&self, matrix: &CudaMatrix) -> Result<Arc<Bf16Parts>> {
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

    /// `inputs` times the segments' weights, which have `cols` columns once they are turned by `orient`.
    pub(super) fn project<'a>(
        &self,
        inputs: &CudaMatrix,
        segments: &[Segment<'a, CudaWeights>],
        orient: fn(Operand<'a>) -> Operand<'a>,
        cols: usize,
    ) -> Result<CudaMatrix> {
        assert_eq!(segments.iter().map(|segment| segment.rows).sum::<usize>(), inputs.rows);
        let output = self.blank(inputs.rows, cols)?;
        let is_tiled = segments.len() > 1 && inputs.rows < LONG_SEGMENT * segments.len();
        // The experts of one mixture may be stored in several types.
        for element in [Element::F32, Element::Bf16] {
            let mut pieces = Vec::new();
            let mut first = 0;
            for &Segment { weights, rows } in segments {
                if weights.element == element {
                    let right = orient(Operand::new(&weights.buffer, element, weights.cols));
                    let height = if is_tiled { TILE_ROWS } else { rows };
                    assert!(rows.is_multiple_of(height));
                    pieces.extend(
                        (first..first + rows).step_by(height).map(|top| (top, height, right)),
                    );
                }
                first += rows;
            }
            let multiply = |left: Operand, adds| {
                let mut products = pieces.iter().map(|&(top, height, right)| Product {
                    left: left.further(top * inputs.cols),
                    right,
                    output: Operand::of(&output).further(top * cols),
                    sizes: [height, inputs.cols, cols],
                    batch: 1,
                    adds,
                });
                match is_tiled {
                    true => {
                        self.algebra.multiply_each(&Vec::from_iter(products), |it| self.send(it))
                    }
                    false => products.try_for_each(|product| self.algebra.multiply(product)),
                }
            };
            match element {
                _ if pieces.is_empty() => {}
                Element::F32 => multiply(Operand::of(inputs), false)?,
                Element::Bf16 => {
                    let parts = self.parts(inputs)?;
                    for part in (0..parts.count).rev() {
                        multiply(parts.operand(part), part + 1 < parts.count)?;
                    }
                }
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

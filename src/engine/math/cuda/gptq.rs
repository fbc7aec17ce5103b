//! Factors Hessians and rounds with them. `cpu/gptq.rs` explains the method.

use super::algebra::{Operand, Product};
use super::buffers::CudaMatrix;
use super::launch::{Argument, Kernel, WARP, all_below, launch};
use super::solver;
use super::stream::CudaMath;
use crate::engine::base::error::Result;
use crate::engine::math::{GPTQ_BLOCK, Grid, Rounded};
use crate::engine::scheme::VECTOR;

pub fn cholesky(
    math: &CudaMath,
    hessian: &CudaMatrix,
    order: &[u32],
    diagonal: &[f32],
) -> Result<Option<CudaMatrix>> {
    let size = order.len();
    assert!(hessian.len() == size * size && diagonal.len() == size && all_below(order, size));
    let order = math.send(order)?;
    let diagonal = math.send(diagonal)?;
    let mut factor = math.blank(size, size)?;
    launch!(math, Kernel::new("reorder", size * size); hessian, size, order, diagonal, factor)?;
    Ok(solver::factor(math, &mut factor)?.then_some(factor))
}

pub fn round(
    math: &CudaMath,
    weights: &CudaMatrix,
    cholesky: &CudaMatrix,
    order: &[u32],
    grid: &Grid,
) -> Result<Rounded<CudaMatrix>> {
    let CudaMatrix { rows, cols, .. } = *weights;
    assert!(cholesky.len() == cols * cols && order.len() == cols && all_below(order, cols));
    assert!(
        grid.scales.len() == rows * cols.div_ceil(grid.group)
            && (2..=256).contains(&grid.levels.len())
    );
    if let Some(book) = grid.codebook {
        assert!(
            grid.levels.len() == 2 * book.magnitudes.len() && grid.group.is_multiple_of(VECTOR)
        );
        assert!(cols.is_multiple_of(VECTOR));
        assert!(order.iter().step_by(VECTOR).all(|&col| (col as usize).is_multiple_of(VECTOR)));
    }
    let entries = grid.codebook.map(|book| math.send(&book.entries)).transpose()?;
    let order = math.send(order)?;
    let levels = math.send(&grid.levels)?;
    let scales = math.send(&grid.scales)?;
    let pulls = math.zeroed(rows, cols)?;
    let errors = math.blank(rows, GPTQ_BLOCK)?;
    let indices = math.algebra.buffer(rows * cols)?;
    let values = math.blank(rows, cols)?;
    let by_columns =
        if grid.levels.len() <= WARP { "round_columns" } else { "round_columns_to_many_levels" };
    for left in (0..cols).step_by(GPTQ_BLOCK).rev() {
        match grid.codebook.zip(entries.as_ref()) {
            None => launch!(
                math, Kernel::new(by_columns, rows * WARP);
                weights, cols, cholesky, order, left,
                scales, grid.group, levels, grid.levels.len(), pulls, errors, indices, values,
            ),
            Some((book, entries)) => launch!(
                math, Kernel::new("round_vectors", rows * WARP);
                weights, cols, cholesky, order, left,
                scales, grid.group, levels, grid.levels.len(), pulls, errors, indices, values,
                entries, book.entries.len(), book.width, book.has_even_signs,
            ),
        }?;
        if left > 0 {
            math.algebra.multiply(Product {
                left: Operand::of(&errors),
                right: Operand::of(cholesky).further(left * cols),
                output: Operand::of(&pulls),
                sizes: [rows, GPTQ_BLOCK.min(cols - left), left],
                batch: 1,
                adds: true,
            })?;
        }
    }
    Ok(Rounded { indices: math.fetch(&indices, rows * cols)?, values })
}

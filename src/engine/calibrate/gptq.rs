//! GPTQ (Frantar et al., 2022): rounds a matrix column by column, and moves the columns that remain
//! so as to undo what each error does to the layer's output.
//!
//! Ours differs from the paper's in three ways. Scales are searched first, with each column's error
//! weighted by what it will still cost afterwards. The columns go in order of activation, while the
//! groups stay where the format has them. And every layer sees the original model's inputs.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::finished::{Calibrated, SPAN_WEIGHTS};
use super::hessian::Factored;
use crate::engine::base::error::Result;
use crate::engine::encode::{Coder, Pending, Pool};
use crate::engine::io::Span;
use crate::engine::math::{Grid, Math};
use crate::engine::model::SLAB_WEIGHTS;
use crate::engine::plan::{Columns, Reader};

/// Scales the importance to a mean of 1, so that the kernels' sums stay in the range of F32.
pub fn relative(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().sum::<f32>() / importance.len() as f32;
    importance.iter().map(|share| share / mean).collect()
}

pub fn quantize<M: Math>(
    math: &M,
    pool: &Pool,
    calibrated: &Calibrated,
    reader: &Reader,
    hessian: &Factored<M::Matrix>,
) -> Result<()> {
    let coder = calibrated.coder(reader.tensor)?;
    let importance = Arc::new(reader.columns.stored(&relative(&hessian.importance)));
    let order: Vec<_> = hessian.order.iter().map(|&input| reader.columns.of_input(input)).collect();
    for slab in slabs(reader, &coder, order.len() as u64) {
        calibrated.progress.check()?;
        let fit = |&span| {
            let (coder, importance) = (coder.clone(), importance.clone());
            pool.submit(move |lane| coder.fit(lane, span, &importance))
        };
        let fits = Vec::from_iter(slab.iter().map(fit));
        let last = slab[slab.len() - 1];
        let rows = slab[0].row as usize..(last.row + last.rows) as usize;
        let weights = match reader.columns {
            Columns::Transposed => load_transposed(math, &coder, rows)?,
            _ => math.load(coder.reader(), rows, coder.tiles.cols as usize)?,
        };
        let fits = fits.into_iter().map(Pending::wait).collect::<Result<Vec<_>>>()?;
        let grid = coder.grid(Vec::from_iter(fits.iter().map(|fit| &fit.lines[..])).concat());
        let indices = if reader.columns == Columns::Transposed {
            let grid = transposed_grid(grid, coder.tiles.cols as usize);
            transposed(
                &math.gptq(&weights, &hessian.cholesky, &order, &grid, calibrated.progress)?,
                order.len(),
            )
        } else {
            math.gptq(&weights, &hessian.cholesky, &order, &grid, calibrated.progress)?
        };
        let fits = fits.into_par_iter().zip(indices.par_chunks(slab[0].elements()));
        let chunks = fits.map(|(fit, indices)| coder.finish(fit, indices));
        for (span, chunk) in slab.iter().zip(chunks.collect::<Result<Vec<_>>>()?) {
            calibrated.hold(reader.tensor, span.row, chunk)?;
        }
    }
    calibrated.finish(reader, &coder)
}

/// Runs of whole rows that are rounded at once. A transposed matrix needs all of its `inputs` rows.
fn slabs(reader: &Reader, coder: &Coder, inputs: u64) -> Vec<Vec<Span>> {
    let tiles = coder.tiles;
    let spans = |rows: Range<u64>| {
        Vec::from_iter(Span::covering(
            rows,
            tiles.cols,
            (tiles.block_rows, tiles.cols),
            SPAN_WEIGHTS,
        ))
    };
    if reader.columns == Columns::Transposed {
        let firsts = reader.rows.clone().step_by(inputs as usize);
        return firsts.map(|first| spans(first..first + inputs)).collect();
    }
    let spans = spans(reader.rows.clone());
    spans.chunks((SLAB_WEIGHTS / spans[0].elements()).max(1)).map(<[Span]>::to_vec).collect()
}

fn transposed<T: Copy>(matrix: &[T], cols: usize) -> Vec<T> {
    (0..cols).flat_map(|col| matrix[col..].iter().step_by(cols).copied()).collect()
}

fn load_transposed<M: Math>(math: &M, coder: &Coder, rows: Range<usize>) -> Result<M::Matrix> {
    let cols = coder.tiles.cols;
    let mut buffers = Default::default();
    let values =
        coder.reader().read_f32(rows.start as u64 * cols..rows.end as u64 * cols, &mut buffers)?;
    math.upload(transposed(values, cols as usize), rows.len())
}

/// The groups then run down the columns, so each weight gets a line of its own.
fn transposed_grid(grid: Grid, cols: usize) -> Grid {
    let groups = cols.div_ceil(grid.group);
    let of_column = |col: usize| grid.lines[col / grid.group..].iter().step_by(groups).copied();
    Grid { lines: (0..cols).flat_map(of_column).collect(), group: 1, levels: grid.levels }
}

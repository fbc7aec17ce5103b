//! Matrix products of 16-bit integers, which an x86 processor makes twice as fast as those of floats.
//!
//! Each entry of a product is the dot product of two lines: rows or columns of the factors. A line is
//! scaled to the length 2^15 and rounded. No value then leaves 16 bits, and by the Cauchy-Schwarz
//! inequality no sum leaves 32. A line of 1,000 values keeps 11 bits of its root mean square, which
//! is more than the BF16 of a GPU keeps.

mod tiles;

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

pub use self::tiles::Tiles;
use self::tiles::{MAX_PANELS, PANEL, TILE_ROWS};
use super::vectors::dot;

/// This leaves room for what rounding adds to a line's length.
const LENGTH: f32 = 32_000.0;
/// A task's rows of the left factor take about so many bytes, and so stay in a core's cache.
const TASK_BYTES: usize = 192 << 10;
const TASK_COLUMNS: usize = 8 * MAX_PANELS * PANEL;

/// Two neighbouring values of a line, the first in the low half.
type Pair = u32;

/// A left factor: line after line. It is padded with zeros to whole tiles.
pub struct Left {
    pairs: Vec<Pair>,
    /// What a 1 stands for in each line.
    steps: Vec<f32>,
    /// The pairs in a line.
    depth: usize,
}

/// A right factor, in panels of [`PANEL`] lines. A panel has the first pair of each of its lines,
/// then the second, and so on. It is padded with zeros to whole tiles.
pub struct Right {
    pairs: Vec<Pair>,
    steps: Vec<f32>,
    depth: usize,
}

/// Returns a line's step, and what its values are multiplied by. The step passes NaN on.
#[inline(always)]
fn step_and_factor(squares: f32) -> (f32, f32) {
    let step = squares.sqrt() / LENGTH;
    (step, if step.is_normal() { step.recip() } else { 0.0 })
}

/// Rounds by adding a number whose last place is 1, since a cast would not be vectorized.
#[inline(always)]
fn pair(first: f32, second: f32) -> Pair {
    const SHIFT: f32 = 12_582_912.0;
    ((first + SHIFT).to_bits() & 0xffff) | ((second + SHIFT).to_bits() << 16)
}

impl Left {
    pub fn lines(&self) -> usize {
        self.steps.len()
    }

    pub fn of_rows(values: &[f32], cols: usize) -> Self {
        let (rows, depth, level) = (values.len() / cols, cols.div_ceil(2), Level::new());
        let mut pairs = vec![0; rows.next_multiple_of(TILE_ROWS) * depth];
        let lines = values.par_chunks(cols).zip(pairs.par_chunks_mut(depth));
        let lines = lines.with_min_len(super::TASK.div_ceil(cols));
        let steps = lines.map(|(row, pairs)| dispatch!(level, _simd => round_row(row, pairs)));
        Self { steps: steps.collect(), pairs, depth }
    }

    pub fn to_right(&self) -> Right {
        let Self { steps, depth, .. } = self;
        let mut pairs = vec![0; steps.len().next_multiple_of(MAX_PANELS * PANEL) * depth];
        let panels = pairs.par_chunks_mut(PANEL * depth).zip(self.pairs.par_chunks(PANEL * depth));
        panels.for_each(|(panel, lines)| {
            for (line, pairs) in lines.chunks(*depth).enumerate() {
                let places = panel.as_chunks_mut::<PANEL>().0.iter_mut();
                places.zip(pairs).for_each(|(place, &pair)| place[line % PANEL] = pair);
            }
        });
        Right { pairs, steps: steps.clone(), depth: *depth }
    }
}

#[inline(always)]
fn round_row(row: &[f32], pairs: &mut [Pair]) -> f32 {
    let (step, factor) = step_and_factor(dot(row, row));
    let (whole, rest) = row.as_chunks::<2>();
    for (slot, [first, second]) in pairs.iter_mut().zip(whole) {
        *slot = pair(first * factor, second * factor);
    }
    rest.iter().for_each(|last| pairs[whole.len()] = pair(last * factor, 0.0));
    step
}

impl Right {
    pub fn lines(&self) -> usize {
        self.steps.len()
    }

    pub fn of_columns(values: &[f32], cols: usize) -> Self {
        let (depth, level) = ((values.len() / cols).div_ceil(2), Level::new());
        let width = MAX_PANELS * PANEL;
        let mut pairs = vec![0; cols.next_multiple_of(width) * depth];
        let strips = pairs.par_chunks_mut(width * depth).enumerate().map(|(number, panels)| {
            dispatch!(level, _simd => round_columns(values, cols, number * width, panels))
        });
        let mut steps = strips.collect::<Vec<_>>().concat();
        steps.truncate(cols);
        Self { pairs, steps, depth }
    }

    pub fn to_left(&self) -> Left {
        let Self { steps, depth, .. } = self;
        let mut pairs = vec![0; steps.len().next_multiple_of(TILE_ROWS) * depth];
        let panels = pairs.par_chunks_mut(PANEL * depth).zip(self.pairs.par_chunks(PANEL * depth));
        panels.for_each(|(lines, panel)| {
            for (line, pairs) in lines.chunks_mut(*depth).enumerate() {
                let places = panel.as_chunks::<PANEL>().0;
                pairs.iter_mut().zip(places).for_each(|(pair, place)| *pair = place[line % PANEL]);
            }
        });
        Left { pairs, steps: steps.clone(), depth: *depth }
    }
}

/// Fills the panels of the columns from `first` on, and returns their steps.
#[inline(always)]
fn round_columns(values: &[f32], cols: usize, first: usize, panels: &mut [Pair]) -> Vec<f32> {
    const WIDTH: usize = MAX_PANELS * PANEL;
    let (count, depth) = (WIDTH.min(cols - first), panels.len() / WIDTH);
    let mut squares = [0.0; WIDTH];
    for row in values.chunks(cols) {
        squares.iter_mut().zip(&row[first..]).for_each(|(sum, value)| *sum += value * value);
    }
    let factors = squares.map(|squares| step_and_factor(squares).1);
    let mut rounded = [0; WIDTH];
    for (place, rows) in values.chunks(2 * cols).enumerate() {
        let lower = if rows.len() > cols { &rows[cols + first..] } else { &[0.0; WIDTH] };
        let columns = rows[first..][..count].iter().zip(lower).zip(&factors);
        for (slot, ((upper, lower), factor)) in rounded.iter_mut().zip(columns) {
            *slot = pair(upper * factor, lower * factor);
        }
        for (panel, pairs) in rounded.as_chunks::<PANEL>().0.iter().enumerate() {
            panels[(panel * depth + place) * PANEL..][..PANEL].copy_from_slice(pairs);
        }
    }
    squares.map(|squares| step_and_factor(squares).0).into()
}

/// Which entries of a product are needed. Others near them may be made too.
#[derive(Clone, Copy, PartialEq)]
pub enum Entries {
    All,
    LowerHalf,
}

/// Adds the product to `sums`, which has a row for each line of `left`.
pub fn add_product(tiles: Tiles, sums: &mut [f32], left: &Left, right: &Right, entries: Entries) {
    let (cols, depth) = (right.steps.len(), left.depth);
    assert!(right.depth == depth && sums.len() == left.steps.len() * cols);
    let height = (TASK_BYTES / size_of::<Pair>() / depth / TILE_ROWS).clamp(2, 32) * TILE_ROWS;
    let mut tasks = Vec::new();
    for (top, band) in (0..).step_by(height).zip(sums.chunks_mut(height * cols)) {
        let mut rows = Vec::from_iter(band.chunks_mut(cols).map(|it| it.chunks_mut(TASK_COLUMNS)));
        let end = if entries == Entries::All { cols } else { top + rows.len() };
        for first in (0..end).step_by(TASK_COLUMNS) {
            let parts = Vec::from_iter(rows.iter_mut().filter_map(Iterator::next));
            tasks.push((top, first..end.min(first + TASK_COLUMNS), parts));
        }
    }
    tasks.into_par_iter().for_each(|(top, columns, mut rows)| {
        for first in columns.clone().step_by(tiles.width()) {
            let panels = &right.pairs[first * depth..][..tiles.width() * depth];
            for (row, sums) in (top..).step_by(TILE_ROWS).zip(rows.chunks_mut(TILE_ROWS)) {
                let lines = &left.pairs[row * depth..][..TILE_ROWS * depth];
                let steps = [&left.steps[row..], &right.steps[first..]];
                tiles.add([lines, panels], steps, sums, first - columns.start);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wave(count: usize, pace: f32) -> Vec<f32> {
        (0..count).map(|at| (at as f32 * pace).sin() * (1.0 + (at % 7) as f32)).collect()
    }

    fn transposed(values: &[f32], cols: usize) -> Vec<f32> {
        (0..cols).flat_map(|col| values[col..].iter().step_by(cols).copied()).collect()
    }

    #[test]
    fn every_layout_and_instruction_set_gives_the_product_to_three_digits() {
        for [rows, depth, cols] in [[1, 1, 1], [7, 33, 17], [13, 2, 65], [200, 301, 530]] {
            let (left, right) = (wave(rows * depth, 0.37), wave(cols * depth, 1.1));
            let lefts = [
                Left::of_rows(&left, depth),
                Right::of_columns(&transposed(&left, depth), rows).to_left(),
            ];
            let rights = [
                Left::of_rows(&right, depth).to_right(),
                Right::of_columns(&transposed(&right, depth), cols),
            ];
            for (tiles, factors) in Tiles::all().flat_map(|it| [(it, 0), (it, 1)]) {
                let mut sums = vec![1.0; rows * cols];
                add_product(tiles, &mut sums, &lefts[factors], &rights[factors], Entries::All);
                for (at, found) in sums.iter().enumerate() {
                    let first = &left[at / cols * depth..][..depth];
                    let second = &right[at % cols * depth..][..depth];
                    let bound = 1e-4 * (dot(first, first) * dot(second, second)).sqrt() + 1e-6;
                    assert!(
                        (found - 1.0 - dot(first, second)).abs() <= bound,
                        "{at} of {rows} rows"
                    );
                }
            }
        }
    }

    #[test]
    fn extreme_lines_neither_overflow_nor_hide_nan() {
        let rows = [[3e4, 0.0], [-1.0, -1.0], [0.0, 0.0], [f32::NAN, 1.0], [f32::INFINITY, 1.0]];
        let left = Left::of_rows(rows.as_flattened(), 2);
        for tiles in Tiles::all() {
            let mut sums = [0.0; 25];
            add_product(tiles, &mut sums, &left, &left.to_right(), Entries::LowerHalf);
            assert!((sums[0] / 9e8 - 1.0).abs() < 1e-4 && (sums[6] - 2.0).abs() < 1e-3);
            assert!(sums[12] == 0.0 && sums[18].is_nan() && !sums[24].is_finite());
        }
    }
}

//! Cuts a matrix of any size into chunks that split no block and no word of packed codes.

use std::ops::Range;

/// This many codes fill whole words at any width.
const CODE_MULTIPLE: u64 = 32;

/// Whole rows, or part of one row: either way, a contiguous range of a row-major matrix.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub row: u64,
    pub rows: u64,
    pub col: u64,
    pub cols: u64,
}

impl Span {
    /// A row of `cols` weights in blocks of `block_cols` may be cut at multiples of the result.
    pub fn column_multiple(cols: u64, block_cols: u64) -> u64 {
        if block_cols >= cols {
            return CODE_MULTIPLE;
        }
        block_cols * (CODE_MULTIPLE >> block_cols.trailing_zeros().min(CODE_MULTIPLE.ilog2()))
    }

    /// Yields spans of about `chunk` elements, or larger ones if the multiples leave no choice.
    pub fn covering(
        rows: Range<u64>,
        cols: u64,
        (row_multiple, column_multiple): (u64, u64),
        chunk: u64,
    ) -> impl Iterator<Item = Self> {
        let row_step = (chunk / (row_multiple * cols)).max(1) * row_multiple;
        let cut_rows = row_multiple == 1 && cols > chunk;
        let col_step =
            if cut_rows { (chunk / column_multiple).max(1) * column_multiple } else { cols };
        let end = rows.end;
        rows.step_by(row_step as usize).flat_map(move |row| {
            (0..cols).step_by(col_step as usize).map(move |col| Self {
                row,
                rows: row_step.min(end - row),
                col,
                cols: col_step.min(cols - col),
            })
        })
    }

    /// Yields spans over `elements` values that have no rows or blocks.
    pub fn flat(elements: u64, chunk: u64) -> impl Iterator<Item = Self> {
        Self::covering(0..elements.min(1), elements.max(1), (1, CODE_MULTIPLE), chunk)
    }

    /// The position of its first element in a matrix of `width` columns.
    pub fn start(self, width: u64) -> u64 {
        self.row * width + self.col
    }

    pub fn elements(self) -> usize {
        (self.rows * self.cols) as usize
    }

    pub fn tiling(self, block_rows: u64, block_cols: u64) -> Tiling {
        Tiling {
            rows: self.rows as usize,
            cols: self.cols as usize,
            block_rows: block_rows.min(self.rows) as usize,
            block_cols: block_cols.min(self.cols) as usize,
        }
    }
}

/// A row-major matrix cut into blocks, of which the last in each direction may be short.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub rows: usize,
    pub cols: usize,
    pub block_rows: usize,
    pub block_cols: usize,
}

impl Tiling {
    pub fn elements(self) -> usize {
        self.rows * self.cols
    }

    pub fn blocks_per_row(self) -> usize {
        self.cols.div_ceil(self.block_cols)
    }

    pub fn blocks(self) -> usize {
        self.rows.div_ceil(self.block_rows) * self.blocks_per_row()
    }
}

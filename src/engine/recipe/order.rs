//! Presents a tensor with blocks of any shape to the kernels as a matrix of rectangles.

use crate::engine::io::Axis;
use crate::engine::scheme::Layout;

/// The most weights that one row of blocks may hold, since a chunk cannot be smaller than that.
const MAX_BAND: u64 = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    pub rows: u64,
    pub cols: u64,
    pub block_rows: u64,
    pub block_cols: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// In the tensor's own order, each block is already a rectangle.
    Tiles(Tiles),
    /// The weights are read block by block, so that each block is a row.
    BlockMajor(Tiles),
}

impl Order {
    pub fn of(layout: &Layout) -> Option<Self> {
        let (cols, block_cols) = (layout.columns(), layout.block_columns());
        let block_len: u64 = layout.block.iter().product();
        let block_rows = block_len / block_cols;
        let leading = layout.block.iter().zip(&layout.shape).take(layout.shape.len() - 1);
        let lines_adjoin = leading
            .skip_while(|(extent, _)| **extent == 1)
            .skip(1)
            .all(|(extent, len)| extent == len);
        let band_fits = block_rows == 1 || block_cols == cols || block_rows * cols <= MAX_BAND;
        if lines_adjoin && band_fits {
            return Some(Self::Tiles(Tiles {
                rows: layout.elements() / cols,
                cols,
                block_rows,
                block_cols,
            }));
        }
        let tiles =
            Tiles { rows: layout.blocks(), cols: block_len, block_rows: 1, block_cols: block_len };
        layout.blocks_divide().then_some(Self::BlockMajor(tiles))
    }

    pub fn tiles(self) -> Tiles {
        let (Self::Tiles(tiles) | Self::BlockMajor(tiles)) = self;
        tiles
    }

    /// Whether the kernels can write codes just as they are stored.
    pub fn packs_directly(self, layout: &Layout) -> bool {
        let Self::Tiles(Tiles { cols, block_cols, .. }) = self else { return false };
        let whole_bytes =
            layout.packing.bits == 8 || block_cols.is_multiple_of(8) || block_cols == cols;
        layout.packing.axis == 0 && whole_bytes
    }

    /// Reorders the axes of the weights into the order that the kernels see.
    pub fn input_axes(self, layout: &Layout, axes: &[Axis]) -> Vec<Axis> {
        if let Self::Tiles(_) = self {
            return axes.to_vec();
        }
        let pairs = || axes.iter().zip(&layout.block);
        let across = pairs()
            .map(|(axis, extent)| Axis { len: axis.len / extent, stride: axis.stride * extent });
        across.chain(pairs().map(|(axis, &len)| Axis { len, ..*axis })).collect()
    }

    /// Returns the axes that put the kernels' codes, written one to a byte, into their stored order.
    pub fn stored_axes(self, layout: &Layout) -> Vec<Axis> {
        if let Self::Tiles(_) = self {
            return layout.swapped(Axis::row_major(&layout.shape));
        }
        let written = Axis::row_major(&[layout.grid(), layout.block.clone()].concat());
        let (across, within) = written.split_at(layout.shape.len());
        let pairs = across.iter().zip(within).map(|(&across, &within)| [across, within]);
        layout.swapped(pairs.collect()).concat()
    }
}

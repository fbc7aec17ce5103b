//! Other tools' zero points, as one byte each.

use std::io;
use std::sync::Arc;

use safetensors::Dtype;

use crate::engine::io::{Axis, Source, View};
use crate::engine::scheme::Layout;
use crate::engine::tensor::Tensor;

/// The view is `[lines, blocks per line]`. Returns `None` if the tensor does not suit the layout.
pub fn view(tensor: &Tensor, stored: View, layout: &Layout) -> Option<View> {
    let grid = layout.grid();
    if layout.packing.word_bytes == 4 {
        let shape = [layout.packing.line_bytes(grid[0]) / 4, grid[1]];
        let fits = tensor.dtype == Dtype::I32 && tensor.shape == shape && layout.block[0] == 1;
        let bits = layout.value.bits().into();
        let source = PackedDownRows { words: stored, bits, rows: grid[0], groups: grid[1] };
        return fits.then(|| View::contiguous(Arc::new(source), 0, 8, &grid));
    }
    // The low byte of a wider integer comes first, and is all that an 8-bit zero point needs.
    let is_integer = matches!(tensor.dtype, Dtype::I8 | Dtype::U8 | Dtype::I32 | Dtype::I64);
    let width = stored.element_bytes() as u64;
    let axes = layout.scale_axes_by_line().into_iter();
    let axes = axes.map(|axis| Axis { stride: axis.stride * width, ..axis }).collect();
    (is_integer && tensor.elements() == layout.blocks())
        .then(|| View { bits: 8, ..stored.with_axes(axes) })
}

/// compressed-tensors' packing: each column of `words` is one stream of bits, which holds a group's
/// zero point in every row.
struct PackedDownRows {
    words: View,
    bits: u64,
    rows: u64,
    groups: u64,
}

impl Source for PackedDownRows {
    fn size(&self) -> u64 {
        self.rows * self.groups
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let (row, group) = (offset / self.groups, offset % self.groups);
            let count = buffer.len().min((self.groups - group) as usize);
            let first_bit = row * self.bits;
            let words_at = |bit: u64| self.words.read_vec(bit / 32 * self.groups + group, count);
            let (low, high) = (words_at(first_bit)?, words_at(first_bit + self.bits - 1)?);
            let (now, later) = buffer.split_at_mut(count);
            let pairs = low.as_chunks().0.iter().zip(high.as_chunks().0);
            for (code, (&low, &high)) in now.iter_mut().zip(pairs) {
                let both =
                    u64::from(u32::from_le_bytes(high)) << 32 | u64::from(u32::from_le_bytes(low));
                *code = (both >> (first_bit % 32) & ((1 << self.bits) - 1)) as u8;
            }
            (offset, buffer) = (offset + count as u64, later);
        }
        Ok(())
    }
}

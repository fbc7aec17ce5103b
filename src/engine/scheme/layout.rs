//! How one tensor's codes and scales are arranged.

use serde::{Deserialize, Serialize};

use super::{GlobalScale, ScaleType, ValueType};
use crate::engine::io::Axis;

/// How codes fill bytes. Code `k` of a line takes bits `k * bits ..` of a little-endian stream,
/// and zero bits pad each line to whole words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Packing {
    /// The room that a code takes: its own width, or 8.
    pub bits: u32,
    pub word_bytes: u32,
    /// The axis that lines run along, counted from the innermost. For any but 0, codes and scales
    /// are stored as if that axis and the last had been swapped.
    pub axis: usize,
    /// Integers are stored plus half their range, instead of in two's complement.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offset_binary: bool,
}

impl Packing {
    pub const BYTES: Self = Self::dense(8, 1);

    pub const fn dense(bits: u32, word_bytes: u32) -> Self {
        Self { bits, word_bytes, axis: 0, offset_binary: false }
    }

    pub fn line_bytes(self, codes: u64) -> u64 {
        (codes * u64::from(self.bits)).div_ceil(8).next_multiple_of(self.word_bytes.into())
    }
}

/// A weight is `(code - zero point) * step`, where the step is its block's scale combined with the
/// global scale. Blocks tile `shape`; the last along the first and the last axis may be short.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub value: ValueType,
    /// The shape in which the weights are coded: the tensor's own, or its `[rows, columns]`.
    pub shape: Vec<u64>,
    pub block: Vec<u64>,
    pub scale: ScaleType,
    pub global: GlobalScale,
    pub zero_point: bool,
    /// Each block has a float of the scales' type, as in MLX, and a weight is `code * step + minimum`
    /// with codes from zero up. quantd's own files never have one.
    #[serde(skip)]
    pub minimum: bool,
    pub packing: Packing,
}

impl Layout {
    /// Says why these fields do not make a layout. Every other method relies on this one passing.
    pub fn check(&self) -> Result<(), String> {
        let (shape, block, rank) = (&self.shape, &self.block, self.shape.len());
        let Packing { bits, word_bytes, axis, .. } = self.packing;
        if rank == 0 || block.len() != rank || shape.contains(&0) || block.contains(&0) {
            return Err(format!("blocks of {block:?} do not suit the shape {shape:?}"));
        }
        if block.iter().zip(shape).any(|(extent, len)| extent > len) {
            return Err(format!("blocks of {block:?} are larger than the shape {shape:?}"));
        }
        if (1..rank - 1).any(|axis| !shape[axis].is_multiple_of(block[axis])) {
            return Err(format!("blocks of {block:?} do not divide the shape {shape:?}"));
        }
        if axis >= rank {
            return Err(format!("packed axis {axis} does not exist in the shape {shape:?}"));
        }
        if axis != 0 && self.value.straddles_bytes() {
            return Err(format!("{} codes are packed along the last axis only", self.value));
        }
        if ![self.value.bits(), 8].contains(&bits) || ![1, 4].contains(&word_bytes) {
            return Err(format!("{} codes cannot take {bits} bits each", self.value));
        }
        if self.zero_point && self.value.minifloat().is_some() {
            return Err(format!("{} codes take no zero point", self.value));
        }
        Ok(())
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn columns(&self) -> u64 {
        self.shape[self.shape.len() - 1]
    }

    pub fn block_columns(&self) -> u64 {
        self.block[self.block.len() - 1]
    }

    pub fn blocks_divide(&self) -> bool {
        self.shape.iter().zip(&self.block).all(|(len, &extent)| len.is_multiple_of(extent))
    }

    /// How many blocks lie along each axis.
    pub fn grid(&self) -> Vec<u64> {
        self.shape.iter().zip(&self.block).map(|(len, &extent)| len.div_ceil(extent)).collect()
    }

    pub fn blocks(&self) -> u64 {
        self.grid().iter().product()
    }

    /// Swaps the packed axis with the last. Doing so twice changes nothing.
    pub fn swapped<T>(&self, mut per_axis: Vec<T>) -> Vec<T> {
        let last = per_axis.len() - 1;
        per_axis.swap(last, last - self.packing.axis);
        per_axis
    }

    /// The shape of the stored codes, whose last axis counts bytes.
    pub fn stored_shape(&self) -> Vec<u64> {
        let mut shape = self.swapped(self.shape.clone());
        let last = shape.len() - 1;
        shape[last] = self.packing.line_bytes(shape[last]);
        shape
    }

    pub fn code_bytes(&self) -> u64 {
        self.stored_shape().iter().product()
    }

    pub fn scale_bytes(&self) -> u64 {
        self.blocks() * u64::from(self.scale.bits() / 8)
    }

    /// Finds each weight's code among the stored codes.
    pub fn code_axes(&self) -> Vec<Axis> {
        let mut padded = self.stored_shape();
        let last = padded.len() - 1;
        padded[last] *= u64::from(8 / self.packing.bits);
        let strides = self.swapped(Axis::row_major(&padded));
        strides.iter().zip(&self.shape).map(|(axis, &len)| Axis { len, ..*axis }).collect()
    }

    /// Finds each block's scale among the stored scales, repeated for every line of the block: the
    /// view reads as `[lines, blocks per line]`.
    pub fn scale_axes_by_line(&self) -> Vec<Axis> {
        let grid = self.swapped(Axis::row_major(&self.swapped(self.grid())));
        let repeats = self.block.iter().map(|&len| Axis { len, stride: 0 });
        let mut axes: Vec<_> = grid.into_iter().zip(repeats).flat_map(<[Axis; 2]>::from).collect();
        axes.pop();
        axes
    }
}

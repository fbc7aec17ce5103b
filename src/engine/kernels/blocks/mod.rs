//! The second family of kernels: GGUF's block types.
//!
//! One vector lane or one GPU thread owns a whole group, and sums over it in order. So here, unlike
//! in the first family, float sums may decide bytes. Both backends produce levels and [`Group`]s,
//! and share the code that packs those into blocks.

mod packing;
mod vectors;

use std::ops::RangeInclusive;

pub use packing::{pack, unpack};

use super::{ErrorSums, ScaleSums};
use crate::engine::scheme::{BlockType, FloatType, Group, Levels};

const CANDIDATES: usize = 16;
/// A weight's error counts `importance * (1 + EMPHASIS * weight^2 / its group's mean square)`.
///
/// llama.cpp favours large weights too. With much more than this, Q4_K's plain squared error would
/// pass llama.cpp's, and on SmolLM2 the KL divergence would not fall.
pub const EMPHASIS: f32 = 0.25;

/// The bits of a cost that give way to an entry's number, so that one minimum finds both.
pub const ENTRY_MASK: u32 = 1023;
/// The smallest `d` of MXFP4, 2⁻¹²⁸.
pub const LEAST_POWER: f32 = f32::MIN_POSITIVE / 4.0;

/// Quantizes `count` weights, a whole number of blocks.
#[derive(Clone, Copy)]
pub struct EncodeBlocks<'a> {
    pub kind: BlockType,
    pub search: bool,
    pub input: FloatType,
    pub count: usize,
    /// How much each weight's error counts. It repeats along the input, and is empty if all count
    /// alike. Its length is a whole number of blocks.
    pub importance: &'a [f32],
}

pub struct EncodedBlocks {
    pub bytes: Vec<u8>,
    pub errors: ErrorSums,
    pub scales: ScaleSums,
}

pub struct DecodeBlocks<'a> {
    pub kind: BlockType,
    pub bytes: &'a [u8],
    pub output: FloatType,
}

impl EncodeBlocks<'_> {
    /// Whether it rounds exactly as llama.cpp does without an importance matrix.
    pub fn is_plain(&self) -> bool {
        let shape = self.kind.shape();
        let is_even = !matches!(shape.levels, Levels::Uneven | Levels::E2m1);
        !self.search && shape.scale_range.is_none() && is_even
    }

    /// Returns the codes to try for a group's scale in a codebook type, counted from the first
    /// guess.
    pub fn scale_changes(&self) -> RangeInclusive<i8> {
        if self.search { -4..=3 } else { -1..=-1 }
    }

    /// A reach is the level that a group's peak or, with an offset, its range is scaled to. The
    /// first one to try is the usual one. For MXFP4 it is the level of the power of two at or below
    /// the peak.
    pub fn reaches(&self) -> Vec<f32> {
        let shape = self.kind.shape();
        if shape.levels == Levels::E2m1 {
            return if self.search { vec![8.0, 4.0, 16.0] } else { vec![8.0] };
        }
        let (low, high) = (f32::from(shape.range.0), f32::from(shape.range.1));
        let (usual, first, last) = match shape.levels {
            Levels::Shifted => (high, high - 0.4 - 0.04 * high, high + 0.9),
            Levels::Uneven => (low, -138.0, -108.0),
            _ => (low, low - 0.7, (0.87 * low + 0.3).min(low + 9.0)),
        };
        let others = (1..CANDIDATES)
            .map(|index| first + (last - first) * (index - 1) as f32 / (CANDIDATES - 2) as f32);
        std::iter::once(usual).chain(others.filter(|_| self.search)).collect()
    }

    pub fn finish(&self, levels: &[i8], groups: &[Group], errors: ErrorSums) -> EncodedBlocks {
        let steps: Vec<_> = groups.iter().map(|group| group.d * group.scale).collect();
        let scales = ScaleSums::of(&steps, |step| step);
        EncodedBlocks { bytes: pack(self.kind, levels, groups), errors, scales }
    }
}

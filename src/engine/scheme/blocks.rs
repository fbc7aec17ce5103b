//! GGUF's block types, as numbers.
//!
//! A block is cut into groups of 16 or 32 weights. Whatever the type, a weight is
//! `d * scale * level - dmin * min`, where `d` and `dmin` are F16 and belong to the block, `scale`
//! and `min` are small numbers and belong to the group, and `level` is the weight's own. MXFP4's `d`
//! is a power of two instead, and NVFP4 has a `d` in UE4M3 for each group.

use bytemuck::{Pod, Zeroable};

use crate::engine::base::names::named_enum;

named_enum! {
    /// One of GGUF's quantized types.
    pub enum BlockType {
        Q8_0 = "q8_0",
        Q4_0 = "q4_0",
        Q4_1 = "q4_1",
        Q5_0 = "q5_0",
        Q5_1 = "q5_1",
        Q2K = "q2_k",
        Q3K = "q3_k",
        Q4K = "q4_k",
        Q5K = "q5_k",
        Q6K = "q6_k",
        Iq4Nl = "iq4_nl",
        Iq4Xs = "iq4_xs",
        Tq1_0 = "tq1_0",
        Tq2_0 = "tq2_0",
        Iq2Xxs = "iq2_xxs",
        Iq2Xs = "iq2_xs",
        Iq2S = "iq2_s",
        Iq3Xxs = "iq3_xxs",
        Iq3S = "iq3_s",
        Mxfp4 = "mxfp4",
        /// Only a release's codes take this type. quantd rounds nothing to it.
        Nvfp4 = "nvfp4",
    }
}

/// The sixteen levels of the IQ4 types.
pub const UNEVEN_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The magnitudes of an E2M1 float, doubled to make them integers.
pub const E2M1_MAGNITUDES: [i8; 8] = [0, 1, 2, 3, 4, 6, 8, 12];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The levels are evenly spaced about zero.
    Signed,
    /// The levels are evenly spaced from zero up, and there is an offset.
    Shifted,
    Uneven,
    /// -1, 0 and 1, with one step for all groups of a block.
    Ternary,
    /// Neighbours take their magnitudes together, from [`BlockType::codebook`].
    Codebook,
    /// [`E2M1_MAGNITUDES`] with either sign.
    E2m1,
}

#[derive(Clone, Copy, Debug)]
pub struct BlockShape {
    pub weights: usize,
    pub bytes: usize,
    pub group: usize,
    pub levels: Levels,
    /// The lowest and the highest level.
    pub range: (i8, i8),
    /// The range of `scale` and `min`, if groups have their own. If not, both are 1. With a
    /// codebook it is that of the scale's code.
    pub scale_range: Option<(i8, i8)>,
}

/// One group's share of the formula above. Mirrors `Group` in `blocks.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Group {
    pub d: f32,
    pub dmin: f32,
    pub scale: f32,
    pub min: f32,
}

impl BlockType {
    pub const fn shape(self) -> BlockShape {
        use Levels::*;
        let (weights, bytes, group, levels, range, scale_range) = match self {
            Self::Q8_0 => (32, 34, 32, Signed, (-127, 127), None),
            Self::Q4_0 => (32, 18, 32, Signed, (-8, 7), None),
            Self::Q4_1 => (32, 20, 32, Shifted, (0, 15), None),
            Self::Q5_0 => (32, 22, 32, Signed, (-16, 15), None),
            Self::Q5_1 => (32, 24, 32, Shifted, (0, 31), None),
            Self::Q2K => (256, 84, 16, Shifted, (0, 3), Some((0, 15))),
            Self::Q3K => (256, 110, 16, Signed, (-4, 3), Some((-32, 31))),
            Self::Q4K => (256, 144, 32, Shifted, (0, 15), Some((0, 63))),
            Self::Q5K => (256, 176, 32, Shifted, (0, 31), Some((0, 63))),
            Self::Q6K => (256, 210, 16, Signed, (-32, 31), Some((-128, 127))),
            Self::Iq4Nl => (32, 18, 32, Uneven, (-127, 113), None),
            Self::Iq4Xs => (256, 136, 32, Uneven, (-127, 113), Some((-32, 31))),
            Self::Tq1_0 => (256, 54, 32, Ternary, (-1, 1), None),
            Self::Tq2_0 => (256, 66, 32, Ternary, (-1, 1), None),
            Self::Iq2Xxs => (256, 66, 32, Codebook, (-43, 43), Some((0, 15))),
            Self::Iq2Xs => (256, 74, 16, Codebook, (-43, 43), Some((0, 15))),
            Self::Iq2S => (256, 82, 16, Codebook, (-43, 43), Some((0, 15))),
            Self::Iq3Xxs => (256, 98, 32, Codebook, (-62, 62), Some((0, 15))),
            Self::Iq3S => (256, 110, 32, Codebook, (-15, 15), Some((0, 15))),
            Self::Mxfp4 => (32, 17, 32, E2m1, (-12, 12), None),
            Self::Nvfp4 => (64, 36, 16, E2m1, (-12, 12), None),
        };
        BlockShape { weights, bytes, group, levels, range, scale_range }
    }

    pub fn weights(self) -> u64 {
        self.shape().weights as u64
    }

    /// Every level, in ascending order.
    pub fn levels(self) -> Vec<i8> {
        let shape = self.shape();
        let exists = |level: &i8| match (shape.levels, self.codebook()) {
            (_, Some(book)) => book.magnitudes.contains(&level.abs()),
            (Levels::E2m1, _) => E2M1_MAGNITUDES.contains(&level.abs()),
            (Levels::Uneven, _) => UNEVEN_LEVELS.contains(level),
            _ => true,
        };
        (shape.range.0..=shape.range.1).filter(exists).collect()
    }

    /// `weights` is a whole number of blocks.
    pub fn bytes_for(self, weights: u64) -> u64 {
        weights / self.weights() * self.shape().bytes as u64
    }
}

impl BlockShape {
    pub const fn groups(&self) -> usize {
        self.weights / self.group
    }
}

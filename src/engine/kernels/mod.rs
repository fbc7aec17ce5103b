//! Kernels, written once for the CPU and once for CUDA, with the same bytes out. GGUF's types are
//! in [`blocks`], and one family serves every other scheme.
//!
//! In that family, every sum that decides an output byte is a sum of integers, so its order cannot
//! matter. That leaves each backend free to split a block among lanes, threads or passes as it
//! likes. The float operations around those sums are single IEEE operations, spelled the same on
//! both sides.

pub mod blocks;
pub mod cpu;
pub mod cuda;
mod quantizer;
mod sums;

pub use quantizer::{BlockScale, Quantizer};
pub use sums::{ErrorSums, Measured, NonFinite, ScaleSums};

use super::base::error::Result;
use super::io::Tiling;
use super::scheme::{FloatType, Layout, Packing, ValueType};
use blocks::{DecodeBlocks, EncodeBlocks, EncodedBlocks};

/// One thread's share of a device, with buffers that it reuses from chunk to chunk.
pub trait Lane: Send {
    /// The buffer to fill with the input of the next call.
    fn input(&mut self, bytes: usize) -> Result<&mut [u8]>;

    fn encode(&mut self, call: &Encode) -> Result<Encoded>;

    /// Only a GPU's lane can keep its input for a later call.
    fn as_cuda(&mut self) -> Option<&mut cuda::CudaLane> {
        None
    }

    fn decode(&mut self, call: &Decode) -> Result<Decoded>;

    fn encode_blocks(&mut self, call: &EncodeBlocks) -> Result<EncodedBlocks>;

    /// The input is in the call, and not in the lane's buffer.
    fn decode_blocks(&mut self, call: &DecodeBlocks) -> Result<Decoded>;
}

/// What a kernel needs to know of codes. It always packs along its rows.
#[derive(Clone, Copy, Debug)]
pub struct CodeFormat {
    pub value: ValueType,
    pub zero_point: bool,
    pub minimum: bool,
    pub packing: Packing,
}

impl CodeFormat {
    pub fn of(layout: &Layout) -> Self {
        let &Layout { value, zero_point, minimum, packing, .. } = layout;
        Self { value, zero_point, minimum, packing }
    }

    /// Returns the format of these codes at one to a byte, as a view reads and reorders them.
    pub fn unpacked(self) -> Self {
        let offset_binary = self.packing.offset_binary;
        Self { packing: Packing { offset_binary, ..Packing::BYTES }, ..self }
    }

    pub fn line_bytes(self, cols: usize) -> usize {
        self.packing.line_bytes(cols as u64) as usize
    }

    /// What is added to an integer code to store it.
    pub fn bias(self) -> i32 {
        if self.packing.offset_binary { 1 << (self.value.bits() - 1) } else { 0 }
    }

    /// The integer that a stored code stands for.
    pub fn integer(self, stored: u8) -> i8 {
        let unused = 8 - self.value.bits();
        (((stored ^ self.bias() as u8) << unused) as i8) >> unused
    }
}

/// Quantizes a matrix of floats. Codes under 8 bits need blocks that start at multiples of 8.
pub struct Encode<'a> {
    pub quantizer: &'a Quantizer,
    pub input: FloatType,
    pub tiling: Tiling,
    /// The scale for the whole matrix, when it is part of one block too large for a chunk.
    pub preset: Option<BlockScale>,
    /// How much each column's error counts in the search, or nothing if all count alike. With it,
    /// errors are summed as floats, and devices may differ in the scales that they choose.
    pub importance: &'a [f32],
}

pub struct Encoded {
    pub codes: Vec<u8>,
    /// Each block's scale as stored, before the global scale.
    pub scales: Vec<f32>,
    /// This is empty for a scheme without zero points.
    pub zero_points: Vec<i8>,
    /// This is empty for a scheme without minimums.
    pub minimums: Vec<f32>,
    pub errors: ErrorSums,
    pub floored_blocks: u64,
    pub saturated_blocks: u64,
}

/// Turns codes or floats into floats of another type. Its blocks are one row high.
pub struct Decode<'a> {
    pub input: DecodeInput<'a>,
    pub tiling: Tiling,
    pub output: FloatType,
}

#[derive(Clone, Copy)]
pub enum DecodeInput<'a> {
    Floats(FloatType),
    Codes { format: CodeFormat, steps: &'a [f32], zero_points: &'a [i8], minimums: &'a [f32] },
}

impl Decode<'_> {
    pub fn input_line_bytes(&self) -> usize {
        match self.input {
            DecodeInput::Floats(float) => self.tiling.cols * float.bytes(),
            DecodeInput::Codes { format, .. } => format.line_bytes(self.tiling.cols),
        }
    }
}

pub struct Decoded {
    pub values: Vec<u8>,
    /// What narrowing to the output type cost.
    pub errors: ErrorSums,
}

//! The CPU kernels: portable 16-lane vectors, dispatched at run time to the best instruction set.
//!
//! A function is compiled for that instruction set only if it is inlined into the `dispatch!` that
//! selects it, hence `#[inline(always)]` on every function and closure that handles vectors.

mod block;
mod blocks;
mod candidates;
mod convert;
mod decode;
mod encode;
mod low_rank;
mod measure;
mod rotation;
mod rounding;
mod scales;
mod search;
mod ternary;

use fearless_simd::{Level, dispatch};

pub use block::{Block, LANES};
pub use convert::{narrow, pack_lines, unpack, widen};
pub use rotation::Mixing;

use super::blocks::{DecodeBlocks, EncodeBlocks, EncodedBlocks};
use super::{BlockScale, Decode, Decoded, Encode, Encoded, ErrorSums, Lane, Quantizer};
use crate::engine::base::error::Result;
use crate::engine::scheme::{Codebook, VECTOR};

/// Kernels work through a chunk in strips of about this many weights, which stay in the L1 cache.
const STRIP: usize = 2048;

pub struct CpuKernels {
    level: Level,
    scratch: Buffers,
}

#[derive(Default)]
struct Buffers {
    original: Vec<f32>,
    output: Vec<f32>,
    codes: Vec<u8>,
}

impl Default for CpuKernels {
    fn default() -> Self {
        Self::at_level(Level::new())
    }
}

impl CpuKernels {
    pub fn at_level(level: Level) -> Self {
        Self { level, scratch: Buffers::default() }
    }

    pub fn encode(&mut self, call: &Encode, input: &[u8]) -> Encoded {
        dispatch!(self.level, simd => encode::encode(simd, call, input, &mut self.scratch))
    }

    pub fn decode(&mut self, call: &Decode, input: &[u8]) -> Decoded {
        dispatch!(self.level, simd => decode::decode(simd, call, input, &mut self.scratch))
    }

    pub fn encode_blocks(&mut self, call: &EncodeBlocks, input: &[u8]) -> EncodedBlocks {
        dispatch!(self.level, simd => blocks::encode(simd, call, input, &mut self.scratch))
    }

    pub fn decode_blocks(&mut self, call: &DecodeBlocks) -> Decoded {
        dispatch!(self.level, simd => blocks::decode(simd, call, &mut self.scratch))
    }

    /// The levels nearest to each vector at its step, where each place's squared error has a weight.
    pub fn round_vectors(
        &self,
        book: &Codebook,
        vectors: &[[f32; VECTOR]],
        steps: &[f32],
        weights: [f32; VECTOR],
    ) -> Vec<[i8; VECTOR]> {
        dispatch!(self.level, simd => blocks::Searcher::new(simd, book).round(vectors, steps, weights))
    }

    /// Chooses the scale of a block that need not fit in memory.
    pub fn choose_scale(&self, quantizer: &Quantizer, block: &mut impl Block) -> BlockScale {
        dispatch!(self.level, simd => scales::choose(simd, quantizer, block))
    }

    /// Adds `scale * left * right` to rows of `cols` values, to the same bits on every CPU.
    pub fn add_low_rank(&self, values: &mut [f32], cols: usize, scale: f32, factors: [&[f32]; 2]) {
        dispatch!(self.level, _simd => low_rank::add(values, cols, scale, factors))
    }

    /// Multiplies arrays of the shape `[width, inner]` by a factor for each line, and mixes the lines,
    /// to the same bits on every CPU.
    pub fn rotate(&mut self, transform: (&Mixing, &[f32]), values: &mut [f32], inner: usize) {
        let scratch = &mut self.scratch.output;
        dispatch!(self.level, simd => rotation::rotate(simd, transform, values, inner, scratch))
    }

    pub fn measure(&self, original: &[f32], output: &[f32]) -> ErrorSums {
        dispatch!(self.level, simd => measure::measure(simd, original, output))
    }
}

#[derive(Default)]
pub struct CpuLane {
    kernels: CpuKernels,
    /// Whole words, so that F32 input is aligned and needs no copy.
    input: Vec<u32>,
}

impl CpuLane {
    #[cfg(test)]
    pub fn at_level(level: Level) -> Self {
        Self { kernels: CpuKernels::at_level(level), input: Vec::new() }
    }
}

impl Lane for CpuLane {
    fn input(&mut self, bytes: usize) -> Result<&mut [u8]> {
        let words = grown(&mut self.input, bytes.div_ceil(4));
        Ok(&mut bytemuck::cast_slice_mut(words)[..bytes])
    }

    fn encode(&mut self, call: &Encode) -> Result<Encoded> {
        Ok(self.kernels.encode(call, bytemuck::cast_slice(&self.input)))
    }

    fn decode(&mut self, call: &Decode) -> Result<Decoded> {
        Ok(self.kernels.decode(call, bytemuck::cast_slice(&self.input)))
    }

    fn encode_blocks(&mut self, call: &EncodeBlocks) -> Result<EncodedBlocks> {
        Ok(self.kernels.encode_blocks(call, bytemuck::cast_slice(&self.input)))
    }

    fn decode_blocks(&mut self, call: &DecodeBlocks) -> Result<Decoded> {
        Ok(self.kernels.decode_blocks(call))
    }
}

/// The first `len` items of a buffer that only ever grows. Their values are left over.
#[inline(always)]
fn grown<T: Copy + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        buffer.resize(len, T::default());
    }
    &mut buffer[..len]
}

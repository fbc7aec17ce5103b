//! Burn's container, as of Burn 0.23.
//!
//! A u32 magic number, a u16 version and a u32 length; CBOR of that length; then the tensors, each
//! at a multiple of 256 bytes. A quantized tensor is its codes, its scales and its global scale,
//! with nothing between them.

mod read;
mod types;
mod write;

pub use read::read;
pub use types::{Identity, MAX_BLOCK_EXTENT, MAX_BLOCK_RANK, Scalar};
pub use write::{assemble, can_hold_block};

pub const MAGIC: &[u8] = b"NRUB";
const VERSION: u16 = 1;
const PREFIX_BYTES: u64 = 10;
const ALIGNMENT: u64 = 256;

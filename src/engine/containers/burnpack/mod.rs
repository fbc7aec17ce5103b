//! Burn's container, as of Burn 0.23.
//!
//! A u32 magic number, a u16 version and a u32 length; CBOR of that length; then the tensors, each
//! at a multiple of 256 bytes. A quantized tensor is its codes, its scales and its global scale,
//! with nothing between them.

mod read;
pub mod types;

pub use read::{MAX_CBOR_BYTES, read};
pub use types::{MAX_BLOCK_EXTENT, MAX_BLOCK_RANK, Scalar};

pub const MAGIC: &[u8] = b"NRUB";
pub const VERSION: u16 = 1;
pub const PREFIX_BYTES: u64 = 10;
pub const ALIGNMENT: u64 = 256;

//! llama.cpp's container.

mod metadata;
pub mod nvfp4;
mod read;

use safetensors::Dtype;

pub use metadata::{Encode, Metadata};
pub use read::read;

use crate::engine::scheme::BlockType;

pub const MAGIC: &[u8] = b"GGUF";
pub const VERSION: u32 = 3;
pub const MAX_RANK: usize = 4;
pub const MAX_NAME_BYTES: usize = 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    Plain(Dtype),
    Blocks(BlockType),
}

pub const TYPE_IDS: [(u32, Stored); 29] = {
    use BlockType::*;
    use Stored::*;
    [
        (0, Plain(Dtype::F32)),
        (1, Plain(Dtype::F16)),
        (2, Blocks(Q4_0)),
        (3, Blocks(Q4_1)),
        (6, Blocks(Q5_0)),
        (7, Blocks(Q5_1)),
        (8, Blocks(Q8_0)),
        (10, Blocks(Q2K)),
        (11, Blocks(Q3K)),
        (12, Blocks(Q4K)),
        (13, Blocks(Q5K)),
        (14, Blocks(Q6K)),
        (16, Blocks(Iq2Xxs)),
        (17, Blocks(Iq2Xs)),
        (18, Blocks(Iq3Xxs)),
        (20, Blocks(Iq4Nl)),
        (21, Blocks(Iq3S)),
        (22, Blocks(Iq2S)),
        (23, Blocks(Iq4Xs)),
        (24, Plain(Dtype::I8)),
        (25, Plain(Dtype::I16)),
        (26, Plain(Dtype::I32)),
        (27, Plain(Dtype::I64)),
        (28, Plain(Dtype::F64)),
        (30, Plain(Dtype::BF16)),
        (34, Blocks(Tq1_0)),
        (35, Blocks(Tq2_0)),
        (39, Blocks(Mxfp4)),
        (40, Blocks(Nvfp4)),
    ]
};

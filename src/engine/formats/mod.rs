//! Containers and layouts. A format only says where codes and scales go; it computes nothing.

pub mod burnpack;
pub mod compressed;
pub mod gguf;
pub mod packed;
pub mod safetensors;
pub mod torch;

use super::error::{Error, Fault};

fn truncated(actual: u64, expected: u64) -> Error {
    Fault::TruncatedFile.because(format!(
        "the file is truncated: it has {actual} bytes but needs {expected}, so {} are missing; \
         download or copy it again",
        expected - actual
    ))
}

fn header_too_large(bytes: u64, limit: u64) -> Error {
    Fault::HeaderTooLarge.because(format!(
        "the header is too large: its length is given as {bytes} bytes, and the limit is \
         {limit}; the file is damaged or of another format"
    ))
}

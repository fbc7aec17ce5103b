//! The bytes of weight files: where tensors, codes and scales lie. Nothing is computed here.

pub mod burnpack;
pub mod gguf;
pub mod mlx;
pub mod numpy;
pub mod onnx;
pub mod packed;
pub mod safetensors;
pub mod torch;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::base::Warning;
use super::base::error::{Error, Fault};
use super::tensor::Tensor;

#[derive(Default)]
pub struct Weights {
    pub tensors: Vec<Tensor>,
    pub metadata: BTreeMap<String, String>,
    pub burn_scalars: BTreeMap<String, burnpack::Scalar>,
    pub gguf: Option<gguf::Metadata>,
    pub onnx: Option<Arc<onnx::Model>>,
    /// Names the file's quantization, if quantd cannot decode it.
    pub undecodable: Option<String>,
    pub is_pickle: bool,
    /// The state dicts to choose from, if the file holds several and none was chosen.
    pub state_keys: Vec<String>,
    pub warnings: Vec<Warning>,
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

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

//! ONNX files, which are Protocol Buffers.
//!
//! They are read and written at the wire level. A field that quantd does not know is thus kept as it
//! is, and a tensor's bytes stay in their file until they are needed.

mod builder;
pub mod fields;
pub mod manifest;
mod model;
mod order;
mod read;
mod tensors;
mod wire;
mod write;

pub use builder::{Builder, Names};
pub use model::{Constant, Dimension, Graph, Message, Model, Node, Value, ValueInfo};
pub use read::{Resolver, external_paths, is_onnx, read as read_model};
pub use tensors::read;
pub use write::{EXTERNAL_BYTES, MAX_FILE_BYTES, assemble};

/// ONNX Runtime's own operators are in this domain.
pub const MICROSOFT: &str = "com.microsoft";

//! One folder for each output format.

pub mod burnpack;
pub mod compressed;
pub mod gguf;

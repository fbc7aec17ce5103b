//! GGUF, which llama.cpp and Ollama run.

mod convert;
mod mixes;
mod modelfile;
mod names;
mod sentencepiece;
mod special_tokens;
mod vocabulary;
mod write;

pub use convert::{Converted, convert, tensors_of};
pub use mixes::{Mixer, file_type, file_type_with, is_quantizable, layer_of};
pub use modelfile::modelfile;
pub use write::assemble;

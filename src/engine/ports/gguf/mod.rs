//! How a family's models are written to GGUF, and read back from it.

mod header;
mod settings;
mod spec;
mod towers;

use serde_json::Value;

pub use self::header::GgufHeader;
pub use self::settings::{merged, rope_by_layer_type};
pub use self::spec::GgufSpec;
pub use self::towers::{Modules, Projector, Towers, Vision};
use crate::engine::base::error::Result;
use crate::engine::spec::Config;

/// The tensor by which llama.cpp divides RoPE's frequencies.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

type Describe = fn(&Config, &mut GgufSpec) -> Result<()>;

pub struct GgufPort {
    /// llama.cpp's names for the family. A file gets the first, unless `describe` chooses another.
    pub architectures: &'static [&'static str],
    /// Writes the settings that llama.cpp reads, and refuses those that it would ignore.
    pub describe: Describe,
    /// Gives the entries of `config.json` that [`GgufHeader::common_settings`] lacks or gets wrong. It is
    /// `None` if the family's files are read as a relative's, or cannot be read.
    pub read: Option<fn(&GgufHeader) -> Result<Value>>,
    /// Tells the family's files from others of the same architecture. The first family in the list
    /// that claims a file reads it.
    pub claims: fn(&GgufHeader) -> bool,
    /// Whether a layer has a bias wherever the file stores one, although no setting says so.
    pub has_optional_biases: bool,
    /// Whether llama.cpp's `/rerank` serves the family's rerankers.
    pub reranks: bool,
}

impl GgufPort {
    pub const fn new(architectures: &'static [&'static str], describe: Describe) -> Self {
        Self {
            architectures,
            describe,
            read: Some(|_| Ok(Value::Null)),
            claims: |_| true,
            has_optional_biases: false,
            reranks: false,
        }
    }
}

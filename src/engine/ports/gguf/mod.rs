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
use crate::engine::spec::{self as graph, Builder, Config};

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
    /// If there are any, Ollama writes the family's prompts with one of these, whatever its template is.
    pub ollama_renderers: &'static [OllamaRenderer],
    /// This is present if llama.cpp drafts with the family's layer for multi-token prediction.
    pub draft: Option<DraftPort>,
}

pub struct DraftPort {
    /// Builds the draft as a model of its own, and returns its logits.
    pub build: fn(&Config, &mut Builder) -> Result<graph::Value>,
    /// Writes again the settings that have an entry for each layer, with one more for the draft.
    pub describe: Describe,
    /// llama.cpp has the columns of these two matrices side by side. `build` finds that under the first name.
    pub joined: Option<[&'static str; 2]>,
}

impl DraftPort {
    pub const fn new(build: fn(&Config, &mut Builder) -> Result<graph::Value>) -> Self {
        Self { build, describe: |_, _| Ok(()), joined: None }
    }
}

/// A chat format that is built into Ollama. It fits a template that gives its prompts, apart from a BOS
/// token, where each message is the capital initial of its role.
pub struct OllamaRenderer {
    pub name: &'static str,
    pub parser: &'static str,
    /// This is the prompt for the chat `U`, without thinking.
    pub question: &'static str,
    /// The prompt for the chat `S`, `U`, `A`, `U`, with thinking, is one of these.
    pub thinking_chats: &'static [&'static str],
    /// This stands in the prompt for the chat `U`, `A`, whose answer comes after the thought `T`.
    pub thought: &'static str,
    /// This is the first version whose prompts are right, unless the tested one's are.
    pub requires: Option<&'static str>,
}

impl GgufPort {
    /// This is the port of a family that llama.cpp's converter lacks. Converting it is refused.
    pub const NONE: Self = Self { read: None, ..Self::new(&[], |_, _| Ok(())) };

    pub const fn new(architectures: &'static [&'static str], describe: Describe) -> Self {
        Self {
            architectures,
            describe,
            read: Some(|_| Ok(Value::Null)),
            claims: |_| true,
            has_optional_biases: false,
            reranks: false,
            ollama_renderers: &[],
            draft: None,
        }
    }
}

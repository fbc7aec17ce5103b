//! Runs a `tokenizer.json`. It is a user's program, and the library can overflow its stack on one, or
//! take hours over a word. So it runs contained, once for all the texts of a purpose.

use serde::{Deserialize, Serialize};

use crate::engine::base::contained::{self, Answer, ChildLimits};
use crate::engine::base::error::Result;

pub const TASK: &str = "tokenize";
/// The limits grow with the bytes of the definition and the texts.
const MIN_LIMITS: ChildLimits = ChildLimits { memory_bytes: 128 << 20, cpu_seconds: 5 };
const MEMORY_PER_BYTE: u64 = 48;
const BYTES_PER_SECOND: u64 = 512 << 10;

#[derive(Serialize, Deserialize)]
pub struct Tokenized {
    /// The tokens of each text, with no special ones around them.
    pub texts: Vec<Vec<u32>>,
    /// What the tokenizer would put before every text.
    pub prefix: Option<u32>,
    pub vocabulary: usize,
}

pub fn encode(definition: &str, texts: &[&str]) -> Result<Answer<Tokenized>> {
    let bytes = texts.iter().chain([&definition]).map(|text| text.len() as u64).sum::<u64>();
    let limits = ChildLimits {
        memory_bytes: MIN_LIMITS.memory_bytes + bytes * MEMORY_PER_BYTE,
        cpu_seconds: MIN_LIMITS.cpu_seconds + bytes / BYTES_PER_SECOND,
    };
    contained::run(TASK, &(definition, texts), limits)
}

pub fn serve() -> std::io::Result<()> {
    contained::answer(|(definition, texts): (String, Vec<String>)| {
        let encoded = std::panic::catch_unwind(|| encode_here(&definition, &texts));
        encoded
            .map_err(|_| "the tokenizer library crashed on it")?
            .map_err(|error| error.to_string())
    })
}

fn encode_here(definition: &str, texts: &[String]) -> tokenizers::Result<Tokenized> {
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(definition)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    let marked = tokenizer.encode_fast("a", true)?;
    let first = marked.get_ids().iter().zip(marked.get_special_tokens_mask()).next();
    let encode = |text: &String| Ok(tokenizer.encode_fast(&text[..], false)?.get_ids().to_vec());
    Ok(Tokenized {
        texts: texts.iter().map(encode).collect::<tokenizers::Result<_>>()?,
        prefix: first.filter(|(_, is_special)| **is_special == 1).map(|(&id, _)| id),
        vocabulary: tokenizer.get_vocab_size(true),
    })
}

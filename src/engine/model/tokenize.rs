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
    /// The tokens of each text, with no special ones around them unless they are framed.
    pub texts: Vec<Vec<u32>>,
    /// Only framed texts have their tokens' types here.
    pub types: Vec<Vec<u32>>,
    /// What the tokenizer would put before every text.
    pub prefix: Option<u32>,
    pub vocabulary: usize,
}

/// Asks for texts as a model reads them, between the tokenizer's special tokens.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Framing {
    /// Longer inputs are cut to so many tokens.
    pub length: Option<usize>,
    /// Whether each two texts make one input.
    pub are_pairs: bool,
}

pub fn encode(definition: &str, texts: &[&str]) -> Result<Answer<Tokenized>> {
    encode_with(definition, texts, None)
}

pub fn encode_with(
    definition: &str,
    texts: &[&str],
    framing: Option<Framing>,
) -> Result<Answer<Tokenized>> {
    let bytes = texts.iter().chain([&definition]).map(|text| text.len() as u64).sum::<u64>();
    let limits = ChildLimits {
        memory_bytes: MIN_LIMITS.memory_bytes + bytes * MEMORY_PER_BYTE,
        cpu_seconds: MIN_LIMITS.cpu_seconds + bytes / BYTES_PER_SECOND,
    };
    contained::run(TASK, &(definition, texts, framing), limits)
}

pub fn serve() -> std::io::Result<()> {
    contained::answer(|(definition, texts, framing): (String, Vec<String>, Option<Framing>)| {
        let encoded = std::panic::catch_unwind(|| encode_here(&definition, &texts, framing));
        encoded
            .map_err(|_| "the tokenizer library crashed on it")?
            .map_err(|error| error.to_string())
    })
}

fn encode_here(
    definition: &str,
    texts: &[String],
    framing: Option<Framing>,
) -> tokenizers::Result<Tokenized> {
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(definition)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    let marked = tokenizer.encode_fast("a", true)?;
    let first = marked.get_ids().iter().zip(marked.get_special_tokens_mask()).next();
    let cut = |max_length| tokenizers::TruncationParams { max_length, ..Default::default() };
    tokenizer.with_truncation(framing.and_then(|it| it.length).map(cut))?;
    let (mut tokens, mut types) = (Vec::new(), Vec::new());
    for input in texts.chunks(if framing.is_some_and(|it| it.are_pairs) { 2 } else { 1 }) {
        let encoded = match input {
            [first, second] => tokenizer.encode_fast((&first[..], &second[..]), true)?,
            _ => tokenizer.encode_fast(&input[0][..], framing.is_some())?,
        };
        tokens.push(encoded.get_ids().to_vec());
        types.extend(framing.map(|_| encoded.get_type_ids().to_vec()));
    }
    Ok(Tokenized {
        texts: tokens,
        types,
        prefix: first.filter(|(_, is_special)| **is_special == 1).map(|(&id, _)| id),
        vocabulary: tokenizer.get_vocab_size(true),
    })
}

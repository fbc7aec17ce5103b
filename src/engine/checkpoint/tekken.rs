//! Mistral's `tekken.json`, as the `tokenizer.json` that stands for it.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::byte_level::{added_token, decode_token, merges, regex_pre_tokenizer, to_byte_level};
use super::{InputFile, side_files};
use crate::engine::base::error::{Fault, Result};

/// A file of the first versions does not list its special tokens.
const FIRST_SPECIAL_TOKENS: &str = "\
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] \
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";
const MAX_SPECIAL_TOKENS: usize = 1 << 16;

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<Piece>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct Piece {
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    rank: usize,
    token_str: String,
}

/// The special tokens have the first ids. Every text begins with `<s>`, as in mistral-common.
pub fn definition(file: &InputFile) -> Result<Value> {
    let Tekken { config, vocab, special_tokens } = side_files::read_json(file)?;
    let refuse = |problem: &str| Fault::UnsupportedTokenizer.because(problem).in_file(&file.path);
    let count = config.default_num_special_tokens;
    if !(3..=MAX_SPECIAL_TOKENS.min(config.default_vocab_size)).contains(&count) {
        return Err(refuse("`default_num_special_tokens` does not suit the vocabulary"));
    }
    let first = FIRST_SPECIAL_TOKENS.split(' ').map(str::to_owned).enumerate();
    let listed =
        |tokens: Vec<Special>| tokens.into_iter().map(|it| (it.rank, it.token_str)).collect();
    let mut named: HashMap<_, _> = special_tokens.map_or_else(|| first.collect(), listed);
    let special =
        Vec::from_iter((0..count).map(|id| named.remove(&id).unwrap_or(format!("<SPECIAL_{id}>"))));
    let decode = |piece: &Piece| {
        let bytes = decode_token(&piece.token_bytes);
        bytes.ok_or_else(|| refuse("a token's `token_bytes` are not up to 1,024 bytes in Base64"))
    };
    let pieces = vocab.iter().take(config.default_vocab_size - count).map(decode);
    let pieces = pieces.collect::<Result<Vec<_>>>()?;
    let texts = special.iter().cloned().chain(pieces.iter().map(|piece| to_byte_level(piece)));
    let added = (0..).zip(&special).map(|(id, text)| added_token(id, text, true));
    let (start, text) = (&special[1], json!({"Sequence": {"id": "A", "type_id": 0}}));
    let single = json!([{"SpecialToken": {"id": start, "type_id": 0}}, text]);
    Ok(json!({
        "added_tokens": Vec::from_iter(added),
        "pre_tokenizer": regex_pre_tokenizer(&config.pattern, false),
        "post_processor": {
            "type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": {start: {"id": start, "ids": [1], "tokens": [start]}},
        },
        "model": {
            "type": "BPE", "ignore_merges": true, "merges": merges(&pieces),
            "vocab": Map::from_iter(texts.zip((0u64..).map(Value::from))),
        },
    }))
}

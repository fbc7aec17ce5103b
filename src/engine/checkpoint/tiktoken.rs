//! Kimi's `tiktoken.model`, as the `tokenizer.json` that stands for it.
//!
//! Each line has a token's bytes in Base64, and its rank. How text is split is only in the model's code.

use serde_json::{Map, Value, json};

use super::byte_level::{added_token, decode_token, merges, regex_pre_tokenizer, to_byte_level};
use super::{InputFile, side_files};
use crate::engine::base::error::{Fault, Result};

pub const KIMI_PATTERN: &str = r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const KIMI_CLASS: &str = "tokenization_kimi.TikTokenTokenizer";

/// `settings` are those of `tokenizer_config.json`, which has the added tokens.
pub fn definition(file: &InputFile, settings: &Value) -> Result<Value> {
    let refuse = |problem: &str| Fault::UnsupportedTokenizer.because(problem).in_file(&file.path);
    if settings["auto_map"]["AutoTokenizer"][0] != KIMI_CLASS {
        return Err(refuse(&format!(
            "it does not say how text is split, and quantd knows that only for `{KIMI_CLASS}`; send a `tokenizer.json`"
        )));
    }
    let text = side_files::read_text(file)?;
    let read = |(rank, line): (usize, &str)| {
        let (token, _) = line.split_once(' ').filter(|(_, it)| it.trim().parse() == Ok(rank))?;
        decode_token(token)
    };
    let lines = text.lines().filter(|line| !line.trim().is_empty()).enumerate();
    let pieces = lines.map(read).collect::<Option<Vec<_>>>().ok_or_else(|| {
        refuse("each line has to hold up to 1,024 bytes in Base64, and its number from 0")
    })?;
    let texts = pieces.iter().map(|piece| to_byte_level(piece));
    let mut vocabulary = Map::from_iter(texts.zip((0u64..).map(Value::from)));
    let mut added = Vec::new();
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let id = id.parse().ok().filter(|&id: &u64| id >= pieces.len() as u64);
        let (id, text) = id.zip(token["content"].as_str()).ok_or_else(|| {
            refuse("a token in `added_tokens_decoder` has no text, or no id beyond this file's")
        })?;
        vocabulary.insert(text.into(), id.into());
        added.push(added_token(id, text, token["special"] == true));
    }
    Ok(json!({
        "added_tokens": added,
        "pre_tokenizer": regex_pre_tokenizer(KIMI_PATTERN, false),
        "model": {"type": "BPE", "ignore_merges": true, "merges": merges(&pieces), "vocab": vocabulary},
    }))
}

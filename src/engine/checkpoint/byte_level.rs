//! Parts of the `tokenizer.json` of a byte-level BPE, for folders that have its vocabulary in other files.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

const MAX_TOKEN_BYTES: usize = 1024;

pub fn byte_level(splits: bool, adds_space: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": splits})
}

/// The pre-tokenizer that splits a text by a pattern of its own.
pub fn regex_pre_tokenizer(pattern: &str, adds_space: bool) -> Value {
    let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({"type": "Sequence", "pretokenizers": [split, byte_level(false, adds_space)]})
}

pub fn added_token(id: u64, text: &str, is_special: bool) -> Value {
    json!({"id": id, "content": text, "special": is_special, "normalized": !is_special,
        "single_word": false, "lstrip": false, "rstrip": false})
}

/// Returns `None` for a token that is too long, or not in Base64.
pub fn decode_token(base64: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(base64).ok().filter(|bytes| bytes.len() <= MAX_TOKEN_BYTES)
}

/// In byte-level BPE a printable byte is itself, and the others count on from U+0100.
pub fn to_byte_level(bytes: &[u8]) -> String {
    let letter = |&byte: &u8| match u32::from(byte) {
        byte @ 0..=0x20 => 0x100 + byte,
        byte @ 0x7f..=0xa0 => 0x121 + byte - 0x7f,
        0xad => 0x143,
        byte => byte,
    };
    bytes.iter().map(letter).filter_map(char::from_u32).collect()
}

/// Lists every way to join two pieces into a third, in order of the third's rank and then of theirs.
pub fn merges(pieces: &[Vec<u8>]) -> Vec<[String; 2]> {
    let ranks: HashMap<_, _> = pieces.iter().map(Vec::as_slice).zip(0u32..).collect();
    let mut merges = Vec::new();
    for piece in pieces {
        let splits = (1..piece.len()).map(|at| piece.split_at(at));
        let ranked = |(left, right)| Some(((*ranks.get(left)?, *ranks.get(right)?), [left, right]));
        let mut own = Vec::from_iter(splits.filter_map(ranked));
        own.sort_unstable();
        merges.extend(own.into_iter().map(|(_, pair)| pair.map(to_byte_level)));
    }
    merges
}

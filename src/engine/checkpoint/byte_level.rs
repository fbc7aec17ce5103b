//! Parts of the `tokenizer.json` of a byte-level BPE, for folders that have its vocabulary in other files.

use serde_json::{Value, json};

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

//! The tokenizer's files that a GGUF file's vocabulary stands for.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::super::tokens::{CONTROL, NORMAL, USER_DEFINED};
use crate::engine::checkpoint::tokenizer::{TOKENIZER, definition};
use crate::engine::checkpoint::{InputFile, side_files};
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::tokenizers::{self, BYTE_LEVEL, MERGED_PIECES, SCORED_PIECES};

/// By default, SentencePiece makes no piece of more than 16 characters.
const MAX_PIECE_BYTES: usize = 256;

/// The id and the text of the token before a text, and of the one after it.
type Ends<'t> = [Option<(u64, &'t str)>; 2];

/// A vocabulary of an unknown kind gets no `tokenizer.json`. Only jobs that tokenize text need one.
pub fn add_files(metadata: &Metadata, files: &mut Vec<InputFile>) {
    let tokens = Vec::from_iter(metadata.texts("tokenizer.ggml.tokens"));
    let token = |role: &str| {
        let id = metadata.number(&format!("tokenizer.ggml.{role}_token_id"))?;
        Some((id, *tokens.get(id as usize)?))
    };
    let has_own = definition(files).is_ok_and(|own| own.is_some());
    let settings = json!({
        "chat_template": metadata.text("tokenizer.chat_template"),
        "bos_token": token("bos").map(|(_, text)| text),
        "eos_token": token("eos").map(|(_, text)| text),
    });
    let tokenizer =
        (!has_own).then(|| describe(metadata, &tokens, ["bos", "eos"].map(token))).flatten();
    for (path, content) in [(TOKENIZER, tokenizer), ("tokenizer_config.json", Some(settings))] {
        if let Some(content) = content.filter(|_| side_files::find(files, path).is_none()) {
            files.push(InputFile {
                path: path.into(),
                source: Arc::new(content.to_string().into_bytes()),
            });
        }
    }
}

fn describe(metadata: &Metadata, tokens: &[&str], [first, last]: Ends) -> Option<Value> {
    let flag = |key: &str| metadata.flag(&format!("tokenizer.ggml.{key}"));
    let kinds = metadata
        .numbers("tokenizer.ggml.token_type")
        .filter(|kinds| kinds.len() == tokens.len())?;
    let ids: HashMap<_, _> = tokens.iter().copied().zip(0usize..).collect();
    // A merge's first part may begin with a space.
    let listed = metadata.texts("tokenizer.ggml.merges").filter_map(|merge| {
        let space = merge.char_indices().skip(1).find(|&(_, letter)| letter == ' ')?.0;
        Some((&merge[..space], &merge[space + 1..]))
    });
    let model = metadata.text("tokenizer.ggml.model")?;
    let (mut normalizers, mut splitters, mut keeps_words) = (Vec::new(), Vec::new(), false);
    let merges = match model {
        BYTE_LEVEL => {
            (splitters, keeps_words) = tokenizers::steps_of(metadata.text("tokenizer.ggml.pre")?)?;
            normalizers
                .extend((flag("normalizer.nfc") == Some(true)).then(|| json!({"type": "NFC"})));
            listed.collect()
        }
        SCORED_PIECES | MERGED_PIECES => {
            let adds_space = flag("add_space_prefix").unwrap_or(model == SCORED_PIECES);
            normalizers.extend(adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"})));
            normalizers
                .push(json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}));
            if model == MERGED_PIECES {
                listed.collect()
            } else {
                merges_by_score(tokens, &ids, &kinds, &metadata.numbers("tokenizer.ggml.scores")?)?
            }
        }
        _ => return None,
    };
    let added = tokens
        .iter()
        .zip(&kinds)
        .enumerate()
        .filter(|(_, (_, kind))| [CONTROL, USER_DEFINED].contains(&(**kind as i32)));
    let added = added.map(|(id, (text, &kind))| {
        json!({
            "id": id, "content": text, "special": kind as i32 == CONTROL,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let first =
        first.filter(|_| flag("add_bos_token").unwrap_or(model != BYTE_LEVEL || keeps_words));
    let last = last.filter(|_| flag("add_eos_token") == Some(true));
    Some(json!({
        "added_tokens": Vec::from_iter(added),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": first.or(last).map(|_| puts_around([first, last])),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": model != BYTE_LEVEL, "ignore_merges": keeps_words},
    }))
}

/// SentencePiece joins first the two pieces whose union scores highest.
fn merges_by_score<'t>(
    tokens: &[&'t str],
    ids: &HashMap<&str, usize>,
    kinds: &[f64],
    scores: &[f64],
) -> Option<Vec<(&'t str, &'t str)>> {
    (scores.len() == tokens.len()).then_some(())?;
    let is_union = |&id: &usize| kinds[id] as i32 == NORMAL && tokens[id].len() <= MAX_PIECE_BYTES;
    let mut unions = Vec::from_iter((0..tokens.len()).filter(is_union));
    unions.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let cuts =
        |id: usize| tokens[id].char_indices().skip(1).map(move |(cut, _)| tokens[id].split_at(cut));
    let are_pieces =
        |(left, right): &(&str, &str)| ids.contains_key(left) && ids.contains_key(right);
    Some(unions.into_iter().flat_map(cuts).filter(are_pieces).collect())
}

fn puts_around(ends: Ends) -> Value {
    let [first, last] =
        ends.map(|end| end.map(|(_, text)| json!({"SpecialToken": {"id": text, "type_id": 0}})));
    let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
    let steps = Vec::from_iter([first, Some(sequence), last].into_iter().flatten());
    let entry = |(id, text): (u64, &str)| {
        (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]}))
    };
    let special = serde_json::Map::from_iter(ends.into_iter().flatten().map(entry));
    json!({"type": "TemplateProcessing", "single": steps, "pair": steps, "special_tokens": special})
}

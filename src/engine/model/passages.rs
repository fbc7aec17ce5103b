//! The built-in evaluation text: short passages that all begin differently, and some chats.
//!
//! A quantized model can fail after one first token and not after another, which a few long sequences
//! would miss.

use serde::Deserialize;

use super::text::check_length;
use super::tokenize::Tokenized;
use super::{Sequences, Tokenizer, Turns};
use crate::engine::base::error::Result;

/// A model wrote these for quantd. They share nothing with the calibration text.
const PASSAGES: &str = include_str!("evaluation.jsonl");
/// A passage has about so many tokens.
pub const PASSAGE_TOKENS: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Passage {
    Text(String),
    /// A question and its answer, in turns.
    Chat(Vec<String>),
}

impl Passage {
    fn all() -> Vec<Self> {
        PASSAGES.lines().map(|line| serde_json::from_str(line).expect("it is a passage")).collect()
    }

    fn parts(&self) -> &[String] {
        match self {
            Self::Text(text) => std::slice::from_ref(text),
            Self::Chat(messages) => messages,
        }
    }
}

/// Returns the passages that are no chats.
pub(super) fn plain_passages() -> impl Iterator<Item = String> {
    Passage::all().into_iter().filter_map(|passage| match passage {
        Passage::Text(text) => Some(text),
        Passage::Chat(_) => None,
    })
}

/// Makes a sequence of each passage. A passage that is too short runs on into the next.
pub fn builtin_evaluation(
    tokenizer: &Tokenizer,
    turns: Option<&Turns>,
    length: usize,
) -> Result<Sequences> {
    let passages = Passage::all();
    let parts = passages.iter().flat_map(Passage::parts).map(String::as_str);
    let Tokenized { texts, prefix, .. } = tokenizer.encode(&Vec::from_iter(parts))?;
    let mut texts = texts.into_iter();
    let tokens_of = |passage: &Passage| {
        let parts = Vec::from_iter(texts.by_ref().take(passage.parts().len()));
        match (passage, turns) {
            (Passage::Chat(_), Some(turns)) => turns.chat(&parts),
            _ => parts.concat(),
        }
    };
    let encoded = Vec::from_iter(passages.iter().map(tokens_of));
    check_length("evaluation_text", encoded.iter().map(Vec::len).sum())?;
    let sequence = |first: usize| {
        // A chat template may begin with the prefix itself.
        let prefix = prefix.filter(|prefix| encoded[first].first() != Some(prefix));
        prefix.into_iter().chain(encoded.iter().cycle().skip(first).flatten().copied()).take(length)
    };
    Ok(Sequences { length, tokens: (0..encoded.len()).flat_map(sequence).collect() })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn there_are_64_different_first_words_and_some_chats() {
        let (mut first_words, mut chats) = (BTreeSet::new(), 0);
        for passage in Passage::all() {
            match passage {
                Passage::Text(text) => {
                    first_words.extend(text.split(' ').next().map(str::to_owned))
                }
                Passage::Chat(messages) => chats += usize::from(messages.len() % 2 == 0),
            }
        }
        assert_eq!((first_words.len(), chats), (64, 12));
    }
}

//! The built-in texts: passages of prose, code and many languages, and chats.
//!
//! A quantized model can fail after one first token and not after another, which a few long sequences
//! would miss. So the passages for evaluation are short, and all begin differently. Those for calibration
//! are many, since each of a model's hundreds of experts needs tokens of its own kind.

use serde::Deserialize;

use super::random::Random;
use super::text::{BYTES_PER_TOKEN, check_length};
use super::tokenize::Tokenized;
use super::{Sequences, Tokenizer, Turns};
use crate::engine::base::error::Result;

// Models wrote both texts for quantd. They share nothing.
const EVALUATION: &str = include_str!("evaluation.jsonl");
const CALIBRATION: &str = include_str!("calibration.jsonl");
/// An opening has at most so many bytes.
const OPENING_BYTES: usize = 48;
/// A passage for evaluation has about so many tokens.
pub const PASSAGE_TOKENS: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Passage {
    Text(String),
    /// A question and its answer, in turns.
    Chat(Vec<String>),
}

impl Passage {
    fn all(lines: &str) -> impl Iterator<Item = Self> {
        lines.lines().map(|line| serde_json::from_str(line).expect("it is a passage"))
    }

    fn into_text(self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text),
            Self::Chat(_) => None,
        }
    }

    fn parts(&self) -> &[String] {
        match self {
            Self::Text(text) => std::slice::from_ref(text),
            Self::Chat(messages) => messages,
        }
    }
}

/// Returns the passages for evaluation that are no chats.
pub(super) fn plain_passages() -> impl Iterator<Item = String> {
    Passage::all(EVALUATION).filter_map(Passage::into_text)
}

/// Gives each passage one text of tokens.
fn encode(tokenizer: &Tokenizer, turns: Option<&Turns>, passages: &[Passage]) -> Result<Tokenized> {
    let parts = passages.iter().flat_map(Passage::parts).map(String::as_str);
    let encoded = tokenizer.encode(&Vec::from_iter(parts))?;
    let mut texts = encoded.texts.into_iter();
    let tokens_of = |passage: &Passage| {
        let parts = Vec::from_iter(texts.by_ref().take(passage.parts().len()));
        match (passage, turns) {
            (Passage::Chat(_), Some(turns)) => turns.chat(&parts),
            _ => parts.concat(),
        }
    };
    Ok(Tokenized { texts: passages.iter().map(tokens_of).collect(), ..encoded })
}

/// Returns the first words of each passage for calibration.
pub fn builtin_openings(tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
    let texts = Vec::from_iter(Passage::all(CALIBRATION).filter_map(Passage::into_text));
    let openings = texts.iter().map(|text| &text[..text.floor_char_boundary(OPENING_BYTES)]);
    let mut openings = tokenizer.encode(&Vec::from_iter(openings))?.texts;
    // The last token may be of a word that was cut.
    openings.retain_mut(|tokens| tokens.pop().is_some() && !tokens.is_empty());
    Ok(openings)
}

/// Runs the passages together. If they are too few they are repeated, with random tokens in place of more
/// of them each time.
pub fn builtin_calibration(
    tokenizer: &Tokenizer,
    turns: Option<&Turns>,
    wanted: usize,
    length: usize,
) -> Result<Sequences> {
    const RANDOM_SHARES: [f32; 6] = [0.0, 0.05, 0.1, 0.2, 0.3, 0.5];
    let mut lacking = BYTES_PER_TOKEN * wanted;
    let is_needed = |passage: &Passage| {
        let bytes = passage.parts().iter().map(String::len).sum();
        let rest = lacking.saturating_sub(bytes);
        std::mem::replace(&mut lacking, rest) > 0
    };
    let passages = Vec::from_iter(Passage::all(CALIBRATION).take_while(is_needed));
    let Tokenized { texts, prefix, vocabulary, .. } = encode(tokenizer, turns, &passages)?;
    let (text, mut random) = (texts.concat(), Random::default());
    check_length("calibration", text.len())?;
    let known = vocabulary.min(tokenizer.vocabulary());
    let mut repeated =
        RANDOM_SHARES.iter().cycle().flat_map(|&share| text.iter().map(move |&it| (share, it)));
    let mut tokens = Vec::new();
    for _ in 0..wanted.div_ceil(length) {
        tokens.extend(prefix);
        for (share, token) in repeated.by_ref().take(length - prefix.as_slice().len()) {
            tokens.push(if random.uniform() < share { random.below(known) } else { token });
        }
    }
    Ok(Sequences { length, tokens })
}

/// Makes a sequence of each passage. A passage that is too short runs on into the next.
pub fn builtin_evaluation(
    tokenizer: &Tokenizer,
    turns: Option<&Turns>,
    length: usize,
) -> Result<Sequences> {
    let passages = Vec::from_iter(Passage::all(EVALUATION));
    let Tokenized { texts: encoded, prefix, .. } = encode(tokenizer, turns, &passages)?;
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
        for passage in Passage::all(EVALUATION) {
            match passage {
                Passage::Text(text) => {
                    first_words.extend(text.split(' ').next().map(str::to_owned))
                }
                Passage::Chat(messages) => chats += usize::from(messages.len() % 2 == 0),
            }
        }
        assert_eq!((first_words.len(), chats), (64, 12));
    }

    #[test]
    fn calibration_sees_no_sentence_of_the_evaluation() {
        let words = |lines| {
            let parts = Passage::all(lines).flat_map(|passage| passage.parts().to_vec());
            let split = |part: String| Vec::from_iter(part.split_whitespace().map(str::to_owned));
            Vec::from_iter(parts.flat_map(split))
        };
        let (seen, judged) = (words(CALIBRATION), words(EVALUATION));
        let known = BTreeSet::from_iter(seen.windows(12));
        assert_eq!(judged.windows(12).find(|passage| known.contains(passage)), None);
        assert!(seen.len() > 50_000);
    }
}

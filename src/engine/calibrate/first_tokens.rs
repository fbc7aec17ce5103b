//! Sequences of one token each, which calibration adds to its text.
//!
//! Most models turn a sequence's first token into an attention sink, whichever token that is. All later
//! tokens attend to it, so a sink that fails to form after some first token wrecks the whole sequence.
//! A text has few first positions, and those count for almost nothing among the others.

use std::cmp::Reverse;

use crate::engine::model::{Random, Sequences, first_token_count};

/// Each of these tokens' rows is multiplied by this factor.
pub const EMPHASIS: f32 = 3.0;

/// Chooses the text's commonest tokens, and as many from anywhere in the vocabulary. If the
/// tokenizer puts a `prefix` before every text, no other token ever comes first.
pub fn choose(text: &Sequences, vocabulary: usize, prefix: Option<u32>) -> Sequences {
    let count = first_token_count(text.tokens.len());
    if let Some(prefix) = prefix {
        return Sequences { length: 1, tokens: vec![prefix; count] };
    }
    let mut occurrences = vec![0u32; vocabulary];
    text.tokens.iter().for_each(|&token| occurrences[token as usize] += 1);
    let mut tokens =
        Vec::from_iter((0..vocabulary as u32).filter(|&it| occurrences[it as usize] > 0));
    tokens.sort_by_key(|&token| Reverse(occurrences[token as usize]));
    tokens.truncate(count / 2);
    let mut random = Random::FOR_FIRST_TOKENS;
    tokens.resize_with(count, || random.below(vocabulary));
    Sequences { length: 1, tokens }
}

//! Makes queries and documents of a text, and the sequences of tokens that a model reads of them.

use std::collections::HashSet;

use super::Pooling;
use crate::engine::base::error::{Result, invalid};
use crate::engine::families::reranker;
use crate::engine::model::Tokenizer;
use crate::engine::model::passages::plain_passages;
use crate::engine::model::text::unusable;
use crate::engine::model::tokenize::Framing;
use crate::engine::spec::{Lookup, ModelSpec};

/// No more of a user's text is read, which is about 8,192 tokens.
const MAX_BYTES: usize = 32 << 10;
const MIN_TEXTS: usize = 8;
const MAX_TEXTS: usize = 128;
/// A longer line is cut into several texts. Tokens average about four bytes.
const MAX_TEXT_BYTES: usize = 2048;
/// A built-in query is a passage's first sentence, or so many of its words.
const QUERY_WORDS: usize = 12;
/// A reranker runs every pair, so it gets only so many queries, with so many documents each.
const RERANKED_QUERIES: usize = 12;
const CANDIDATES: usize = 8;
/// A prompt cannot be cut at its end, so the texts in it are cut to this size.
const PROMPTED_BYTES: usize = 256;

/// What is taken of a model that has read a sequence.
#[derive(Clone, Copy)]
pub enum Readout {
    Pooled(Pooling),
    /// The head gives the logits of the labels, from the first token.
    Classifier,
    /// The score is by how much the first of these tokens is likelier to come next than the second.
    Answers([u32; 2]),
}

/// Queries and documents, in turns.
pub struct SearchTexts(Vec<String>);

pub struct Inputs {
    pub readout: Readout,
    /// Each has its tokens and their types. An embedder gets queries and documents in turns, and a
    /// reranker the first query with each of its documents, then the second, and so on.
    pub(super) sequences: Vec<(Vec<u32>, Vec<u32>)>,
    /// How many documents each query ranks.
    pub candidates: usize,
}

impl SearchTexts {
    /// The start of each passage is a query, and the rest is its document.
    pub fn builtin() -> Self {
        let cut = |passage: String| {
            let mut end = 0;
            for word in passage.split_inclusive(char::is_whitespace).take(QUERY_WORDS) {
                end += word.len();
                if word.trim_end().ends_with(['.', '?', '!']) {
                    break;
                }
            }
            // A script without spaces has its whole passage in one word.
            let (query, document) =
                passage.split_at(end.min(passage.floor_char_boundary(passage.len() / 4)));
            [query, document].map(|text| text.trim().to_owned())
        };
        Self(plain_passages().flat_map(cut).collect())
    }

    /// Takes each line for a text. Repeated lines are left out, since they would tie in every ranking.
    pub fn of_lines(text: &str) -> Result<Self> {
        let mut seen = HashSet::new();
        let mut texts = Vec::new();
        for mut line in text[..text.floor_char_boundary(MAX_BYTES)].lines().map(str::trim) {
            while !line.is_empty() && texts.len() < MAX_TEXTS {
                let (start, rest) = line.split_at(line.floor_char_boundary(MAX_TEXT_BYTES));
                texts.extend(seen.insert(start).then(|| start.to_owned()));
                line = rest;
            }
        }
        if texts.len() < MIN_TEXTS {
            let problem = format!(
                "an embedder or a reranker takes each line for a text, and needs {MIN_TEXTS} different ones; found {}",
                texts.len()
            );
            return Err(invalid("evaluation_text", problem));
        }
        texts.truncate(texts.len() / 2 * 2);
        Ok(Self(texts))
    }

    pub fn in_lower_case(self) -> Self {
        Self(self.0.iter().map(|text| text.to_lowercase()).collect())
    }

    fn documents(&self) -> usize {
        self.0.len() / 2
    }

    /// Pairs some queries from all over the text with their own documents and the next few.
    fn pairs(&self) -> impl Iterator<Item = [&str; 2]> {
        let count = self.documents();
        let queries = (0..count).step_by((count / RERANKED_QUERIES).max(1)).take(RERANKED_QUERIES);
        queries.flat_map(move |query| {
            let documents = (query..query + count.min(CANDIDATES)).map(move |it| it % count);
            documents.map(move |document| [&self.0[2 * query][..], &self.0[2 * document + 1]])
        })
    }
}

impl Inputs {
    pub fn to_embed(
        texts: &SearchTexts,
        tokenizer: &Tokenizer,
        length: usize,
        pooling: Pooling,
    ) -> Result<Self> {
        let all = Vec::from_iter(texts.0.iter().map(String::as_str));
        let sequences =
            tokenizer.frame(&all, Framing { length: Some(length), are_pairs: false })?;
        Ok(Self { readout: Readout::Pooled(pooling), sequences, candidates: texts.documents() })
    }

    pub fn to_classify(texts: &SearchTexts, tokenizer: &Tokenizer, length: usize) -> Result<Self> {
        let all = Vec::from_iter(texts.pairs().flatten());
        let sequences = tokenizer.frame(&all, Framing { length: Some(length), are_pairs: true })?;
        Ok(Self {
            readout: Readout::Classifier,
            sequences,
            candidates: texts.documents().min(CANDIDATES),
        })
    }

    /// Asks a language model whether each document suits its query.
    pub fn to_answer(texts: &SearchTexts, tokenizer: &Tokenizer) -> Result<Self> {
        let [yes, no] = match &tokenizer.encode(&reranker::ANSWERS)?.texts[..] {
            [yes, no] if yes.len() == 1 && no.len() == 1 => [yes[0], no[0]],
            _ => return Err(unusable("it has no single tokens for `yes` and `no`")),
        };
        let prompt = |pair: [&str; 2]| {
            reranker::prompt(pair.map(|it| &it[..it.floor_char_boundary(PROMPTED_BYTES)]))
        };
        let prompts = Vec::from_iter(texts.pairs().map(prompt));
        let all = Vec::from_iter(prompts.iter().map(String::as_str));
        let sequences = tokenizer.frame(&all, Framing { length: None, are_pairs: false })?;
        Ok(Self {
            readout: Readout::Answers([yes, no]),
            sequences,
            candidates: texts.documents().min(CANDIDATES),
        })
    }

    /// Refuses sequences that the model has no positions or token types for.
    pub fn fitting(self, spec: &ModelSpec) -> Result<Self> {
        let type_count = spec.rows_of(Lookup::TokenType);
        let mut types = self.sequences.iter().flat_map(|(_, types)| types);
        if let Some(kind) = types.find(|&&kind| type_count > 0 && kind as usize >= type_count) {
            return Err(unusable(format!("it gives the token type {kind}, which the model lacks")));
        }
        if self.sequences.iter().any(|(tokens, _)| tokens.is_empty()) {
            return Err(unusable("it gives no tokens for one of the texts"));
        }
        match (self.longest(), spec.max_length) {
            (longest, limit) if longest <= limit => Ok(self),
            (longest, limit) => {
                Err(unusable(format!("it gives {longest} tokens, and the model takes {limit}")))
            }
        }
    }

    pub fn count(&self) -> usize {
        self.sequences.len()
    }

    pub fn tokens(&self) -> usize {
        self.sequences.iter().map(|(tokens, _)| tokens.len()).sum()
    }

    pub fn longest(&self) -> usize {
        self.sequences.iter().map(|(tokens, _)| tokens.len()).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_query_is_short_and_has_a_document() {
        let SearchTexts(texts) = SearchTexts::builtin();
        assert_eq!(texts.len(), MAX_TEXTS);
        assert_eq!(texts[0], "Honeybees survive the winter without hibernating.");
        assert!(
            texts.chunks(2).all(|pair| !pair[0].is_empty() && 2 * pair[0].len() < pair[1].len())
        );
    }
}

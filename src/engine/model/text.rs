//! Turns text into the sequences of tokens that a model is run on.

use std::cell::OnceCell;
use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::tokenize::{self, Framing, Tokenized};
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::{InputFile, side_files, tokenizer};
use crate::engine::spec::ModelSpec;

const MAX_EVALUATION_TOKENS: usize = 8192;
const MAX_EVALUATION_SEQUENCES: usize = 16;
const MIN_TOKENS: usize = 32;
/// No more of a text is read for each token that is wanted. Real tokens average about four bytes.
pub(super) const BYTES_PER_TOKEN: usize = 8;
/// How much longer a tokenizer's replacements may make a text.
const MAX_GROWTH: usize = 64;

/// Sequences of one length, one after the other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sequences {
    pub length: usize,
    pub tokens: Vec<u32>,
}

impl Sequences {
    pub fn count(&self) -> usize {
        self.tokens.len() / self.length
    }

    /// Returns all first tokens, then all second ones, and so on.
    pub fn by_position(&self) -> Vec<u32> {
        let column = |position| self.tokens[position..].iter().step_by(self.length).copied();
        (0..self.length).flat_map(column).collect()
    }

    /// Cuts the text into parts of at most `tokens`, or of one sequence.
    pub fn parts(&self, tokens: usize) -> impl Iterator<Item = Self> {
        let parts = self.tokens.chunks((tokens / self.length).max(1) * self.length);
        parts.map(|tokens| Self { length: self.length, tokens: tokens.to_vec() })
    }

    /// Spreads another text's sequences, which have the same length, evenly among these.
    pub fn mixed_with(&self, other: &Self) -> Self {
        let mut sequences = Vec::new();
        for text in [self, other] {
            let places = (0..).map(|number| f64::from(number) / text.count() as f64);
            sequences.extend(places.zip(text.tokens.chunks(self.length)));
        }
        sequences.sort_by(|first, second| first.0.total_cmp(&second.0));
        Self {
            length: self.length,
            tokens: sequences.iter().flat_map(|it| it.1).copied().collect(),
        }
    }

    /// The starts of the first few sequences.
    pub fn excerpt(&self, count: usize, length: usize) -> Self {
        let length = length.min(self.length);
        let sequences = self.tokens.chunks(self.length).take(count);
        Self { length, tokens: sequences.flat_map(|all| &all[..length]).copied().collect() }
    }

    /// Whether more than a tenth of this lies in passages that `other` has too.
    pub fn overlaps(&self, other: &Self) -> bool {
        const PASSAGE: usize = 24;
        let known: HashSet<_> = other.tokens.windows(PASSAGE).collect();
        let shared = self.tokens.windows(PASSAGE).filter(|passage| known.contains(passage));
        10 * shared.count() > self.tokens.len()
    }
}

pub struct Tokenizer<'a> {
    definition: String,
    model: &'a ModelSpec,
    /// The prefix is known once any text has been encoded.
    prefix: OnceCell<Option<u32>>,
}

pub(super) fn unusable(problem: impl ToString) -> Error {
    let problem = excerpt(&problem.to_string());
    Fault::UnsupportedTokenizer.because(format!("`tokenizer.json` cannot be used: {problem}"))
}

/// Bounds how many times longer these steps of a tokenizer make a text.
fn growth(steps: &serde_json::Value) -> usize {
    use serde_json::Value::{Array, Object};
    let own = ["content", "prepend"].iter().filter_map(|key| steps[key].as_str()).map(str::len);
    let own = own.max().or(steps["type"].as_str().map(|kind| 1 + usize::from(kind == "ByteLevel")));
    let inner: Vec<_> = match steps {
        Array(steps) => steps.iter().collect(),
        Object(step) => step.values().collect(),
        _ => Vec::new(),
    };
    inner.into_iter().map(growth).fold(own.unwrap_or(1).max(1), usize::saturating_mul)
}

impl<'a> Tokenizer<'a> {
    pub fn new(files: &[InputFile], model: &'a ModelSpec) -> Result<Self> {
        #[derive(Deserialize)]
        struct Steps {
            #[serde(default)]
            normalizer: serde_json::Value,
            #[serde(default)]
            pre_tokenizer: serde_json::Value,
        }
        let file = &tokenizer::definition(files)?.ok_or_else(|| {
            let message = "running the model on a text needs its `tokenizer.json`; only calibration=sampled does without";
            Fault::UnsupportedTokenizer.because(message)
        })?;
        let Steps { normalizer, pre_tokenizer } = side_files::read_json(file)?;
        if growth(&normalizer).saturating_mul(growth(&pre_tokenizer)) > MAX_GROWTH {
            return Err(unusable(format!("it can make a text over {MAX_GROWTH} times as long")));
        }
        Ok(Self { definition: side_files::read_text(file)?, model, prefix: OnceCell::new() })
    }

    pub fn encode(&self, texts: &[&str]) -> Result<Tokenized> {
        self.checked(tokenize::encode(&self.definition, texts)?.map_err(unusable)?)
    }

    /// Returns the tokens and the token types of whole inputs, special tokens included.
    pub(super) fn frame(
        &self,
        texts: &[&str],
        framing: Framing,
    ) -> Result<Vec<(Vec<u32>, Vec<u32>)>> {
        let encoded = tokenize::encode_with(&self.definition, texts, Some(framing))?;
        let Tokenized { texts, types, .. } = self.checked(encoded.map_err(unusable)?)?;
        Ok(texts.into_iter().zip(types).collect())
    }

    fn checked(&self, encoded: Tokenized) -> Result<Tokenized> {
        let mut tokens = encoded.texts.iter().flatten().chain(&encoded.prefix);
        if let Some(id) = tokens.find(|&&id| id as usize >= self.model.vocabulary) {
            return Err(unusable(format!("it gives the token {id}, which the model lacks")));
        }
        self.prefix.get_or_init(|| encoded.prefix);
        Ok(encoded)
    }

    /// The token that it puts before every text, if any.
    pub fn prefix(&self) -> Result<Option<u32>> {
        self.prefix.get().map_or_else(|| Ok(self.encode(&[])?.prefix), |&prefix| Ok(prefix))
    }

    /// Takes the start of the user's text.
    pub fn for_evaluation(&self, text: &str, longest: usize) -> Result<Sequences> {
        let limit = MAX_EVALUATION_SEQUENCES.min(MAX_EVALUATION_TOKENS / longest);
        let text = &text[..text.floor_char_boundary(2 * BYTES_PER_TOKEN * longest * limit)];
        let Tokenized { texts, prefix, .. } = self.encode(&[text])?;
        cut("evaluation_text", prefix, &texts[0], longest, limit)
    }

    /// If the text is longer than is wanted, this takes passages from all over it.
    pub fn for_calibration(&self, text: &str, wanted: usize, length: usize) -> Result<Sequences> {
        let count = wanted.div_ceil(length);
        let passage_bytes = length * BYTES_PER_TOKEN;
        let spacing = passage_bytes.max(text.len() / count);
        let passage = |start: usize| {
            &text[text.floor_char_boundary(start)..text.floor_char_boundary(start + passage_bytes)]
        };
        let passages = Vec::from_iter((0..text.len()).step_by(spacing).map(passage));
        let Tokenized { texts, prefix, .. } = self.encode(&passages)?;
        let kept =
            if spacing > passage_bytes { length - prefix.as_slice().len() } else { usize::MAX };
        let mut tokens = Vec::new();
        for passage in texts {
            if tokens.len() < wanted {
                tokens.extend(passage.into_iter().take(kept));
            }
        }
        cut("calibration", prefix, &tokens, length, count)
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.model.vocabulary
    }
}

/// Refuses the text of the option `key` if it has too few tokens.
pub(super) fn check_length(key: &str, tokens: usize) -> Result<()> {
    if tokens < MIN_TOKENS {
        return Err(invalid(key, format!("the text has {tokens} tokens, and needs {MIN_TOKENS}")));
    }
    Ok(())
}

/// Cuts the tokens into as few sequences as hold them, and at most `limit`. Less than a token for
/// each sequence is lost.
fn cut(
    key: &str,
    prefix: Option<u32>,
    tokens: &[u32],
    longest: usize,
    limit: usize,
) -> Result<Sequences> {
    check_length(key, tokens.len())?;
    let prefix = prefix.as_slice();
    let room = longest - prefix.len();
    let tokens = &tokens[..tokens.len().min(limit * room)];
    let count = tokens.len().div_ceil(room);
    let taken = tokens.len() / count;
    let sequences = tokens.chunks_exact(taken).take(count);
    let tokens = sequences.flat_map(|tokens| [prefix, tokens].concat()).collect();
    Ok(Sequences { length: prefix.len() + taken, tokens })
}

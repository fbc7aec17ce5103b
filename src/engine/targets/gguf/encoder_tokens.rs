//! The tokenizers of encoders: WordPiece, Unigram, and the special tokens around a text or a pair.
//!
//! llama.cpp has the steps before the vocabulary built in, so a tokenizer with any others is refused.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::tokens::{CONTROL, NORMAL, Token, UNKNOWN, USER_DEFINED};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::tokenizer::token_text;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::tokenizers::{UNIGRAM, WORD_PIECES};

const SPACE: &str = "▁";
const CONTINUATION: &str = "##";

/// The parts of `tokenizer.json` that come before and after the vocabulary, each as a list of steps.
pub struct Pipeline<'a> {
    pub normalizers: Vec<&'a Value>,
    pub pre_tokenizers: Vec<&'a Value>,
    pub processors: Vec<&'a Value>,
    /// This is `tokenizer_config.json`.
    pub settings: &'a Value,
}

/// The texts of the special tokens that a tokenizer adds.
pub struct Frame<'a> {
    first: &'a str,
    last: &'a str,
    /// So many of `last` stand between the texts of a pair.
    separators: usize,
    /// Whether the second text of a pair has a token type of its own.
    pub has_types: bool,
}

pub fn refuse(what: impl std::fmt::Display) -> Error {
    Fault::UnsupportedTokenizer.because(format!(
        "{what}, so llama.cpp would give the model other tokens; use runtime=transformers"
    ))
}

fn refuse_step(step: &Value) -> Error {
    refuse(format!("the tokenizer has the step {}", excerpt(&step.to_string())))
}

impl Pipeline<'_> {
    /// llama.cpp marks the pieces that begin a word, where WordPiece marks the others.
    pub fn describe_word_pieces(
        &self,
        continuation: Option<&str>,
        tokens: &mut [Token],
        metadata: &mut Metadata,
    ) -> Result<()> {
        let ([normalizer], [splitter]) = (&self.normalizers[..], &self.pre_tokenizers[..]) else {
            return Err(refuse("the WordPiece tokenizer has other steps than BERT's"));
        };
        for (step, kind) in [(normalizer, "BertNormalizer"), (splitter, "BertPreTokenizer")] {
            if step["type"] != kind {
                return Err(refuse_step(step));
            }
        }
        let needed = [
            ("lowercase", "do_lower_case", "keeps capital letters"),
            ("strip_accents", "strip_accents", "keeps accents"),
            (
                "handle_chinese_chars",
                "tokenize_chinese_chars",
                "leaves Chinese characters together",
            ),
            ("clean_text", "clean_text", "keeps control characters"),
        ];
        for (key, setting, otherwise) in needed {
            if normalizer[key] == false || self.settings[setting] == false {
                return Err(refuse(format!("the WordPiece tokenizer {otherwise}")));
            }
        }
        if continuation.is_some_and(|prefix| prefix != CONTINUATION) {
            return Err(refuse("the tokenizer's `continuing_subword_prefix` is not `##`"));
        }
        for token in tokens {
            // Only a word is found in any case, and llama.cpp splits words at all punctuation.
            if token.kind == USER_DEFINED
                && token.text.chars().all(|c| c.is_alphanumeric() && !c.is_uppercase())
            {
                token.kind = NORMAL;
            }
            if token.kind == NORMAL {
                let rest = token.text.strip_prefix(CONTINUATION).filter(|rest| !rest.is_empty());
                token.text = rest.map_or_else(|| format!("{SPACE}{}", token.text), str::to_owned);
            }
        }
        metadata.set("tokenizer.ggml.model", WORD_PIECES);
        metadata.set("tokenizer.ggml.pre", "default");
        Ok(())
    }

    pub fn describe_unigram(
        &self,
        unknown: usize,
        tokens: &mut [Token],
        metadata: &mut Metadata,
    ) -> Result<()> {
        let mut joins_spaces = false;
        for step in &self.normalizers {
            match step["type"].as_str().unwrap_or_default() {
                "Precompiled" => describe_character_map(&step["precompiled_charsmap"], metadata)?,
                "Replace"
                    if step["pattern"]["Regex"] == " {2,}"
                        && [" ", SPACE].iter().any(|it| step["content"] == *it) =>
                {
                    joins_spaces = true;
                }
                "Strip" => {}
                _ => return Err(refuse_step(step)),
            }
        }
        let marker = match self.pre_tokenizers[..] {
            [splitter, marker] if splitter["type"] == "WhitespaceSplit" => marker,
            [marker] if joins_spaces => marker,
            _ => return Err(refuse("the Unigram tokenizer treats spaces unlike SentencePiece")),
        };
        let adds_space = marker["add_prefix_space"] != false && marker["prepend_scheme"] != "never";
        if marker["type"] != "Metaspace" || marker["replacement"] != SPACE || !adds_space {
            return Err(refuse_step(marker));
        }
        tokens[unknown].kind = UNKNOWN;
        metadata.set("tokenizer.ggml.model", UNIGRAM);
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.scores", Vec::from_iter(tokens.iter().map(|it| it.score)));
        metadata.set("tokenizer.ggml.add_space_prefix", true);
        metadata.set("tokenizer.ggml.remove_extra_whitespaces", true);
        Ok(())
    }

    /// llama.cpp writes a pair as BOS, query, EOS, an optional separator, document, EOS.
    pub fn describe_special(
        &self,
        unknown: Option<usize>,
        tokens: &[Token],
        metadata: &mut Metadata,
    ) -> Result<()> {
        let frame = Frame::of(&self.processors)?;
        let id_of = |text: &str| tokens.iter().position(|it| it.text == text && it.kind == CONTROL);
        let needed = |text: &str| {
            id_of(text).ok_or_else(|| {
                refuse(format!("`{}` is not among the special tokens", excerpt(text)))
            })
        };
        let named = |role: &str, usual: [&str; 2]| {
            let stated = token_text(&self.settings[format!("{role}_token")]);
            stated.into_iter().chain(usual).find_map(id_of)
        };
        let last = Some(needed(frame.last)?);
        let roles = [
            ("bos", Some(needed(frame.first)?)),
            ("eos", last),
            ("seperator", last),
            ("unknown", unknown.or_else(|| named("unk", ["[UNK]", "<unk>"]))),
            ("padding", named("pad", ["[PAD]", "<pad>"])),
            ("mask", named("mask", ["[MASK]", "<mask>"])),
        ];
        for (role, id) in roles {
            id.into_iter()
                .for_each(|id| metadata.set(format!("tokenizer.ggml.{role}_token_id"), id as u32));
        }
        metadata.set("tokenizer.ggml.add_bos_token", true);
        metadata.set("tokenizer.ggml.add_eos_token", true);
        metadata.set("tokenizer.ggml.add_sep_token", frame.separators == 2);
        Ok(())
    }
}

/// The map is SentencePiece's: the size of a trie in 4 bytes, the trie, and the replacements.
fn describe_character_map(map: &Value, metadata: &mut Metadata) -> Result<()> {
    let is_whole = |bytes: &Vec<u8>| {
        bytes
            .split_first_chunk()
            .is_some_and(|(size, rest)| (u32::from_le_bytes(*size) as usize) < rest.len())
    };
    let bytes = map.as_str().and_then(|text| BASE64_STANDARD.decode(text).ok()).filter(is_whole);
    let message = "the tokenizer's `precompiled_charsmap` is not a whole character map in Base64";
    metadata.set(
        "tokenizer.ggml.precompiled_charsmap",
        bytes.ok_or(Fault::UnsupportedTokenizer.because(message))?,
    );
    Ok(())
}

impl<'a> Frame<'a> {
    pub fn of(processors: &[&'a Value]) -> Result<Self> {
        let mut adding = processors.iter().filter(|step| step["type"] != "ByteLevel");
        let frame =
            adding.next().and_then(|step| Self::of_step(step)).filter(|_| adding.next().is_none());
        frame.ok_or_else(|| {
            refuse("the tokenizer does not put one special token before a text and one after it, as BERT's does")
        })
    }

    fn of_step(step: &'a Value) -> Option<Self> {
        let by_roles = |separators, has_types| {
            Some(Self {
                first: step["cls"][0].as_str()?,
                last: step["sep"][0].as_str()?,
                separators,
                has_types,
            })
        };
        let special = |piece: &'a Value| piece["SpecialToken"]["id"].as_str();
        match (step["type"].as_str()?, step["single"].as_array().map(Vec::as_slice)) {
            ("BertProcessing", _) => by_roles(1, true),
            ("RobertaProcessing", _) => by_roles(2, false),
            ("TemplateProcessing", Some([first, _, last])) => {
                let pair = step["pair"].as_array()?;
                let (first, last) = (special(first)?, special(last)?);
                let separators = if pair.len() == 6 { 2 } else { 1 };
                let has_types = pair.iter().any(|piece| piece["Sequence"]["type_id"] == 1);
                Some(Self { first, last, separators, has_types })
            }
            _ => None,
        }
    }
}

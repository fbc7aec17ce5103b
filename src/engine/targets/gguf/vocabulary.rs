//! A Hugging Face tokenizer's vocabulary, as GGUF holds it.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use super::encoder_tokens::{Frame, Pipeline, refuse};
use super::pre_tokenizer::ByteLevelBpe;
use super::sentencepiece;
use super::special_tokens::SpecialTokens;
use super::tokens::{BYTE, CONTROL, NORMAL, Token, UNUSED, USER_DEFINED};
use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::side_files::{self, read_or_default};
use crate::engine::checkpoint::{InputFile, tokenizer};
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::tokenizers::{self, BYTE_LEVEL, MERGED_PIECES, SCORED_PIECES};
use crate::engine::model::embeddings::Modules;
use crate::engine::ports::gguf::GgufSpec;
use crate::engine::spec::Config;

const ADDED_SCORE: f32 = -1000.0;
const PADDING_SCORE: f32 = -10_000.0;

#[derive(Clone, Copy, PartialEq)]
enum VocabularyKind {
    Bytes,
    /// llama.cpp merges the pieces by their scores, as SentencePiece does.
    ScoredPieces,
    /// The pieces follow SentencePiece's conventions, but are merged by BPE's list.
    MergedPieces,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerJson {
    added_tokens: Vec<AddedToken>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    model: TokenModel,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenModel {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// WordPiece has this prefix and `unk_token`, and Unigram has `unk_id`.
    continuing_subword_prefix: Option<String>,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    #[serde(deserialize_with = "map_or_list")]
    vocab: Vocabulary,
    merges: Vec<BpeMerge>,
}

/// Only one of the two is filled.
#[derive(Default)]
struct Vocabulary {
    ids: HashMap<String, u64>,
    /// A Unigram model lists its tokens with their scores. Only an encoder's are read from here.
    scored: Vec<(String, f32)>,
}

fn map_or_list<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Vocabulary, D::Error> {
    let raw = Box::<serde_json::value::RawValue>::deserialize(json)?;
    if raw.get().starts_with('[') {
        let scored = serde_json::from_str(raw.get()).unwrap_or_default();
        return Ok(Vocabulary { scored, ..Vocabulary::default() });
    }
    serde_json::from_str(raw.get())
        .map(|ids| Vocabulary { ids, ..Vocabulary::default() })
        .map_err(|_| serde::de::Error::custom("`vocab` has to give each token a whole number"))
}

#[derive(Deserialize)]
#[serde(untagged)]
enum BpeMerge {
    Joined(String),
    Pair(String, String),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    id: u64,
    content: String,
    special: bool,
    /// Whether the token strips the whitespace after it.
    rstrip: bool,
}

fn unsupported(problem: impl Into<String>) -> Error {
    Fault::UnsupportedTokenizer.because(problem)
}

/// Flattens a step of a tokenizer, which may be a sequence of steps.
fn steps(step: &Value) -> Vec<&Value> {
    let list =
        ["pretokenizers", "normalizers", "processors"].iter().find_map(|key| step[key].as_array());
    list.map_or_else(
        || Vec::from_iter(Some(step).filter(|step| !step.is_null())),
        |list| list.iter().flat_map(steps).collect(),
    )
}

impl TokenizerJson {
    fn read(files: &[InputFile]) -> Result<Self> {
        let definition = tokenizer::definition(files)?;
        Ok(definition.as_ref().map(side_files::read_json).transpose()?.unwrap_or_default())
    }

    fn split_name(&self) -> Option<&'static str> {
        steps(&self.normalizer).iter().all(|step| step["type"] == "NFC").then_some(())?;
        let ignores_merges = self.model.ignore_merges == Some(true);
        tokenizers::pre_tokenizer_name(&steps(&self.pre_tokenizer), ignores_merges)
    }

    fn adds_space(&self) -> bool {
        let prepends = |step: &Value| {
            step["type"] == "Prepend"
                || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
        };
        steps(&self.normalizer).into_iter().chain(steps(&self.pre_tokenizer)).any(prepends)
    }

    /// llama.cpp joins first the pieces whose union scores highest, so earlier merges score higher.
    fn tokens(&self) -> impl Iterator<Item = (u64, Token)> {
        let is_pieces = self.model.byte_fallback == Some(true);
        let union = |merge: &BpeMerge| match merge {
            BpeMerge::Joined(joined) => joined.replacen(' ', "", 1),
            BpeMerge::Pair(left, right) => format!("{left}{right}"),
        };
        let merges = self.model.merges.iter().enumerate().rev().filter(|_| is_pieces);
        let ranks: HashMap<_, _> = merges.map(|(rank, merge)| (union(merge), rank)).collect();
        self.model.vocab.ids.iter().map(move |(text, &id)| {
            let is_byte =
                is_pieces && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
            let score = -(ranks.get(text).copied().unwrap_or(self.model.merges.len()) as f32);
            (id, Token { text: text.clone(), score, kind: if is_byte { BYTE } else { NORMAL } })
        })
    }

    fn describe_bytes(
        &self,
        chosen: Option<&str>,
        tokens: &[Token],
        metadata: &mut Metadata,
    ) -> Result<()> {
        let bpe = ByteLevelBpe {
            tokens,
            merges: &self.spelled_merges(),
            pre_tokenizer: &self.pre_tokenizer,
            ignores_merges: self.model.ignore_merges == Some(true),
            recognized: self.split_name(),
        };
        metadata.set("tokenizer.ggml.model", BYTE_LEVEL);
        metadata.set("tokenizer.ggml.pre", bpe.name(chosen)?);
        describe_merges(bpe.merges, metadata);
        Ok(())
    }

    fn describe_pieces(&self, kind: VocabularyKind, tokens: &[Token], metadata: &mut Metadata) {
        if kind == VocabularyKind::MergedPieces {
            metadata.set("tokenizer.ggml.model", MERGED_PIECES);
            describe_merges(&self.spelled_merges(), metadata);
        } else {
            metadata.set("tokenizer.ggml.model", SCORED_PIECES);
            metadata.set("tokenizer.ggml.pre", "default");
        }
        metadata
            .set("tokenizer.ggml.scores", Vec::from_iter(tokens.iter().map(|token| token.score)));
    }

    fn spelled_merges(&self) -> Vec<String> {
        let spell = |merge: &BpeMerge| match merge {
            BpeMerge::Joined(joined) => joined.clone(),
            BpeMerge::Pair(left, right) => {
                [left, right].map(|part| part.replace(' ', "\u{120}")).join(" ")
            }
        };
        self.model.merges.iter().map(spell).collect()
    }
}

fn describe_merges(merges: &[String], metadata: &mut Metadata) {
    metadata.set("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
}

impl AddedToken {
    fn token(&self, spec: &GgufSpec) -> Token {
        let text = &self.content;
        let between = |(start, end): (&str, &str)| text.starts_with(start) && text.ends_with(end);
        let looks_special = ["<pad>", "<mask>"].contains(&text.as_str())
            || [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].into_iter().any(between);
        let (text, kind) = if spec.printed_tokens.contains(&text.as_str()) {
            (text.clone(), USER_DEFINED)
        } else if self.special || looks_special {
            (text.clone(), CONTROL)
        } else if spec.joins_pieces_by_merges {
            (text.clone(), USER_DEFINED)
        } else {
            (text.replace('▁', " "), USER_DEFINED)
        };
        Token { text, score: ADDED_SCORE, kind }
    }
}

/// Returns the tokens added by any of the three files that can list them, by id.
fn added_tokens(
    files: &[InputFile],
    tokenizer: &TokenizerJson,
    settings: &Value,
) -> Result<BTreeMap<u64, AddedToken>> {
    let listed: BTreeMap<String, u64> = read_or_default(files, "added_tokens.json")?;
    let listed =
        listed.into_iter().map(|(content, id)| AddedToken { id, content, ..AddedToken::default() });
    let decoder = settings["added_tokens_decoder"].as_object().into_iter().flatten();
    let decoder = decoder.filter_map(|(id, token)| {
        Some(AddedToken { id: id.parse().ok()?, ..AddedToken::deserialize(token).ok()? })
    });
    let all = listed.chain(tokenizer.added_tokens.iter().cloned()).chain(decoder);
    Ok(all.map(|added| (added.id, added)).collect())
}

/// Returns the tokens by id, and whether a space is put before the text.
fn read_tokens(
    files: &[InputFile],
    tokenizer: &TokenizerJson,
    kind: VocabularyKind,
) -> Result<(Vec<(u64, Token)>, bool)> {
    match files.iter().find(|file| file.path == "tokenizer.model") {
        Some(file) if kind == VocabularyKind::ScoredPieces => {
            let (pieces, adds_space) = sentencepiece::read(file)?;
            Ok(((0..).zip(pieces).collect(), adds_space))
        }
        _ if tokenizer.model.merges.is_empty() || tokenizer.model.vocab.ids.is_empty() => {
            Err(unsupported(
                "a GGUF model needs a BPE `tokenizer.json` or a SentencePiece `tokenizer.model`; send the whole folder",
            ))
        }
        _ => Ok((tokenizer.tokens().collect(), tokenizer.adds_space())),
    }
}

/// Whether special tokens swallow the whitespace after them, and llama.cpp can be asked to do the same.
/// It then looks four tokens up, and fails to load the model without them.
fn can_strip(added: &BTreeMap<u64, AddedToken>, tokens: &[Token]) -> bool {
    let has = |text: &&str| tokens.iter().any(|token| token.text == *text);
    added.values().any(|token| token.rstrip)
        && ["<unk>", "<s>", "</s>", "<|endoftext|>"].iter().all(has)
}

pub fn describe(
    files: &[InputFile],
    config: &Config,
    spec: &GgufSpec,
    split_name: Option<&str>,
    metadata: &mut Metadata,
) -> Result<Vec<Warning>> {
    let settings = tokenizer::settings(files)?;
    let tokenizer = TokenizerJson::read(files)?;
    let kind = match (tokenizer.model.merges.is_empty(), tokenizer.model.byte_fallback) {
        (false, Some(true)) if spec.joins_pieces_by_merges => VocabularyKind::MergedPieces,
        (true, _) | (_, Some(true)) => VocabularyKind::ScoredPieces,
        _ => VocabularyKind::Bytes,
    };
    let is_bytes = kind == VocabularyKind::Bytes;
    let (known, adds_space) = read_tokens(files, &tokenizer, kind)?;
    let added = added_tokens(files, &tokenizer, &settings)?;
    let (tokens, mut warnings) = fill_rows(known, &added, spec)?;
    if is_bytes {
        tokenizer.describe_bytes(split_name, &tokens, metadata)?;
    } else if split_name.is_some() {
        let problem = "applies to byte-level BPE, and this is a SentencePiece vocabulary";
        return Err(invalid("tokenizer_pre", problem));
    } else {
        tokenizer.describe_pieces(kind, &tokens, metadata);
    }
    if let Some(name) = spec.name_for_stripping.filter(|_| can_strip(&added, &tokens)) {
        metadata.set("general.name", name);
    }
    let adds_space = !is_bytes
        && !spec.never_adds_space
        && settings["add_prefix_space"].as_bool().unwrap_or(adds_space);
    metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
    if steps(&tokenizer.normalizer).iter().any(|step| step["type"] == "NFC") {
        metadata.set("tokenizer.ggml.normalizer.nfc", true);
    }
    list_tokens(&tokens, metadata)?;
    let processors = steps(&tokenizer.post_processor);
    let special = SpecialTokens { files, config, processors, settings: &settings, tokens: &tokens };
    warnings.extend(special.describe(is_bytes, metadata)?);
    Ok(warnings)
}

/// Whether the tokenizer gives the second text of a pair a token type of its own.
pub fn has_token_types(files: &[InputFile]) -> Result<bool> {
    Ok(Frame::of(&steps(&TokenizerJson::read(files)?.post_processor))?.has_types)
}

pub fn describe_for_encoder(
    files: &[InputFile],
    spec: &GgufSpec,
    split_name: Option<&str>,
    metadata: &mut Metadata,
) -> Result<Vec<Warning>> {
    let (settings, tokenizer) = (&tokenizer::settings(files)?, TokenizerJson::read(files)?);
    let model = &tokenizer.model;
    let scored = (0..).zip(&model.vocab.scored);
    let scored = scored
        .map(|(id, (text, score))| (id, Token { text: text.clone(), score: *score, kind: NORMAL }));
    let known = Vec::from_iter(tokenizer.tokens().chain(scored));
    let is_unigram = !model.vocab.scored.is_empty();
    let is_bytes = !model.merges.is_empty();
    if known.is_empty() {
        return Err(unsupported(
            "a GGUF encoder needs its `tokenizer.json`; send the whole folder",
        ));
    } else if split_name.is_some() && !is_bytes {
        return Err(invalid(
            "tokenizer_pre",
            "applies to byte-level BPE, and this tokenizer is none",
        ));
    } else if model.kind.as_deref() == Some("WordLevel") {
        return Err(refuse("the tokenizer knows only whole words"));
    } else if model.byte_fallback == Some(true) {
        return Err(refuse("the tokenizer falls back on bytes"));
    } else if is_bytes && settings["add_prefix_space"] == true {
        return Err(refuse("the tokenizer has `add_prefix_space`"));
    } else if (is_bytes || is_unigram) && Modules::read(files)?.lowercases {
        return Err(refuse("`sentence_bert_config.json` has `do_lower_case`"));
    }
    let (mut tokens, warnings) =
        fill_rows(known, &added_tokens(files, &tokenizer, settings)?, spec)?;
    let by_text =
        model.unk_token.as_ref().and_then(|text| tokens.iter().position(|it| it.text == *text));
    let unknown = model.unk_id.filter(|&id| id < tokens.len()).or(by_text);
    let pipeline = Pipeline {
        normalizers: steps(&tokenizer.normalizer),
        pre_tokenizers: steps(&tokenizer.pre_tokenizer),
        processors: steps(&tokenizer.post_processor),
        settings,
    };
    match unknown {
        _ if is_bytes => tokenizer.describe_bytes(split_name, &tokens, metadata)?,
        None => return Err(unsupported("the tokenizer has no token for what it does not know")),
        Some(unknown) if is_unigram => pipeline.describe_unigram(unknown, &mut tokens, metadata)?,
        Some(_) => pipeline.describe_word_pieces(
            model.continuing_subword_prefix.as_deref(),
            &mut tokens,
            metadata,
        )?,
    }
    pipeline.describe_special(unknown, &tokens, metadata)?;
    list_tokens(&tokens, metadata).map(|()| warnings)
}

/// Returns one token for each row of the embeddings, with padding for unused rows.
fn fill_rows(
    mut known: Vec<(u64, Token)>,
    added: &BTreeMap<u64, AddedToken>,
    spec: &GgufSpec,
) -> Result<(Vec<Token>, Vec<Warning>)> {
    let rows = spec.model.vocabulary as u64;
    let padding = |id| Token { text: format!("[PAD{id}]"), score: PADDING_SCORE, kind: UNUSED };
    let mut tokens = Vec::from_iter((0..rows).map(padding));
    let mut warnings = Vec::new();
    known.sort_by(|a, b| (a.0, &a.1.text).cmp(&(b.0, &b.1.text)));
    let count = (known.len() + added.len()) as u64;
    for (id, token) in
        known.into_iter().chain(added.iter().map(|(&id, added)| (id, added.token(spec))))
    {
        let text = excerpt(&token.text);
        match tokens.get_mut(id as usize) {
            Some(slot) => *slot = token,
            None if spec.spare_token == Some(&text) => {
                let message = format!(
                    "`{text}` is read as plain text, since the model has no embedding for it and fails on it in \
                     transformers; every other text gets the original's tokens"
                );
                warnings.push(Warning::new("token_left_out", message));
            }
            None => {
                return Err(unsupported(format!(
                    "the token `{text}` has the id {id}, but the model has only {rows} embeddings; resize them, or remove the token"
                )));
            }
        }
    }
    tokenizer::check_coverage(count, rows)?;
    Ok((tokens, warnings))
}

fn list_tokens(tokens: &[Token], metadata: &mut Metadata) -> Result<()> {
    // llama.cpp aborts on loading such a vocabulary.
    let mut seen = HashSet::new();
    if let Some(token) = tokens.iter().find(|token| !seen.insert(&token.text)) {
        let text = excerpt(&token.text);
        return Err(unsupported(format!("the tokenizer's files give `{text}` two ids")));
    }
    let (texts, kinds): (Vec<_>, Vec<_>) =
        tokens.iter().map(|token| (token.text.as_str(), token.kind)).unzip();
    metadata.set("tokenizer.ggml.tokens", texts);
    metadata.set("tokenizer.ggml.token_type", kinds);
    Ok(())
}

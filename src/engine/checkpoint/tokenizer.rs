//! What transformers makes of a folder's tokenizer files.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::byte_level::{added_token, byte_level, regex_pre_tokenizer};
use super::side_files::{find, read_or_default, read_text, read_whole};
use super::{InputFile, tekken, tiktoken};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::json::{self, Entries};
use crate::engine::base::names::excerpt;
use crate::engine::io::SourceExt;

pub const TOKENIZER: &str = "tokenizer.json";
pub const QWEN_2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const SEND_OWN: &str = "send the tokenizer that the model was trained with";

/// Reads `tokenizer_config.json`, and what only the older `special_tokens_map.json` says.
pub fn settings(files: &[InputFile]) -> Result<Value> {
    let mut settings: Map<_, _> = read_or_default(files, "special_tokens_map.json")?;
    settings.extend(read_or_default::<Map<_, _>>(files, "tokenizer_config.json")?);
    Ok(settings.into())
}

/// A setting names a token by its text, or by an object that holds the text.
pub fn token_text(setting: &Value) -> Option<&str> {
    setting.as_str().or(setting["content"].as_str())
}

/// Returns the templates by name. The usual one is `default`.
pub fn chat_templates(files: &[InputFile], settings: &Value) -> Result<BTreeMap<String, String>> {
    let apart: Map<_, _> = read_or_default(files, "chat_template.json")?;
    let listed = apart.get("chat_template").unwrap_or(&settings["chat_template"]);
    let named = |entry: &Value| {
        Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
    };
    let mut templates: BTreeMap<_, _> =
        listed.as_array().into_iter().flatten().filter_map(named).collect();
    templates.extend(listed.as_str().map(|text| ("default".to_owned(), text.to_owned())));
    for file in files {
        let extra = file
            .path
            .strip_prefix("additional_chat_templates/")
            .and_then(|name| name.strip_suffix(".jinja"));
        if let Some(name) = extra.or((file.path == "chat_template.jinja").then_some("default")) {
            templates.insert(name.to_owned(), read_text(file)?);
        }
    }
    Ok(templates)
}

/// The folder's `tokenizer.json`, or one that stands for its `tekken.json`, for its `tiktoken.model`,
/// for its `vocab.json` and `merges.txt`, or for its `vocab.txt`.
pub fn definition(files: &[InputFile]) -> Result<Option<InputFile>> {
    if let Some(file) = find(files, TOKENIZER) {
        return Ok(Some(file.clone()));
    }
    let standing_for = |path: &str, definition: Value| {
        Some(InputFile { path: path.into(), source: Arc::new(definition.to_string().into_bytes()) })
    };
    if let Some(file) = find(files, "tekken.json") {
        return Ok(standing_for(&file.path, tekken::definition(file)?));
    }
    let Some(merges) = find(files, "vocab.json").and(find(files, "merges.txt")) else {
        if let Some(file) = find(files, "tiktoken.model") {
            return Ok(standing_for(&file.path, tiktoken::definition(file, &settings(files)?)?));
        }
        return Ok(word_pieces(files)?.and_then(|definition| standing_for("vocab.txt", definition)));
    };
    let settings = settings(files)?;
    let vocabulary: BTreeMap<String, u64> = read_or_default(files, "vocab.json")?;
    let merges = read_text(merges)?;
    let is_merge = |line: &&str| !line.is_empty() && !line.starts_with("#version");
    let merges = Vec::from_iter(merges.lines().filter(is_merge));
    let (normalizer, pre_tokenizer) = steps_of_class(&settings)?;
    let definition = json!({
        "added_tokens": added_tokens(files, &settings, &vocabulary)?,
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    });
    Ok(standing_for("vocab.json", definition))
}

/// Older encoders have a token on each line of `vocab.txt`, and all else in the class BertTokenizer.
fn word_pieces(files: &[InputFile]) -> Result<Option<Value>> {
    let Some(file) = find(files, "vocab.txt") else { return Ok(None) };
    let mut settings = settings(files)?;
    if settings["tokenizer_class"].as_str().is_some_and(|it| !it.starts_with("BertTokenizer")) {
        return Ok(None);
    }
    let text = read_text(file)?;
    // Only ASCII whitespace is trimmed, since a token may be another space, such as U+2028.
    let tokens = text.trim_ascii_end().lines().map(|line| line.trim_ascii_end().to_owned());
    let vocabulary = BTreeMap::from_iter(tokens.zip(0..));
    let [unknown, first, last, ..] = ["unk", "cls", "sep", "pad", "mask"].map(|role| {
        let setting = &mut settings[format!("{role}_token")];
        let text =
            token_text(setting).map_or_else(|| format!("[{}]", role.to_uppercase()), str::to_owned);
        *setting = text.clone().into();
        json!([text, vocabulary.get(&text)])
    });
    Ok(Some(json!({
        "added_tokens": added_tokens(files, &settings, &vocabulary)?,
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "strip_accents": settings["strip_accents"],
            "lowercase": settings["do_lower_case"] != false,
            "handle_chinese_chars": settings["tokenize_chinese_chars"] != false,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": first, "sep": last},
        "model": {
            "type": "WordPiece", "vocab": vocabulary, "unk_token": unknown[0],
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    })))
}

/// The normalizer and the pre-tokenizer, which such a tokenizer has in its class and in no file.
fn steps_of_class(settings: &Value) -> Result<(Value, Value)> {
    let adds_space = settings["add_prefix_space"] == true;
    let class = settings["tokenizer_class"].as_str().unwrap_or("none");
    match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" => Ok((Value::Null, byte_level(true, adds_space))),
        "Qwen2Tokenizer" => Ok((json!({"type": "NFC"}), regex_pre_tokenizer(QWEN_2_PATTERN, adds_space))),
        _ => Err(Fault::UnsupportedTokenizer.because(format!(
            "`vocab.json` and `merges.txt` do not say how text is split, and quantd knows that for the \
             `tokenizer_class` GPT2Tokenizer and Qwen2Tokenizer, not for `{}`; load the tokenizer in \
             transformers and save it again, which writes `{TOKENIZER}`",
            excerpt(class)
        ))),
    }
}

/// Returns them in order of id. A token that the settings give a role counts as added.
fn added_tokens(
    files: &[InputFile],
    settings: &Value,
    vocabulary: &BTreeMap<String, u64>,
) -> Result<Vec<Value>> {
    let listed: BTreeMap<String, u64> = read_or_default(files, "added_tokens.json")?;
    let mut added = BTreeMap::from_iter(listed.iter().map(|(text, &id)| (id, (&text[..], false))));
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let token = token_text(token).map(|text| (text, token["special"] == true));
        added.extend(id.parse().ok().zip(token));
    }
    let roles =
        settings.as_object().into_iter().flatten().filter(|(key, _)| key.contains("_token"));
    let named =
        roles.flat_map(|(_, role)| role.as_array().map_or(std::slice::from_ref(role), |all| all));
    for text in named.filter_map(token_text) {
        added.extend(listed.get(text).or(vocabulary.get(text)).map(|&id| (id, (text, true))));
    }
    Ok(added.into_iter().map(|(id, (text, special))| added_token(id, text, special)).collect())
}

/// Refuses a tokenizer with far fewer tokens than the model has embeddings. Those are padded, but by
/// a few in a hundred at most.
pub fn check_coverage(tokens: u64, embeddings: u64) -> Result<()> {
    const PADDING: u64 = 256;
    if tokens + PADDING.max(embeddings / 8) >= embeddings {
        return Ok(());
    }
    Err(Fault::UnsupportedTokenizer.because(format!(
        "the tokenizer has {tokens} tokens, and the model {embeddings} embeddings; {SEND_OWN}"
    )))
}

/// Checks a `tokenizer.json` that the result copies. Only added tokens may lack an embedding, as
/// some released models' do.
pub fn check_fit(files: &[InputFile], embeddings: u64) -> Result<()> {
    #[derive(Deserialize)]
    struct Sizes {
        #[serde(default)]
        added_tokens: Vec<IgnoredAny>,
        model: Vocabulary,
    }
    #[derive(Deserialize)]
    struct Vocabulary {
        vocab: Entries<IgnoredAny>,
    }
    let file = find(files, TOKENIZER).filter(|file| file.source.is_fully_readable());
    let Some(file) = file else { return Ok(()) };
    // Another kind of tokenizer is its loader's to judge.
    let Ok(Sizes { added_tokens, model }) = json::parse(&read_whole(file)?) else { return Ok(()) };
    let tokens = model.vocab.0.len() as u64;
    if tokens > embeddings {
        return Err(Fault::UnsupportedTokenizer.because(format!(
            "`{TOKENIZER}` has {tokens} tokens, and the model only {embeddings} embeddings; {SEND_OWN}"
        )));
    }
    // transformers also adds the tokens that only the settings list.
    let settings = settings(files).unwrap_or_default();
    let listed = settings["added_tokens_decoder"].as_object().map_or(0, Map::len);
    check_coverage(tokens + added_tokens.len().max(listed) as u64, embeddings)
}

//! The small files beside the weights: the model's configuration, tokenizer and so on.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{InputFile, kinds, sniff};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{json, text};
use crate::engine::io::SourceExt;

pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The setting with which `config.json` names the file that transformers is to load.
pub const WEIGHTS_KEY: &str = "transformers_weights";
/// The extensions of the files that a loader may read.
const LOADER_EXTENSIONS: [&str; 8] =
    ["jinja", "json", "model", "py", "spm", "tiktoken", "txt", "vocab"];
/// The largest JSON or text file that is read whole.
const MAX_TEXT_BYTES: u64 = 64 << 20;
/// A plan may hold this many copies of the configuration at one time.
const CONFIG_COPIES: u64 = 5;
/// Loaders look for these by exact name.
const LOADER_NAMES: [&str; 15] = [
    CONFIG,
    ADAPTER_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

pub fn read_whole(file: &InputFile) -> Result<Vec<u8>> {
    let size = file.source.size();
    if size > MAX_TEXT_BYTES {
        let message =
            format!("the file has {size} bytes; the limit for its kind is {MAX_TEXT_BYTES}");
        return Err(Fault::LimitExceeded.because(message).in_file(&file.path));
    }
    Ok(file.source.read_up_to(0, size)?)
}

pub fn read_json<T: DeserializeOwned>(file: &InputFile) -> Result<T> {
    let bytes = read_whole(file)?;
    let parse = || match file.path.as_str() {
        CONFIG => json::parse_copied(CONFIG_COPIES, &bytes),
        _ => json::parse(&bytes),
    };
    let parsed = sniff::lfs_pointer(&bytes[..bytes.len().min(64)]).map_or_else(parse, Err);
    parsed.map_err(|error| error.in_file(&file.path))
}

/// Decodes the file, and turns CRLF into LF.
pub fn read_text(file: &InputFile) -> Result<String> {
    let bytes = read_whole(file)?;
    let text = json::decode_text(&bytes).map_err(|error| error.in_file(&file.path))?;
    Ok(text::normalize_crlf(&text))
}

pub fn find<'f>(files: &'f [InputFile], path: &str) -> Option<&'f InputFile> {
    files.iter().find(|file| file.path == path)
}

pub fn read_or_default<T: DeserializeOwned + Default>(
    files: &[InputFile],
    path: &str,
) -> Result<T> {
    find(files, path).map_or_else(|| Ok(T::default()), read_json)
}

pub fn config(files: &[InputFile]) -> Result<Option<Value>> {
    find(files, CONFIG).map(|file| read_json::<Map<_, _>>(file).map(Value::Object)).transpose()
}

/// Takes out what only a file's content shows to be no part of the model: a pointer to a file that no
/// loader reads, and a large copy of the weights under an unusual name.
pub fn take_stray_files(files: &mut Vec<InputFile>, weight_bytes: u64) -> Result<Vec<InputFile>> {
    let mut strays = Vec::new();
    for file in std::mem::take(files) {
        let is_read = kinds::is_in_module(&file.path)
            || kinds::is_projector(&file.path)
            || LOADER_EXTENSIONS.contains(&kinds::extension(&file.path).as_str());
        let start = if is_read { Vec::new() } else { file.source.first_bytes()? };
        let is_copy = sniff::is_weights(&start) && file.source.size() > weight_bytes / 4;
        if is_copy || sniff::lfs_pointer(&start).is_some() { &mut strays } else { &mut *files }
            .push(file);
    }
    Ok(strays)
}

/// Gives the files that loaders read their usual name, encoding and line ends, since loaders
/// accept no others. Every other file is left as it is.
pub fn clean(mut files: Vec<InputFile>) -> Result<Vec<InputFile>> {
    for file in &mut files {
        let start = file.source.first_bytes()?;
        if let Some(error) = sniff::lfs_pointer(&start) {
            return Err(error.in_file(&file.path));
        }
        let Some(name) = LOADER_NAMES.iter().find(|name| name.eq_ignore_ascii_case(&file.path))
        else {
            continue;
        };
        file.path = (*name).to_owned();
        if !name.ends_with(".model") && (text::decode(&start).had_mark || start.contains(&b'\r')) {
            file.source = Arc::new(read_text(file)?.into_bytes());
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}

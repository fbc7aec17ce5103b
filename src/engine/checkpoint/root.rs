//! Finds the model's own folder among those around it.

use std::collections::BTreeSet;

use super::kinds::{is_adapter, is_training_state, preference};
use super::{ADAPTER_CONFIG, CONFIG, InputFile, side_files};
use crate::engine::base::error::Result;

const SNAPSHOTS: &str = "snapshots/";
const SETTINGS: [&str; 2] = [CONFIG, ADAPTER_CONFIG];
const TOKENIZERS: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];
/// With one of these files, the subfolders are parts of one model.
const LISTS: [&str; 2] = ["modules.json", "model_index.json"];

/// Makes the paths start in the model's folder. Returns the files that lie outside it.
pub fn enter(files: &mut Vec<InputFile>) -> Result<Vec<InputFile>> {
    strip_common_folder(files);
    if let Some(folder) = only_adapter(files) {
        return Ok(join_top(files, &folder));
    }
    let Some(folder) = main_snapshot(files)?.or_else(|| only_model(files)) else {
        return Ok(Vec::new());
    };
    let outside = files.extract_if(.., |file| !file.path.starts_with(&folder)).collect();
    strip_common_folder(files);
    Ok(outside)
}

/// An archive or a dropped folder usually wraps the model in one folder of its own.
fn strip_common_folder(files: &mut [InputFile]) {
    while let Some((folder, _)) = files.first().and_then(|file| file.path.split_once('/')) {
        let prefix = format!("{folder}/");
        if !files.iter().all(|file| file.path.starts_with(&prefix)) {
            return;
        }
        files.iter_mut().for_each(|file| file.path.replace_range(..prefix.len(), ""));
    }
}

/// The Hugging Face cache has a folder for each revision, and names the current one in a file.
fn main_snapshot(files: &[InputFile]) -> Result<Option<String>> {
    let revision = side_files::find(files, "refs/main").map(side_files::read_text).transpose()?;
    let folder = revision.map(|revision| format!("{SNAPSHOTS}{}/", revision.trim()));
    Ok(folder.filter(|folder| files.iter().any(|file| file.path.starts_with(folder))))
}

/// PEFT saves an adapter that has a name in a folder of that name, and the tokenizer stays above it.
fn only_adapter(files: &[InputFile]) -> Option<String> {
    let paths = files.iter().map(|file| file.path.as_str());
    let mut weights = paths.filter(|path| preference(path).is_some() && !is_training_state(path));
    let (folder, name) = weights.next()?.split_once('/')?;
    let has_config = side_files::find(files, &format!("{folder}/{ADAPTER_CONFIG}")).is_some();
    (is_adapter(name) && has_config && weights.next().is_none()).then(|| format!("{folder}/"))
}

/// Moves a folder's files to the top, and returns the files that they replace.
fn join_top(files: &mut Vec<InputFile>, folder: &str) -> Vec<InputFile> {
    let inner = files.iter().filter_map(|file| Some(file.path.strip_prefix(folder)?.to_owned()));
    let inner = BTreeSet::from_iter(inner);
    let replaced = files.extract_if(.., |file| inner.contains(&file.path)).collect();
    for file in files.iter_mut().filter(|file| file.path.starts_with(folder)) {
        file.path.replace_range(..folder.len(), "");
    }
    replaced
}

/// The one folder that has the weights nearest the top, if the rest of the model is there too.
fn only_model(files: &[InputFile]) -> Option<String> {
    let paths = files.iter().map(|file| file.path.as_str());
    let weights = paths.filter(|path| preference(path).is_some() && !is_training_state(path));
    let folders = weights.map(|path| &path[..path.rfind('/').map_or(0, |slash| slash + 1)]);
    let folders = BTreeSet::from_iter(folders.map(|folder| (folder.matches('/').count(), folder)));
    let mut nearest = folders.into_iter();
    let (depth, folder) = nearest.next()?;
    let is_only = depth > 0 && nearest.next().is_none_or(|(next, _)| next > depth);
    let has = |folder: &str, names: &[&str]| {
        names.iter().any(|name| side_files::find(files, &format!("{folder}{name}")).is_some())
    };
    let is_whole = has(folder, &SETTINGS) && (has(folder, &TOKENIZERS) || !has("", &TOKENIZERS));
    let is_model =
        folder.starts_with(SNAPSHOTS) || (is_whole && !has("", &SETTINGS) && !has("", &LISTS));
    (is_only && is_model).then(|| folder.to_owned())
}

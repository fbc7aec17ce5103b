//! Decides which files of a folder are the weights, which travel with them, and which are ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::{InputFile, imatrix, side_files, sniff};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::containers::packed;
use crate::engine::io::{Source, SourceExt};
use crate::engine::tensor::Tensor;

/// Extensions of weight files that can be read, in order of preference.
const READABLE: [&[&str]; 4] = [&["safetensors"], &["bpk"], &PYTORCH, &["gguf"]];
const PYTORCH: [&str; 4] = ["bin", "pt", "pth", "ckpt"];
/// What trainers save beside the weights, under the same extensions.
const TRAINING_STATE: [&str; 5] = ["optim", "scheduler", "rng_state", "training_args", "scaler"];
const UNREADABLE: [&str; 8] =
    ["h5", "msgpack", "onnx", "onnx_data", "ot", "tflite", "mlmodel", "pb"];
/// Names that mark the main copy of the weights when there are several.
const MAIN_NAMES: [&str; 4] = ["model.safetensors", "model.bpk", "pytorch_model.bin", "policy.pth"];
const LITTER: [&str; 7] =
    [".git", ".gitattributes", ".cache", ".ds_store", "__macosx", "__pycache__", "thumbs.db"];

pub struct Folder {
    pub weights: Vec<InputFile>,
    pub side_files: Vec<InputFile>,
    pub ignored: Vec<InputFile>,
    pub imatrix: Option<InputFile>,
    index: Option<Index>,
}

#[derive(Deserialize)]
struct Index {
    #[serde(skip)]
    path: String,
    #[serde(skip)]
    source: Option<Arc<dyn Source>>,
    weight_map: BTreeMap<String, String>,
}

impl Folder {
    pub fn sort(mut files: Vec<InputFile>) -> Result<Self> {
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let imatrix = take_imatrix(&mut files)?;
        let alone = files.len() == 1;
        let (litter, mut files): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| !alone && is_litter(&file.path));
        strip_common_folder(&mut files);
        let index = read_index(&files)?;
        let chosen = match &index {
            Some(index) => index.shards(&files)?,
            None if alone => vec![files[0].path.clone()],
            None => choose_without_index(&files)?,
        };
        if index.is_none() {
            check_numbering(&chosen)?;
        }
        let (weights, others): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| chosen.contains(&file.path));
        let used_index = index.as_ref().map(|index| &index.path);
        let (copies, side_files): (Vec<_>, Vec<_>) = (others.into_iter())
            .filter(|file| Some(&file.path) != used_index)
            .partition(|file| is_other_copy(&file.path));
        let ignored = copies.into_iter().chain(litter).collect();
        Ok(Self { weights, side_files, ignored, imatrix, index })
    }

    /// Every file but the ignored ones, which is all that an import has to fetch.
    pub fn into_needed(self) -> Vec<InputFile> {
        let index = self
            .index
            .and_then(|index| Some(InputFile { path: index.path, source: index.source? }));
        self.weights.into_iter().chain(self.side_files).chain(index).chain(self.imatrix).collect()
    }

    /// The index and the shards have to agree in both directions.
    pub fn check_index(&self, tensors: &[Tensor]) -> Result<()> {
        let Some(Index { path, weight_map, .. }) = &self.index else { return Ok(()) };
        let present: BTreeSet<_> = tensors.iter().flat_map(packed::stored_names).collect();
        let absent: Vec<_> = weight_map.keys().filter(|name| !present.contains(*name)).collect();
        let unlisted: Vec<_> =
            present.iter().filter(|name| !weight_map.contains_key(*name)).collect();
        let problem = match (absent.is_empty(), unlisted.is_empty()) {
            (true, true) => return Ok(()),
            (false, _) => format!("lists tensors that no shard holds: {}", names::list(&absent)),
            (_, false) => {
                format!("does not list tensors that the shards hold: {}", names::list(&unlisted))
            }
        };
        Err(Fault::IndexMismatch
            .because(format!("`{path}` {problem}; are they from the same save?")))
    }
}

impl Index {
    fn shards(&self, files: &[InputFile]) -> Result<Vec<String>> {
        let paths: BTreeMap<_, _> =
            files.iter().map(|file| (file.path.to_lowercase(), &file.path)).collect();
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for shard in self.weight_map.values().collect::<BTreeSet<_>>() {
            match paths.get(&shard.trim_start_matches("./").to_lowercase()) {
                Some(&path) => found.push(path.clone()),
                None => missing.push(shard),
            }
        }
        if found.is_empty() && missing.is_empty() {
            return Err(Fault::NoWeights.because(format!("`{}` lists no tensors", self.path)));
        }
        missing_shards(&format!("`{}` lists", self.path), &missing).map(|()| found)
    }
}

fn missing_shards<T: AsRef<str>>(evidence: &str, missing: &[T]) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let all: Vec<_> =
        missing.iter().take(1000).map(|name| format!("`{}`", name.as_ref())).collect();
    let (count, all) = (missing.len(), all.join(", "));
    Err(Fault::MissingShards
        .because(format!("{evidence} shards that are missing ({count}): {all}")))
}

fn take_imatrix(files: &mut Vec<InputFile>) -> Result<Option<InputFile>> {
    let mut found = Vec::new();
    for index in (0..files.len()).rev() {
        if files.len() > 1 && !is_litter(&files[index].path) && imatrix::is_imatrix(&files[index])?
        {
            found.push(files.remove(index));
        }
    }
    if found.len() > 1 {
        let paths = names::list(&found.iter().map(|file| &file.path).collect::<Vec<_>>());
        return Err(Fault::InvalidImatrix
            .because(format!("there are several importance matrices: {paths}; send one")));
    }
    Ok(found.pop())
}

fn is_litter(path: &str) -> bool {
    path.to_lowercase().split('/').any(|part| LITTER.contains(&part) || part.starts_with("._"))
}

fn extension(path: &str) -> String {
    path.rsplit_once('.').map(|(_, extension)| extension.to_lowercase()).unwrap_or_default()
}

/// Weights that were not chosen, and their indexes. sentence-transformers keeps further layers in
/// numbered folders such as `2_Dense`, and those belong to the model.
fn is_other_copy(path: &str) -> bool {
    let extension = extension(path);
    let known = READABLE.into_iter().flatten().chain(&UNREADABLE).any(|&known| known == extension);
    let in_module = path.starts_with(|c: char| c.is_ascii_digit()) && path.contains('/');
    (known || path.to_lowercase().ends_with(".index.json")) && !in_module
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

/// The index of the preferred copy of the weights, unless a single main file is preferred to it.
fn read_index(files: &[InputFile]) -> Result<Option<Index>> {
    let rank = |file: &InputFile| {
        let path = file.path.to_lowercase();
        let weights = path.strip_suffix(".index.json").unwrap_or(&path);
        let is_main = MAIN_NAMES.contains(&weights);
        let format = READABLE
            .iter()
            .position(|extensions| extensions.contains(&extension(weights).as_str()))?;
        let is_index = weights != path;
        ((is_index || is_main) && !path.contains('/')).then_some((format, !is_main, !is_index))
    };
    let best =
        files.iter().filter_map(|file| Some((rank(file)?, file))).min_by_key(|(rank, _)| *rank);
    let Some(((_, _, false), file)) = best else { return Ok(None) };
    let (path, source) = (file.path.clone(), Some(file.source.clone()));
    Ok(Some(Index { path, source, ..side_files::read_json(file)? }))
}

fn choose_without_index(files: &[InputFile]) -> Result<Vec<String>> {
    let format = |path: &str| {
        READABLE.iter().position(|extensions| extensions.contains(&extension(path).as_str()))
    };
    let rank = |path: &String| {
        let lower = path.to_lowercase();
        let is_training_state = PYTORCH.contains(&extension(path).as_str())
            && TRAINING_STATE.iter().any(|word| lower.contains(word));
        Some((
            is_training_state,
            path.matches('/').count(),
            !MAIN_NAMES.contains(&lower.as_str()),
            format(path)?,
        ))
    };
    let Some(best) = files.iter().filter_map(|file| rank(&file.path)).min() else {
        return choose_by_content(files);
    };
    let chosen: Vec<_> = files
        .iter()
        .map(|file| file.path.clone())
        .filter(|path| rank(path) == Some(best))
        .collect();
    let folders: BTreeSet<_> =
        chosen.iter().map(|path| path.rsplit_once('/').map(|(folder, _)| folder)).collect();
    if folders.len() > 1 {
        let message = format!(
            "there are weights in several folders: {}; send one model",
            names::list(&chosen)
        );
        return Err(Fault::AmbiguousWeights.because(message));
    }
    Ok(chosen)
}

fn choose_by_content(files: &[InputFile]) -> Result<Vec<String>> {
    let mut chosen = Vec::new();
    for file in files {
        if sniff::is_weights(&file.source.first_bytes()?) {
            chosen.push(file.path.clone());
        }
    }
    if chosen.is_empty() {
        let paths: Vec<_> = files.iter().map(|file| &file.path).collect();
        let message =
            format!("no file holds weights that quantd can read; found {}", names::list(&paths));
        return Err(Fault::NoWeights.because(message));
    }
    Ok(chosen)
}

/// Names such as `model-00002-of-00003.safetensors` promise their siblings.
fn check_numbering(chosen: &[String]) -> Result<()> {
    let siblings = |path: &String| {
        let (before, after) = path.rsplit_once("-of-")?;
        let ((stem, number), (total, extension)) =
            (before.rsplit_once('-')?, after.split_once('.')?);
        let (_, count): (u16, u16) = (number.parse().ok()?, total.parse().ok()?);
        let name = |index: u16| {
            format!("{stem}-{index:0width$}-of-{total}.{extension}", width = number.len())
        };
        // Some tools count from zero, and then disagree on whether the total is the last number.
        let numbers =
            if chosen.contains(&name(0)) { 0..=count.saturating_sub(1) } else { 1..=count };
        Some(numbers.map(name).filter(|name| !chosen.contains(name)).collect::<Vec<_>>())
    };
    missing_shards("the file names imply", &chosen.iter().find_map(siblings).unwrap_or_default())
}

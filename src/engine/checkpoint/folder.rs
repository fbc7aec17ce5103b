//! Decides which files of a folder are the weights, which travel with them, and which are ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::bundled::BundledAdapter;
use super::config::stated_tie;
use super::graph_files::{self, SAMPLES};
use super::kinds::{self, is_junk, is_training_state, preference};
use super::{InputFile, imatrix, model_files, root, side_files, sniff};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::containers::packed;
use crate::engine::io::{Source, SourceExt};
use crate::engine::tensor::Tensor;

/// The folder under which an adapter's files join a checkpoint that they are sent with.
pub const ADAPTER_FOLDER: &str = "model.adapter/";

pub struct Folder {
    pub weights: Vec<InputFile>,
    pub side_files: Vec<InputFile>,
    pub ignored: Vec<InputFile>,
    pub bundled_adapter: BundledAdapter,
    /// The files of an adapter that was sent apart from the model.
    pub attached_adapter: Vec<InputFile>,
    pub imatrix: Option<InputFile>,
    /// An ONNX model keeps some of its tensors in these files.
    pub external_data: Vec<InputFile>,
    pub samples: Option<InputFile>,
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
    pub fn classify(mut files: Vec<InputFile>) -> Result<Self> {
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let is_alone = files.len() == 1;
        let sent = files.extract_if(.., |file| file.path == SAMPLES && !is_alone).last();
        let imatrix = take_imatrix(&mut files)?;
        let (mut attached, files): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| file.path.starts_with(ADAPTER_FOLDER));
        attached.iter_mut().for_each(|file| file.path.replace_range(..ADAPTER_FOLDER.len(), ""));
        let mut folder = Self { imatrix, ..Self::of_one_model(files)? };
        folder.ignored.extend(sent.and_then(|sent| folder.samples.replace(sent)));
        if !attached.is_empty() {
            let mut adapter = Self::of_one_model(attached)?;
            folder.ignored.append(&mut adapter.ignored);
            folder.attached_adapter = adapter.into_needed();
        }
        Ok(folder)
    }

    fn of_one_model(files: Vec<InputFile>) -> Result<Self> {
        let alone = files.len() == 1;
        let (mut ignored, mut files): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| !alone && is_junk(&file.path));
        ignored.extend(root::enter(&mut files)?);
        let mut bundled_adapter = BundledAdapter::take(&mut files, &mut ignored);
        if let Some((subfolder, within)) = &mut bundled_adapter.nested {
            let mut adapter = Self::classify(std::mem::take(within))?;
            ignored.extend(adapter.ignored.drain(..).map(|file| file.under(subfolder)));
            *within = adapter.into_needed();
        }
        let named = named_by_config(&files);
        let index = read_index(&files, &named)?;
        let chosen = match (&index, named) {
            (Some(index), _) => index.shards(&files)?,
            (None, Some(named)) => vec![named],
            (None, None) if alone => vec![files[0].path.clone()],
            (None, None) => graph_files::choose(&files)?
                .map_or_else(|| choose_without_index(&files), |it| Ok(vec![it]))?,
        };
        if index.is_none() {
            check_numbering(&chosen)?;
        }
        let (weights, mut others): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| chosen.contains(&file.path));
        others.retain(|file| index.as_ref().is_none_or(|index| index.path != file.path));
        let graph = weights.first().filter(|file| kinds::is_graph(&file.path));
        let samples = graph.and_then(|graph| graph_files::take_samples(graph, &mut others));
        let external_data = graph.map(|graph| graph_files::take_external_data(graph, &mut others));
        let external_data = external_data.transpose()?.unwrap_or_default();
        let (copies, mut side_files) = kinds::split_off_copies(others, &weights);
        let ignored = [copies, model_files::take_unrelated(&mut side_files)?, ignored].concat();
        let attached_adapter = Vec::new();
        Ok(Self {
            weights,
            side_files,
            ignored,
            bundled_adapter,
            attached_adapter,
            imatrix: None,
            external_data,
            samples,
            index,
        })
    }

    /// Returns every file but the ignored ones, which is all that an import has to fetch.
    pub fn into_needed(self) -> Vec<InputFile> {
        let index = self
            .index
            .and_then(|index| Some(InputFile { path: index.path, source: index.source? }));
        let attached = self.attached_adapter.into_iter().map(InputFile::of_adapter).collect();
        let files = [
            self.weights,
            self.external_data,
            self.side_files,
            self.bundled_adapter.into_files(),
            attached,
        ]
        .concat();
        files.into_iter().chain(index).chain(self.imatrix).chain(self.samples).collect()
    }

    /// The index and the shards have to agree in both directions, but for what loaders make by themselves.
    pub fn check_index(&self, tensors: &[Tensor], config: Option<&Value>) -> Result<()> {
        let Some(Index { path, weight_map, .. }) = &self.index else { return Ok(()) };
        let present: BTreeSet<_> = tensors.iter().flat_map(packed::stored_names).collect();
        let ties_head = config.is_some_and(|config| stated_tie(config) != Some(false));
        let is_needed = |name: &&String| {
            !(name.ends_with("rotary_emb.inv_freq")
                || (ties_head && name.ends_with("lm_head.weight")))
        };
        let absent = weight_map.keys().filter(|name| !present.contains(*name));
        let absent: Vec<_> = absent.filter(is_needed).collect();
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

fn missing_shards<T: AsRef<str>>(origin: &str, missing: &[T]) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let all: Vec<_> =
        missing.iter().take(1000).map(|name| format!("`{}`", name.as_ref())).collect();
    let (count, all) = (missing.len(), all.join(", "));
    Err(Fault::MissingShards.because(format!("{origin} shards that are missing ({count}): {all}")))
}

fn take_imatrix(files: &mut Vec<InputFile>) -> Result<Option<InputFile>> {
    let mut found = Vec::new();
    for index in (0..files.len()).rev() {
        if files.len() > 1 && !is_junk(&files[index].path) && imatrix::is_imatrix(&files[index])? {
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

/// The file that `config.json` tells transformers to load in place of the usual ones. A damaged
/// configuration is refused later.
fn named_by_config(files: &[InputFile]) -> Option<String> {
    let config = side_files::config(files).ok()??;
    let named = config[side_files::WEIGHTS_KEY].as_str()?;
    Some(side_files::find(files, named)?.path.clone())
}

/// The index of the preferred copy of the weights. As in transformers, a single file wins over an
/// index of the same format, which is what an earlier save in shards leaves behind.
fn read_index(files: &[InputFile], named: &Option<String>) -> Result<Option<Index>> {
    let rank = |file: &InputFile| {
        let path = file.path.to_lowercase();
        let weights = path.strip_suffix(".index.json").unwrap_or(&path);
        let is_main = kinds::is_main(weights);
        let is_index = weights != path;
        let is_named = named.as_ref() == Some(&file.path);
        let is_candidate = is_named || ((is_index || is_main) && !path.contains('/'));
        is_candidate.then_some((!is_named, preference(weights)?, !is_main, is_index))
    };
    let best =
        files.iter().filter_map(|file| Some((rank(file)?, file))).min_by_key(|(rank, _)| *rank);
    let Some(((.., true), file)) = best else { return Ok(None) };
    let (path, source) = (file.path.clone(), Some(file.source.clone()));
    Ok(Some(Index { path, source, ..side_files::read_json(file)? }))
}

fn choose_without_index(files: &[InputFile]) -> Result<Vec<String>> {
    let rank = |path: &String| {
        let is_main = kinds::is_main(path) || kinds::is_adapter(path);
        let depth = path.matches('/').count();
        let is_extra = is_training_state(path) || kinds::is_projector(path);
        Some((is_extra, depth, !is_main, preference(path)?, kinds::is_variant(path)))
    };
    let Some(best) = files.iter().filter_map(|file| rank(&file.path)).min() else {
        return choose_by_content(files);
    };
    let paths = files.iter().map(|file| &file.path);
    let chosen = Vec::from_iter(paths.filter(|path| rank(path) == Some(best)).cloned());
    let folders: BTreeSet<_> =
        chosen.iter().map(|path| path.rsplit_once('/').map(|(folder, _)| folder)).collect();
    if folders.len() > 1 {
        let paths = names::list(&chosen);
        let message = format!("there are weights in several folders: {paths}; send one model");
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

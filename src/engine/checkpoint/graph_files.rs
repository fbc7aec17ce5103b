//! Finds an ONNX model among a folder's files, with its external data and its samples.

use std::sync::Arc;

use super::kinds::{extension, is_graph, is_training_state, preference};
use super::{InputFile, model_files, sniff};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::io::{Source, SourceExt};

/// The name under which samples join a checkpoint that they are sent with.
pub const SAMPLES: &str = "model.samples";
/// A file of such a name beside an ONNX model holds its samples, unless others are sent.
const SAMPLE_NAMES: [&str; 2] = ["samples.npz", "samples.safetensors"];
const MAIN_NAME: &str = "model.onnx";

fn folder_of(path: &str) -> &str {
    &path[..path.rfind('/').map_or(0, |slash| slash + 1)]
}

fn name_of(path: &str) -> String {
    path[folder_of(path).len()..].to_lowercase()
}

/// Returns the ONNX file that is the model, if the folder has no other weights. External data may have
/// any name, even that of a PyTorch file.
pub fn choose(files: &[InputFile]) -> Result<Option<String>> {
    let rank = |path: &str| (name_of(path) != MAIN_NAME, path.matches('/').count());
    let graphs =
        Vec::from_iter(files.iter().map(|file| file.path.as_str()).filter(|path| is_graph(path)));
    let Some(best) = graphs.iter().map(|path| rank(path)).min() else { return Ok(None) };
    for file in files.iter().filter(|file| !is_training_state(&file.path) && !is_samples(file)) {
        let is_weights = preference(&file.path).is_some()
            && (extension(&file.path) != "bin" || sniff::is_weights(&file.source.first_bytes()?));
        if is_weights {
            return Ok(None);
        }
    }
    match Vec::from_iter(graphs.into_iter().filter(|path| rank(path) == best))[..] {
        [only] => Ok(Some(only.to_owned())),
        ref several => Err(Fault::AmbiguousWeights.because(format!(
            "there are several ONNX models: {}; send one of them",
            names::list(several)
        ))),
    }
}

fn is_samples(file: &InputFile) -> bool {
    SAMPLE_NAMES.contains(&name_of(&file.path).as_str())
}

/// Takes out the samples that lie beside the `model`.
pub fn take_samples(model: &InputFile, files: &mut Vec<InputFile>) -> Option<InputFile> {
    let is_beside =
        |file: &InputFile| is_samples(file) && folder_of(&file.path) == folder_of(&model.path);
    Some(files.remove(files.iter().position(is_beside)?))
}

/// Takes out the files that the `model` names. It is read only if some file could be among them.
pub fn take_external_data(model: &InputFile, files: &mut Vec<InputFile>) -> Result<Vec<InputFile>> {
    if files.iter().all(|file| is_graph(&file.path) || model_files::is_part_of_model(&file.path)) {
        return Ok(Vec::new());
    }
    let named =
        sniff::graph_data_paths(&model.source).map_err(|error| error.in_file(&model.path))?;
    let is_named = |file: &mut InputFile| {
        file.path.strip_prefix(folder_of(&model.path)).is_some_and(|it| named.contains(it))
    };
    Ok(files.extract_if(.., is_named).collect())
}

/// Returns what finds the `model`'s external data. It knows only the checkpoint's own files, so no path
/// in a model can lead anywhere else.
pub fn resolver<'a>(
    model: &'a InputFile,
    data: &'a [InputFile],
) -> impl FnMut(&str) -> Option<Arc<dyn Source>> + 'a {
    |path| {
        let path = format!("{}{path}", folder_of(&model.path));
        data.iter().find(|file| file.path == path).map(|file| file.source.clone())
    }
}

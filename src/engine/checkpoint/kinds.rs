//! Tells from a file's path whether it holds weights, a trainer's state or junk.

use std::collections::BTreeSet;

use super::InputFile;

/// The extensions are in order of preference.
const READABLE: [&[&str]; 4] = [&["safetensors"], &["bpk"], &PYTORCH, &["gguf"]];
const PYTORCH: [&str; 4] = ["bin", "pt", "pth", "ckpt"];
/// An ONNX file is the model only where there are no other weights.
const OTHER_WEIGHTS: [&str; 14] = [
    "distcp",
    "engine",
    "ggml",
    "h5",
    "keras",
    "mlmodel",
    "msgpack",
    "nemo",
    "onnx",
    "onnx_data",
    "ot",
    "pb",
    "pdparams",
    "tflite",
];
/// These names mark the main copy of the weights when there are several.
const MAIN_NAMES: [&str; 6] = [
    "model.safetensors",
    "model.bpk",
    "pytorch_model.bin",
    "policy.pth",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
];
/// The first two names are PEFT's, and the last is mlx-lm's.
const ADAPTER_WEIGHTS: [&str; 3] =
    ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"];
/// Trainers save their state under these names, with the extensions of weights.
const TRAINING_STATE: [&str; 5] = ["optim", "scheduler", "rng_state", "training_args", "scaler"];
/// The other files and folders that trainers leave have these prefixes.
const TRAINING_LOGS: [&str; 7] = [
    "checkpoint-",
    "events.out.tfevents",
    "global_step",
    "runs/",
    "trainer_state.json",
    "wandb/",
    "zero_to_fp32.py",
];
/// These mark a copy of the weights in another type, as in `model.fp16.safetensors`.
const VARIANTS: [&str; 5] = ["fp16", "bf16", "fp32", "non_ema", "ema"];
const JUNK: [&str; 7] =
    [".git", ".gitattributes", ".cache", ".ds_store", "__macosx", "__pycache__", "thumbs.db"];

pub fn is_junk(path: &str) -> bool {
    path.to_lowercase().split('/').any(|part| JUNK.contains(&part) || part.starts_with("._"))
}

pub fn extension(path: &str) -> String {
    path.rsplit_once('.').map(|(_, extension)| extension.to_lowercase()).unwrap_or_default()
}

/// Ranks a file's format, the best lowest. Returns `None` if it is not named as readable weights are.
pub fn preference(path: &str) -> Option<usize> {
    READABLE.iter().position(|extensions| extensions.contains(&extension(path).as_str()))
}

pub fn is_training_state(path: &str) -> bool {
    let lower = path.to_lowercase();
    PYTORCH.contains(&extension(path).as_str())
        && TRAINING_STATE.iter().any(|word| lower.contains(word))
}

pub fn is_graph(path: &str) -> bool {
    extension(path) == "onnx"
}

pub fn is_safetensors(path: &str) -> bool {
    extension(path) == "safetensors"
}

pub fn is_main(path: &str) -> bool {
    MAIN_NAMES.contains(&path.to_lowercase().as_str())
}

pub fn is_adapter(path: &str) -> bool {
    ADAPTER_WEIGHTS.contains(&path.to_lowercase().as_str())
}

/// llama.cpp loads a vision or audio tower from such a file, beside a GGUF model.
pub fn is_projector(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    extension(name) == "gguf" && name.to_lowercase().contains("mmproj")
}

pub fn is_variant(path: &str) -> bool {
    let mut tags =
        path.split('.').skip(1).map(|part| part.split_once('-').map_or(part, |(tag, _)| tag));
    tags.any(|tag| VARIANTS.contains(&tag))
}

/// sentence-transformers keeps further layers in folders such as `2_Dense`, which belong to the model.
pub fn is_in_module(path: &str) -> bool {
    let number = path.split_once('/').and_then(|(folder, _)| folder.split_once('_'));
    number.is_some_and(|(number, _)| number.parse::<u8>().is_ok())
}

pub fn is_weights_or_index(path: &str) -> bool {
    let extension = extension(path);
    let is_index = extension == "json" && path.to_lowercase().contains(".index.");
    (preference(path).is_some() || OTHER_WEIGHTS.contains(&extension.as_str()) || is_index)
        && !is_in_module(path)
}

/// Parts the files beside the chosen `weights` into those that are no part of the model, and the rest.
/// A folder that holds another copy of the weights goes with that copy.
pub fn split_off_copies(
    files: Vec<InputFile>,
    weights: &[InputFile],
) -> (Vec<InputFile>, Vec<InputFile>) {
    let folder = |file: &InputFile| file.path.split_once('/').map(|(folder, _)| folder.to_owned());
    let with_copies =
        files.iter().filter(|file| is_weights_or_index(&file.path)).filter_map(folder);
    let with_weights = BTreeSet::from_iter(weights.iter().filter_map(folder));
    let with_copies = &BTreeSet::from_iter(with_copies) - &with_weights;
    let is_gguf = weights.iter().all(|file| extension(&file.path) == "gguf");
    files.into_iter().partition(|file| {
        (is_weights_or_index(&file.path) && !(is_gguf && is_projector(&file.path)))
            || TRAINING_LOGS.iter().any(|start| file.path.starts_with(start))
            || folder(file).is_some_and(|folder| with_copies.contains(&folder))
    })
}

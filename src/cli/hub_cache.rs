//! The files that the Hub's other clients have downloaded to this machine. They are only read.

use std::path::{Component, Path, PathBuf};

use super::environment::variable;
use crate::transfer::sources::split_hub_file;

fn folder() -> Option<PathBuf> {
    let under = |name: &str, rest: &str| Some(Path::new(&variable(name)?).join(rest));
    (under("HF_HUB_CACHE", "").or_else(|| under("HF_HOME", "hub")))
        .or_else(|| under("XDG_CACHE_HOME", "huggingface/hub"))
        .or_else(|| under("HOME", ".cache/huggingface/hub"))
}

pub fn is_offline() -> bool {
    let is_on = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
    variable("HF_HUB_OFFLINE").is_some_and(is_on)
}

pub fn stays_within(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

/// Returns the cached folder of hf://org/name@revision, which may hold only some of its files. For a
/// source that names an ONNX file, it returns that file.
pub fn snapshot(source: &str) -> Option<PathBuf> {
    let (name, file) = split_hub_file(source.split_once("://")?.1.trim_end_matches('/'));
    let (repository, revision) = name.split_once('@').unwrap_or((&name, "main"));
    let model = folder()?.join(format!("models--{}", repository.replace('/', "--")));
    let named = std::fs::read_to_string(model.join("refs").join(revision)).ok();
    let commit = named.as_deref().unwrap_or(revision).trim();
    let folder = Some(model.join("snapshots").join(commit))
        .filter(|it| stays_within(commit) && it.is_dir())?;
    let Some(file) = file else { return Some(folder) };
    Some(folder.join(&file)).filter(|it| stays_within(&file) && it.is_file())
}

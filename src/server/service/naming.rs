//! The name of a model, for a job that was given none.

use super::request::MAX_NAME_CHARACTERS;
use crate::engine::checkpoint::{InputFile, side_files};
use crate::transfer::sources::split_hub_file;

pub fn shortened(name: &str) -> String {
    name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARACTERS).collect()
}

fn last_part(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

/// Derives a name from a checkpoint's name, which may be the source that the checkpoint was fetched from.
pub fn of_label(label: &str) -> String {
    match label.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("hf") => {
            shortened(last_part(split_hub_file(rest).0.split('@').next().unwrap_or(rest)))
        }
        None if !label.starts_with('/') => shortened(label),
        _ => shortened(last_part(label)),
    }
}

/// Takes the first there is of: the files' folder, the name in their configuration, the `archive` that they
/// came in, and the largest file that is not an optimizer's.
pub fn of_files(files: &[InputFile], archive: Option<&str>) -> Option<String> {
    let rank = |file: &&InputFile| (!file.path.contains("optim"), file.source.size());
    let largest = &files.iter().max_by_key(rank)?.path;
    // The plan says what is wrong with a configuration.
    let config = side_files::config(files).ok().flatten().unwrap_or_default();
    let configured = ["_name_or_path", "model_type"].map(|key| config[key].as_str().map(last_part));
    let folder = largest.split_once('/').map(|(folder, _)| folder);
    let mut names = [folder]
        .into_iter()
        .chain(configured)
        .chain([archive.map(last_part)])
        .flatten()
        .chain([largest.as_str()]);
    names.find(|name| name.contains(char::is_alphanumeric)).map(shortened)
}

//! The ways in which people name a model on the Hub.

use crate::engine::checkpoint::{is_graph, is_weights_or_index};

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
const ARCHIVES: [&str; 4] = [".tar", ".tgz", ".gz", ".zip"];

pub fn is_id_part(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Turns `org/name`, or the address of a model's page or of an ONNX file's, into `hf://org/name@revision`.
pub fn hub_source(name: &str) -> Option<String> {
    let address = name.trim_start_matches("https://").trim_start_matches("http://");
    if let Some(path) = HOSTS.iter().find_map(|host| address.strip_prefix(host)) {
        let path = path.split(['?', '#']).next().unwrap_or(path).trim_end_matches('/');
        return match path.split('/').collect::<Vec<_>>()[..] {
            [_] | [_, _] => Some(format!("hf://{path}")),
            [org, model, "tree", revision] => Some(format!("hf://{org}/{model}@{revision}")),
            [org, model, "blob" | "resolve", revision, ref file @ ..] if is_graph(path) => {
                Some(format!("hf://{org}/{model}@{revision}/{}", file.join("/")))
            }
            _ => None,
        };
    }
    let id = name.split('@').next().unwrap_or(name);
    let is_file = is_weights_or_index(id) || ARCHIVES.iter().any(|ending| id.ends_with(ending));
    let (org, model) = id.split_once('/')?;
    (is_id_part(org) && is_id_part(model) && !is_file).then(|| format!("hf://{name}"))
}

/// Parts a name without its `hf://` into `org/name@revision` and the path of the ONNX file that it names, if
/// any. The revision may stand before that path, or after it.
pub fn split_hub_file(name: &str) -> (String, Option<String>) {
    let (place, revision) = name.split_once('@').unwrap_or((name, ""));
    let split = |text: &str, parts: usize| {
        let (slash, _) = text.match_indices('/').nth(parts - 1).filter(|_| is_graph(text))?;
        Some((text[..slash].to_owned(), text[slash + 1..].to_owned()))
    };
    if let Some((repository, file)) = split(place, 2) {
        return (repository + &name[place.len()..], Some(file));
    }
    match split(revision, if revision.starts_with("refs/") { 3 } else { 1 }) {
        Some((revision, file)) => (format!("{place}@{revision}"), Some(file)),
        None => (name.to_owned(), None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_told_from_its_repository_and_revision() {
        for (given, repository, file) in [
            ("o/n/onnx/m.onnx", "o/n", Some("onnx/m.onnx")),
            ("o/n/m.onnx@refs/pr/1", "o/n@refs/pr/1", Some("m.onnx")),
            ("o/n@abc/onnx/m.onnx", "o/n@abc", Some("onnx/m.onnx")),
            ("o/n@refs/pr/1/m.onnx", "o/n@refs/pr/1", Some("m.onnx")),
            ("o/n.onnx", "o/n.onnx", None),
            ("o/n@v1.onnx", "o/n@v1.onnx", None),
            ("o/n@refs/pr/1", "o/n@refs/pr/1", None),
        ] {
            assert_eq!(split_hub_file(given), (repository.into(), file.map(Into::into)), "{given}");
        }
    }

    #[test]
    fn ids_and_addresses_name_the_hub_and_paths_do_not() {
        for (given, expected) in [
            ("Qwen/Qwen2.5-0.5B", Some("hf://Qwen/Qwen2.5-0.5B")),
            ("org/name@refs/pr/1", Some("hf://org/name@refs/pr/1")),
            ("https://huggingface.co/org/name/?library=transformers", Some("hf://org/name")),
            ("hf.co/org/name/tree/v2", Some("hf://org/name@v2")),
            ("https://huggingface.co/org/name/blob/main/model.safetensors", None),
            ("hf.co/org/name/blob/main/onnx/m.onnx", Some("hf://org/name@main/onnx/m.onnx")),
            ("https://example.com/org/name", None),
            ("out/model.safetensors", None),
            ("out/model.tar.gz", None),
            ("./out/model", None),
            ("/srv/model", None),
            ("runs/a/b", None),
            ("model", None),
        ] {
            assert_eq!(hub_source(given).as_deref(), expected, "{given}");
        }
    }
}

//! The ways in which people name a model on the Hub.

use crate::engine::checkpoint::is_weights_or_index;

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
const ARCHIVES: [&str; 4] = [".tar", ".tgz", ".gz", ".zip"];

pub fn is_id_part(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Turns `org/name`, or the address of a model's page, into `hf://org/name@revision`.
pub fn hub_source(name: &str) -> Option<String> {
    let address = name.trim_start_matches("https://").trim_start_matches("http://");
    if let Some(path) = HOSTS.iter().find_map(|host| address.strip_prefix(host)) {
        let path = path.split(['?', '#']).next().unwrap_or(path).trim_end_matches('/');
        return match path.split('/').collect::<Vec<_>>()[..] {
            [_] | [_, _] => Some(format!("hf://{path}")),
            [org, model, "tree", revision] => Some(format!("hf://{org}/{model}@{revision}")),
            _ => None,
        };
    }
    let id = name.split('@').next().unwrap_or(name);
    let is_file = is_weights_or_index(id) || ARCHIVES.iter().any(|ending| id.ends_with(ending));
    let (org, model) = id.split_once('/')?;
    (is_id_part(org) && is_id_part(model) && !is_file).then(|| format!("hf://{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_addresses_name_the_hub_and_paths_do_not() {
        for (given, expected) in [
            ("Qwen/Qwen2.5-0.5B", Some("hf://Qwen/Qwen2.5-0.5B")),
            ("org/name@refs/pr/1", Some("hf://org/name@refs/pr/1")),
            ("https://huggingface.co/org/name/?library=transformers", Some("hf://org/name")),
            ("hf.co/org/name/tree/v2", Some("hf://org/name@v2")),
            ("https://huggingface.co/org/name/blob/main/model.safetensors", None),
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

//! The places that a result can be published to, as users spell them.

use std::fmt::{self, Display};
use std::path::{Component, PathBuf};

use crate::engine::base::error::{Result, invalid};
use crate::engine::base::names::excerpt;
use crate::transfer::storage_path::StoragePath;

const MAX_BYTES: usize = 512;
/// The Hub and Ollama set these limits.
const MAX_HUB_NAME_BYTES: usize = 96;
const MAX_OLLAMA_NAME_BYTES: usize = 80;

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Directory(PathBuf),
    Bucket { bucket: String, prefix: String },
    Hub { owner: String, name: String },
    Ollama { name: String, tag: Option<String> },
}

fn is_name(text: &str, max_bytes: usize) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= max_bytes
        && text.starts_with(is_word)
        && text.ends_with(is_word)
        && text.chars().all(|c| is_word(c) || "-.".contains(c))
}

pub fn is_hub_id(text: &str) -> bool {
    let is_part = |part| is_name(part, MAX_HUB_NAME_BYTES);
    text.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let expected = |form: &str| {
            invalid("destination", format!("expected {form}, found `{}`", excerpt(text)))
        };
        if text.len() > MAX_BYTES || text.contains(|c: char| c.is_control() || c == ',') {
            return Err(expected(&format!(
                "up to {MAX_BYTES} bytes, with no comma or control character"
            )));
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("file", text));
        let (first, rest) = match rest.trim_end_matches('/') {
            rest if scheme.eq_ignore_ascii_case("file") => (rest, ""),
            rest if scheme.eq_ignore_ascii_case("ollama") => {
                rest.split_once(':').unwrap_or((rest, ""))
            }
            rest => rest.split_once('/').unwrap_or((rest, "")),
        };
        match scheme.to_lowercase().as_str() {
            "file" => {
                let path = PathBuf::from(first);
                let is_plain = path.is_absolute()
                    && path.components().all(|part| part != Component::ParentDir);
                let form = "an absolute path without `..`, s3://bucket/prefix, hf://org/name or ollama://name";
                is_plain
                    .then(|| Self::Directory(path.components().collect()))
                    .ok_or_else(|| expected(form))
            }
            "s3" if is_name(first, MAX_BYTES)
                && object_store::path::Path::parse(rest).is_ok_and(|key| key.as_ref() == rest) =>
            {
                Ok(Self::Bucket { bucket: first.into(), prefix: rest.into() })
            }
            "s3" => Err(expected("s3://bucket/prefix")),
            "hf" if is_hub_id(&format!("{first}/{rest}")) => {
                Ok(Self::Hub { owner: first.into(), name: rest.into() })
            }
            "hf" => Err(expected("hf://org/name, each of letters, digits and `-_.`")),
            "ollama" => {
                let mut parts = first.splitn(2, '/').chain((!rest.is_empty()).then_some(rest));
                let is_valid = parts.all(|part| is_name(part, MAX_OLLAMA_NAME_BYTES));
                let tag =
                    Some(rest.to_owned()).filter(|tag| !["", "latest"].contains(&tag.as_str()));
                let form = "ollama://name or ollama://name:tag, each of letters, digits and `-_.`";
                is_valid
                    .then(|| Self::Ollama { name: first.into(), tag })
                    .ok_or_else(|| expected(form))
            }
            _ => Err(expected(
                "an absolute path, s3://bucket/prefix, hf://org/name or ollama://name",
            )),
        }
    }

    /// Returns whether `other` is this place, or a folder within it.
    pub fn holds(&self, other: &Self) -> bool {
        let is_folder = matches!(self, Self::Directory(_) | Self::Bucket { .. });
        self == other || (is_folder && other.to_string().starts_with(&format!("{self}/")))
    }

    /// Returns `None` for Ollama, which holds no files that a job could read.
    pub fn storage_path(&self) -> Option<StoragePath> {
        StoragePath::of(&self.to_string())
    }

    pub fn check_holds_none_of(&self, inputs: &[StoragePath]) -> Result<()> {
        if self
            .storage_path()
            .is_some_and(|storage_path| inputs.iter().any(|input| storage_path.holds(input)))
        {
            let problem = "holds the job's own model or adapter, which publishing would destroy";
            return Err(invalid("destination", format!("`{self}` {problem}")));
        }
        Ok(())
    }

    /// Returns the address for one of several results.
    pub fn labelled(&self, label: &str) -> Result<Self> {
        let joint = match self {
            Self::Directory(_) | Self::Bucket { .. } => '/',
            Self::Ollama { tag: None, .. } => ':',
            Self::Hub { .. } | Self::Ollama { .. } => '-',
        };
        Self::parse(&format!("{self}{joint}{label}"))
    }
}

/// There is one spelling for each place.
impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Directory(path) => write!(f, "{}", path.display()),
            Self::Bucket { bucket, prefix } if prefix.is_empty() => write!(f, "s3://{bucket}"),
            Self::Bucket { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            Self::Hub { owner, name } => write!(f, "hf://{owner}/{name}"),
            Self::Ollama { name, tag: None } => write!(f, "ollama://{name}"),
            Self::Ollama { name, tag: Some(tag) } => write!(f, "ollama://{name}:{tag}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_has_one_spelling_and_a_place_for_each_result() {
        for (given, spelled, labelled) in [
            (" file:///models//./a b/ ", "/models/a b", "/models/a b/q8_0"),
            ("S3://bucket/", "s3://bucket", "s3://bucket/q8_0"),
            ("s3://bucket/a/b/", "s3://bucket/a/b", "s3://bucket/a/b/q8_0"),
            ("hf://org/bot-1.5/", "hf://org/bot-1.5", "hf://org/bot-1.5-q8_0"),
            ("ollama://team/bot:latest", "ollama://team/bot", "ollama://team/bot:q8_0"),
            ("ollama://bot:v2", "ollama://bot:v2", "ollama://bot:v2-q8_0"),
        ] {
            let address = Address::parse(given).unwrap();
            assert_eq!(address.to_string(), spelled);
            assert_eq!(address.labelled("q8_0").unwrap().to_string(), labelled);
        }
    }

    #[test]
    fn what_names_no_place_is_refused() {
        for given in [
            "",
            "/",
            "models",
            "/a/../b",
            "/a\nb",
            "s3://",
            "s3://b/a/../c",
            "s3://b//a",
            "hf://name",
            "hf://a/b/c",
            "hf://a/b@main",
            "hf://../b",
            "ollama://",
            "ollama://a/b/c",
            "ollama://a:b:c",
            "https://a/b",
        ] {
            assert!(Address::parse(given).is_err(), "{given}");
        }
    }
}

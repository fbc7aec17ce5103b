//! The names of the files in a checkpoint.

use super::error::{Error, Result};
use crate::engine::base::names::excerpt;

const MAX_PATH_BYTES: usize = 1024;

/// Returns a relative path with forward slashes that is safe to unpack anywhere.
pub fn clean(given: &str) -> Result<String> {
    let slashed = given.replace('\\', "/");
    let is_drive =
        |(index, part): &(usize, &str)| *index == 0 && part.len() == 2 && part.ends_with(':');
    let parts = slashed.split('/').enumerate().filter(|part| !is_drive(part)).map(|(_, part)| part);
    let parts: Vec<_> = parts.filter(|part| !["", "."].contains(part)).collect();
    let problem = match parts.join("/") {
        path if path.is_empty() => "is empty".to_owned(),
        path if path.len() > MAX_PATH_BYTES => format!("is longer than {MAX_PATH_BYTES} bytes"),
        path if path.contains(char::is_control) => "has a control character".to_owned(),
        _ if parts.contains(&"..") => "leaves its folder with `..`".to_owned(),
        path => return Ok(path),
    };
    Err(Error::InvalidPath(format!("the file name {:?} {problem}", excerpt(given))))
}

/// Paths that differ only in case, or of which one is a folder of the other, cannot be unpacked
/// side by side everywhere.
pub fn check_distinct<'a>(paths: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut keyed: Vec<_> = paths.map(|path| (path.to_lowercase() + "/", path)).collect();
    keyed.sort();
    match keyed.windows(2).find(|pair| pair[1].0.starts_with(&pair[0].0)) {
        Some(pair) => Err(Error::InvalidPath(format!(
            "the file names `{}` and `{}` collide; give each file its own path, as in \
             curl -F 'file=@a/config.json;filename=a/config.json'",
            pair[0].1, pair[1].1
        ))),
        None => Ok(()),
    }
}

//! The digests that identify files, users' texts and results.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::error::{Error, Result};
use crate::engine::base::names::excerpt;
use crate::engine::io::FileHash;
use crate::engine::job::cache_keys::versioned_digest;
use crate::engine::options::Options;

/// One file of a checkpoint.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = CheckpointFile)]
pub struct FileInfo {
    pub path: String,
    pub bytes: u64,
    pub sha256: String,
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    let mut hash = FileHash::default();
    hash.update(bytes.as_ref());
    hash.into_hex()
}

pub fn check_digest(path: &str, expected: &str, found: &str) -> Result<()> {
    if expected.trim().eq_ignore_ascii_case(found) {
        return Ok(());
    }
    let expected = excerpt(expected);
    Err(Error::DigestMismatch(format!(
        "`{path}` should have the SHA-256 {expected}, but what arrived has {found}; send it again"
    )))
}

/// Hashes all that a result and its report depend on. `files` maps the input's paths, in their order, to
/// their SHA-256. The `ignored` files count because a warning names them.
pub fn result_key(
    files: Value,
    ignored: &[String],
    options: &Options,
    calibration_key: Option<&str>,
) -> String {
    let facts = [files, json!(ignored), json!(options)];
    versioned_digest(facts.into_iter().chain(calibration_key.map(Value::from)).collect())
}

/// Takes the user's texts out of the options, and leaves the digest of each in its place.
pub fn take_texts(options: &mut Options) -> Vec<(&'static str, String)> {
    let take = |(name, text): (_, &mut String)| {
        let digest = format!("sha256:{}", sha256(&text));
        (name, std::mem::replace(text, digest))
    };
    options.texts_mut().map(take).collect()
}

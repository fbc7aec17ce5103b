//! What an attempt at publishing has begun, so that the next one can take it up or remove it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// An attempt has a state only once it has found the place free, or fit to be replaced.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ResumeState {
    /// Each multipart upload that may still be open has a path and an id.
    pub(super) open_uploads: Vec<(String, String)>,
    /// These uploads have all their parts. The keys are their ids.
    pub(super) sent: BTreeMap<String, SentParts>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SentParts {
    /// This is the digest of the whole file.
    pub sha256: String,
    /// Each part has an ETag.
    pub tags: Vec<String>,
}

impl ResumeState {
    /// Returns the id and the parts of the file's upload, if all the parts were sent.
    pub(super) fn finished_upload(&self, path: &str) -> Option<(&String, &SentParts)> {
        let (_, id) = self.open_uploads.iter().find(|(other, _)| other == path)?;
        self.sent.get_key_value(id)
    }

    /// Takes out the uploads that are `chosen` by their path, and by their digest if they are finished.
    pub(super) fn split_off(&mut self, chosen: impl Fn(&str, Option<&str>) -> bool) -> Self {
        let Self { open_uploads, sent } = self;
        let taken = open_uploads.extract_if(.., |(path, id)| {
            chosen(path, sent.get(id).map(|parts| parts.sha256.as_str()))
        });
        let open_uploads = Vec::from_iter(taken);
        let sent = open_uploads.iter().filter_map(|(_, id)| sent.remove_entry(id)).collect();
        Self { open_uploads, sent }
    }
}

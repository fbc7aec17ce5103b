//! The samples on which a job runs an ONNX model. Like an adapter, they are stored as a checkpoint of their
//! own, which the job holds. So no other job on the same model gets them unasked.

use super::Service;
use crate::engine::base::error::{Error as EngineError, invalid};
use crate::engine::checkpoint::SAMPLES;
use crate::engine::options::Fields;
use crate::server::error::Result;
use crate::server::store::StoredFile;

pub fn samples_are_a_file() -> EngineError {
    let problem = "takes a file, as in curl -F samples=@samples.npz; the id of stored ones goes in `samples_id`";
    invalid("samples", problem)
}

pub(super) fn is_samples(file: &StoredFile) -> bool {
    file.path == SAMPLES
}

/// A checkpoint that has nothing but samples is stored without being opened as a model.
pub(super) fn has_only_samples(files: &[StoredFile]) -> bool {
    matches!(files, [only] if is_samples(only))
}

/// Takes the fields that speak of samples. Returns the id of stored ones.
pub(super) fn take_samples_id(fields: &mut Fields) -> Result<Option<String>> {
    if !matches!(fields.take::<String>("samples"), Ok(None)) {
        return Err(samples_are_a_file().into());
    }
    Ok(fields.take::<String>("samples_id")?.map(|id| id.trim().to_lowercase()))
}

/// Adds the `samples` to a model's files, in place of any that it was stored with.
pub fn with_samples(mut files: Vec<StoredFile>, samples: Option<StoredFile>) -> Vec<StoredFile> {
    files.retain(|file| samples.is_none() || !is_samples(file));
    files.extend(samples);
    files
}

impl Service {
    pub async fn stored_samples(&self, id: &str) -> Result<StoredFile> {
        self.complete_files(id).await?.into_iter().find(is_samples).ok_or_else(|| {
            let problem = format!(
                "checkpoint `{id}` has no samples; store them with POST /checkpoints and -F samples=@samples.npz"
            );
            invalid("samples_id", problem).into()
        })
    }
}

//! A job's adapter. However it arrives, it is stored as a checkpoint of its own, which the job holds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::request::{Input, Inputs};
use super::submission::Located;
use super::{Publishing, Service, header_work};
use crate::engine::base::error::{Error as EngineError, Fault};
use crate::engine::checkpoint::{ADAPTER_FOLDER, base_of_lone_adapter};
use crate::engine::options::Options;
use crate::server::error::{Error, Refusal, Result};
use crate::server::site::Site;
use crate::server::store::StoredFile;

/// What a job's row keeps of its request.
#[derive(Serialize, Deserialize)]
pub struct StoredRequest {
    #[serde(flatten)]
    pub options: Options,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter_id: Option<String>,
    #[serde(flatten)]
    pub publishing: Publishing,
}

/// An adapter's files, as they join those of the base model.
pub fn attached(mut files: Vec<StoredFile>) -> Vec<StoredFile> {
    files.iter_mut().for_each(|file| file.path.insert_str(0, ADAPTER_FOLDER));
    files
}

/// The model's files, and the adapter's under their own paths.
pub(super) fn detached(files: Vec<StoredFile>) -> [Vec<StoredFile>; 2] {
    let (mut adapter, model): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| file.path.starts_with(ADAPTER_FOLDER));
    adapter.iter_mut().for_each(|file| file.path.replace_range(..ADAPTER_FOLDER.len(), ""));
    [model, adapter]
}

impl Service {
    /// The request's model. If that is an adapter by itself, it becomes the request's adapter, and
    /// the base that it names becomes the model.
    pub(super) async fn locate_base(&self, inputs: &mut Inputs<'_>) -> Result<Located> {
        let located = self.locate(&inputs.input).await?;
        let Some(files) = located.files.clone().filter(|_| inputs.adapter.is_none()) else {
            return Ok(located);
        };
        let work = header_work(located.listing.as_ref());
        let Some(base) = self.compute(work, move || base_of_lone_adapter(&files)).await? else {
            return Ok(located);
        };
        inputs.adapter = Some(std::mem::replace(&mut inputs.input, Input::Source(base)));
        self.locate(&inputs.input).await.map_err(|error: Error| {
            let message = format!(
                "this is an adapter, and the base model that it names cannot be had: {error}. Send the \
                 base as the input and this as `adapter`, and quantd merges the two"
            );
            let is_users = match error {
                Error::Refused { refusal: Refusal::Overloaded | Refusal::NotReady, .. } => false,
                Error::Refused { .. } | Error::Engine(EngineError::Input { .. }) => true,
                _ => false,
            };
            if is_users { Fault::AdapterOnly.because(message).into() } else { error }
        })
    }

    /// Fetches an adapter that is at a source. It is small, so the request waits for that. Adds
    /// where it is to `sites`.
    pub(super) async fn adapter_files(
        self: &Arc<Self>,
        inputs: &mut Inputs<'_>,
        sites: &mut Vec<Site>,
    ) -> Result<Vec<StoredFile>> {
        let files = match &inputs.adapter {
            None => return Ok(Vec::new()),
            Some(Input::Stored(id)) => {
                let files = self.complete_files(id).await?;
                sites.extend(self.origin_of(id).await?);
                return Ok(files);
            }
            Some(Input::Sent(files)) => files.clone(),
            Some(Input::Source(source)) => {
                let listing = self.sources().list(source).await?;
                sites.extend(listing.sites(&self.needed_from(&listing).await?.files));
                self.import(&listing, &inputs.upload.staging, &Arc::default()).await?
            }
        };
        inputs.adapter = Some(Input::Sent(files.clone()));
        Ok(files)
    }
}

//! The files of a result that can be fetched while their job still runs.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use utoipa::ToSchema;

use super::Service;
use crate::server::error::Result;
use crate::server::store::{Kind, State, StoredFile};
use crate::transfer::digests::FileInfo;

/// The files of 1 MiB or more that a running job has finished.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct FinishedFiles {
    /// The job's state. Unless it is `running`, there are no items.
    pub state: State,
    pub items: Vec<FileInfo>,
}

impl Service {
    /// Answers once the number of files is not the `known` one, the job has ended, or `wait` is over.
    pub async fn finished_files(
        &self,
        id: &str,
        known: u64,
        wait: Duration,
    ) -> Result<FinishedFiles> {
        let (deadline, mut changes) = (Instant::now() + wait, self.node.subscribe());
        loop {
            let task = self.records.task(Kind::Job, id).await?;
            let (state, items) = (task.state, self.records.finished_files(&task).await?);
            let is_news = state.is_final() || items.len() as u64 != known;
            if is_news || Instant::now() >= deadline || self.node.draining.is_cancelled() {
                return Ok(FinishedFiles { state, items });
            }
            drop((task, items));
            _ = timeout_at(deadline, self.node.changed(&mut changes)).await;
        }
    }

    /// Once the job has succeeded, this finds the file in its result, so that a download can go on.
    pub async fn finished_file(&self, id: &str, path: &str) -> Result<StoredFile> {
        let task = self.records.task(Kind::Job, id).await?;
        match self.records.finished_file(&task, path).await? {
            Some(file) => Ok(file),
            None => self.checkpoint_file(&self.job_output(id).await?, path).await,
        }
    }
}

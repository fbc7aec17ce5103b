//! Dry runs, also on files of which only the start has been sent.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::{JobRequest, Service};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::error::Error as EngineError;
use crate::engine::io::Source;
use crate::engine::names;
use crate::engine::options::invalid;
use crate::engine::plan::{Plan, PlanSummary};
use crate::server::error::{Error, Result};

/// The start of a file, standing in for the whole.
struct Prefix {
    path: String,
    start: Arc<dyn Source>,
    size: u64,
}

/// A read past what was sent.
#[derive(Debug, thiserror::Error)]
#[error("planning needs the first {needed} bytes of `{path}`, but {sent} were sent")]
struct TooShort {
    path: String,
    needed: u64,
    sent: u64,
}

impl Source for Prefix {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (needed, sent) = (offset + buffer.len() as u64, self.start.size());
        if needed <= sent {
            return self.start.read_at(offset, buffer);
        }
        Err(io::Error::other(TooShort { path: self.path.clone(), needed, sent }))
    }

    fn readable(&self) -> u64 {
        self.start.size()
    }
}

impl Service {
    /// `lengths` gives the true size of each file that was cut short.
    pub async fn plan(
        &self,
        request: JobRequest<'_>,
        lengths: BTreeMap<String, u64>,
    ) -> Result<PlanSummary> {
        let mut files = self.input_files(&self.files_of(&request.input).await?);
        for (path, size) in lengths {
            let file =
                files.iter_mut().find(|file| file.path == path && file.source.size() <= size);
            let problem = || {
                invalid(
                    "lengths",
                    format!("no file `{}` of at most {size} bytes was sent", names::excerpt(&path)),
                )
            };
            let file = file.ok_or_else(problem)?;
            file.source = Arc::new(Prefix { path, start: file.source.clone(), size });
        }
        let options = request.options;
        match self
            .read_headers(move || Ok(Plan::new(Checkpoint::open(files)?, &options)?.summary()))
            .await
        {
            Err(Error::Engine(EngineError::Io(error)))
                if error.get_ref().is_some_and(|cause| cause.is::<TooShort>()) =>
            {
                Err(invalid("lengths", error).into())
            }
            other => other,
        }
    }
}

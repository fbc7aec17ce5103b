//! Fetches all the files of a job's result, several at once.

use std::cmp::Reverse;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};

use super::download::{Download, FILES_IN_FLIGHT, pieces_of_each, spawn};
use super::{EarlyFiles, Remote};
use crate::cli::output::Output;
use crate::cli::terminal;
use crate::server::error::Refusal;
use crate::server::service::Job;
use crate::transfer::digests::FileInfo;

impl Remote {
    /// Fetches whatever is not among the `early` files.
    pub async fn download(
        &self,
        job: &Job,
        output: &Output,
        early: EarlyFiles,
    ) -> anyhow::Result<()> {
        job.require_success(Refusal::NoResult)?;
        early.keep_only(&job.files);
        let room = |file: &FileInfo| if early.has(file) { 0 } else { file.bytes };
        output.check(&Vec::from_iter(
            job.files.iter().map(|file| (file.path.as_str(), room(file))),
        ))?;
        let bar = terminal::bar("Downloading", job.files.iter().map(|file| file.bytes).sum());
        let pieces = pieces_of_each(&job.files);
        let save = async |info: &FileInfo| {
            if early.move_into(&output.draft(), info, &bar).await? {
                return Ok(());
            }
            let file = output.draft().create_file(&info.path)?;
            let download = Download {
                remote: self.clone(),
                job_id: job.id.clone(),
                route: "files",
                info: info.clone(),
                bar: bar.clone(),
            };
            let saved = spawn(download.save(file, pieces)).await?;
            saved.with_context(|| format!("cannot download `{}` of job {}", info.path, job.id))
        };
        // A large file that began late would end alone.
        let mut files = Vec::from_iter(&job.files);
        files.sort_by_key(|file| Reverse(file.bytes));
        stream::iter(files).map(Ok).try_for_each_concurrent(FILES_IN_FLIGHT, &save).await
    }
}

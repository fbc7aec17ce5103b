//! Fetches a job's result, going on after a broken connection, and checks every file.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, ensure};
use indicatif::ProgressBar;
use reqwest::header::RANGE;
use reqwest::{Method, StatusCode};

use super::Remote;
use crate::cli::output::Output;
use crate::cli::terminal;
use crate::engine::io::FileHash;
use crate::server::error::Refusal;
use crate::server::service::{FileInfo, Job};

impl Remote {
    pub async fn download(&self, job: &Job, output: &Output) -> anyhow::Result<()> {
        job.require_success(Refusal::NoResult)?;
        output.check(
            &job.files.iter().map(|file| (file.path.as_str(), file.bytes)).collect::<Vec<_>>(),
        )?;
        let bar = terminal::bar("Downloading", job.files.iter().map(|file| file.bytes).sum());
        for info in &job.files {
            let saved =
                self.save(&job.id, info, output.draft().create_file(&info.path)?, &bar).await;
            saved.with_context(|| format!("cannot download `{}` of job {}", info.path, job.id))?;
        }
        Ok(())
    }

    async fn save(
        &self,
        id: &str,
        info: &FileInfo,
        mut file: File,
        bar: &ProgressBar,
    ) -> anyhow::Result<()> {
        let (mut hash, mut received) = (FileHash::default(), 0);
        while received < info.bytes {
            let (start, path) = (received, ["jobs", id, "files", &info.path]);
            let request =
                || self.request(Method::GET, &path, &[]).header(RANGE, format!("bytes={start}-"));
            let mut answer = self.send(request).await?;
            ensure!(
                start == 0 || answer.status() == StatusCode::PARTIAL_CONTENT,
                "it broke off, and cannot be resumed"
            );
            while let Ok(Some(bytes)) = answer.chunk().await {
                received += bytes.len() as u64;
                ensure!(received <= info.bytes, "it is longer than the job says");
                file.write_all(&bytes)?;
                hash.update(&bytes);
                bar.inc(bytes.len() as u64);
            }
            ensure!(received > start, "the server sent nothing");
        }
        ensure!(hash.into_hex() == info.sha256, "it was damaged on the way: its SHA-256 differs");
        Ok(file.sync_all()?)
    }
}

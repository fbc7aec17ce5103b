//! Fetches a job's result in pieces, several at once, and checks every file.

use std::ops::Range;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reqwest::header::RANGE;
use reqwest::{Method, StatusCode};

use super::Remote;
use crate::cli::output::Output;
use crate::cli::terminal;
use crate::engine::io::FileHash;
use crate::server::error::Refusal;
use crate::server::service::Job;
use crate::transfer::blocking_sink::BlockingSink;
use crate::transfer::digests::FileInfo;
use crate::transfer::disk::DiskFile;

const PIECE_BYTES: u64 = 16 << 20;
const PIECES_IN_FLIGHT: usize = 3;
/// One core hashes each file.
const FILES_IN_FLIGHT: usize = 4;

impl Remote {
    pub async fn download(&self, job: &Job, output: &Output) -> anyhow::Result<()> {
        job.require_success(Refusal::NoResult)?;
        output.check(
            &job.files.iter().map(|file| (file.path.as_str(), file.bytes)).collect::<Vec<_>>(),
        )?;
        let bar = terminal::bar("Downloading", job.files.iter().map(|file| file.bytes).sum());
        let save = async |info: &FileInfo| {
            let saved =
                self.save(&job.id, info, output.draft().create_file(&info.path)?, &bar).await;
            saved.with_context(|| format!("cannot download `{}` of job {}", info.path, job.id))
        };
        stream::iter(&job.files).map(Ok).try_for_each_concurrent(FILES_IN_FLIGHT, &save).await
    }

    async fn save(
        &self,
        id: &str,
        info: &FileInfo,
        file: DiskFile,
        bar: &ProgressBar,
    ) -> anyhow::Result<()> {
        let mut file = BlockingSink::new(file, DiskFile::append);
        let mut hash = BlockingSink::hashing();
        let starts = stream::iter((0..info.bytes).step_by(PIECE_BYTES as usize));
        let fetch = |start| self.fetch(id, info, start..info.bytes.min(start + PIECE_BYTES), bar);
        let mut pieces = starts.map(fetch).buffered(PIECES_IN_FLIGHT);
        while let Some(piece) = pieces.try_next().await? {
            // The next pieces arrive while this one is hashed and written.
            tokio::try_join!(hash.push_all(piece.clone()), file.push_all(piece))?;
        }
        let digest = hash.finish(|hash: FileHash| Ok(hash.into_hex())).await?;
        ensure!(digest == info.sha256, "it was damaged on the way: its SHA-256 differs");
        Ok(file.finish(DiskFile::finish).await?)
    }

    /// Goes on after a broken connection.
    async fn fetch(
        &self,
        id: &str,
        info: &FileInfo,
        mut range: Range<u64>,
        bar: &ProgressBar,
    ) -> anyhow::Result<Vec<Bytes>> {
        let mut chunks = Vec::new();
        while !range.is_empty() {
            let (Range { start, end }, path) = (range.clone(), ["jobs", id, "files", &info.path]);
            let request = || {
                self.request(Method::GET, &path, &[])
                    .header(RANGE, format!("bytes={start}-{}", end - 1))
            };
            let mut answer = self.send(request).await?;
            ensure!(
                range == (0..info.bytes) || answer.status() == StatusCode::PARTIAL_CONTENT,
                "the server, or a proxy before it, does not honour `Range`"
            );
            while let Ok(Some(bytes)) = answer.chunk().await {
                range.start += bytes.len() as u64;
                ensure!(range.start <= end, "it is longer than the job says");
                bar.inc(bytes.len() as u64);
                chunks.push(bytes);
            }
            ensure!(range.start > start, "the server sent nothing");
        }
        Ok(chunks)
    }
}

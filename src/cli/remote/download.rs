//! Fetches one of a job's files in pieces, several at once, and checks it.

use std::ops::Range;

use anyhow::ensure;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reqwest::header::RANGE;
use reqwest::{Method, StatusCode};
use tokio_util::task::AbortOnDropHandle;

use super::Remote;
use crate::engine::io::FileHash;
use crate::transfer::blocking_sink::BlockingSink;
use crate::transfer::digests::FileInfo;
use crate::transfer::disk::DiskFile;

const PIECE_BYTES: u64 = 16 << 20;
/// One core hashes each file.
pub(super) const FILES_IN_FLIGHT: usize = 12;
/// The files share this many pieces, though none has use for more than a few.
pub(super) const PIECES_IN_FLIGHT: usize = 2 * FILES_IN_FLIGHT;
const MAX_PIECES_OF_A_FILE: usize = 4;

/// Each file and each piece has a task of its own, since one task could not pass on all their bytes.
#[derive(Clone)]
pub(super) struct Download {
    pub remote: Remote,
    pub job_id: String,
    /// This is `files` or `finished-files`.
    pub route: &'static str,
    pub info: FileInfo,
    pub bar: ProgressBar,
}

/// Returns how many pieces each of these files may have in flight.
pub(super) fn pieces_of_each(files: &[FileInfo]) -> usize {
    let large_files = files.iter().filter(|file| file.bytes > PIECE_BYTES).count();
    (PIECES_IN_FLIGHT / large_files.clamp(1, FILES_IN_FLIGHT)).min(MAX_PIECES_OF_A_FILE)
}

pub(super) fn spawn<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(work))
}

impl Download {
    pub async fn save(self, file: DiskFile, pieces_in_flight: usize) -> anyhow::Result<()> {
        let mut file = BlockingSink::new(file, DiskFile::append);
        let mut hash = BlockingSink::hashing();
        let size = self.info.bytes;
        let starts = stream::iter((0..size).step_by(PIECE_BYTES as usize));
        let fetch = |start| spawn(self.clone().fetch(start..size.min(start + PIECE_BYTES)));
        let mut pieces = starts.map(fetch).buffered(pieces_in_flight);
        while let Some(piece) = pieces.try_next().await? {
            for bytes in piece? {
                hash.push(bytes.clone()).await?;
                file.push(bytes).await?;
            }
        }
        let digest = hash.finish(|hash: FileHash| Ok(hash.into_hex())).await?;
        ensure!(digest == self.info.sha256, "it was damaged on the way: its SHA-256 differs");
        Ok(file.finish(DiskFile::finish).await?)
    }

    /// Goes on after a broken connection.
    async fn fetch(self, mut range: Range<u64>) -> anyhow::Result<Vec<Bytes>> {
        let Self { remote, job_id, route, info, bar } = &self;
        let mut chunks = Vec::new();
        while !range.is_empty() {
            let (Range { start, end }, path) = (range.clone(), ["jobs", job_id, route, &info.path]);
            let request = || {
                remote
                    .request(Method::GET, &path, &[])
                    .header(RANGE, format!("bytes={start}-{}", end - 1))
            };
            let mut answer = remote.send(request).await?;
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

//! Reads blobs, and hands on no byte before its checksum has matched.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt, TryFutureExt, stream};
use object_store::{GetResult, ObjectStoreExt};
use serde::de::IgnoredAny;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::checksums::{CACHED_BYTES, Checksummer, Checksums, covering};
use super::{Backend, Blob, Blobs, Part, StoredFile};
use crate::engine::base::names::excerpt;
use crate::engine::io::FileHash;
use crate::server::error::{Refusal, Result};
use crate::server::store::TaskRow;
use crate::transfer::blocking_sink::BlockingSink;

const DISK_READ_BYTES: u64 = 1 << 20;
/// A bucket is read in blocks of this size, several at once, to hide the time that a request takes.
pub(super) const BUCKET_READ_BYTES: u64 = 4 << 20;
pub(super) const BUCKET_READS_AHEAD: u64 = 4;
/// A job on a bucket makes this many files at once. Each takes several parts' worth of memory.
const BUCKET_FILES_AT_ONCE: usize = 8;
/// The cache has room for the current and the next blocks of each file that a job reads at once.
const JOB_CACHED_BLOCKS: usize = 8 * BUCKET_FILES_AT_ONCE;
/// A request reads one file at a time.
const REQUEST_CACHED_BLOCKS: usize = BUCKET_READS_AHEAD as usize + 2;

/// One request or one attempt does all its reads through a reader. The reader remembers damage, because a
/// parser may take a failed read for a bad file, or do without the file.
#[derive(Clone)]
pub struct BlobReader {
    pub(super) blobs: Blobs,
    pub runtime: Handle,
    pub(super) cached_blocks: usize,
    check: Check,
    damage: Arc<OnceLock<String>>,
    has_lost_blob: Arc<AtomicBool>,
}

/// This stands for the path of a report. No file's path begins with a slash.
const REPORT: &str = "/report";

impl TaskRow {
    pub fn report(&self) -> StoredFile {
        // If the backfill could not read the report, it has no size. Reading one byte then finds the damage.
        let (name, bytes) = (self.report_blob.clone(), self.report_bytes.unwrap_or(1));
        let blob =
            Blob::recorded(name.unwrap_or_default(), bytes, self.report_checksums.as_deref());
        StoredFile::of_blob(REPORT, blob)
    }
}

pub fn damage_message(path: &str) -> String {
    if path == REPORT {
        return "the report is damaged in the server's store; submit the job again".into();
    }
    format!(
        "`{}` is damaged in the server's store; upload the file again, which repairs it, or submit \
         again the job that made it",
        excerpt(path)
    )
}

/// Opens the file for each read, since a checkpoint can have more parts than a process has descriptors.
pub(super) fn read_disk(
    folder: &Path,
    blob: &Blob,
    at: u64,
    buffer: &mut [u8],
    check: Check,
) -> io::Result<()> {
    let file = File::open(folder.join(&blob.name))?;
    let offsets = (at..).step_by(CACHED_BYTES);
    buffer.chunks_mut(CACHED_BYTES).zip(offsets).try_for_each(|(slice, offset)| {
        file.read_exact_at(slice, offset).and_then(|()| check(blob, offset, slice))
    })
}

/// A check judges the whole blocks that were read from a blob at an offset.
type Check = fn(&Blob, u64, &[u8]) -> io::Result<()>;

pub(super) fn check_blocks(blob: &Blob, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let is_whole = !blob.is_damaged && blob.checksums.matches(offset, bytes);
    if is_whole { Ok(()) } else { Err(ErrorKind::InvalidData.into()) }
}

impl Blobs {
    pub fn reader(&self) -> BlobReader {
        BlobReader {
            blobs: self.clone(),
            runtime: Handle::current(),
            cached_blocks: JOB_CACHED_BLOCKS,
            check: check_blocks,
            damage: Arc::default(),
            has_lost_blob: Arc::default(),
        }
    }

    pub fn reader_for_request(&self) -> BlobReader {
        BlobReader { cached_blocks: REQUEST_CACHED_BLOCKS, ..self.reader() }
    }

    /// Returns the size of a stream's reads, and how many it has under way.
    fn read_ahead(&self) -> (u64, u64) {
        match self.backend {
            Backend::Disk(_) => (DISK_READ_BYTES, 2),
            Backend::Bucket(_) => (BUCKET_READ_BYTES, BUCKET_READS_AHEAD),
        }
    }

    /// Returns the memory that a stream of this length holds: its reads, and a piece that is being sent.
    pub fn reading_memory(&self, bytes: u64) -> u64 {
        let (step, ahead) = self.read_ahead();
        bytes.min(step * (ahead + 2))
    }

    async fn size(&self, blob: &str) -> io::Result<u64> {
        let found = self.store.head(&self.key(blob)).await;
        found.map(|object| object.size).map_err(|error| self.backend.error(error))
    }

    async fn read_blocks(&self, blob: &Blob, range: Range<u64>, check: Check) -> io::Result<Bytes> {
        let length = (range.end - range.start) as usize;
        if let Backend::Disk(folder) = &self.backend {
            let (folder, blob) = (folder.clone(), blob.clone());
            let read = move || {
                let mut bytes = vec![0; length];
                read_disk(&folder, &blob, range.start, &mut bytes, check).map(|()| bytes.into())
            };
            return tokio::task::spawn_blocking(read).await?;
        }
        match self.store.get_range(&self.key(&blob.name), range.clone()).await {
            Ok(bytes) if bytes.len() == length => check(blob, range.start, &bytes).map(|()| bytes),
            // A range beyond the end of an object fails as an outage does.
            Err(error) if self.size(&blob.name).await? == blob.bytes => {
                Err(self.backend.error(error))
            }
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl BlobReader {
    pub fn max_files_at_once(&self) -> usize {
        match self.blobs.backend {
            Backend::Disk(_) => usize::MAX,
            Backend::Bucket(_) => BUCKET_FILES_AT_ONCE,
        }
    }

    /// Fails if any read has met damage.
    pub fn check_undamaged(&self) -> Result<()> {
        self.damage.get().map_or(Ok(()), |message| Err(Refusal::DamagedData.because(message)))
    }

    /// Fails if a blob was deleted under a read. A task holds its files, so for it that means a repair.
    pub fn check_none_replaced(&self) -> Result<()> {
        if self.has_lost_blob.load(Ordering::Relaxed) {
            return Err(Refusal::NotReady.because("a file was replaced while it was being read"));
        }
        Ok(())
    }

    /// Records the failure of a read if it means damage, and not an outage or a deletion.
    pub(super) async fn classify_failure(
        &self,
        path: &str,
        blob: &str,
        error: io::Error,
    ) -> io::Error {
        let database = &self.blobs.database;
        let is_damage = match error.kind() {
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => true,
            ErrorKind::NotFound => database.names_blob(blob).await.unwrap_or(false),
            _ => error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()),
        };
        if !is_damage {
            self.has_lost_blob.fetch_or(error.kind() == ErrorKind::NotFound, Ordering::Relaxed);
            return error;
        }
        tracing::error!(%error, blob, path, "stored bytes are damaged");
        if let Err(error) = database.mark_damaged(blob).await {
            tracing::warn!(%error, blob, "cannot record the damage");
        }
        io::Error::other(self.damage.get_or_init(|| damage_message(path)).clone())
    }

    /// Starts at once, and stops if it is dropped.
    pub(super) fn read(
        &self,
        path: &str,
        blob: &Blob,
        range: Range<u64>,
    ) -> BoxFuture<'static, io::Result<Bytes>> {
        let (reader, path, blob) = (self.clone(), path.to_owned(), blob.clone());
        let read = async move {
            let blocks = covering(&range, blob.bytes);
            let within = (range.start - blocks.start) as usize..(range.end - blocks.start) as usize;
            match reader.blobs.read_blocks(&blob, blocks, reader.check).await {
                Ok(bytes) => Ok(bytes.slice(within)),
                Err(error) => Err(reader.classify_failure(&path, &blob.name, error).await),
            }
        };
        AbortOnDropHandle::new(self.runtime.spawn(read)).map(|finished| finished?).boxed()
    }

    pub fn stream(
        &self,
        file: &StoredFile,
        range: Range<u64>,
    ) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let (step, ahead) = self.blobs.read_ahead();
        let overlaps: Vec<_> =
            overlaps(&file.parts, range).map(|(part, range)| (part.blob.clone(), range)).collect();
        let reads = overlaps.into_iter().flat_map(move |(blob, Range { start, end })| {
            let starts = (start..end).step_by(step as usize);
            starts.map(move |at| (blob.clone(), at..end.min(at + step)))
        });
        let (reader, path) = (self.clone(), file.path.clone());
        let read = move |(blob, range)| reader.read(&path, &blob, range);
        stream::iter(reads).map(read).buffered(ahead as usize)
    }

    /// Reads a report that has neither a size nor a digest. All that can be checked is that it is JSON.
    pub async fn read_old_report(&self, name: &str) -> io::Result<Bytes> {
        let Blobs { store, backend, .. } = &self.blobs;
        let read = async {
            let json = match backend {
                Backend::Disk(folder) => tokio::fs::read(folder.join(name)).await?.into(),
                Backend::Bucket(_) => {
                    let found = store.get(&self.blobs.key(name)).and_then(GetResult::bytes).await;
                    found.map_err(|error| backend.error(error))?
                }
            };
            serde_json::from_slice::<IgnoredAny>(&json)?;
            Ok(json)
        };
        read.or_else(async |error| Err(self.classify_failure(REPORT, name, error).await)).await
    }

    /// Reads a whole part, and returns its checksums. Its SHA-256 alone decides whether it is whole, so a
    /// part that was restored from a backup passes.
    pub async fn verify(&self, path: &str, part: &Part) -> io::Result<Checksums> {
        let unchecked = Self { check: |_, _, _| Ok(()), ..self.clone() };
        let file = StoredFile::of_blob(path, part.blob.clone());
        let sums = BlockingSink::new(<(FileHash, Checksummer)>::default(), |sums, pieces| {
            for piece in pieces {
                sums.0.update(piece);
                sums.1.update(piece);
            }
            Ok(())
        });
        let (hash, checksummer) = sums.drain(unchecked.stream(&file, 0..file.bytes()), Ok).await?;
        if hash.into_hex() != part.sha256 {
            return Err(self
                .classify_failure(path, &part.blob.name, ErrorKind::InvalidData.into())
                .await);
        }
        Ok(checksummer.finish())
    }
}

/// Returns the parts that a range of their file touches, each with the range within it.
fn overlaps(parts: &[Part], range: Range<u64>) -> impl Iterator<Item = (&Part, Range<u64>)> {
    let mut start = 0;
    parts.iter().filter_map(move |part| {
        let bytes = part.blob.bytes;
        let within = range.start.saturating_sub(start)..range.end.saturating_sub(start).min(bytes);
        start += bytes;
        (!within.is_empty()).then_some((part, within))
    })
}

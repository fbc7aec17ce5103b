//! Immutable runs of bytes under random names. No user's text is ever part of a stored path.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::AsyncWriteExt;

use super::Part;
use crate::engine::io::Source;

const WRITE_BYTES: usize = 4 << 20;
const WRITES_IN_FLIGHT: usize = 3;
const READ_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Blobs {
    store: Arc<dyn ObjectStore>,
    directory: Arc<Path>,
}

/// A blob that appears, synced, on [`BlobWriter::finish`], and not at all if it is dropped first.
pub struct BlobWriter(BufWriter);

impl BlobWriter {
    pub async fn write(&mut self, bytes: Bytes) -> io::Result<()> {
        Ok(self.0.put(bytes).await?)
    }

    pub async fn finish(mut self) -> io::Result<()> {
        self.0.shutdown().await
    }
}

impl Blobs {
    pub fn open(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let store = LocalFileSystem::new_with_prefix(directory)?.with_fsync(true);
        Ok(Self { store: Arc::new(store), directory: directory.into() })
    }

    /// On the same disk as the blobs, for nameless temporary files.
    pub fn scratch(&self) -> &Path {
        &self.directory
    }

    pub fn create(&self, blob: &str) -> BlobWriter {
        let writer = BufWriter::with_capacity(self.store.clone(), blob.into(), WRITE_BYTES);
        BlobWriter(writer.with_max_concurrency(WRITES_IN_FLIGHT))
    }

    pub async fn read(&self, blob: &str) -> io::Result<Bytes> {
        Ok(self.store.get(&blob.into()).await?.bytes().await?)
    }

    /// A range of the file that `parts` make up.
    pub fn stream(
        &self,
        parts: &[Part],
        range: Range<u64>,
    ) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let store = self.store.clone();
        let overlaps: Vec<_> =
            overlaps(parts, range).map(|(part, range)| (part.blob.clone(), range)).collect();
        let reads = overlaps.into_iter().flat_map(|(blob, Range { start, end })| {
            (start..end)
                .step_by(READ_BYTES as usize)
                .map(move |at| (blob.clone(), at..end.min(at + READ_BYTES)))
        });
        let read = move |(blob, range): (String, Range<u64>)| {
            let store = store.clone();
            async move { store.get_range(&blob.into(), range).await }
        };
        stream::iter(reads).map(read).buffered(2).map_err(io::Error::from)
    }

    /// The same file for the engine, which reads straight into its own buffers.
    pub fn source(&self, parts: &[Part]) -> Arc<dyn Source> {
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.bytes;
            Some((*end, self.directory.join(&part.blob)))
        });
        Arc::new(PartFiles(ends.collect()))
    }

    /// A blob that cannot be deleted now is swept on the next start.
    pub async fn delete(&self, blobs: Vec<String>) {
        for blob in blobs {
            match self.store.delete(&blob.as_str().into()).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => tracing::warn!(%error, blob, "cannot delete a blob"),
            }
        }
    }

    /// Removes all but the `named` blobs. It lists the directory itself, because the object store
    /// hides the files of writes that never finished.
    pub fn sweep(&self, named: &HashSet<String>) -> io::Result<usize> {
        let mut removed = 0;
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if entry.file_type()?.is_file()
                && !named.contains(&*entry.file_name().to_string_lossy())
            {
                fs::remove_file(entry.path())?;
                removed += 1;
            }
        }
        Ok(removed)
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&*self.directory)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub fn check(&self) -> io::Result<()> {
        tempfile::tempfile_in(&self.directory).map(drop)
    }
}

/// The parts that a range of their file touches, each with the range within it.
fn overlaps(parts: &[Part], range: Range<u64>) -> impl Iterator<Item = (&Part, Range<u64>)> {
    let mut start = 0;
    parts.iter().filter_map(move |part| {
        let within =
            range.start.saturating_sub(start)..range.end.saturating_sub(start).min(part.bytes);
        start += part.bytes;
        (!within.is_empty()).then_some((part, within))
    })
}

/// Where each part ends, and its file. Files are opened for each read, since a checkpoint can have
/// more parts than a process has descriptors.
struct PartFiles(Vec<(u64, PathBuf)>);

impl Source for PartFiles {
    fn size(&self) -> u64 {
        self.0.last().map_or(0, |(end, _)| *end)
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let index = self.0.partition_point(|(end, _)| *end <= offset);
            let (end, path) = self.0.get(index).ok_or(io::ErrorKind::UnexpectedEof)?;
            let start = index.checked_sub(1).map_or(0, |previous| self.0[previous].0);
            let (now, later) = buffer.split_at_mut(buffer.len().min((end - offset) as usize));
            File::open(path)?.read_exact_at(now, offset - start)?;
            (offset, buffer) = (offset + now.len() as u64, later);
        }
        Ok(())
    }
}

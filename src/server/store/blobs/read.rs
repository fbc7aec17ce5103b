//! Reads files that are stored as parts: in order for downloads, and anywhere for the engine.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, Stream, StreamExt, stream};
use object_store::ObjectStoreExt;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::{Backend, Blobs};
use crate::engine::base::lock;
use crate::engine::io::Source;
use crate::server::store::{Part, StoredFile};

const DISK_READ_BYTES: u64 = 1 << 20;
/// A bucket is read in blocks of this size, several at once, to hide the time that a request takes.
const BLOCK_BYTES: u64 = 4 << 20;
const BLOCKS_AHEAD: u64 = 4;
/// Room for the blocks in use and ahead in each of the files that a job reads at once.
const CACHED_BLOCKS: usize = 64;

impl Blobs {
    pub async fn read(&self, blob: &str) -> io::Result<Bytes> {
        let read = async { self.store.get(&self.key(blob)).await?.bytes().await };
        read.await.map_err(|error| self.backend.error(error))
    }

    /// Starts at once, and stops if it is dropped.
    fn read_range(&self, blob: &str, range: Range<u64>) -> BoxFuture<'static, io::Result<Bytes>> {
        let (store, key, backend) = (self.store.clone(), self.key(blob), self.backend.clone());
        let read =
            async move { store.get_range(&key, range).await.map_err(|error| backend.error(error)) };
        AbortOnDropHandle::new(tokio::spawn(read)).map(|finished| finished?).boxed()
    }

    /// A range of the file that `parts` make up.
    pub fn stream(
        &self,
        parts: &[Part],
        range: Range<u64>,
    ) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let (step, ahead) = match self.backend {
            Backend::Disk(_) => (DISK_READ_BYTES, 2),
            Backend::Bucket(_) => (BLOCK_BYTES, BLOCKS_AHEAD as usize),
        };
        let overlaps: Vec<_> =
            overlaps(parts, range).map(|(part, range)| (part.blob.clone(), range)).collect();
        let reads = overlaps.into_iter().flat_map(move |(blob, Range { start, end })| {
            (start..end)
                .step_by(step as usize)
                .map(move |at| (blob.clone(), at..end.min(at + step)))
        });
        let blobs = self.clone();
        stream::iter(reads).map(move |(blob, range)| blobs.read_range(&blob, range)).buffered(ahead)
    }

    /// The files of one checkpoint for the engine, which must read them on threads that may block.
    pub fn sources(&self, files: &[StoredFile]) -> Vec<Arc<dyn Source>> {
        let reader = Arc::new(Reader {
            blobs: self.clone(),
            runtime: Handle::current(),
            recent: Mutex::default(),
        });
        let source = |file: &StoredFile| {
            let ends = file.parts.iter().scan(0, |end, part| {
                *end += part.bytes;
                Some((*end, part.clone()))
            });
            Arc::new(PartedFile { reader: reader.clone(), parts: ends.collect() })
                as Arc<dyn Source>
        };
        files.iter().map(source).collect()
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

struct PartedFile {
    reader: Arc<Reader>,
    /// Each with where it ends in the file.
    parts: Vec<(u64, Part)>,
}

impl Source for PartedFile {
    fn size(&self) -> u64 {
        self.parts.last().map_or(0, |(end, _)| *end)
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let index = self.parts.partition_point(|(end, _)| *end <= offset);
            let (end, part) = self.parts.get(index).ok_or(io::ErrorKind::UnexpectedEof)?;
            let wanted = buffer.len().min((end - offset) as usize);
            let read =
                self.reader.read(part, offset - (end - part.bytes), &mut buffer[..wanted])?;
            (offset, buffer) = (offset + read as u64, &mut buffer[read..]);
        }
        Ok(())
    }
}

type Block = Shared<BoxFuture<'static, Result<Bytes, Arc<io::Error>>>>;

struct Reader {
    blobs: Blobs,
    runtime: Handle,
    /// Blocks by blob and index, the most recently used last.
    recent: Mutex<VecDeque<(String, u64, Block)>>,
}

impl Reader {
    /// Fills at least the start of `buffer`, and returns how much.
    fn read(&self, part: &Part, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        if let Backend::Disk(directory) = &self.blobs.backend {
            // Opened for each read, since a checkpoint can have more parts than a process has descriptors.
            File::open(directory.join(&part.blob))?.read_exact_at(buffer, offset)?;
            return Ok(buffer.len());
        }
        let block = self.runtime.block_on(async { self.block(part, offset / BLOCK_BYTES).await });
        let block = block.map_err(|error| io::Error::new(error.kind(), error))?;
        let rest = block.get((offset % BLOCK_BYTES) as usize..).filter(|rest| !rest.is_empty());
        io::Read::read(&mut rest.ok_or(io::ErrorKind::UnexpectedEof)?, buffer)
    }

    /// Reads ahead only after the block before, so that reading a header costs one request.
    fn block(&self, part: &Part, index: u64) -> Block {
        let mut recent = lock(&self.recent);
        let is_in_order = recent.iter().any(|(blob, at, _)| *at + 1 == index && *blob == part.blob);
        let mut touch = |index: u64| {
            let place = recent.iter().position(|(blob, at, _)| *at == index && *blob == part.blob);
            let entry = place.and_then(|place| recent.remove(place)).unwrap_or_else(|| {
                let range = index * BLOCK_BYTES..part.bytes.min((index + 1) * BLOCK_BYTES);
                let read = self.blobs.read_range(&part.blob, range);
                (
                    part.blob.clone(),
                    index,
                    read.map(|bytes| bytes.map_err(Arc::new)).boxed().shared(),
                )
            });
            let block = entry.2.clone();
            if recent.len() == CACHED_BLOCKS {
                recent.pop_front();
            }
            recent.push_back(entry);
            block
        };
        let wanted = touch(index);
        if is_in_order {
            let end = part.bytes.div_ceil(BLOCK_BYTES).min(index + 1 + BLOCKS_AHEAD);
            (index + 1..end).for_each(|ahead| drop(touch(ahead)));
        }
        wanted
    }
}

//! Stored files for the engine, which reads them anywhere and on threads that may block.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::checksums::CHECKED_BYTES;
use super::read::{BUCKET_READ_BYTES, BUCKET_READS_AHEAD, check_blocks, read_disk};
use super::{Backend, Blob, BlobReader, StoredFile};
use crate::engine::base::{lock, supervisor};
use crate::engine::io::Source;

type Block = Shared<BoxFuture<'static, Result<Bytes, Arc<io::Error>>>>;
/// Each entry is a blob's name, an index and that block. The most recently used is last.
type Recent<B> = Mutex<VecDeque<(String, u64, B)>>;

impl BlobReader {
    /// The sources share one cache, so the files should be those of one checkpoint.
    pub fn sources(&self, files: &[StoredFile]) -> Vec<Arc<dyn Source>> {
        files.iter().map(self.opener()).collect()
    }

    /// All the sources that the result makes share one cache.
    pub fn opener(&self) -> impl Fn(&StoredFile) -> Arc<dyn Source> + use<> {
        let (reader, cache) = (self.clone(), Arc::new(Cache::default()));
        move |file| {
            let ends = file.parts.iter().scan(0, |end, part| {
                *end += part.blob.bytes;
                Some((*end, part.blob.clone()))
            });
            let (reader, cache, path) = (reader.clone(), cache.clone(), file.path.clone());
            Arc::new(PartedFile { reader, cache, path, parts: ends.collect() }) as Arc<dyn Source>
        }
    }
}

#[derive(Default)]
struct Cache {
    from_disk: Recent<Bytes>,
    from_bucket: Recent<Block>,
}

struct PartedFile {
    reader: BlobReader,
    cache: Arc<Cache>,
    path: String,
    /// Each blob comes with the offset in the file at which it ends.
    parts: Vec<(u64, Blob)>,
}

impl Source for PartedFile {
    fn size(&self) -> u64 {
        self.parts.last().map_or(0, |(end, _)| *end)
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        supervisor::claim_for_read(buffer.len())?;
        while !buffer.is_empty() {
            let index = self.parts.partition_point(|(end, _)| *end <= offset);
            let (end, blob) = self.parts.get(index).ok_or(io::ErrorKind::UnexpectedEof)?;
            let wanted = buffer.len().min((end - offset) as usize);
            let read = self.read_start(blob, offset - (end - blob.bytes), &mut buffer[..wanted])?;
            (offset, buffer) = (offset + read as u64, &mut buffer[read..]);
        }
        Ok(())
    }
}

fn take<B>(recent: &mut VecDeque<(String, u64, B)>, blob: &Blob, index: u64) -> Option<B> {
    let place = recent.iter().rposition(|(name, at, _)| *at == index && *name == blob.name)?;
    Some(recent.remove(place)?.2)
}

impl PartedFile {
    fn keep<B>(&self, recent: &mut VecDeque<(String, u64, B)>, blob: &Blob, index: u64, block: B) {
        if recent.len() == self.reader.cached_blocks {
            recent.pop_front();
        }
        recent.push_back((blob.name.clone(), index, block));
    }

    /// Fills at least the start of `buffer`, and returns how much.
    fn read_start(&self, blob: &Blob, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let runtime = &self.reader.runtime;
        let Backend::Disk(folder) = &self.reader.blobs.backend else {
            let block = runtime.block_on(self.bucket_block(blob, offset / BUCKET_READ_BYTES));
            let block = block.map_err(|error| io::Error::new(error.kind(), error))?;
            return (&block[(offset % BUCKET_READ_BYTES) as usize..]).read(buffer);
        };
        let read = |offset, buffer: &mut [u8]| {
            read_disk(folder, blob, offset, buffer, check_blocks).map_err(|error| {
                runtime.block_on(self.reader.classify_failure(&self.path, &blob.name, error))
            })
        };
        let (index, within) = (offset / CHECKED_BYTES, offset % CHECKED_BYTES);
        let whole_blocks = buffer.len() - buffer.len() % CHECKED_BYTES as usize;
        if within == 0 && whole_blocks > 0 {
            return read(offset, &mut buffer[..whole_blocks]).map(|()| whole_blocks);
        }
        // A block that is wanted in part is checked whole, and kept for whoever wants the rest.
        let cached = take(&mut lock(&self.cache.from_disk), blob, index);
        let block = match cached {
            Some(block) => block,
            None => {
                let mut block = vec![0; CHECKED_BYTES.min(blob.bytes - (offset - within)) as usize];
                read(offset - within, &mut block).map(|()| block.into())?
            }
        };
        self.keep(&mut lock(&self.cache.from_disk), blob, index, block.clone());
        (&block[within as usize..]).read(buffer)
    }

    /// Reads ahead only after the block before, so that reading a header costs one request.
    fn bucket_block(&self, blob: &Blob, index: u64) -> Block {
        let mut recent = lock(&self.cache.from_bucket);
        let is_in_order = recent.iter().any(|(name, at, _)| *at + 1 == index && *name == blob.name);
        let mut touch = |index: u64| {
            let block = take(&mut recent, blob, index).unwrap_or_else(|| {
                let start = index * BUCKET_READ_BYTES;
                let range = start..blob.bytes.min(start + BUCKET_READ_BYTES);
                let read = self.reader.read(&self.path, blob, range);
                read.map(|bytes| bytes.map_err(Arc::new)).boxed().shared()
            });
            self.keep(&mut recent, blob, index, block.clone());
            block
        };
        let wanted = touch(index);
        if is_in_order {
            let end = blob.bytes.div_ceil(BUCKET_READ_BYTES).min(index + 1 + BUCKET_READS_AHEAD);
            (index + 1..end).for_each(|ahead| drop(touch(ahead)));
        }
        wanted
    }
}

//! Writes one blob, in parts that are sent side by side.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use object_store::aws::AmazonS3;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{MultipartId, ObjectStoreExt, PutPayload};
use tokio_util::task::AbortOnDropHandle;

use super::checksums::{CACHED_BYTES, Checksummer};
use super::{Backend, Blob, Blobs, unavailable};
use crate::server::store::Database;
use crate::transfer::blocking_sink::BlockingSink;
use crate::transfer::disk::{DiskFile, TailReader};

const WRITES_IN_FLIGHT: usize = 3;
const MAX_PARTS: u64 = 10_000;
/// A blob of unknown size changes to large parts after this many small ones.
const SMALL_PARTS: usize = 4000;
const SMALL_PART_BYTES: usize = 16 << 20;
const LARGE_PART_BYTES: usize = 384 << 20;

/// The blob is whole and synced after [`BlobWriter::finish`], and gone if the writer is dropped first.
pub struct BlobWriter {
    name: String,
    sink: Sink,
}

enum Sink {
    Disk(BlockingSink<DiskBlob>, TailReader),
    Bucket(BucketWriter),
}

/// The thread that writes also takes the checksums, since the caller may be busy with the file's SHA-256.
struct DiskBlob {
    file: DiskFile,
    checksummer: Checksummer,
}

impl DiskBlob {
    fn append(&mut self, pieces: &[Bytes]) -> io::Result<()> {
        let slices = pieces
            .iter()
            .flat_map(|piece| piece.chunks(CACHED_BYTES).map(|it| piece.slice_ref(it)));
        let slices = Vec::from_iter(slices);
        let bytes: usize = slices.iter().map(Bytes::len).sum();
        // Small slices share a system call.
        let at_once = (slices.len() * CACHED_BYTES).div_ceil(bytes.max(1)).max(1);
        for group in slices.chunks(at_once) {
            group.iter().for_each(|slice| self.checksummer.update(slice));
            self.file.append(group)?;
        }
        Ok(())
    }

    fn finish(self) -> io::Result<Checksummer> {
        self.file.finish().map(|()| self.checksummer)
    }
}

impl Blobs {
    /// Returns the memory that writing a blob of this size takes.
    pub fn writing_memory(&self, bytes: u64) -> u64 {
        bytes.min(match self.backend {
            Backend::Disk(_) => BlockingSink::<DiskBlob>::MEMORY_BYTES,
            Backend::Bucket(_) => ((WRITES_IN_FLIGHT + 1) * SMALL_PART_BYTES) as u64,
        })
    }

    /// `owner` has to keep renewing its blobs until a record names them. `at_most` bounds the size.
    pub async fn create(
        &self,
        blob: &str,
        owner: &str,
        at_most: Option<u64>,
    ) -> io::Result<BlobWriter> {
        if self.database.tracks_blobs {
            self.database.begin_blob(blob, owner).await.map_err(unavailable)?;
        }
        let sink = match &self.backend {
            Backend::Disk(directory) => {
                let path = directory.join(blob);
                let file = tokio::task::spawn_blocking(|| DiskFile::create(path)).await??;
                let tail_reader = file.tail_reader();
                let blob = DiskBlob { file, checksummer: Checksummer::default() };
                Sink::Disk(BlockingSink::new(blob, DiskBlob::append), tail_reader)
            }
            Backend::Bucket(bucket) => Sink::Bucket(BucketWriter {
                bucket: bucket.clone(),
                database: self.database.clone(),
                key: self.key(blob),
                at_most,
                multipart: None,
                buffer: Vec::new(),
                sending: VecDeque::new(),
                sent: Vec::new(),
                checksummer: Checksummer::default(),
            }),
        };
        Ok(BlobWriter { name: blob.to_owned(), sink })
    }
}

impl BlobWriter {
    /// Returns `None` for a blob that cannot be read until it is finished.
    pub fn tail_reader(&self) -> Option<TailReader> {
        match &self.sink {
            Sink::Disk(_, tail_reader) => Some(tail_reader.clone()),
            Sink::Bucket(_) => None,
        }
    }

    pub async fn write(&mut self, bytes: Bytes) -> io::Result<()> {
        match &mut self.sink {
            Sink::Disk(writer, _) => writer.push(bytes).await,
            Sink::Bucket(writer) => writer.write(&bytes).await,
        }
    }

    pub async fn finish(self) -> io::Result<Blob> {
        let Self { name, sink } = self;
        let checksummer = match sink {
            Sink::Disk(writer, _) => writer.finish(DiskBlob::finish).await?,
            Sink::Bucket(writer) => writer.finish().await?,
        };
        let bytes = checksummer.bytes;
        Ok(Blob { name, bytes, checksums: checksummer.finish(), is_damaged: false })
    }
}

/// The object store's own writers keep the upload's id to themselves, and only with that can
/// another process remove the parts that a dead one left.
///
/// Any failure here can be cured by writing the blob again, even "no such upload".
struct BucketWriter {
    bucket: Arc<AmazonS3>,
    database: Database,
    key: Key,
    at_most: Option<u64>,
    multipart: Option<MultipartId>,
    buffer: Vec<u8>,
    sending: VecDeque<AbortOnDropHandle<object_store::Result<PartId>>>,
    sent: Vec<PartId>,
    checksummer: Checksummer,
}

/// Cloudflare R2 takes only parts of one size.
fn part_bytes(at_most: Option<u64>, index: usize) -> usize {
    match at_most {
        Some(bytes) => SMALL_PART_BYTES.max(bytes.div_ceil(MAX_PARTS) as usize),
        None if index < SMALL_PARTS => SMALL_PART_BYTES,
        None => LARGE_PART_BYTES,
    }
}

impl BucketWriter {
    fn parts(&self) -> usize {
        self.sent.len() + self.sending.len()
    }

    async fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.checksummer.update(bytes);
        while !bytes.is_empty() {
            let full = part_bytes(self.at_most, self.parts());
            let (now, later) = bytes.split_at(bytes.len().min(full - self.buffer.len()));
            self.buffer.extend_from_slice(now);
            if self.buffer.len() == full {
                self.send_part().await?;
                self.buffer.reserve_exact(full);
            }
            bytes = later;
        }
        Ok(())
    }

    async fn multipart(&mut self) -> io::Result<MultipartId> {
        if let Some(id) = &self.multipart {
            return Ok(id.clone());
        }
        let id = self.bucket.create_multipart(&self.key).await.map_err(unavailable)?;
        let blob = self.key.filename().unwrap_or_default();
        if !self.database.note_multipart(blob, &id).await.is_ok_and(|noted| noted) {
            self.bucket.abort_multipart(&self.key, &id).await.map_err(unavailable)?;
            return Err(unavailable("the upload could not be recorded"));
        }
        Ok(self.multipart.insert(id).clone())
    }

    async fn send_part(&mut self) -> io::Result<()> {
        self.wait_until_sending(WRITES_IN_FLIGHT - 1).await?;
        let (id, index) = (self.multipart().await?, self.parts());
        let (bucket, key) = (self.bucket.clone(), self.key.clone());
        let part = PutPayload::from(std::mem::take(&mut self.buffer));
        let send = async move { bucket.put_part(&key, &id, index, part).await };
        self.sending.push_back(AbortOnDropHandle::new(tokio::spawn(send)));
        Ok(())
    }

    async fn wait_until_sending(&mut self, count: usize) -> io::Result<()> {
        while self.sending.len() > count
            && let Some(part) = self.sending.pop_front()
        {
            self.sent.push(part.await?.map_err(unavailable)?);
        }
        Ok(())
    }

    async fn finish(mut self) -> io::Result<Checksummer> {
        let Some(id) = self.multipart.clone() else {
            let stored = self.bucket.put(&self.key, self.buffer.into()).await;
            return stored.map(|_| self.checksummer).map_err(unavailable);
        };
        if !self.buffer.is_empty() {
            self.send_part().await?;
        }
        self.wait_until_sending(0).await?;
        let completed = self.bucket.complete_multipart(&self.key, &id, self.sent).await;
        completed.map(|_| self.checksummer).map_err(unavailable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_of_known_size_has_equal_parts_and_few_enough() {
        for (bytes, expected) in
            [(1 << 20, 16 << 20), (100 << 30, 16 << 20), (1 << 40, 109_951_163)]
        {
            assert_eq!([0, 4000, 9999].map(|index| part_bytes(Some(bytes), index)), [expected; 3]);
        }
    }
}

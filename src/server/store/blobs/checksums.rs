//! A CRC-32 for each block of a blob, so that any range of it can be checked as it is read. A
//! file's SHA-256 cannot do that, and takes several times as long as a fast job.

use std::ops::Range;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use crc32fast::Hasher;

/// Stored checksums depend on this.
pub const CHECKED_BYTES: u64 = 64 << 10;
/// So many bytes are copied and summed at a time, so that the second pass finds them in the core's cache.
pub const CACHED_BYTES: usize = 4 * CHECKED_BYTES as usize;

#[derive(Clone, PartialEq)]
pub struct Checksums(Arc<[[u8; 4]]>);

impl Checksums {
    pub fn of(bytes: &[u8]) -> Self {
        let blocks = bytes.chunks(CHECKED_BYTES as usize);
        Self(blocks.map(|block| crc32fast::hash(block).to_le_bytes()).collect())
    }

    /// Text that is no base64 gives checksums that nothing matches.
    pub fn decode(text: &str) -> Self {
        Self(BASE64_STANDARD.decode(text).unwrap_or_default().as_chunks().0.into())
    }

    pub fn encode(&self) -> String {
        BASE64_STANDARD.encode(self.0.as_flattened())
    }

    /// `bytes` are whole blocks from `offset` on.
    pub fn matches(&self, offset: u64, bytes: &[u8]) -> bool {
        let mut blocks = bytes.chunks(CHECKED_BYTES as usize).zip(offset / CHECKED_BYTES..);
        blocks.all(|(block, index)| {
            self.0.get(index as usize) == Some(&crc32fast::hash(block).to_le_bytes())
        })
    }
}

/// Widens a range of a blob of `size` bytes to whole blocks.
pub fn covering(range: &Range<u64>, size: u64) -> Range<u64> {
    range.start - range.start % CHECKED_BYTES..range.end.next_multiple_of(CHECKED_BYTES).min(size)
}

#[derive(Default)]
pub struct Checksummer {
    finished: Vec<[u8; 4]>,
    block: Hasher,
    pub bytes: u64,
}

impl Checksummer {
    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = (CHECKED_BYTES - self.bytes % CHECKED_BYTES) as usize;
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            self.block.update(now);
            self.bytes += now.len() as u64;
            if now.len() == room {
                self.end_block();
            }
            bytes = later;
        }
    }

    fn end_block(&mut self) {
        self.finished.push(std::mem::take(&mut self.block).finalize().to_le_bytes());
    }

    pub fn finish(mut self) -> Checksums {
        if !self.bytes.is_multiple_of(CHECKED_BYTES) {
            self.end_block();
        }
        Checksums(self.finished.into())
    }
}

//! Hashes a large file at the pace of one core, however busy the others are.
//!
//! A SHA-256 cannot be shared out, so every wait of its thread is lost for good. Another thread
//! therefore reads well ahead, and no task stands between the two.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread;

use tokio::sync::oneshot;

use crate::engine::io::{FileHash, Source};

const BUFFER_BYTES: u64 = 1 << 20;
const BUFFERS: usize = 8;
pub const HASHING_BYTES: u64 = BUFFERS as u64 * BUFFER_BYTES;

/// Adds all of `source` to `hash`, and tells `advance` of the bytes as they pass. The work stops if this
/// is dropped. It has threads of its own, since a source may wait for tokio's blocking pool.
pub async fn extend_hash(
    mut hash: FileHash,
    source: Arc<dyn Source>,
    advance: impl Fn(u64) + Send + 'static,
) -> io::Result<FileHash> {
    let (give_back, spares) = mpsc::channel();
    let (hand_on, filled) = mpsc::channel();
    (0..BUFFERS).for_each(|_| _ = give_back.send(Vec::new()));
    let size = source.size();
    thread::Builder::new().spawn(move || {
        for (offset, mut buffer) in (0..size).step_by(BUFFER_BYTES as usize).zip(spares) {
            buffer.resize(BUFFER_BYTES.min(size - offset) as usize, 0);
            let read = source.read_at(offset, &mut buffer).map(|()| buffer);
            let has_failed = read.is_err();
            if hand_on.send(read).is_err() || has_failed {
                break;
            }
        }
    })?;
    let (answer, answered) = oneshot::channel();
    thread::Builder::new().spawn(move || {
        let hashed = (0..size.div_ceil(BUFFER_BYTES)).try_for_each(|_| {
            let next = filled.recv().ok().filter(|_| !answer.is_closed());
            let buffer = next.ok_or_else(stopped)??;
            hash.update(&buffer);
            advance(buffer.len() as u64);
            _ = give_back.send(buffer);
            Ok(())
        });
        _ = answer.send(hashed.map(|()| hash));
    })?;
    answered.await.map_err(|_| stopped())?
}

fn stopped() -> io::Error {
    io::Error::other("a thread stopped while a file was being hashed")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transfer::digests::sha256;

    #[tokio::test]
    async fn a_hash_goes_on_over_sources_of_any_size() {
        let bytes = Vec::from_iter((0..HASHING_BYTES as u32 / 3).flat_map(u32::to_le_bytes));
        let mut hash = FileHash::default();
        let (small, large) = bytes.split_at(5);
        for part in [small, &[], large] {
            hash = extend_hash(hash, Arc::new(part.to_vec()), drop).await.unwrap();
        }
        assert_eq!(hash.into_hex(), sha256(&bytes));
    }

    /// The second half of this source cannot be read.
    struct CutShort(Vec<u8>);

    impl Source for CutShort {
        fn size(&self) -> u64 {
            2 * self.0.size()
        }

        fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
            self.0.read_at(offset, buffer)
        }
    }

    #[tokio::test]
    async fn a_failed_read_gives_its_error_and_no_hash() {
        let source = Arc::new(CutShort(vec![0; 3 << 20]));
        let error = extend_hash(FileHash::default(), source, drop).await.err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}

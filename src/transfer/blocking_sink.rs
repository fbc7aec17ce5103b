//! Hands a stream of bytes to work that blocks, a batch at a time, while the next batch fills.

use std::io;
use std::pin::pin;

use bytes::Bytes;
use futures::future::{self, BoxFuture};
use futures::{FutureExt, Stream, TryStreamExt};

use crate::engine::io::FileHash;

/// A batch is large enough that waking a thread costs little beside the work.
const BATCH_BYTES: usize = 2 << 20;
const BATCH_PIECES: usize = 1024;

pub struct BlockingSink<S> {
    /// This yields the state once the previous batch is done with it.
    state: BoxFuture<'static, io::Result<S>>,
    consume: fn(&mut S, &[Bytes]) -> io::Result<()>,
    batch: Vec<Bytes>,
    bytes: usize,
}

impl BlockingSink<FileHash> {
    pub fn hashing() -> Self {
        Self::hashing_on(FileHash::default())
    }

    pub fn hashing_on(hash: FileHash) -> Self {
        Self::new(hash, |hash, pieces| {
            pieces.iter().for_each(|piece| hash.update(piece));
            Ok(())
        })
    }
}

pub async fn sha256_of<E: From<io::Error>>(
    pieces: impl Stream<Item = Result<Bytes, E>>,
) -> Result<String, E> {
    BlockingSink::hashing().drain(pieces, |hash| Ok(hash.into_hex())).await
}

impl<S: Send + 'static> BlockingSink<S> {
    pub const MEMORY_BYTES: u64 = 2 * BATCH_BYTES as u64;

    pub fn new(state: S, consume: fn(&mut S, &[Bytes]) -> io::Result<()>) -> Self {
        Self { state: future::ok(state).boxed(), consume, batch: Vec::new(), bytes: 0 }
    }

    pub async fn push(&mut self, bytes: Bytes) -> io::Result<()> {
        self.bytes += bytes.len();
        self.batch.push(bytes);
        if self.bytes >= BATCH_BYTES || self.batch.len() >= BATCH_PIECES {
            self.state = self.start_batch(Ok).await?;
        }
        Ok(())
    }

    /// Pushes all of the stream, and then finishes with `last`.
    pub async fn drain<T: Send + 'static, E: From<io::Error>>(
        mut self,
        pieces: impl Stream<Item = Result<Bytes, E>>,
        last: fn(S) -> io::Result<T>,
    ) -> Result<T, E> {
        let mut pieces = pin!(pieces);
        while let Some(piece) = pieces.try_next().await? {
            self.push(piece).await?;
        }
        Ok(self.finish(last).await?)
    }

    /// Hands the pieces over as one batch, however large.
    pub async fn push_all(&mut self, pieces: Vec<Bytes>) -> io::Result<()> {
        self.batch.extend(pieces);
        self.state = self.start_batch(Ok).await?;
        Ok(())
    }

    pub async fn finish<T: Send + 'static>(
        mut self,
        last: fn(S) -> io::Result<T>,
    ) -> io::Result<T> {
        self.start_batch(last).await?.await
    }

    async fn start_batch<T: Send + 'static>(
        &mut self,
        then: fn(S) -> io::Result<T>,
    ) -> io::Result<BoxFuture<'static, io::Result<T>>> {
        let failed = future::err(io::ErrorKind::BrokenPipe.into()).boxed();
        let mut state = std::mem::replace(&mut self.state, failed).await?;
        let (batch, consume) = (std::mem::take(&mut self.batch), self.consume);
        self.bytes = 0;
        let work = move || consume(&mut state, &batch).and_then(|()| then(state));
        Ok(tokio::task::spawn_blocking(work).map(|finished| finished?).boxed())
    }
}

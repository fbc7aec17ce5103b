//! Hands a stream of bytes to work that blocks, in batches. The next batches wait in a queue, so that
//! the work goes on without a pause while it is the slower side, and holds no thread while it is not.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::engine::io::FileHash;

/// A batch is large enough that waking a thread costs little beside the work.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_PIECES: usize = 512;
/// This many batches may be handed over and unfinished.
const BATCHES_AHEAD: usize = 3;
/// The work gives its thread back after this many batches, since others may be waiting for one.
const BATCHES_IN_A_ROW: usize = 64;

type Consume<S> = fn(&mut S, &[Bytes]) -> io::Result<()>;
type Batch = (Vec<Bytes>, OwnedSemaphorePermit);

pub struct BlockingSink<S> {
    queue: mpsc::UnboundedSender<Batch>,
    room: Arc<Semaphore>,
    /// This yields the state once the queue has ended. It is taken when its failure is reported.
    work: Option<AbortOnDropHandle<io::Result<S>>>,
    consume: Consume<S>,
    batch: Vec<Bytes>,
    bytes: usize,
}

impl BlockingSink<FileHash> {
    pub fn hashing() -> Self {
        Self::new(FileHash::default(), |hash, pieces| {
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
    pub const MEMORY_BYTES: u64 = ((BATCHES_AHEAD + 1) * BATCH_BYTES) as u64;

    pub fn new(state: S, consume: Consume<S>) -> Self {
        let (queue, batches) = mpsc::unbounded_channel();
        let work = AbortOnDropHandle::new(tokio::spawn(consume_all(state, batches, consume)));
        let room = Arc::new(Semaphore::new(BATCHES_AHEAD));
        Self { queue, room, work: Some(work), consume, batch: Vec::new(), bytes: 0 }
    }

    pub async fn push(&mut self, bytes: Bytes) -> io::Result<()> {
        self.bytes += bytes.len();
        self.batch.push(bytes);
        if self.bytes < BATCH_BYTES && self.batch.len() < BATCH_PIECES {
            return Ok(());
        }
        let room = self.room.clone().acquire_owned().await.map_err(io::Error::other)?;
        self.bytes = 0;
        if self.queue.send((std::mem::take(&mut self.batch), room)).is_err() {
            return Err(outcome(self.work.take()).await.err().unwrap_or_else(has_failed));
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

    pub async fn finish<T: Send + 'static>(self, last: fn(S) -> io::Result<T>) -> io::Result<T> {
        let Self { queue, work, consume, batch, .. } = self;
        drop(queue);
        let mut state = outcome(work).await?;
        tokio::task::spawn_blocking(move || consume(&mut state, &batch).and_then(|()| last(state)))
            .await?
    }
}

async fn consume_all<S: Send + 'static>(
    mut state: S,
    mut batches: mpsc::UnboundedReceiver<Batch>,
    consume: Consume<S>,
) -> io::Result<S> {
    while let Some(first) = batches.recv().await {
        let in_a_row = move || {
            let waiting = std::iter::from_fn(|| batches.try_recv().ok());
            for (pieces, _room) in std::iter::once(first).chain(waiting).take(BATCHES_IN_A_ROW) {
                consume(&mut state, &pieces)?;
            }
            io::Result::Ok((state, batches))
        };
        (state, batches) = tokio::task::spawn_blocking(in_a_row).await??;
    }
    Ok(state)
}

async fn outcome<S>(work: Option<AbortOnDropHandle<io::Result<S>>>) -> io::Result<S> {
    work.ok_or_else(has_failed)?.await?
}

fn has_failed() -> io::Error {
    io::ErrorKind::BrokenPipe.into()
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    fn pieces(count: usize) -> impl Stream<Item = io::Result<Bytes>> {
        stream::iter((0..count).map(|number| Ok(number.to_le_bytes().to_vec().into())))
    }

    #[tokio::test]
    async fn every_piece_arrives_in_order() {
        for count in [0, 1, BATCH_PIECES, (BATCHES_IN_A_ROW + 5) * BATCH_PIECES + 1] {
            let sink = BlockingSink::new(Vec::new(), |all, pieces| {
                all.extend(pieces.concat());
                Ok(())
            });
            let all = sink.drain(pieces(count), Ok).await.unwrap();
            assert!(all.into_iter().eq((0..count).flat_map(usize::to_le_bytes)), "{count}");
        }
    }

    #[tokio::test]
    async fn a_failure_is_reported_wherever_it_happens() {
        for count in [1, BATCH_PIECES, usize::MAX] {
            let sink = BlockingSink::new((), |(), _| Err(io::ErrorKind::StorageFull.into()));
            let error = sink.drain(pieces(count), Ok).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull, "{count}");
        }
    }
}

//! The SHA-256 of a file that arrives in parts. It has to be taken in order, at the pace of one core,
//! so it begins while the later parts are still on their way.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use super::{BlobReader, Part, StoredFile};
use crate::engine::base::lock;
use crate::engine::io::FileHash;
use crate::transfer::relay::Relay;

const MAX_FILES: usize = 64;
/// A part that is further ahead than this is left until its checkpoint is completed.
const MAX_PARTS_AHEAD: usize = 256;
const FILES_AT_ONCE: usize = 8;

/// This holds the hashes that this process has begun. Losing one costs time and nothing else.
pub struct Digests {
    /// The keys are a checkpoint's id and a path. The oldest entry is first.
    begun: Mutex<VecDeque<([String; 2], Arc<Begun>)>>,
    turns: Semaphore,
}

#[derive(Default)]
struct Begun {
    /// The keys are the parts' numbers.
    arrived: Mutex<BTreeMap<u64, Part>>,
    prefix: tokio::sync::Mutex<Prefix>,
}

/// The hash covers a file's first parts, which are these blobs.
#[derive(Default)]
struct Prefix {
    blobs: Vec<String>,
    hash: FileHash,
}

impl Default for Digests {
    fn default() -> Self {
        Self { begun: Mutex::default(), turns: Semaphore::new(FILES_AT_ONCE) }
    }
}

impl Digests {
    fn of(&self, checkpoint_id: &str, path: &str) -> Arc<Begun> {
        let mut all = lock(&self.begun);
        if let Some((_, begun)) = all.iter().find(|(key, _)| *key == [checkpoint_id, path]) {
            return begun.clone();
        }
        if all.len() == MAX_FILES {
            all.pop_front();
        }
        let begun = Arc::<Begun>::default();
        all.push_back(([checkpoint_id.into(), path.into()], begun.clone()));
        begun
    }

    /// Hashes the part in the background, once those before it have been.
    pub fn hash_ahead(
        self: &Arc<Self>,
        reader: BlobReader,
        checkpoint_id: &str,
        path: String,
        part: Part,
    ) {
        let (digests, begun) = (self.clone(), self.of(checkpoint_id, &path));
        let mut arrived = lock(&begun.arrived);
        arrived.insert(part.number, part);
        if arrived.len() > MAX_PARTS_AHEAD {
            arrived.pop_last();
        }
        drop(arrived);
        tokio::spawn(async move {
            let mut prefix = begun.prefix.lock().await;
            let _turn = digests.turns.acquire().await;
            let next =
                |prefix: &Prefix| lock(&begun.arrived).remove(&(prefix.blobs.len() as u64 + 1));
            while let Some(part) = next(&prefix) {
                *prefix = std::mem::take(&mut *prefix)
                    .extended(&reader, &path, &part)
                    .await
                    .unwrap_or_default();
            }
        });
    }

    pub async fn digest(
        &self,
        reader: &BlobReader,
        checkpoint_id: &str,
        file: &StoredFile,
    ) -> io::Result<String> {
        if let (Some(known), _) | (None, [Part { sha256: known, .. }]) =
            (&file.sha256, &file.parts[..])
        {
            return Ok(known.clone());
        }
        let begun = self.of(checkpoint_id, &file.path);
        let mut prefix = std::mem::take(&mut *begun.prefix.lock().await);
        // A part that was sent again is another blob.
        if !file.parts.iter().map(|part| &part.blob.name).take(prefix.blobs.len()).eq(&prefix.blobs)
        {
            prefix = Prefix::default();
        }
        for part in &file.parts[prefix.blobs.len()..] {
            prefix = prefix.extended(reader, &file.path, part).await?;
        }
        Ok(prefix.hash.into_hex())
    }
}

impl Prefix {
    async fn extended(self, reader: &BlobReader, path: &str, part: &Part) -> io::Result<Self> {
        let Self { mut blobs, hash } = self;
        let alone = StoredFile::of_blob(path, part.blob.clone());
        let hash =
            Relay::hashing_on(hash).drain(reader.stream(&alone, 0..part.blob.bytes), Ok).await?;
        blobs.push(part.blob.name.clone());
        Ok(Self { blobs, hash })
    }
}

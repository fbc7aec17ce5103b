//! The SHA-256 of a file that arrives in parts. It has to be taken in order, at the pace of one core,
//! so it begins while the later parts are still on their way.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use super::{BlobReader, Part, StoredFile};
use crate::engine::base::lock;
use crate::engine::io::FileHash;
use crate::transfer::hashing::extend_hash;

const MAX_FILES: usize = 64;
/// A part that is further ahead than this is left until its checkpoint is completed.
const MAX_PARTS_AHEAD: usize = 256;
const FILES_AT_ONCE: usize = 8;

/// This holds the hashes that this process has begun. Losing one costs time and nothing else.
pub struct Digests {
    /// The keys are a checkpoint's id and a path. The oldest entry is first.
    running: Mutex<VecDeque<([String; 2], Arc<RunningHash>)>>,
    slots: Semaphore,
}

#[derive(Default)]
struct RunningHash {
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
        Self { running: Mutex::default(), slots: Semaphore::new(FILES_AT_ONCE) }
    }
}

impl Digests {
    fn of(&self, checkpoint_id: &str, path: &str) -> Arc<RunningHash> {
        let mut all = lock(&self.running);
        if let Some((_, running)) = all.iter().find(|(key, _)| *key == [checkpoint_id, path]) {
            return running.clone();
        }
        if all.len() == MAX_FILES {
            all.pop_front();
        }
        let running = Arc::<RunningHash>::default();
        all.push_back(([checkpoint_id.into(), path.into()], running.clone()));
        running
    }

    /// Hashes the `file`'s one part in the background, once those before it have been.
    pub fn hash_ahead(self: &Arc<Self>, reader: BlobReader, checkpoint: &str, file: &StoredFile) {
        let (path, part) = (file.path.clone(), file.parts[0].clone());
        let (digests, running) = (self.clone(), self.of(checkpoint, &path));
        let mut arrived = lock(&running.arrived);
        arrived.insert(part.number, part);
        if arrived.len() > MAX_PARTS_AHEAD {
            arrived.pop_last();
        }
        drop(arrived);
        tokio::spawn(async move {
            let mut prefix = running.prefix.lock().await;
            let _slot = digests.slots.acquire().await;
            while let next @ [_, ..] = &running.take_after(prefix.blobs.len() as u64)[..] {
                let extended = std::mem::take(&mut *prefix).extended(&reader, &path, next);
                *prefix = extended.await.unwrap_or_default();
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
        let running = self.of(checkpoint_id, &file.path);
        let mut prefix = std::mem::take(&mut *running.prefix.lock().await);
        // A part that was sent again is another blob.
        if !file.parts.iter().map(|part| &part.blob.name).take(prefix.blobs.len()).eq(&prefix.blobs)
        {
            prefix = Prefix::default();
        }
        let rest = &file.parts[prefix.blobs.len()..];
        Ok(prefix.extended(reader, &file.path, rest).await?.hash.into_hex())
    }
}

impl RunningHash {
    /// Takes the parts that follow the one of this number without a gap.
    fn take_after(&self, number: u64) -> Vec<Part> {
        let mut arrived = lock(&self.arrived);
        (number + 1..).map_while(|number| arrived.remove(&number)).collect()
    }
}

impl Prefix {
    async fn extended(self, reader: &BlobReader, path: &str, parts: &[Part]) -> io::Result<Self> {
        let Self { mut blobs, hash } = self;
        let file = StoredFile { path: path.to_owned(), sha256: None, parts: parts.to_vec() };
        let hash = extend_hash(hash, reader.sources(&[file]).remove(0), drop).await?;
        blobs.extend(parts.iter().map(|part| part.blob.name.clone()));
        Ok(Self { blobs, hash })
    }
}

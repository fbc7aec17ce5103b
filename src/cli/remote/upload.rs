//! Sends a model in parts, several at once, leaving out those that the server has.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Mutex;

use bytes::BytesMut;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde_json::json;
use tokio::sync::Semaphore;

use super::Remote;
use crate::cli::terminal;
use crate::engine::base::lock;
use crate::engine::checkpoint::{InputFile, is_safetensors};
use crate::engine::io::FileHash;
use crate::server::service::CheckpointInfo;
use crate::transfer::hashing::extend_hash;

/// This is well under the 100 MB at which proxies commonly cap a request.
const PART_BYTES: u64 = 32 << 20;
const OUTLINE_BYTES: u64 = 4 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 12;
/// A server hashes this many files as their parts arrive.
const FILES_AT_ONCE: usize = 8;
/// A server keeps the unfinished hashes of only so many files, with room for another upload. Sending all the
/// first parts ahead begins them all.
const MAX_FILES_BEGUN: usize = 32;
/// So many bytes are read and then hashed, while they are still in the core's own cache.
const CACHED_BYTES: usize = 256 << 10;

struct Part<'a> {
    file: &'a InputFile,
    number: u64,
    offset: u64,
    length: u64,
}

fn parts(file: &InputFile) -> impl Iterator<Item = Part<'_>> {
    let length = PART_BYTES.max(file.source.size().div_ceil(MAX_PARTS));
    let count = file.source.size().div_ceil(length).max(1);
    (0..count).map(move |index| Part { file, number: index + 1, offset: index * length, length })
}

/// The server hashes each file in order on one core, so several advance together. They also end together,
/// since the last parts of a file that ended alone would arrive faster than they can be hashed.
fn in_sending_order(files: &[InputFile]) -> Vec<Part<'_>> {
    let mut files = Vec::from_iter(files);
    files.sort_by_key(|file| Reverse(file.source.size()));
    let mut queues: [Vec<Part>; FILES_AT_ONCE] = Default::default();
    for file in files {
        queues.sort_by_key(Vec::len);
        queues[0].extend(parts(file));
    }
    let from_last = queues.into_iter().flat_map(|queue| queue.into_iter().rev().enumerate());
    let mut all = Vec::from_iter(from_last);
    all.sort_by_key(|(later_parts, _)| Reverse(*later_parts));
    all.into_iter().map(|(_, part)| part).collect()
}

/// Returns whether a job could begin before the last of these files has been sent.
pub fn can_start_early(files: &[InputFile]) -> bool {
    let in_parts = files.iter().filter(|file| file.source.size() > PART_BYTES);
    in_parts.count() <= MAX_FILES_BEGUN && !files.iter().flat_map(parts).all(|it| it.is_for_plan())
}

impl Part<'_> {
    /// A server plans a job from the start of each safetensors file, and the whole of any other.
    fn is_for_plan(&self) -> bool {
        self.number == 1 || !is_safetensors(&self.file.path)
    }

    fn bytes(&self) -> u64 {
        self.length.min(self.file.source.size() - self.offset)
    }

    /// Replaces the contents of `buffer` with the part's bytes, and adds them to `hash`.
    async fn read(
        &self,
        mut buffer: BytesMut,
        mut hash: FileHash,
    ) -> anyhow::Result<(BytesMut, FileHash)> {
        let (source, start) = (self.file.source.clone(), self.offset);
        let length = self.bytes();
        let read = move || {
            buffer.resize(length as usize, 0);
            let offsets = (start..).step_by(CACHED_BYTES);
            for (slice, offset) in buffer.chunks_mut(CACHED_BYTES).zip(offsets) {
                source.read_at(offset, slice)?;
                hash.update(slice);
            }
            Ok((buffer, hash))
        };
        tokio::task::spawn_blocking(read).await?
    }
}

impl Remote {
    /// Returns the checkpoint's id.
    pub async fn upload(&self, label: &str, files: &[InputFile]) -> anyhow::Result<String> {
        let checkpoint = self.checkpoint_for(label, files).await?;
        if checkpoint.parts.is_some() {
            self.fill(&checkpoint, in_sending_order(files), |_| ()).await?;
        }
        Ok(checkpoint.id)
    }

    /// Like [`Self::upload`], but first sends what a plan needs. `start` then gets the checkpoint's id,
    /// while the rest is sent. It is not called if the server has the files already.
    pub async fn upload_and_start(
        &self,
        label: &str,
        files: &[InputFile],
        start: impl FnOnce(&str),
    ) -> anyhow::Result<String> {
        let checkpoint = self.checkpoint_for(label, files).await?;
        if checkpoint.parts.is_none() {
            return Ok(checkpoint.id);
        }
        let (mut first, rest): (Vec<_>, Vec<_>) =
            in_sending_order(files).into_iter().partition(Part::is_for_plan);
        // The server forgets its oldest hashes first, and those of files in one part are no loss.
        first.sort_by_key(|part| part.file.source.size() > PART_BYTES);
        let (needed, stored) = (first.len() as u32, Semaphore::new(0));
        first.extend(rest);
        let count = |part: &Part| stored.add_permits(part.is_for_plan().into());
        let started = async {
            stored.acquire_many(needed).await?.forget();
            start(&checkpoint.id);
            Ok(())
        };
        tokio::try_join!(self.fill(&checkpoint, first, count), started)?;
        Ok(checkpoint.id)
    }

    /// Returns a complete checkpoint of these files, or else an open one. An earlier upload is found by a name
    /// made of the files' paths, sizes and first bytes, and is trusted only as far as its digests match.
    async fn checkpoint_for(
        &self,
        label: &str,
        files: &[InputFile],
    ) -> anyhow::Result<CheckpointInfo> {
        let mut outline = FileHash::default();
        for file in files {
            outline.update(json!([file.path, file.source.size()]).to_string().as_bytes());
            let start = Part { file, number: 1, offset: 0, length: OUTLINE_BYTES };
            (_, outline) = start.read(BytesMut::new(), outline).await?;
        }
        let name = format!("{label} ({})", &outline.into_hex()[..12]);
        let items: Vec<CheckpointInfo> =
            self.list("checkpoints", &[("name", &name), ("limit", "1")]).await?;
        match items.into_iter().next() {
            Some(open) if open.parts.is_some() => Ok(open),
            Some(complete)
                if complete.damaged_files.is_empty() && holds(&complete, files).await? =>
            {
                Ok(complete)
            }
            _ => self.post(&["checkpoints"], &json!({"name": name})).await,
        }
    }

    /// Sends the parts in this order, and completes the checkpoint.
    async fn fill(
        &self,
        checkpoint: &CheckpointInfo,
        parts: Vec<Part<'_>>,
        on_stored: impl Fn(&Part),
    ) -> anyhow::Result<()> {
        let held =
            checkpoint.parts.iter().flatten().map(|part| ((&part.path, part.part), &part.sha256));
        let held: BTreeMap<_, _> = held.collect();
        let bar = terminal::bar("Uploading", parts.iter().map(Part::bytes).sum());
        // Clearing a new buffer would be one more pass over every byte.
        let spares = Mutex::new(Vec::new());
        let send = async |part: Part<'_>| {
            let buffer = lock(&spares).pop().unwrap_or_default();
            let (buffer, hash) = part.read(buffer, FileHash::default()).await?;
            let (bytes, digest) = (buffer.freeze(), hash.into_hex());
            if held.get(&(&part.file.path, Some(part.number))) != Some(&&digest) {
                let path = ["checkpoints", &checkpoint.id, "files", &part.file.path];
                let query = [("part", &part.number.to_string()[..]), ("sha256", &digest)];
                self.send(|| self.request(Method::PUT, &path, &query).body(bytes.clone())).await?;
            }
            on_stored(&part);
            bar.inc(bytes.len() as u64);
            lock(&spares).extend(bytes.try_into_mut());
            anyhow::Ok(())
        };
        stream::iter(parts).map(Ok).try_for_each_concurrent(PARTS_IN_FLIGHT, &send).await?;
        let complete = ["checkpoints", &checkpoint.id, "complete"];
        self.post::<CheckpointInfo>(&complete, &json!({})).await.map(drop)
    }
}

async fn holds(checkpoint: &CheckpointInfo, files: &[InputFile]) -> anyhow::Result<bool> {
    let bar = terminal::bar("Checking", checkpoint.bytes);
    let digest = async |file: &InputFile| {
        let bar = bar.clone();
        let hash =
            extend_hash(FileHash::default(), file.source.clone(), move |bytes| bar.inc(bytes));
        anyhow::Ok((file.path.clone(), hash.await?.into_hex()))
    };
    let ours: BTreeMap<_, _> =
        stream::iter(files).map(&digest).buffer_unordered(FILES_AT_ONCE).try_collect().await?;
    Ok(ours.iter().eq(checkpoint.files.iter().map(|file| (&file.path, &file.sha256))))
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};
    use std::sync::Arc;

    use super::*;
    use crate::engine::io::Source;

    struct Unread(u64);

    impl Source for Unread {
        fn size(&self) -> u64 {
            self.0
        }

        fn read_at(&self, _: u64, _: &mut [u8]) -> std::io::Result<()> {
            unreachable!("the order depends on sizes alone")
        }
    }

    #[test]
    fn the_larger_file_begins_first_and_both_end_together() {
        let file = |count: u64| InputFile {
            path: count.to_string(),
            source: Arc::new(Unread(count * PART_BYTES)),
        };
        let files = [file(2), file(5)];
        let paths =
            Vec::from_iter(in_sending_order(&files).iter().map(|part| part.file.path.as_str()));
        assert_eq!(paths[..3], ["5"; 3]);
        assert!(paths[3..].chunks(2).all(|pair| pair[0] != pair[1]), "{paths:?}");
    }

    #[test]
    fn only_a_few_of_many_shards_are_under_way_and_each_goes_in_order() {
        let file = |number: u64| InputFile {
            path: number.to_string(),
            source: Arc::new(Unread(number * PART_BYTES / 7)),
        };
        let files = Vec::from_iter((0..200).map(file));
        let (mut sent, mut under_way, mut most) = (HashMap::new(), HashSet::new(), 0);
        for Part { file, number, offset, length } in in_sending_order(&files) {
            assert_eq!(sent.insert(&file.path, number).unwrap_or(0), number - 1);
            under_way.insert(&file.path);
            most = most.max(under_way.len());
            if offset + length >= file.source.size() {
                under_way.remove(&file.path);
            }
        }
        assert_eq!((sent.len(), under_way.len(), most), (200, 0, FILES_AT_ONCE));
    }
}

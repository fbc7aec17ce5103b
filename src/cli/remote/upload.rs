//! Sends a model in parts, several at once, leaving out those that the server has.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde_json::json;

use super::Remote;
use crate::cli::terminal;
use crate::engine::checkpoint::InputFile;
use crate::engine::io::{FileHash, SourceExt};
use crate::server::service::CheckpointInfo;
use crate::transfer::blocking_sink::sha256_of;
use crate::transfer::digests::sha256;

/// This is well under the 100 MB at which proxies commonly cap a request.
const PART_BYTES: u64 = 32 << 20;
const OUTLINE_BYTES: u64 = 4 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 12;

struct Part<'a> {
    file: &'a InputFile,
    number: u64,
    offset: u64,
    length: u64,
}

fn parts(files: &[InputFile]) -> impl Iterator<Item = Part<'_>> {
    files.iter().flat_map(|file| {
        let length = PART_BYTES.max(file.source.size().div_ceil(MAX_PARTS));
        let count = file.source.size().div_ceil(length).max(1);
        (0..count).map(move |index| Part {
            file,
            number: index + 1,
            offset: index * length,
            length,
        })
    })
}

impl Part<'_> {
    async fn read(&self) -> anyhow::Result<Bytes> {
        let (source, offset, length) = (self.file.source.clone(), self.offset, self.length);
        Ok(tokio::task::spawn_blocking(move || source.read_up_to(offset, length)).await??.into())
    }
}

impl Remote {
    /// Returns the checkpoint's id. An earlier upload is found by a name made of the files' paths,
    /// sizes and first bytes, and is trusted only as far as its digests match.
    pub async fn upload(&self, label: &str, files: &[InputFile]) -> anyhow::Result<String> {
        let mut outline = FileHash::default();
        for part in parts(files).filter(|part| part.number == 1) {
            outline.update(json!([part.file.path, part.file.source.size()]).to_string().as_bytes());
            outline.update(&Part { length: OUTLINE_BYTES, ..part }.read().await?);
        }
        let name = format!("{label} ({})", &outline.into_hex()[..12]);
        let items: Vec<CheckpointInfo> =
            self.list("checkpoints", &[("name", &name), ("limit", "1")]).await?;
        let checkpoint = match items.into_iter().next() {
            Some(open) if open.parts.is_some() => open,
            Some(complete)
                if complete.damaged_files.is_empty() && holds(&complete, files).await? =>
            {
                return Ok(complete.id);
            }
            _ => self.post(&["checkpoints"], &json!({"name": name})).await?,
        };
        self.fill(&checkpoint, files).await?;
        let _: CheckpointInfo =
            self.post(&["checkpoints", &checkpoint.id, "complete"], &json!({})).await?;
        Ok(checkpoint.id)
    }

    async fn fill(&self, checkpoint: &CheckpointInfo, files: &[InputFile]) -> anyhow::Result<()> {
        let held =
            checkpoint.parts.iter().flatten().map(|part| ((&part.path, part.part), &part.sha256));
        let held: BTreeMap<_, _> = held.collect();
        let bar = terminal::bar("Uploading", files.iter().map(|file| file.source.size()).sum());
        let send = async |part: Part<'_>| {
            let bytes = part.read().await?;
            let hashed = bytes.clone();
            let digest = tokio::task::spawn_blocking(move || sha256(&hashed)).await?;
            if held.get(&(&part.file.path, Some(part.number))) != Some(&&digest) {
                let path = ["checkpoints", &checkpoint.id, "files", &part.file.path];
                let query = [("part", &part.number.to_string()[..]), ("sha256", &digest)];
                self.send(|| self.request(Method::PUT, &path, &query).body(bytes.clone())).await?;
            }
            bar.inc(bytes.len() as u64);
            anyhow::Ok(())
        };
        // The files advance together, since the server hashes each in order as its parts arrive.
        let mut parts = Vec::from_iter(parts(files));
        parts.sort_by_key(|part| part.number);
        stream::iter(parts).map(Ok).try_for_each_concurrent(PARTS_IN_FLIGHT, &send).await
    }
}

async fn holds(checkpoint: &CheckpointInfo, files: &[InputFile]) -> anyhow::Result<bool> {
    let bar = terminal::bar("Checking", checkpoint.bytes);
    let digest = async |file: &InputFile| {
        let pieces =
            stream::iter(parts(std::slice::from_ref(file))).then(async |part| part.read().await);
        let pieces = pieces.inspect_ok(|bytes| bar.inc(bytes.len() as u64));
        anyhow::Ok((file.path.clone(), sha256_of(pieces).await?))
    };
    let ours: BTreeMap<_, _> = stream::iter(files)
        .map(&digest)
        .buffer_unordered(PARTS_IN_FLIGHT / 2)
        .try_collect()
        .await?;
    Ok(ours.iter().eq(checkpoint.files.iter().map(|file| (&file.path, &file.sha256))))
}

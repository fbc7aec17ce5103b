//! Copies files into the store from where they are: an archive, or a source.

use std::sync::Arc;

use super::upload::MAX_FILES;
use super::{BlobSink, Service, Staging, header_work};
use crate::engine::base::{Progress, Stage};
use crate::engine::checkpoint::InputFile;
use crate::engine::io::archive::Archive;
use crate::server::admission::WorkKind;
use crate::server::error::{Error, Refusal, Result};
use crate::server::store::StoredFile;
use crate::transfer::fetch::{self, IncomingFile, Needed};
use crate::transfer::paths;
use crate::transfer::sources::Listing;

/// This covers a chunk of a member, and the buffers of the archive's reader.
const UNPACKING_BYTES: u64 = 4 << 20;

impl Service {
    /// Replaces a lone archive by its files. Returns any other files as they are.
    pub async fn unpack(
        self: &Arc<Self>,
        files: Vec<StoredFile>,
        staging: &Arc<Staging>,
    ) -> Result<Vec<StoredFile>> {
        let Ok([packed]) = <[_; 1]>::try_from(self.input_files(&files)) else { return Ok(files) };
        let InputFile { path, source } = packed.clone();
        let in_file = |error| match error {
            Error::Engine(error) => error.in_file(&path).into(),
            other => other,
        };
        let detected =
            self.compute(WorkKind::StoredHeaders, move || Archive::detect(&source)).await;
        let Some(archive) = detected.map_err(in_file)? else { return Ok(files) };
        self.claim_copying(UNPACKING_BYTES).await?;
        let (service, staging) = (self.clone(), staging.clone());
        let unpack = move || -> Result<_> {
            let (mut count, mut total) = (0, 0u64);
            let unpacked = fetch::unpack(archive, &packed, |file| {
                total = total.saturating_add(file.bytes);
                service.admit(total, file.bytes)?;
                count += 1;
                if count > MAX_FILES {
                    return Err(Refusal::TooLarge
                        .because(format!("the archive has more than {MAX_FILES} files")));
                }
                store(file, &staging, &Progress::default())
            })?;
            paths::check_distinct(unpacked.iter().map(|file| file.path.as_str()))?;
            Ok(unpacked)
        };
        self.compute(WorkKind::WholeFiles, unpack).await.map_err(in_file)
    }

    async fn claim_copying(&self, reading_bytes: u64) -> Result<()> {
        self.claim_transfer(reading_bytes + self.node.blobs.writing_memory(u64::MAX)).await
    }

    pub async fn needed_from(&self, listing: &Listing) -> Result<Needed> {
        let files = self.sources().open(listing)?;
        let needed = self.compute(header_work(Some(listing)), move || Needed::of(files)).await?;
        self.admit(needed.bytes(), needed.bytes()).map(|()| needed)
    }

    /// Fetches what a job needs of a source, and checks each digest that the source gave.
    pub async fn import(
        self: &Arc<Self>,
        listing: &Listing,
        staging: &Arc<Staging>,
        progress: &Arc<Progress>,
    ) -> Result<Vec<StoredFile>> {
        let needed = self.needed_from(listing).await?;
        self.claim_copying(fetch::CHUNK_BYTES).await?;
        progress.schedule(vec![(Stage::Fetch, 1.0)]);
        progress.begin(Stage::Fetch, needed.bytes());
        let mut stored = Vec::new();
        for file in needed.files {
            let (staging, progress) = (staging.clone(), progress.clone());
            let expected = listing.digest_of(&file.path);
            let fetch = move || store(IncomingFile::new(file, expected), &staging, &progress);
            stored.push(self.compute(WorkKind::WholeFiles, fetch).await?);
        }
        self.unpack(stored, staging).await
    }
}

/// Copies the file into a blob. It blocks, so it is for the threads that read archives and sources.
fn store(file: IncomingFile, staging: &Staging, progress: &Progress) -> Result<StoredFile> {
    let path = file.path.clone();
    let mut sink = BlobSink::new(staging, Some(file.bytes))?;
    let sha256 = file.copy(progress, |chunk| Ok(sink.push(chunk)?))?;
    Ok(StoredFile::in_one_part(path, sink.finish()?, sha256))
}

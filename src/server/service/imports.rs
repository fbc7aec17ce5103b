//! Copies files into the store from where they are: an archive, or a source.

use std::sync::Arc;

use super::upload::MAX_FILES;
use super::{Service, Staging, header_work, paths};
use crate::engine::base::error::{Fault, Result as EngineResult};
use crate::engine::base::{Progress, Stage, supervisor};
use crate::engine::checkpoint::{Folder, InputFile};
use crate::engine::io::archive::Archive;
use crate::engine::io::{FileHash, SourceExt};
use crate::server::admission::Work;
use crate::server::error::{Error, Refusal, Result};
use crate::server::sources::Listing;
use crate::server::store::StoredFile;

const FETCH_BYTES: u64 = 16 << 20;
/// A piece of a member, and the buffers of the archive's reader.
const UNPACKING_BYTES: u64 = 4 << 20;

/// The files of a source that a job needs.
pub struct Needed {
    pub files: Vec<InputFile>,
    pub ignored: Vec<String>,
    /// Its content is not known until it has been fetched.
    pub is_archive: bool,
}

impl Service {
    /// Replaces a lone archive by its files. Returns any other files as they are.
    pub async fn unpack(
        self: &Arc<Self>,
        files: Vec<StoredFile>,
        staging: &Arc<Staging>,
    ) -> Result<Vec<StoredFile>> {
        let [InputFile { path, source }] = &self.input_files(&files)[..] else { return Ok(files) };
        let in_file = |error| match error {
            Error::Engine(error) => error.in_file(path).into(),
            other => other,
        };
        let probed = source.clone();
        let detected = self.compute(Work::StoredHeaders, move || Archive::detect(&probed)).await;
        let Some(archive) = detected.map_err(in_file)? else { return Ok(files) };
        self.claim_copying(UNPACKING_BYTES).await?;
        let (service, staging, source) = (self.clone(), staging.clone(), source.clone());
        let unpack = move || -> Result<_> {
            let (mut unpacked, mut total) = (Vec::new(), 0u64);
            archive.unpack(&source, |mut member| {
                total = total.saturating_add(member.bytes);
                service.admit(total, member.bytes)?;
                if unpacked.len() == MAX_FILES {
                    return Err(Refusal::TooLarge
                        .because(format!("the archive has more than {MAX_FILES} files")));
                }
                unpacked.push(service.store_chunks(
                    &staging,
                    paths::clean(&member.path)?,
                    member.bytes,
                    || member.next_chunk(),
                )?);
                Ok(())
            })?;
            paths::check_distinct(unpacked.iter().map(|file| file.path.as_str()))?;
            if unpacked.is_empty() {
                Err(Fault::NoWeights.because("the archive holds no files").into())
            } else {
                Ok(unpacked)
            }
        };
        self.compute(Work::WholeFiles, unpack).await.map_err(in_file)
    }

    async fn claim_copying(&self, reading_bytes: u64) -> Result<()> {
        self.claim_transfer(reading_bytes + self.node.blobs.writing_memory(u64::MAX)).await
    }

    /// Blocks, so it is for the threads that read archives and sources.
    fn store_chunks(
        &self,
        staging: &Staging,
        path: String,
        bytes: u64,
        mut next: impl FnMut() -> EngineResult<Option<Vec<u8>>>,
    ) -> Result<StoredFile> {
        let mut writer = staging.runtime().block_on(staging.create(Some(bytes)))?;
        let mut hash = FileHash::default();
        while let Some(chunk) = next()? {
            supervisor::check()?;
            hash.update(&chunk);
            staging.runtime().block_on(writer.write(chunk.into()))?;
        }
        let blob = staging.runtime().block_on(writer.finish())?;
        Ok(StoredFile::in_one_part(path, blob, hash.into_hex()))
    }

    pub async fn needed_from(&self, listing: &Listing) -> Result<Needed> {
        let mut files = self.sources().open(listing)?;
        for file in &mut files {
            file.path = paths::clean(&file.path)?;
        }
        let needed = self.compute(header_work(Some(listing)), move || -> Result<_> {
            if files.len() == 1 && Archive::detect(&files[0].source)?.is_some() {
                return Ok(Needed { files, ignored: Vec::new(), is_archive: true });
            }
            let folder = Folder::sort(files)?;
            let ignored = folder.ignored.iter().map(|file| file.path.clone()).collect();
            Ok(Needed { files: folder.into_needed(), ignored, is_archive: false })
        });
        let needed = needed.await?;
        paths::check_distinct(needed.files.iter().map(|file| file.path.as_str()))?;
        let bytes =
            needed.files.iter().fold(0u64, |sum, file| sum.saturating_add(file.source.size()));
        self.admit(bytes, bytes).map(|()| needed)
    }

    /// Fetches what a job needs of a source, and checks each digest that the source gave.
    pub async fn import(
        self: &Arc<Self>,
        listing: &Listing,
        staging: &Arc<Staging>,
        progress: &Arc<Progress>,
    ) -> Result<Vec<StoredFile>> {
        let mut stored = Vec::new();
        let files = self.needed_from(listing).await?.files;
        self.claim_copying(FETCH_BYTES).await?;
        progress.schedule(vec![(Stage::Fetch, 1.0)]);
        progress.begin(Stage::Fetch, files.iter().map(|file| file.source.size()).sum());
        for InputFile { path, source } in files {
            let (service, staging, progress) = (self.clone(), staging.clone(), progress.clone());
            let bytes = source.size();
            let mut offsets = (0..source.size()).step_by(FETCH_BYTES as usize);
            let next = move || {
                progress.check()?;
                let chunk = offsets.next().map(|offset| source.read_up_to(offset, FETCH_BYTES));
                Ok(chunk.transpose()?.inspect(|chunk| progress.advance(chunk.len() as u64)))
            };
            let file = self
                .compute(Work::WholeFiles, move || {
                    service.store_chunks(&staging, path, bytes, next)
                })
                .await?;
            if let Some(expected) = listing.digest_of(&file.path) {
                super::upload::check_digest(
                    &file.path,
                    expected,
                    file.sha256.as_deref().unwrap_or_default(),
                )?;
            }
            stored.push(file);
        }
        self.unpack(stored, staging).await
    }
}

//! Chooses the files of a source that a job needs, and copies them out of the source or out of an archive.

use super::digests::check_digest;
use super::error::{Error, Result};
use super::paths;
use crate::engine::base::error::{Error as EngineError, Fault, Result as EngineResult};
use crate::engine::base::{Progress, supervisor};
use crate::engine::checkpoint::{Folder, InputFile};
use crate::engine::io::archive::Archive;
use crate::engine::io::{FileHash, SourceExt};

pub const CHUNK_BYTES: u64 = 16 << 20;

pub struct Needed {
    pub files: Vec<InputFile>,
    pub ignored: Vec<String>,
    /// If the only file is an archive, its content is unknown until it is unpacked.
    pub archive: Option<Archive>,
}

impl Needed {
    /// Reads headers, and so blocks.
    pub fn of(mut files: Vec<InputFile>) -> Result<Self> {
        for file in &mut files {
            file.path = paths::clean(&file.path)?;
        }
        let archive = if let [only] = &files[..] { Archive::detect(&only.source)? } else { None };
        match archive {
            Some(_) => Ok(Self { files, ignored: Vec::new(), archive }),
            None => Self::of_folder(files),
        }
    }

    pub fn of_folder(files: Vec<InputFile>) -> Result<Self> {
        let folder = Folder::classify(files)?;
        let ignored = folder.ignored.iter().map(|file| file.path.clone()).collect();
        let files = folder.into_needed();
        paths::check_distinct(files.iter().map(|file| file.path.as_str()))?;
        Ok(Self { files, ignored, archive: None })
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.source.size()))
    }
}

pub struct IncomingFile<'a> {
    pub path: String,
    pub bytes: u64,
    expected_sha256: Option<String>,
    next_chunk: Box<dyn FnMut() -> EngineResult<Option<Vec<u8>>> + 'a>,
}

impl IncomingFile<'_> {
    pub fn new(InputFile { path, source }: InputFile, expected_sha256: Option<String>) -> Self {
        let bytes = source.size();
        let offsets = (0..bytes).step_by(CHUNK_BYTES as usize);
        let mut chunks = offsets.map(move |offset| source.read_up_to(offset, CHUNK_BYTES));
        let next_chunk = Box::new(move || Ok(chunks.next().transpose()?));
        Self { path, bytes, expected_sha256, next_chunk }
    }

    /// Hands each chunk to `write`, and returns the file's SHA-256. Fails if another was expected.
    pub fn copy(
        mut self,
        progress: &Progress,
        mut write: impl FnMut(Vec<u8>) -> EngineResult<()>,
    ) -> Result<String> {
        let mut hash = FileHash::default();
        while let Some(chunk) = (self.next_chunk)()? {
            progress.check().and(supervisor::check())?;
            progress.advance(chunk.len() as u64);
            hash.update(&chunk);
            write(chunk)?;
        }
        let found = hash.into_hex();
        self.expected_sha256.iter().try_for_each(|it| check_digest(&self.path, it, &found))?;
        Ok(found)
    }
}

/// Hands each file of an archive to `store`, and returns what that makes of them.
pub fn unpack<T, E: From<Error> + From<EngineError>>(
    archive: Archive,
    packed: &InputFile,
    mut store: impl FnMut(IncomingFile) -> Result<T, E>,
) -> Result<Vec<T>, E> {
    let mut stored = Vec::new();
    archive.unpack::<E>(&packed.source, |mut member| {
        stored.push(store(IncomingFile {
            path: paths::clean(&member.path)?,
            bytes: member.bytes,
            expected_sha256: None,
            next_chunk: Box::new(|| member.next_chunk()),
        })?);
        Ok(())
    })?;
    if stored.is_empty() {
        return Err(Fault::NoWeights.because("the archive holds no files").into());
    }
    Ok(stored)
}

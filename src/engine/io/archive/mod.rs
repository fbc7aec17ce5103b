//! Tar and zip archives of a model's folder.

mod tar;
pub mod zip;

use std::io::{self, Read};
use std::sync::Arc;

use super::{Source, SourceExt, SourceFailure};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;

/// Both files and folders count as entries.
const MAX_ENTRIES: usize = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Archive {
    Tar,
    GzipTar,
    Zip,
}

/// A member's content is exactly `bytes` long, or reading it fails.
pub struct Member<'a> {
    pub path: String,
    pub bytes: u64,
    content: &'a mut dyn Read,
    remaining: u64,
}

impl<'a> Member<'a> {
    fn new(path: &[u8], bytes: u64, content: &'a mut dyn Read) -> Self {
        Self { path: String::from_utf8_lossy(path).into_owned(), bytes, content, remaining: bytes }
    }

    /// The next bytes of the content, or `None` at its end.
    pub fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        const CHUNK_BYTES: u64 = 1 << 20;
        let mut chunk = vec![0; self.remaining.min(CHUNK_BYTES) as usize];
        self.content.read_exact(&mut chunk).map_err(corrupt)?;
        self.remaining -= chunk.len() as u64;
        // Reading past the end is also what makes a zip reader check the checksum.
        if self.remaining == 0 && self.content.read(&mut [0]).map_err(corrupt)? > 0 {
            return Err(corrupt(io::Error::other("a member is longer than its header says")));
        }
        Ok((!chunk.is_empty()).then_some(chunk))
    }
}

impl Archive {
    /// A PyTorch file is a zip too, but it is a weight file and no archive.
    pub fn detect(source: &Arc<dyn Source>) -> Result<Option<Self>> {
        let start = source.first_bytes()?;
        Ok(match start[..] {
            // A safetensors file can start with any four bytes.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => None,
            [0x1f, 0x8b, 8, ..] => Some(Self::GzipTar),
            [b'P', b'K', 3, 4, ..] => {
                zip::Zip::open(source)?.torch_prefix().is_none().then_some(Self::Zip)
            }
            _ => (start.get(257..262) == Some(b"ustar")).then_some(Self::Tar),
        })
    }

    /// Shows `visit` each file in turn. The paths are as the archive has them, and may be hostile.
    pub fn unpack<E: From<Error>>(
        self,
        source: &Arc<dyn Source>,
        visit: impl FnMut(Member) -> Result<(), E>,
    ) -> Result<(), E> {
        match self {
            Self::Zip => zip::Zip::open(source)?.unpack(visit),
            Self::Tar | Self::GzipTar => tar::unpack(source, self == Self::GzipTar, visit),
        }
    }
}

fn corrupt(error: io::Error) -> Error {
    SourceFailure::or_bad_data(error, |error| match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            Fault::TruncatedFile.because("the archive is truncated; download or copy it again")
        }
        _ => Fault::InvalidArchive
            .because(format!("the archive is damaged: {}", excerpt(&error.to_string()))),
    })
}

fn too_many_entries() -> Error {
    Fault::LimitExceeded.because(format!("the archive has more than {MAX_ENTRIES} entries"))
}

fn unsupported_member(path: &[u8], problem: &str) -> Error {
    let path = excerpt(&String::from_utf8_lossy(path));
    Fault::InvalidArchive.because(format!("the archive's member `{path}` {problem}"))
}

//! Where input bytes come from.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::engine::base::error::Error;

/// An immutable run of bytes that many threads read at once.
pub trait Source: Send + Sync {
    fn size(&self) -> u64;

    /// Fills `buffer` from `offset`, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Fewer bytes than its size are readable only where a header stands in for a file.
    fn readable(&self) -> u64 {
        self.size()
    }

    /// Returns false while a read of the bytes before `end` would wait for their upload.
    fn has_arrived(&self, _end: u64) -> bool {
        true
    }
}

pub trait SourceExt: Source {
    fn is_fully_readable(&self) -> bool {
        self.readable() == self.size()
    }

    /// Reads enough of the start to tell what kind of file this is.
    fn first_bytes(&self) -> io::Result<Vec<u8>> {
        self.read_up_to(0, self.readable().min(512))
    }

    /// Reads up to `length` bytes, stopping at the end of the source.
    fn read_up_to(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length.min(self.size().saturating_sub(offset)) as usize];
        if !bytes.is_empty() {
            self.read_at(offset, &mut bytes)?;
        }
        Ok(bytes)
    }
}

impl<T: Source + ?Sized> SourceExt for T {}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        read_from(self, offset, buffer)
    }
}

pub struct Floats(pub Vec<f32>);

impl Source for Floats {
    fn size(&self) -> u64 {
        size_of_val(&self.0[..]) as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        read_from(bytemuck::cast_slice(&self.0), offset, buffer)
    }
}

fn read_from(bytes: &[u8], offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    buffer.copy_from_slice(rest.get(..buffer.len()).ok_or(io::ErrorKind::UnexpectedEof)?);
    Ok(())
}

struct LocalFile {
    file: File,
    size: u64,
}

impl Source for LocalFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}

pub fn open_file(path: &Path) -> io::Result<Arc<dyn Source>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    Ok(Arc::new(LocalFile { file, size }))
}

/// Reads a source in order. Wrap it in a `BufReader` unless the reads are large.
pub struct SourceReader {
    source: Arc<dyn Source>,
    range: std::ops::Range<u64>,
}

impl SourceReader {
    pub fn new(source: &Arc<dyn Source>) -> Self {
        Self::of_range(source, 0..source.size())
    }

    pub fn of_range(source: &Arc<dyn Source>, range: std::ops::Range<u64>) -> Self {
        Self { source: source.clone(), range: range.start..range.end.min(source.size()) }
    }
}

impl io::Read for SourceReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.range.end.saturating_sub(self.range.start).min(buffer.len() as u64);
        if count > 0 {
            self.source
                .read_at(self.range.start, &mut buffer[..count as usize])
                .map_err(SourceFailure::wrap)?;
            self.range.start += count;
        }
        Ok(count as usize)
    }
}

/// Marks an error as the source's own while it passes through a parser, which makes I/O errors of
/// bad data too.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct SourceFailure(io::Error);

impl SourceFailure {
    fn wrap(error: io::Error) -> io::Error {
        io::Error::other(Self(error))
    }

    /// Returns the source's own error, or else what `bad_data` makes of the parser's.
    pub fn or_bad_data(error: io::Error, bad_data: impl FnOnce(io::Error) -> Error) -> Error {
        error.downcast::<Self>().map_or_else(bad_data, |failure| failure.0.into())
    }
}

//! Writes an output file front to back, so that it can be hashed and uploaded as it is made.

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{FileHash, Source, SourceExt, Spool};

const COPY_BYTES: u64 = 1 << 20;

pub trait Destination: Sync {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>>;

    /// Learns the digest of a file that has just been finished, while others may still be under way.
    fn announce(&self, _file: &WrittenFile) {}

    /// Reads back a finished file, as it is stored.
    fn open(&self, file: &WrittenFile) -> io::Result<Arc<dyn Source>>;

    /// Discards a finished file, so that another can be created in its place.
    fn remove(&self, file: &WrittenFile) -> io::Result<()>;

    /// Limits the files that are written at once, where each takes much memory.
    fn max_open_files(&self) -> usize {
        usize::MAX
    }
}

/// Dropping a sink before [`FileSink::finish`] discards its file.
pub trait FileSink {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()>;

    fn finish(self: Box<Self>) -> io::Result<()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WrittenFile {
    pub path: String,
    pub bytes: u64,
    pub sha256: String,
}

/// The stored arrays that make up one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    /// Codes, or the plain values of a tensor that is not quantized.
    Data,
    Scales,
    ZeroPoints,
    GlobalScale,
    Minimums,
}

#[derive(Clone)]
pub enum Content {
    /// These bytes are known when the plan is made: a header, padding or a side file.
    Fixed(Arc<dyn Source>),
    /// The bytes are computed from the plan's tensor of this index.
    Tensor(usize, Part),
    /// The scale of the plan's served activations of this index. A run fixes it before it writes.
    ActivationScale(usize),
}

/// An output file is a sequence of pieces.
#[derive(Clone)]
pub struct Piece {
    pub bytes: u64,
    pub content: Content,
}

impl Piece {
    pub fn copy_of(source: Arc<dyn Source>) -> Self {
        Self { bytes: source.size(), content: Content::Fixed(source) }
    }

    pub fn literal(bytes: Vec<u8>) -> Self {
        Self::copy_of(Arc::new(bytes))
    }
}

/// Takes the parts of tensors in any order. Bytes that arrive before their turn wait in a spool.
pub struct PieceWriter<'a> {
    path: &'a str,
    remaining: &'a [Piece],
    /// This many bytes of the first remaining piece have been written.
    filled: u64,
    waiting: HashMap<(usize, Part), Vec<Range<u64>>>,
    /// Two of the remaining pieces hold each of these parts, so it has to pass through the spool.
    repeated: HashSet<(usize, Part)>,
    spool: Spool,
    output: HashedSink<'a>,
}

struct HashedSink<'a> {
    sink: Box<dyn FileSink + 'a>,
    hash: FileHash,
    bytes: u64,
}

impl<'a> PieceWriter<'a> {
    pub fn create(
        destination: &'a dyn Destination,
        path: &'a str,
        pieces: &'a [Piece],
        scratch: &Path,
    ) -> io::Result<Self> {
        let output =
            HashedSink { sink: destination.create(path)?, hash: FileHash::default(), bytes: 0 };
        let (waiting, spool) = (HashMap::new(), Spool::new(scratch));
        let parts = pieces.iter().filter_map(|piece| match piece.content {
            Content::Tensor(tensor, part) => Some((tensor, part)),
            _ => None,
        });
        let mut seen = HashSet::new();
        let repeated = parts.filter(|&part| !seen.insert(part)).collect();
        let mut writer =
            Self { path, remaining: pieces, filled: 0, waiting, repeated, spool, output };
        writer.advance()?;
        Ok(writer)
    }

    /// Appends to one part of one tensor.
    pub fn write(&mut self, tensor: usize, part: Part, bytes: Vec<u8>) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let current = self.remaining.first().map(|piece| &piece.content);
        let is_due = matches!(current, Some(&Content::Tensor(t, p)) if (t, p) == (tensor, part));
        if is_due && !self.repeated.contains(&(tensor, part)) {
            self.filled += bytes.len() as u64;
            self.output.write(bytes)?;
            return self.advance();
        }
        self.waiting.entry((tensor, part)).or_default().push(self.spool.append(&bytes)?);
        if is_due { self.advance() } else { Ok(()) }
    }

    /// Writes every piece that is ready, and stops at the first that is not.
    fn advance(&mut self) -> io::Result<()> {
        while let Some((piece, later)) = self.remaining.split_first() {
            match &piece.content {
                Content::Fixed(source) => {
                    self.filled += self.output.copy(&**source, 0..piece.bytes)?
                }
                Content::ActivationScale(_) => {}
                &Content::Tensor(tensor, part) if self.repeated.contains(&(tensor, part)) => {
                    let ranges = self.waiting.get(&(tensor, part)).map_or(&[][..], Vec::as_slice);
                    if ranges.iter().map(|it| it.end - it.start).sum::<u64>() == piece.bytes {
                        self.repeated.remove(&(tensor, part));
                        for range in ranges {
                            self.filled += self.output.copy(&self.spool, range.clone())?;
                        }
                    }
                }
                &Content::Tensor(tensor, part) => {
                    for range in self.waiting.remove(&(tensor, part)).unwrap_or_default() {
                        self.filled += self.output.copy(&self.spool, range)?;
                    }
                }
            }
            if self.filled != piece.bytes {
                break;
            }
            (self.remaining, self.filled) = (later, 0);
        }
        if self.waiting.is_empty() {
            self.spool.clear();
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<WrittenFile> {
        if !self.remaining.is_empty() || !self.waiting.is_empty() {
            return Err(io::Error::other(format!("`{}` does not match its plan", self.path)));
        }
        let HashedSink { sink, hash, bytes } = self.output;
        sink.finish()?;
        Ok(WrittenFile { path: self.path.to_owned(), bytes, sha256: hash.into_hex() })
    }
}

impl HashedSink<'_> {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.hash.update(&bytes);
        self.bytes += bytes.len() as u64;
        self.sink.write(bytes)
    }

    fn copy(&mut self, source: &dyn Source, range: Range<u64>) -> io::Result<u64> {
        for offset in range.clone().step_by(COPY_BYTES as usize) {
            self.write(source.read_up_to(offset, COPY_BYTES.min(range.end - offset))?)?;
        }
        Ok(range.end - range.start)
    }
}

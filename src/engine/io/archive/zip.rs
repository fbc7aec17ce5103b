//! A zip file's directory and members.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use flate2::bufread::DeflateDecoder;
use rawzip::{
    CompressionMethod, ErrorKind, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator,
};

use super::{MAX_ENTRIES, Member, corrupt, too_many_entries, unsupported_member};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::io::{Source, SourceReader};

/// The buffer holds one directory record with its longest name, extra field and comment.
const BUFFER_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 1024;

struct SourceAt(Arc<dyn Source>);

impl ReaderAt for SourceAt {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        SourceReader::of_range(&self.0, offset..u64::MAX).read(buffer)
    }
}

pub struct Zip {
    archive: ZipArchive<SourceAt>,
    /// Folders are left out.
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub name: Vec<u8>,
    method: CompressionMethod,
    position: ZipArchiveEntryWayfinder,
}

fn invalid(error: rawzip::Error) -> Error {
    match error.into_kind() {
        ErrorKind::IO(error) => corrupt(error),
        ErrorKind::MissingEndOfCentralDirectory => Fault::TruncatedFile
            .because("the file is truncated: the directory at the end of this zip is missing; download or copy it again"),
        other => corrupt(io::Error::other(other.to_string())),
    }
}

impl Zip {
    pub fn open(source: &Arc<dyn Source>) -> Result<Self> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let reader = SourceAt(source.clone());
        let located = ZipLocator::new().locate_in_reader(reader, &mut buffer, source.size());
        let archive = located.map_err(|(_, error)| invalid(error))?;
        let mut records = archive.entries(&mut buffer);
        let mut entries = Vec::new();
        let mut count = 0;
        while let Some(record) = records.next_entry().map_err(invalid)? {
            let name = record.file_path().as_bytes();
            let refuse = |problem| Err(unsupported_member(name, problem));
            count += 1;
            if count > MAX_ENTRIES {
                return Err(too_many_entries());
            } else if record.is_dir() {
                continue;
            } else if name.len() > MAX_NAME_BYTES {
                return refuse("has a name of more than 1024 bytes");
            } else if record.flags().is_encrypted() {
                return refuse("is encrypted");
            } else if record.mode().is_symlink() {
                return refuse("is a link; make the archive with the files themselves");
            }
            let method = record.compression_method();
            entries.push(Entry { name: name.to_vec(), method, position: record.wayfinder() });
        }
        Ok(Self { archive, entries })
    }

    /// Returns the range of a member's bytes in the file, and refuses a compressed member.
    pub fn stored_range(&self, entry: &Entry) -> Result<Range<u64>> {
        if entry.method != CompressionMethod::STORE {
            let problem =
                "is compressed, which torch.save never does; load the file and save it again";
            return Err(unsupported_member(&entry.name, problem));
        }
        let (start, end) =
            self.archive.get_entry(entry.position).map_err(invalid)?.compressed_data_range();
        if start > end || end > self.archive.get_ref().0.size() {
            return Err(corrupt(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(start..end)
    }

    /// The folder in which a PyTorch zip keeps its records, with its slash.
    pub fn torch_prefix(&self) -> Option<&[u8]> {
        let prefixes = self.entries.iter().filter_map(|entry| entry.name.strip_suffix(b"data.pkl"));
        let has_version = |prefix: &&[u8]| {
            let is_version = |name: &[u8]| {
                matches!(name.strip_prefix(*prefix), Some(b"version" | b".data/version"))
            };
            self.entries.iter().any(|entry| is_version(&entry.name))
        };
        prefixes.filter(|prefix| prefix.ends_with(b"/")).take(1).find(has_version)
    }

    pub(super) fn unpack<E: From<Error>>(
        &self,
        mut visit: impl FnMut(Member) -> Result<(), E>,
    ) -> Result<(), E> {
        for Entry { name, method, position } in &self.entries {
            let entry = self.archive.get_entry(*position).map_err(invalid)?;
            let content: Box<dyn Read> = match *method {
                CompressionMethod::STORE => Box::new(entry.reader()),
                CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(
                    BufReader::with_capacity(BUFFER_BYTES, entry.reader()),
                )),
                _ => {
                    let problem = "is compressed with a method other than deflate";
                    return Err(unsupported_member(name, problem).into());
                }
            };
            let mut content = entry.verifying_reader(content);
            visit(Member::new(name, position.uncompressed_size_hint(), &mut content))?;
        }
        Ok(())
    }
}

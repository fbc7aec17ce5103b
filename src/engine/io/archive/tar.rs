//! Reads a tar archive, gzipped or not, in one pass.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;
use tar::EntryType;

use super::{MAX_ENTRIES, Member, corrupt, too_many_entries, unsupported_member};
use crate::engine::base::error::Error;
use crate::engine::io::{Source, SourceFailure, SourceReader};

/// The `tar` crate holds a long name or an extended header in memory, whatever its size.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// Writers pad the end to a whole record, which is seldom more than 10 KiB.
const MAX_TRAILER_BYTES: u64 = 16 << 20;

/// Fails once more has been read than the reader of the archive has allowed.
struct LimitedReader<'a> {
    inner: Box<dyn Read>,
    budget: &'a Cell<u64>,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.budget.get().checked_sub(count as u64);
        self.budget
            .set(left.ok_or_else(|| io::Error::other("a header or the padding is too large"))?);
        Ok(count)
    }
}

pub fn unpack<E: From<Error>>(
    source: &Arc<dyn Source>,
    gzipped: bool,
    mut visit: impl FnMut(Member) -> Result<(), E>,
) -> Result<(), E> {
    let bytes = BufReader::with_capacity(1 << 20, SourceReader::new(source));
    let inner: Box<dyn Read> =
        if gzipped { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
    let budget = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(LimitedReader { inner, budget: &budget });
    let not_tar = |error: io::Error| {
        let is_parsers = error.get_ref().is_some_and(|cause| !cause.is::<SourceFailure>());
        if gzipped && error.kind() == io::ErrorKind::Other && is_parsers {
            corrupt(io::Error::other("it is gzip data that holds no tar archive; unpack it first"))
        } else {
            corrupt(error)
        }
    };
    for (index, entry) in archive.entries().map_err(corrupt)?.enumerate() {
        let mut entry =
            entry.map_err(|error| if index == 0 { not_tar(error) } else { corrupt(error) })?;
        let (path, size) = (entry.path_bytes().into_owned(), entry.size());
        match entry.header().entry_type() {
            _ if index == MAX_ENTRIES => return Err(too_many_entries().into()),
            EntryType::Directory | EntryType::XGlobalHeader => {}
            EntryType::Regular | EntryType::Continuous => {
                budget.set(size);
                visit(Member::new(&path, size, &mut entry))?;
            }
            _ => {
                let problem = "is a link or a special file; make the archive with `tar --dereference --hard-dereference`";
                return Err(unsupported_member(&path, problem).into());
            }
        }
        budget.set(MAX_HEADER_BYTES);
    }
    // A tar that is cut between two members looks whole, but for the second zero block at its end.
    // Reading on is also what checks gzip's checksum.
    budget.set(MAX_TRAILER_BYTES);
    match io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(corrupt)? {
        ..512 => Err(corrupt(io::ErrorKind::UnexpectedEof.into()).into()),
        _ => Ok(()),
    }
}

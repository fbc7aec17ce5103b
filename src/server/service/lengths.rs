//! Files of which only the start is here, and whose full sizes a request gives as `lengths`.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use crate::engine::base::error::invalid;
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::is_safetensors;
use crate::engine::io::Source;
use crate::server::error::{Error, Refusal, Result};
use crate::server::store::StoredFile;

/// This maps each file's path to its full size.
pub type Lengths = BTreeMap<String, u64>;

/// The start of a file stands in for the whole, of which only the size is known.
struct Prefix {
    path: String,
    start: Arc<dyn Source>,
    size: u64,
}

impl Source for Prefix {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (needed, sent) = (offset + buffer.len() as u64, self.start.size());
        if needed <= sent {
            return self.start.read_at(offset, buffer);
        }
        let problem = format!(
            "planning needs the first {needed} bytes of `{}`, but {sent} were sent",
            self.path
        );
        Err(io::Error::other(invalid("lengths", problem)))
    }

    fn readable(&self) -> u64 {
        self.start.size()
    }
}

pub(super) fn stand_in(path: String, start: Arc<dyn Source>, size: u64) -> Arc<dyn Source> {
    Arc::new(Prefix { path, start, size })
}

pub(super) fn needs_complete(job: &str) -> Error {
    Refusal::CheckpointOpen.because(format!(
        "the checkpoint is still open, and {job} needs all of it; complete it first"
    ))
}

fn mismatch(path: &str, found: u64, declared: Option<&u64>) -> Error {
    let declared = declared.map_or("no size".to_owned(), |size| format!("{size} bytes"));
    let problem = format!("gives {declared} for `{}`, but {found} were sent", excerpt(path));
    invalid("lengths", problem).into()
}

/// Returns a declared path that none of the `files` has. They are in order of path.
fn absent<'a>(files: &[StoredFile], lengths: &'a Lengths) -> Option<&'a String> {
    lengths.keys().find(|path| files.binary_search_by(|file| file.path.cmp(path)).is_err())
}

/// Refuses the files of a complete checkpoint unless they are the ones that were declared.
pub fn check_lengths(files: &[StoredFile], lengths: &Lengths) -> Result<()> {
    if let Some(file) = files.iter().find(|file| lengths.get(&file.path) != Some(&file.bytes())) {
        return Err(mismatch(&file.path, file.bytes(), lengths.get(&file.path)));
    }
    absent(files, lengths).map_or(Ok(()), |path| Err(mismatch(path, 0, lengths.get(path))))
}

/// Refuses an open checkpoint of which too little has arrived to plan a job. Only safetensors are sure
/// to be understood from their start.
pub(super) fn check_starts(files: &[StoredFile], lengths: &Lengths) -> Result<()> {
    let too_early = |path: &str| {
        let share = if is_safetensors(path) { "the first part" } else { "all" };
        Refusal::CheckpointOpen
            .because(format!("send {share} of `{}` before the job", excerpt(path)))
    };
    for file in files {
        let (path, arrived) = (&file.path, file.bytes());
        match lengths.get(path) {
            Some(&size) if arrived == size => {}
            Some(&size) if arrived < size && arrived > 0 && is_safetensors(path) => {}
            Some(&size) if arrived < size => return Err(too_early(path)),
            declared => return Err(mismatch(path, arrived, declared)),
        }
    }
    absent(files, lengths).map_or(Ok(()), |path| Err(too_early(path)))
}

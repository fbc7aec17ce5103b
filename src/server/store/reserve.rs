//! Disk space that is held back for SQLite. Deleting a record is a write, so without it a disk that
//! something else has filled could not be freed.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

const MAX_BYTES: u64 = 16 << 20;
/// The reserve is given up in steps that suffice for a few transactions, in case another writer takes the
/// space.
const STEP_BYTES: u64 = 1 << 20;

pub struct Reserve(File);

impl Reserve {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let path = directory.join("quantd.reserve");
        let reserve = Self(File::options().write(true).create(true).truncate(false).open(path)?);
        reserve.make_room()?;
        Ok(reserve)
    }

    fn held_and_free(&self) -> io::Result<(u64, u64)> {
        let disk = fstatvfs(&self.0)?;
        Ok((self.0.metadata()?.len(), disk.f_bavail.saturating_mul(disk.f_frsize)))
    }

    /// Gives up a step if the disk is full.
    pub fn make_room(&self) -> io::Result<()> {
        let (held, free) = self.held_and_free()?;
        if free < STEP_BYTES / 2 { self.0.set_len(held.saturating_sub(STEP_BYTES)) } else { Ok(()) }
    }

    /// Takes up to an eighth of the free space.
    pub fn refill(&self) -> io::Result<()> {
        let (held, free) = self.held_and_free()?;
        let wanted = MAX_BYTES.min((held + free) / 8);
        if wanted > held {
            fallocate(&self.0, FallocateFlags::empty(), 0, wanted)?;
        }
        Ok(())
    }

    /// Fails if not even a deletion could be recorded.
    pub fn check(&self) -> io::Result<()> {
        let (held, free) = self.held_and_free()?;
        if held + free < STEP_BYTES / 4 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

//! Writes one blob to the local disk.

use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use bytes::Bytes;

/// The disk is set to work on so many bytes while more are made, so that the last sync is short.
const SYNC_BYTES: usize = 16 << 20;

/// It is removed if it is dropped unfinished.
pub struct DiskFile {
    file: File,
    unfinished: Option<PathBuf>,
    unsynced: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

impl DiskFile {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            file: File::create_new(&path)?,
            unfinished: Some(path),
            unsynced: 0,
            syncing: None,
        })
    }

    pub fn append(&mut self, pieces: &[Bytes]) -> io::Result<()> {
        let slices =
            pieces.iter().filter(|piece| !piece.is_empty()).map(|piece| IoSlice::new(piece));
        let mut rest = &mut slices.collect::<Vec<_>>()[..];
        while !rest.is_empty() {
            let written = self.file.write_vectored(rest)?;
            IoSlice::advance_slices(&mut rest, written);
            self.unsynced += written;
        }
        if self.unsynced >= SYNC_BYTES && self.syncing.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.end_sync()?;
            let file = self.file.try_clone()?;
            self.syncing = Some(thread::Builder::new().spawn(move || file.sync_data())?);
            self.unsynced = 0;
        }
        Ok(())
    }

    /// The kernel reports a failed write only once, so the result of every sync counts.
    fn end_sync(&mut self) -> io::Result<()> {
        let joined = self.syncing.take().map(JoinHandle::join);
        joined.map_or(Ok(()), |result| result.unwrap_or(Err(io::ErrorKind::Other.into())))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        self.end_sync()?;
        if let Some(folder) = self.unfinished.as_deref().and_then(|path| path.parent()) {
            File::open(folder)?.sync_all()?;
        }
        self.unfinished = None;
        Ok(())
    }
}

impl Drop for DiskFile {
    fn drop(&mut self) {
        // Whatever is left is found by the next sweep.
        self.unfinished.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

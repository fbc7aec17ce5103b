//! Writes one file to the local disk, so that it survives a loss of power.

use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use tokio::sync::watch;

use crate::engine::io::FileHash;

/// A background sync starts each time that this much is written, so that the last sync is short.
const SYNC_BYTES: usize = 16 << 20;
/// A `TailReader` reads this much at a time, and gives its thread back after each stride.
const FOLLOW_BYTES: usize = 512 << 10;
const STRIDE_BYTES: u64 = 64 << 20;

/// The file is removed if this is dropped unfinished.
pub struct DiskFile {
    file: Arc<File>,
    unfinished: Option<PathBuf>,
    unsynced: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
    written: watch::Sender<u64>,
}

/// This reads a file while it is being written, at its own pace.
#[derive(Clone)]
pub struct TailReader {
    file: Arc<File>,
    written: watch::Receiver<u64>,
}

pub fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

impl TailReader {
    /// Returns the file's SHA-256, once its writer is gone.
    pub async fn digest(self) -> io::Result<String> {
        let Self { file, mut written } = self;
        let (mut state, mut hashed) = ((FileHash::default(), vec![0; FOLLOW_BYTES]), 0);
        loop {
            let has_more = written.wait_for(|&written| written > hashed).await.is_ok();
            if !has_more {
                return Ok(state.0.into_hex());
            }
            let (file, end) = (file.clone(), (hashed + STRIDE_BYTES).min(*written.borrow()));
            let catch_up = move || {
                for start in (hashed..end).step_by(FOLLOW_BYTES) {
                    let piece = &mut state.1[..FOLLOW_BYTES.min((end - start) as usize)];
                    file.read_exact_at(piece, start)?;
                    state.0.update(piece);
                }
                io::Result::Ok(state)
            };
            (state, hashed) = (tokio::task::spawn_blocking(catch_up).await??, end);
        }
    }
}

impl DiskFile {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            file: Arc::new(File::create_new(&path)?),
            unfinished: Some(path),
            unsynced: 0,
            syncing: None,
            written: watch::Sender::new(0),
        })
    }

    pub fn tail_reader(&self) -> TailReader {
        TailReader { file: self.file.clone(), written: self.written.subscribe() }
    }

    pub fn append(&mut self, pieces: &[Bytes]) -> io::Result<()> {
        let slices =
            pieces.iter().filter(|piece| !piece.is_empty()).map(|piece| IoSlice::new(piece));
        let mut rest = &mut slices.collect::<Vec<_>>()[..];
        while !rest.is_empty() {
            let written = self.file.write_vectored(rest)?;
            IoSlice::advance_slices(&mut rest, written);
            self.unsynced += written;
            self.written.send_modify(|total| *total += written as u64);
        }
        if self.unsynced >= SYNC_BYTES && self.syncing.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.end_sync()?;
            let file = self.file.clone();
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

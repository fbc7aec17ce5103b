//! The files of an open checkpoint, as sources whose reads wait for their bytes.

use std::io;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::engine::base::error::Error as EngineError;
use crate::engine::checkpoint::InputFile;
use crate::engine::io::Source;
use crate::server::error::Result;
use crate::server::service::Lengths;
use crate::server::store::{BlobReader, CheckpointRow, Records, StoredFile};

type Opener = dyn Fn(&StoredFile) -> Arc<dyn Source> + Send + Sync;

/// This feeds the sources. Once it is dropped, a read of bytes that they were not given fails.
pub struct Feed {
    open: Box<Opener>,
    /// The files are in order of path.
    files: Vec<FedFile>,
}

struct FedFile {
    /// These first parts have been handed on. They only ever grow, so no byte is read in two versions.
    start: StoredFile,
    size: u64,
    sender: watch::Sender<Arc<dyn Source>>,
}

struct ArrivingFile {
    start: watch::Receiver<Arc<dyn Source>>,
    size: u64,
    runtime: Handle,
}

impl Feed {
    pub fn new(reader: &BlobReader, lengths: &Lengths) -> (Self, Vec<InputFile>) {
        let open = reader.opener();
        let both_ends = |(path, &size): (&String, &u64)| {
            let start = StoredFile { path: path.clone(), sha256: None, parts: Vec::new() };
            let (sender, receiver) = watch::channel(open(&start));
            let source = ArrivingFile { start: receiver, size, runtime: reader.runtime.clone() };
            let input = InputFile { path: path.clone(), source: Arc::new(source) };
            (FedFile { start, size, sender }, input)
        };
        let (files, inputs) = lengths.iter().map(both_ends).unzip();
        (Self { open: Box::new(open), files }, inputs)
    }

    /// Hands on the parts that have arrived since the last call.
    pub async fn catch_up(&mut self, records: &Records, checkpoint: &CheckpointRow) -> Result<()> {
        for FedFile { start, size, sender } in &mut self.files {
            if start.bytes() < *size {
                start.parts.extend(records.later_parts(checkpoint, start).await?);
                start.cut_at_gap();
                sender.send_replace((self.open)(start));
            }
        }
        Ok(())
    }

    /// Hands on the whole files, which have the declared paths. Returns false, and hands on nothing, unless
    /// they begin with the very blobs that may have been read.
    pub fn finish(self, sealed: &[StoredFile]) -> bool {
        fn blobs(file: &StoredFile) -> Vec<&str> {
            file.parts.iter().map(|part| part.blob.name.as_str()).collect()
        }
        let pairs = || self.files.iter().zip(sealed);
        let is_same = pairs().all(|(fed, whole)| blobs(whole).starts_with(&blobs(&fed.start)));
        if is_same {
            pairs().for_each(|(fed, whole)| drop(fed.sender.send_replace((self.open)(whole))));
        }
        is_same
    }
}

impl Source for ArrivingFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|end| *end <= self.size);
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        if !self.has_arrived(end) {
            let mut start = self.start.clone();
            let arrived = self.runtime.block_on(start.wait_for(|start| start.size() >= end));
            arrived.map(drop).map_err(|_| io::Error::other(EngineError::Cancelled))?;
        }
        let start = self.start.borrow().clone();
        start.read_at(offset, buffer)
    }

    fn has_arrived(&self, end: u64) -> bool {
        self.start.borrow().size() >= end.min(self.size)
    }
}

//! Files that are needed only for a while, and that leave nothing behind.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::{Destination, FileSink, Fill, LayerStore, Source, Spool, WrittenFile};
use crate::engine::base::error::Result;
use crate::engine::base::lock;

pub struct Scratch {
    directory: PathBuf,
    files: Mutex<HashMap<String, Arc<dyn Source>>>,
}

struct Unfinished<'a> {
    name: String,
    spool: Spool,
    scratch: &'a Scratch,
}

impl Scratch {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), files: Mutex::default() }
    }

    fn begin(&self, name: &str) -> Box<Unfinished<'_>> {
        let spool = Spool::new(&self.directory);
        Box::new(Unfinished { name: name.to_owned(), spool, scratch: self })
    }

    fn get(&self, name: &str) -> Option<Arc<dyn Source>> {
        lock(&self.files).get(name).cloned()
    }
}

impl Destination for Scratch {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>> {
        Ok(self.begin(path))
    }

    fn open(&self, file: &WrittenFile) -> io::Result<Arc<dyn Source>> {
        self.get(&file.path).ok_or(io::ErrorKind::NotFound.into())
    }

    fn remove(&self, file: &WrittenFile) -> io::Result<()> {
        lock(&self.files).remove(&file.path);
        Ok(())
    }
}

impl LayerStore for Scratch {
    fn open(&self, name: &str) -> Result<Option<Arc<dyn Source>>> {
        Ok(self.get(name))
    }

    fn put(&self, name: &str, _: u64, fill: Fill) -> Result<()> {
        let mut file = self.begin(name);
        fill(&mut file)?;
        Ok(file.finish()?)
    }
}

impl Write for Unfinished<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.spool.append(bytes).map(|_| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FileSink for Unfinished<'_> {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.write_all(&bytes)
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        lock(&self.scratch.files).insert(self.name, Arc::new(self.spool));
        Ok(())
    }
}

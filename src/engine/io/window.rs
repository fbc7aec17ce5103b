//! A range of a source, as a source of its own.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Source;

struct Window {
    source: Arc<dyn Source>,
    range: Range<u64>,
}

pub fn window(source: &Arc<dyn Source>, range: Range<u64>) -> Arc<dyn Source> {
    Arc::new(Window { source: source.clone(), range })
}

impl Source for Window {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if offset + buffer.len() as u64 > self.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.source.read_at(self.range.start + offset, buffer)
    }
}

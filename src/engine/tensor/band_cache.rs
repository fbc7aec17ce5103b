//! Keeps bands of rows that can only be computed whole, while many threads read them in pieces.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::engine::base::error::Result;
use crate::engine::base::lock;

/// Calibration reads a layer's matrices several times before it goes on to the next layer.
const USUAL_BYTES: usize = 256 << 20;
/// Several files are written at once. If their bands pushed each other out, every chunk would cost a
/// whole band. So this many that are partly read may stay, however large they are.
const MAX_PARTLY_READ: usize = 24;

/// The tensors of one model share this, so that memory does not grow with their number.
pub struct ComputedBands {
    limit: usize,
    tensors: AtomicUsize,
    /// The band that was read last comes last.
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    key: BandKey,
    size: usize,
    /// This counts the bytes that have been read, modulo `size`.
    position: usize,
    band: Arc<Mutex<Option<Arc<Vec<u8>>>>>,
}

/// A band is known by its tensor's number and its own.
type BandKey = (usize, u64);

impl Default for ComputedBands {
    fn default() -> Self {
        Self::with_limit(USUAL_BYTES)
    }
}

impl ComputedBands {
    fn with_limit(limit: usize) -> Self {
        Self { limit, tensors: AtomicUsize::new(0), entries: Mutex::default() }
    }

    pub(super) fn number_for_tensor(&self) -> usize {
        self.tensors.fetch_add(1, Ordering::Relaxed)
    }

    /// Returns a band of `size` bytes, of which the caller is going to read `wanted`. Only one thread
    /// computes it, and only those that need the same band wait for that.
    pub(super) fn get(
        &self,
        key: BandKey,
        [size, wanted]: [usize; 2],
        compute: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Arc<Vec<u8>>> {
        let slot = {
            let mut entries = lock(&self.entries);
            let known = entries.iter().rposition(|entry| entry.key == key);
            let mut entry = match known {
                Some(position) => entries.remove(position),
                None => {
                    trim(&mut entries, self.limit.saturating_sub(size));
                    Entry { key, size, position: 0, band: Arc::default() }
                }
            };
            entry.position = (entry.position + wanted) % size;
            let slot = entry.band.clone();
            entries.push(entry);
            slot
        };
        let mut band = lock(&slot);
        match &*band {
            Some(band) => Ok(band.clone()),
            None => Ok(band.insert(Arc::new(compute()?)).clone()),
        }
    }
}

/// Drops the oldest bands that may go, until the rest fit the limit.
fn trim(entries: &mut Vec<Entry>, limit: usize) {
    let mut bytes: usize = entries.iter().map(|entry| entry.size).sum();
    let mut partly_read = entries.iter().filter(|entry| entry.position > 0).count();
    entries.retain(|entry| {
        let is_partly_read = entry.position > 0;
        let stays = bytes <= limit || (is_partly_read && partly_read < MAX_PARTLY_READ);
        if !stays {
            bytes -= entry.size;
            partly_read -= usize::from(is_partly_read);
        }
        stays
    });
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn bands_that_are_read_in_turns_are_computed_once_and_memory_stays_bounded() {
        let cache = ComputedBands::with_limit(250);
        let computed = Cell::new(0);
        let read = |band: u64, wanted| {
            let compute = || {
                computed.set(computed.get() + 1);
                Ok(vec![band as u8; 100])
            };
            assert_eq!(cache.get((0, band), [100, wanted], compute).unwrap()[0], band as u8);
            lock(&cache.entries).len()
        };
        for _ in 0..10 {
            assert!((0..8).all(|band| read(band, 10) <= 8));
        }
        assert_eq!(computed.get(), 8);
        assert!((8..40).all(|band| read(band, 100) == 2));
        assert!((40..100).all(|band| read(band, 1) <= MAX_PARTLY_READ));
    }
}

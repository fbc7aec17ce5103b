//! Reads a stored matrix column by column, without making a small read of each of its rows.
//!
//! A band of neighbouring columns is loaded once, and serves all the chunks that lie in it.

use std::collections::VecDeque;
use std::io;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use super::{Axis, Source, View};
use crate::engine::base::lock;

const BAND_BYTES: u64 = 64 << 20;
/// Lanes work on the end of one band while the next is loaded.
const CACHE_BYTES: usize = 2 * BAND_BYTES as usize;
const PART_BYTES: usize = 8 << 20;
/// A square of so many elements on a side stays in the L1 cache while it is transposed.
const TILE: usize = 16;

/// The matrices of one model share this, so that memory does not grow with their number.
#[derive(Debug, Default)]
pub struct BandCache {
    matrices: AtomicUsize,
    /// The oldest band is first. Each is known by its matrix and its first column.
    bands: Mutex<VecDeque<Band>>,
}

type Band = ((usize, u64), Arc<Vec<u8>>);

struct Transposed {
    stored: View,
    number: usize,
    rows: u64,
    cols: u64,
    band_cols: u64,
    cache: Arc<BandCache>,
}

impl BandCache {
    /// `stored` is a row-major matrix of elements of 2 or 4 bytes.
    pub fn transpose(self: &Arc<Self>, stored: View, [rows, cols]: [u64; 2]) -> View {
        let bands = (rows * cols * stored.element_bytes() as u64).div_ceil(BAND_BYTES);
        let number = self.matrices.fetch_add(1, Ordering::Relaxed);
        let bits = stored.bits;
        let band_cols = cols.div_ceil(bands.max(1));
        let source = Transposed { stored, number, rows, cols, band_cols, cache: self.clone() };
        View::contiguous(Arc::new(source), 0, bits, &[cols, rows])
    }
}

impl Transposed {
    fn band(&self, first: u64, width: u64) -> io::Result<Arc<Vec<u8>>> {
        let mut bands = lock(&self.cache.bands);
        if let Some((_, band)) = bands.iter().find(|(key, _)| *key == (self.number, first)) {
            return Ok(band.clone());
        }
        let size = self.stored.element_bytes();
        let bytes = (self.rows * width) as usize * size;
        let mut room = Vec::new();
        while bytes + bands.iter().map(|(_, band)| band.len()).sum::<usize>() > CACHE_BYTES
            && let Some((_, oldest)) = bands.pop_front()
        {
            // Fresh memory costs a page fault for every 4 KiB, which is more than filling it does.
            room = Arc::into_inner(oldest).filter(|it| it.len() >= bytes).unwrap_or(room);
        }
        if room.len() < bytes {
            room = vec![0; bytes];
        }
        let axes = vec![Axis { len: self.rows, stride: self.cols }, Axis { len: width, stride: 1 }];
        let offset = self.stored.offset + first * size as u64;
        read_in_parts(&View { offset, ..self.stored.with_axes(axes) }, &mut room[..bytes])?;
        let band = Arc::new(room);
        bands.push_back(((self.number, first), band.clone()));
        Ok(band)
    }
}

/// The lanes wait while a band is loaded, so several threads read it.
fn read_in_parts(view: &View, out: &mut [u8]) -> io::Result<()> {
    let part_elements = PART_BYTES / view.element_bytes();
    thread::scope(|scope| {
        let mut parts = (0..).step_by(part_elements).zip(out.chunks_mut(PART_BYTES));
        let own = parts.next();
        let others =
            Vec::from_iter(parts.map(|(start, part)| scope.spawn(move || view.read(start, part))));
        own.map_or(Ok(()), |(start, part)| view.read(start, part))?;
        others
            .into_iter()
            .try_for_each(|other| other.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

impl Source for Transposed {
    fn size(&self) -> u64 {
        self.rows * self.cols * self.stored.element_bytes() as u64
    }

    fn read_at(&self, offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let size = self.stored.element_bytes();
        let mut at = offset / size as u64;
        while !buffer.is_empty() {
            let (col, row) = (at / self.rows, at % self.rows);
            let first = col - col % self.band_cols;
            let width = self.band_cols.min(self.cols - first);
            let wanted = (buffer.len() / size) as u64;
            let height = wanted.min(self.rows - row);
            let cols = if row == 0 { (wanted / height).min(first + width - col) } else { 1 };
            let (now, later) = buffer.split_at_mut((cols * height) as usize * size);
            let band = self.band(first, width)?;
            let from = &band[(row * width + col - first) as usize * size..];
            let copy = if size == 2 { transpose::<2> } else { transpose::<4> };
            copy(from, width as usize, now, height as usize);
            (at, buffer) = (at + cols * height, later);
        }
        Ok(())
    }
}

/// Fills the rows of `out`, which have `height` elements, with the first columns of `band`.
fn transpose<const SIZE: usize>(band: &[u8], width: usize, out: &mut [u8], height: usize) {
    let (band, out) = (band.as_chunks::<SIZE>().0, out.as_chunks_mut::<SIZE>().0);
    let mut tile = [[[0; SIZE]; TILE]; TILE];
    for top in (0..height).step_by(TILE) {
        let rows = TILE.min(height - top);
        for (left, lines) in (0..).step_by(TILE).zip(out.chunks_mut(TILE * height)) {
            let cols = lines.len() / height;
            for (row, kept) in tile.iter_mut().enumerate().take(rows) {
                kept[..cols].copy_from_slice(&band[(top + row) * width + left..][..cols]);
            }
            for (col, line) in (0..TILE).zip(lines.chunks_mut(height)) {
                line[top..][..rows].iter_mut().zip(&tile).for_each(|(to, kept)| *to = kept[col]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn matrices_of_several_parts_take_turns_in_the_same_memory() {
        let counting = Vec::from_iter(0..(BAND_BYTES / 4) as u32);
        let source: Arc<dyn Source> = Arc::new(bytemuck::cast_slice::<_, u8>(&counting).to_vec());
        let cache = Arc::new(BandCache::default());
        for [rows, cols] in [[4096, 4096], [2048, 8192], [3000, 1001], [8192, 2048]] {
            let stored = View::contiguous(source.clone(), 0, 32, &[rows, cols]);
            let found = cache.transpose(stored, [rows, cols]).read_vec(7 * rows, rows as usize);
            let expected = Vec::from_iter((0..rows).map(|row| (row * cols + 7) as u32));
            assert_eq!(found.unwrap(), bytemuck::cast_slice::<_, u8>(&expected));
            assert!(lock(&cache.bands).iter().map(|it| it.1.len()).sum::<usize>() <= CACHE_BYTES);
        }
    }

    #[test]
    fn any_range_in_bands_of_any_width_matches_a_transposing_view() {
        let mut rng = StdRng::seed_from_u64(1);
        let bytes: Arc<Vec<u8>> = Arc::new((0..1 << 15).map(|_| rng.random()).collect());
        let cache = Arc::new(BandCache::default());
        for number in 0..300 {
            let [rows, cols] = [(); 2].map(|()| rng.random_range(1..70));
            let bits = *[16, 32].choose(&mut rng).unwrap();
            let stored = View::contiguous(bytes.clone(), 6, bits, &[rows, cols]);
            let expected = stored.with_axes(Axis::transposed([rows, cols]));
            let band_cols = rng.random_range(1..=cols);
            let source = Transposed { stored, number, rows, cols, band_cols, cache: cache.clone() };
            let found = View::contiguous(Arc::new(source), 0, bits, &[cols, rows]);
            let start = rng.random_range(0..rows * cols);
            let count = rng.random_range(0..=rows * cols - start) as usize;
            let [found, expected] = [found, expected].map(|it| it.read_vec(start, count).unwrap());
            assert_eq!(found, expected, "{rows} by {cols} in bands of {band_cols}, from {start}");
        }
    }
}

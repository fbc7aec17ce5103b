//! Matrices whose rows or columns are rotated or scaled as they are read.

use std::io;
use std::panic::resume_unwind;
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread;

use super::band_cache::ComputedBands;
use super::lazy::storage_like;
use super::{FloatReader, Tensor};
use crate::engine::base::error::{Fault, Result};
use crate::engine::io::{Source, View};
use crate::engine::kernels::cpu::{CpuKernels, Mixing, narrow, widen};
use crate::engine::scheme::FloatType;

/// Rows are rotated about so many weights at a time, which stay in the L2 cache.
const STEP_WEIGHTS: usize = 1 << 15;
/// Columns are rotated so many side by side, which is a cache line of BF16.
const STRIP_COLS: usize = 32;
/// Fewer weights than this are not worth another thread.
const THREAD_WEIGHTS: usize = 1 << 17;
static THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from).min(16));
/// A band is held whole. The largest released matrix has under half as many weights.
const MAX_BAND_WEIGHTS: u64 = 1 << 31;
/// Each weight costs as many products as its rotation's width has for an odd factor.
const MAX_ODD_FACTOR: usize = 255;

pub fn can_rotate(width: usize) -> bool {
    Mixing::odd_factor(width) <= MAX_ODD_FACTOR
}

/// An orthogonal matrix: random signs, and then a fixed mixing of all the values.
pub struct Rotation {
    mixing: Arc<Mixing>,
    /// The signs have the size that normalizes the mixing.
    signs: Arc<[f32]>,
    /// Values are multiplied by these first.
    gains: Option<Tensor>,
    /// A plan reads no weight, so the products of gains and signs are found on the first read.
    factors: OnceLock<Vec<f32>>,
}

impl Rotation {
    /// The width is the number of signs.
    pub fn new(is_negative: impl Iterator<Item = bool>) -> Self {
        let is_negative = Vec::from_iter(is_negative);
        let size = (is_negative.len() as f64).sqrt().recip() as f32;
        Self {
            mixing: Arc::new(Mixing::new(is_negative.len())),
            signs: is_negative.into_iter().map(|it| if it { -size } else { size }).collect(),
            gains: None,
            factors: OnceLock::new(),
        }
    }

    /// Returns the same rotation, for values that are multiplied by `gains` first.
    pub fn after_gains(&self, gains: Tensor) -> Self {
        let (mixing, signs) = (self.mixing.clone(), self.signs.clone());
        Self { mixing, signs, gains: Some(gains), factors: OnceLock::new() }
    }

    fn width(&self) -> usize {
        self.signs.len()
    }

    fn factors(&self) -> Result<&[f32]> {
        let Some(gains) = &self.gains else { return Ok(&self.signs) };
        if let Some(factors) = self.factors.get() {
            return Ok(factors);
        }
        let factors =
            read_all(gains)?.into_iter().zip(&*self.signs).map(|(gain, sign)| gain * sign);
        Ok(self.factors.get_or_init(|| factors.collect()))
    }

    /// `values` are arrays of the shape `[width, inner]`.
    fn apply(&self, kernels: &mut CpuKernels, values: &mut [f32], inner: usize) -> Result<()> {
        kernels.rotate((&self.mixing, self.factors()?), values, inner);
        Ok(())
    }
}

#[derive(Clone)]
pub enum AxisChange {
    /// A rotation that is narrower than its axis is repeated along it, as for the heads of attention.
    Rotate(Arc<Rotation>),
    /// This vector has a factor for each position along the axis.
    Scale(Box<Tensor>),
}

/// What happens to a tensor's last two axes.
#[derive(Clone, Default)]
pub struct MatrixChange {
    /// A rotation here mixes the rows of each matrix.
    pub rows: Option<AxisChange>,
    /// A rotation here mixes the values of each row.
    pub columns: Option<AxisChange>,
    /// Whether the model reads the matrices transposed, and so takes a little of each row at a time.
    pub is_read_by_columns: bool,
}

fn rotation(change: &Option<AxisChange>) -> Option<&Rotation> {
    match change {
        Some(AxisChange::Rotate(rotation)) => Some(rotation),
        _ => None,
    }
}

fn read_all(vector: &Tensor) -> Result<Vec<f32>> {
    Ok(FloatReader::new(vector)?.read_f32(0..vector.elements(), &mut Default::default())?.to_vec())
}

/// One thread's means of making those changes that need no more than a row.
struct RowChanges<'a> {
    rotation: Option<&'a Rotation>,
    /// The rows' factors come first. An axis that is not scaled has none.
    scales: [Vec<f32>; 2],
    cols: usize,
    kernels: CpuKernels,
}

impl<'a> RowChanges<'a> {
    fn new(change: &'a MatrixChange, cols: usize) -> Result<Self> {
        let scales = |change: &Option<AxisChange>| match change {
            Some(AxisChange::Scale(vector)) => read_all(vector),
            _ => Ok(Vec::new()),
        };
        let scales = [scales(&change.rows)?, scales(&change.columns)?];
        Ok(Self {
            rotation: rotation(&change.columns),
            scales,
            cols,
            kernels: CpuKernels::default(),
        })
    }

    /// The values begin at this position of the tensor, and are whole runs of the rotation.
    fn apply(&mut self, mut position: u64, mut values: &mut [f32]) -> Result<()> {
        self.rotation.map_or(Ok(()), |it| it.apply(&mut self.kernels, values, 1))?;
        let [of_rows, of_columns] = &self.scales;
        while !(values.is_empty() || (of_rows.is_empty() && of_columns.is_empty())) {
            let (row, col) = (position as usize / self.cols, position as usize % self.cols);
            let (line, later) = values.split_at_mut(values.len().min(self.cols - col));
            if let Some(row) = row.checked_rem(of_rows.len()) {
                line.iter_mut().for_each(|value| *value *= of_rows[row]);
            }
            let factors = of_columns.get(col..).unwrap_or_default();
            line.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            position += line.len() as u64;
            values = later;
        }
        Ok(())
    }
}

struct Rotated {
    base: FloatReader,
    output: FloatType,
    change: MatrixChange,
    cols: usize,
    /// So many rows are computed together and cached. With `None`, each read computes its own rows.
    band_rows: Option<usize>,
    bands: Arc<ComputedBands>,
    number: usize,
}

impl Tensor {
    /// Rotates in F32, and rounds once to the tensor's own type unless `widens`. The caller vouches
    /// that the rotations' widths divide their axes.
    pub fn rotated(
        &self,
        change: MatrixChange,
        widens: bool,
        bands: &Arc<ComputedBands>,
    ) -> Result<Self> {
        let base = FloatReader::new(self)?;
        let output = if widens { FloatType::F32 } else { base.float };
        let mut extents = self.shape.iter().rev().map(|&extent| extent as usize);
        let cols = extents.next().unwrap_or(1);
        let band_rows = match rotation(&change.rows) {
            Some(rotation) => Some(rotation.width()),
            None => extents.next().filter(|_| change.is_read_by_columns),
        };
        if band_rows.is_some_and(|rows| (rows * cols) as u64 > MAX_BAND_WEIGHTS) {
            return Err(Fault::LimitExceeded.because(format!(
                "`{}` has a matrix of over {MAX_BAND_WEIGHTS} weights, which is too large to rotate",
                self.name
            )));
        }
        let (bands, number) = (bands.clone(), bands.number_for_tensor());
        let source = Rotated { base, output, change, cols, band_rows, bands, number };
        let view = View::contiguous(Arc::new(source), 0, 8 * output.bytes() as u32, &self.shape);
        let dtype = if self.is_quantized() { self.dtype } else { output.dtype() };
        Ok(Self { storage: storage_like(self, view, None), dtype, tied_to: None, ..self.clone() })
    }
}

/// Gives each task a thread. A pool's thread would take up other work while it waits for these, and
/// that work may wait for the very band that they compute.
fn on_threads<T: Send>(
    mut tasks: impl Iterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let work = &work;
    thread::scope(|scope| {
        let own = tasks.next();
        let others = Vec::from_iter(tasks.map(|task| scope.spawn(move || work(task))));
        own.map_or(Ok(()), work)?;
        others
            .into_iter()
            .try_for_each(|other| other.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

impl Rotated {
    /// Fills `out` from position `start` on with the stored values, after a `change` within their rows.
    fn read_rows(&self, start: u64, out: &mut [u8], change: &MatrixChange) -> Result<()> {
        let mut changes = RowChanges::new(change, self.cols)?;
        let size = self.output.bytes();
        let width = changes.rotation.map_or(1, Rotation::width);
        let step = STEP_WEIGHTS.next_multiple_of(width);
        let end = start + (out.len() / size) as u64;
        let whole = start - start % width as u64..end.next_multiple_of(width as u64);
        let mut buffers = Default::default();
        let mut values = Vec::new();
        for first in whole.clone().step_by(step) {
            let last = whole.end.min(first + step as u64);
            values.clear();
            values.extend_from_slice(self.base.read_f32(first..last, &mut buffers)?);
            changes.apply(first, &mut values)?;
            let from = start.max(first);
            let wanted = &values[(from - first) as usize..(end.min(last) - first) as usize];
            let place = &mut out[(from - start) as usize * size..][..wanted.len() * size];
            narrow(self.output, wanted, place);
        }
        Ok(())
    }

    /// Reads the stored rows in long runs, and then rotates them in place, in strips of columns.
    fn compute_band(&self, number: u64, rows: usize) -> Result<Vec<u8>> {
        let (size, weights) = (self.output.bytes(), rows * self.cols);
        let threads = (weights / THREAD_WEIGHTS).clamp(1, *THREADS);
        let mut band = vec![0; weights * size];
        let part = rows.div_ceil(threads) * self.cols;
        let parts = (number * weights as u64..).step_by(part).zip(band.chunks_mut(part * size));
        let Some(of_rows) = rotation(&self.change.rows) else {
            on_threads(parts, |(start, out)| self.read_rows(start, out, &self.change))?;
            return Ok(band);
        };
        // The strips make all the changes, so that no value is rounded twice.
        on_threads(parts, |(start, out)| self.read_rows(start, out, &MatrixChange::default()))?;
        let run = rotation(&self.change.columns).map_or(1, Rotation::width);
        let strip = STRIP_COLS.next_multiple_of(run);
        let share = self.cols.div_ceil(threads).next_multiple_of(strip);
        let mut shares = Vec::from_iter((0..self.cols).step_by(share).map(|col| (col, Vec::new())));
        for row in band.chunks_mut(self.cols * size) {
            let parts = shares.iter_mut().zip(row.chunks_mut(share * size));
            parts.for_each(|((_, lines), line)| lines.push(line));
        }
        on_threads(shares.into_iter(), |(first_col, mut lines)| {
            self.rotate_strips(of_rows, &mut lines, first_col, strip)
        })?;
        Ok(band)
    }

    /// `lines` are the same columns of each of a band's rows.
    fn rotate_strips(
        &self,
        of_rows: &Rotation,
        lines: &mut [&mut [u8]],
        first_col: usize,
        strip: usize,
    ) -> Result<()> {
        let size = self.output.bytes();
        let width = lines[0].len() / size;
        let mut changes = RowChanges::new(&self.change, self.cols)?;
        let mut values = Vec::new();
        let mut scratch = Vec::new();
        for first in (0..width).step_by(strip) {
            let cols = strip.min(width - first);
            let bytes = first * size..(first + cols) * size;
            values.clear();
            for line in lines.iter() {
                values.extend_from_slice(widen(self.output, &line[bytes.clone()], &mut scratch));
            }
            // Rows that are rotated are not scaled, so each can be taken for the first.
            for line in values.chunks_mut(cols).filter(|_| self.change.columns.is_some()) {
                changes.apply((first_col + first) as u64, line)?;
            }
            of_rows.apply(&mut changes.kernels, &mut values, cols)?;
            for (line, values) in lines.iter_mut().zip(values.chunks(cols)) {
                narrow(self.output, values, &mut line[bytes.clone()]);
            }
        }
        Ok(())
    }

    fn read_bands(&self, rows: usize, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let size = rows * self.cols * self.output.bytes();
        while !buffer.is_empty() {
            let (number, within) = (offset / size as u64, (offset % size as u64) as usize);
            let (now, later) = buffer.split_at_mut(buffer.len().min(size - within));
            let compute = || self.compute_band(number, rows);
            let band = self.bands.get((self.number, number), [size, now.len()], compute)?;
            now.copy_from_slice(&band[within..][..now.len()]);
            offset += now.len() as u64;
            buffer = later;
        }
        Ok(())
    }
}

impl Source for Rotated {
    fn size(&self) -> u64 {
        self.base.view.elements() * self.output.bytes() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let start = offset / self.output.bytes() as u64;
        let filled = match self.band_rows {
            Some(rows) => self.read_bands(rows, offset, buffer),
            None => self.read_rows(start, buffer, &self.change),
        };
        filled.map_err(io::Error::other)
    }
}

//! A matrix with a LoRA or a DoRA merged into it as it is read.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::lazy::storage_like;
use super::{FloatReader, Tensor};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::lock;
use crate::engine::io::{Source, View};
use crate::engine::kernels::cpu::{CpuKernels, narrow};

/// Rows are merged about so many weights at a time.
const BLOCK_WEIGHTS: u64 = 1 << 18;
/// Each read holds the right factor whole.
const MAX_RIGHT_WEIGHTS: u64 = 1 << 26;
const MAX_RANK: u64 = 1 << 14;

/// `scale * left * right`, for a tensor seen as a matrix with a row for each entry of its first axis.
pub struct LowRank {
    pub left: Tensor,
    pub right: Tensor,
    pub scale: f32,
    pub magnitudes: Option<Magnitudes>,
}

/// The length that DoRA (Liu et al., 2024) gives each output's weights once the product is added.
pub enum Magnitudes {
    OfRows(Tensor),
    OfColumns(Tensor),
}

struct Merged {
    base: FloatReader,
    update: LowRank,
    rows: u64,
    cols: u64,
    /// These factors take a pass over the whole matrix, and so are found once.
    column_factors: Mutex<Option<Arc<[f32]>>>,
}

impl Tensor {
    /// Merges the update in the tensor's own type, as PEFT's `merge_and_unload` does. The caller
    /// vouches for the shapes.
    pub fn with_low_rank(&self, update: LowRank) -> Result<Self> {
        let rank = update.left.elements() / self.shape[0];
        if update.right.elements() > MAX_RIGHT_WEIGHTS || rank > MAX_RANK {
            return Err(Fault::LimitExceeded.because(format!(
                "the adapter of `{}` has a rank over {MAX_RANK}, or a factor of over {MAX_RIGHT_WEIGHTS} weights",
                self.name
            )));
        }
        let base = FloatReader::new(self)?;
        let float = base.float;
        let (rows, cols) = (self.shape[0], self.elements() / self.shape[0]);
        let merged =
            Arc::new(Merged { base, update, rows, cols, column_factors: Mutex::default() });
        let view = View::contiguous(merged, 0, 8 * float.bytes() as u32, &self.shape);
        let dtype = if self.is_quantized() { self.dtype } else { float.dtype() };
        Ok(Self { storage: storage_like(self, view, None), dtype, tied_to: None, ..self.clone() })
    }
}

fn read(reader: &FloatReader, range: Range<u64>) -> Result<Vec<f32>> {
    Ok(reader.read_f32(range, &mut Default::default())?.to_vec())
}

fn read_all(tensor: &Tensor) -> Result<Vec<f32>> {
    read(&FloatReader::new(tensor)?, 0..tensor.elements())
}

/// Returns the factor that gives weights with this sum of squares their magnitude. Zeros stay
/// zeros.
fn factor(magnitude: f32, squares: f64) -> f32 {
    if squares == 0.0 { 0.0 } else { (f64::from(magnitude) / squares.sqrt()) as f32 }
}

impl Merged {
    /// Calls `visit` with each block of these rows, the product added.
    fn for_each_block(
        &self,
        rows: Range<u64>,
        mut visit: impl FnMut(Range<u64>, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let LowRank { left, right, scale, .. } = &self.update;
        let rank = right.elements() / self.cols;
        let (left, right) = (FloatReader::new(left)?, read_all(right)?);
        let height = (BLOCK_WEIGHTS / self.cols.max(rank)).max(1);
        for first in rows.clone().step_by(height as usize) {
            let end = rows.end.min(first + height);
            let mut values = read(&self.base, first * self.cols..end * self.cols)?;
            let factors = [&read(&left, first * rank..end * rank)?[..], &right];
            CpuKernels::default().add_low_rank(&mut values, self.cols as usize, *scale, factors);
            visit(first..end, &mut values)?;
        }
        Ok(())
    }

    fn column_factors(&self, magnitudes: &Tensor) -> Result<Arc<[f32]>> {
        let mut known = lock(&self.column_factors);
        if let Some(factors) = &*known {
            return Ok(factors.clone());
        }
        let mut squares = vec![0.0; self.cols as usize];
        self.for_each_block(0..self.rows, |_, values| {
            for row in values.chunks(squares.len()) {
                for (sum, &value) in squares.iter_mut().zip(row) {
                    *sum += f64::from(value).powi(2);
                }
            }
            Ok(())
        })?;
        let factors = read_all(magnitudes)?.into_iter().zip(squares);
        let factors = factors.map(|(magnitude, squares)| factor(magnitude, squares));
        Ok(known.insert(factors.collect()).clone())
    }

    fn rescale(&self, rows: Range<u64>, values: &mut [f32]) -> Result<()> {
        let lines = values.chunks_mut(self.cols as usize);
        match &self.update.magnitudes {
            None => {}
            Some(Magnitudes::OfRows(magnitudes)) => {
                for (row, magnitude) in lines.zip(read(&FloatReader::new(magnitudes)?, rows)?) {
                    let factor =
                        factor(magnitude, row.iter().map(|&value| f64::from(value).powi(2)).sum());
                    row.iter_mut().for_each(|value| *value *= factor);
                }
            }
            Some(Magnitudes::OfColumns(magnitudes)) => {
                let factors = self.column_factors(magnitudes)?;
                for row in lines {
                    row.iter_mut().zip(&*factors).for_each(|(value, factor)| *value *= factor);
                }
            }
        }
        Ok(())
    }
}

impl Source for Merged {
    fn size(&self) -> u64 {
        self.rows * self.cols * self.base.float.bytes() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let float = self.base.float;
        let start = offset / float.bytes() as u64;
        let end = start + (buffer.len() / float.bytes()) as u64;
        let rows = start / self.cols..end.div_ceil(self.cols);
        let filled = self.for_each_block(rows, |rows, values| {
            let first = rows.start * self.cols;
            let wanted = start.max(first)..end.min(rows.end * self.cols);
            self.rescale(rows, values)?;
            let values = &values[(wanted.start - first) as usize..(wanted.end - first) as usize];
            let place = (wanted.start - start) as usize * float.bytes();
            narrow(float, values, &mut buffer[place..][..values.len() * float.bytes()]);
            Ok(())
        });
        filled.map_err(io::Error::other)
    }
}

//! Reads a float tensor in the form that the kernels take.

use std::ops::Range;

use safetensors::Dtype;

use super::Tensor;
use crate::engine::base::Progress;
use crate::engine::base::error::{Fault, Result};
use crate::engine::io::{Span, View};
use crate::engine::kernels::cpu::{self, Block};
use crate::engine::kernels::{ErrorSums, Lane};
use crate::engine::scheme::FloatType;

const STREAM_ELEMENTS: u64 = 1 << 17;

pub struct FloatReader {
    pub view: View,
    pub float: FloatType,
    is_f64: bool,
}

impl FloatReader {
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let (view, dtype) = tensor.values()?;
        let not_float =
            || Fault::UnsupportedTensor.because(format!("`{}` is not a float tensor", tensor.name));
        let float = FloatType::for_reading(dtype).ok_or_else(not_float)?;
        Ok(Self { view, float, is_f64: dtype == Dtype::F64 })
    }

    /// Fills `out` with floats from position `start` on. Returns what narrowing F64 cost.
    fn read(&self, start: u64, out: &mut [u8]) -> Result<Option<ErrorSums>> {
        if !self.is_f64 {
            self.view.read(start, out)?;
            return Ok(None);
        }
        let mut narrowing = ErrorSums::default();
        let wide = self.view.read_vec(start, out.len() / 4)?;
        for (slot, &bytes) in out.as_chunks_mut().0.iter_mut().zip(wide.as_chunks().0) {
            let value = f64::from_le_bytes(bytes);
            narrowing.add_pair(value, f64::from(value as f32));
            *slot = (value as f32).to_le_bytes();
        }
        Ok(Some(narrowing))
    }

    /// Fills `out` with floats of the type `self.float`, from position `start` on.
    pub fn fill(&self, start: u64, out: &mut [u8]) -> Result<()> {
        self.read(start, out).map(drop)
    }

    pub fn load(&self, lane: &mut dyn Lane, start: u64, count: usize) -> Result<Narrowing> {
        self.read(start, lane.input(count * self.float.bytes())?).map(Narrowing)
    }

    pub fn read_f32<'a>(
        &self,
        range: Range<u64>,
        buffers: &'a mut (Vec<u8>, Vec<f32>),
    ) -> Result<&'a [f32]> {
        let (bytes, floats) = buffers;
        bytes.resize((range.end - range.start) as usize * self.float.bytes(), 0);
        self.read(range.start, bytes)?;
        Ok(cpu::widen(self.float, bytes, floats))
    }

    /// The largest magnitude in a span of the flat tensor.
    pub fn peak(&self, span: Span) -> Result<f32> {
        let (width, end) = (self.float.bytes(), span.col + span.cols);
        let mut words = vec![0u32; span.cols.min(STREAM_ELEMENTS) as usize];
        let mut peak = 0f32;
        for start in (span.col..end).step_by(STREAM_ELEMENTS as usize) {
            let count = STREAM_ELEMENTS.min(end - start) as usize;
            let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..count * width];
            self.read(start, bytes)?;
            peak = std::cmp::max_by(peak, self.peak_of(bytes), f32::total_cmp);
        }
        Ok(peak)
    }

    /// Returns the largest magnitude among floats that this has read. Magnitudes order as their
    /// bits do.
    pub fn peak_of(&self, bytes: &[u8]) -> f32 {
        let top = if self.float == FloatType::F32 {
            bytemuck::cast_slice(bytes).iter().fold(0, |top, bits: &i32| top.max(bits & i32::MAX))
        } else {
            let halves = bytemuck::cast_slice(bytes).iter();
            halves.fold(0, |top: i16, bits: &i16| top.max(bits & i16::MAX)).into()
        };
        cpu::widen(self.float, &top.to_le_bytes()[..self.float.bytes()], &mut Vec::new())[0]
    }

    /// Lets `body` make passes over a range of any length, reading it again for each.
    pub fn stream<T>(
        &self,
        range: Range<u64>,
        progress: &Progress,
        body: impl FnOnce(&mut Streamed) -> T,
    ) -> Result<T> {
        let mut block = Streamed { reader: self, range, progress, outcome: Ok(()) };
        let result = body(&mut block);
        block.outcome.map(|()| result)
    }
}

/// What reading F64 weights as F32 cost, if that was done.
pub struct Narrowing(Option<ErrorSums>);

impl Narrowing {
    /// Beside a kernel's own error this one vanishes, so it counts only where that has none, or
    /// where a weight was out of F32's range.
    pub fn added_to(self, kernel: ErrorSums) -> ErrorSums {
        self.0.filter(|narrowing| kernel.is_exact() || narrowing.overflowed > 0).unwrap_or(kernel)
    }
}

pub struct Streamed<'a> {
    reader: &'a FloatReader,
    range: Range<u64>,
    progress: &'a Progress,
    /// After a failure, passes see no more weights.
    outcome: Result<()>,
}

impl Block for Streamed<'_> {
    fn count(&self) -> u64 {
        self.range.end - self.range.start
    }

    #[inline(always)]
    fn for_each_run(&mut self, mut visit: impl FnMut(&[f32])) {
        let mut buffers = Default::default();
        for start in self.range.clone().step_by(STREAM_ELEMENTS as usize) {
            let run = start..self.range.end.min(start + STREAM_ELEMENTS);
            match self.progress.check().and_then(|()| self.reader.read_f32(run, &mut buffers)) {
                Ok(weights) if self.outcome.is_ok() => visit(weights),
                Ok(_) => return,
                Err(error) => return self.outcome = Err(error),
            }
        }
    }
}

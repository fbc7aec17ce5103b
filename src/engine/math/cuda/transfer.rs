//! Copies between the host and the card.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaEvent, CudaStream};
use rayon::prelude::*;

use super::CudaMath;
use super::buffers::Buffer;
use super::launch::{Argument, Kernel, launch};
use crate::engine::base::error::Result;
use crate::engine::base::lock;
use crate::engine::kernels::cuda::Mirrored;
use crate::engine::scheme::FloatType;
use crate::engine::tensor::FloatReader;

/// What is copied at once, and what one thread reads of it.
const STAGED_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 512 << 10;
/// So many reads take one thread less time than it would wait for others that are busy.
const UNSHARED_READS: usize = 8;

/// Page-locked memory. A stream has two, so that the host fills one while the card reads the other.
pub struct Stage {
    memory: Mirrored,
    /// After this the card is done with the memory.
    idle: CudaEvent,
}

impl Stage {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(Self { memory: Mirrored::new(stream)?, idle: stream.record_event(None)? })
    }
}

impl CudaMath {
    pub(super) fn send<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let mut buffer = self.algebra.buffer(size_of_val(values))?;
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.algebra.stream.memcpy_htod(bytes, buffer.bytes_mut())?;
        Ok(buffer)
    }

    /// Waits for the stream.
    pub(super) fn fetch<T: Pod>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        self.algebra.stream.memcpy_dtoh(&buffer.bytes().slice(..bytes.len()), bytes)?;
        Ok(values)
    }

    /// Faster than `fetch` for megabytes.
    pub(super) fn fetch_staged(&self, buffer: &Buffer, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        for first in (0..count).step_by(STAGED_BYTES) {
            let source = buffer.bytes().slice(first..count.min(first + STAGED_BYTES));
            self.with_stage(|memory| {
                let host = memory.host_mut(source.len())?;
                self.algebra.stream.memcpy_dtoh(&source, host)?;
                self.algebra.stream.synchronize()?;
                bytes.extend_from_slice(host);
                Ok(())
            })?;
        }
        Ok(bytes)
    }

    /// Some of a tensor's values, as they are stored or else as F32.
    pub(super) fn read(
        &self,
        tensor: &FloatReader,
        range: Range<usize>,
        widens: bool,
    ) -> Result<Buffer> {
        let width = tensor.float.bytes();
        let widens = widens && tensor.float != FloatType::F32;
        let mut buffer = self.algebra.buffer(range.len() * if widens { 4 } else { width })?;
        for first in (0..range.len()).step_by(STAGED_BYTES / width) {
            let count = (range.len() - first).min(STAGED_BYTES / width);
            let start = |read: usize| (range.start + first + read * READ_BYTES / width) as u64;
            self.with_stage(|memory| {
                let reads = memory.host_mut(count * width)?.par_chunks_mut(READ_BYTES).enumerate();
                let together = if reads.len() <= UNSHARED_READS { UNSHARED_READS } else { 1 };
                let reads = reads.with_min_len(together);
                reads.try_for_each(|(read, bytes)| tensor.fill(start(read), bytes))?;
                if widens {
                    let is_bf16 = tensor.float == FloatType::Bf16;
                    memory.upload(count * width)?;
                    let kernel = Kernel::new("widen_halves", count);
                    return launch!(self, kernel; memory.device, is_bf16, buffer, first);
                }
                let mut target = buffer.bytes_mut().slice_mut(first * width..);
                Ok(self
                    .algebra
                    .stream
                    .memcpy_htod(memory.host::<u8>(count * width)?, &mut target)?)
            })?;
        }
        Ok(buffer)
    }

    fn with_stage(&self, body: impl FnOnce(&mut Mirrored) -> Result<()>) -> Result<()> {
        let mut stages = lock(&self.stages);
        stages.reverse();
        stages[0].idle.synchronize()?;
        let outcome = body(&mut stages[0].memory);
        stages[0].idle.record(&self.algebra.stream)?;
        outcome
    }
}

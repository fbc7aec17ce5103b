//! One stream of a GPU with its buffers, and the copies between the host and the card.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cudarc::driver::{CudaEvent, CudaStream};
use rayon::prelude::*;

use super::algebra::{Algebra, Operand};
use super::buffers::{Buffer, CudaMatrix, Element};
use super::launch::{Argument, Kernel, launch, program};
use crate::engine::base::error::Result;
use crate::engine::base::lock;
use crate::engine::kernels::cuda::{CudaLane, Gpu, Mirrored, Program};
use crate::engine::scheme::FloatType;
use crate::engine::tensor::FloatReader;

/// What is copied at once, and what one thread reads of it.
const STAGED_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 512 << 10;
/// So many reads take one thread less time than it would wait for others that are busy.
const UNSHARED_READS: usize = 8;
/// The driver takes so few bytes from pageable memory without waiting for the card.
const UNSTAGED_BYTES: usize = 64 << 10;
/// The first compute capability whose tensor cores take BF16.
const AMPERE: (i32, i32) = (8, 0);

pub struct CudaMath {
    pub(super) algebra: Algebra,
    pub(super) has_bf16: bool,
    staging: Mutex<[StagingBuffer; 2]>,
    pub(super) latest_parts: Mutex<Option<Arc<Bf16Parts>>>,
    pub(super) lane: Mutex<CudaLane>,
}

/// A matrix as a sum of matrices of BF16, the largest first.
pub struct Bf16Parts {
    pub buffer: Buffer,
    pub count: usize,
    /// The distance from one part to the next, in elements.
    pub stride: usize,
    pub cols: usize,
    pub version: u64,
}

impl Bf16Parts {
    pub fn operand(&self, part: usize) -> Operand<'_> {
        Operand::new(&self.buffer, Element::Bf16, self.cols).further(part * self.stride)
    }
}

/// Page-locked memory. A stream has two, so that the host fills one while the card reads the other.
struct StagingBuffer {
    memory: Mirrored,
    /// After this event the card is done with the memory.
    idle: CudaEvent,
}

impl StagingBuffer {
    fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(Self { memory: Mirrored::new(stream)?, idle: stream.record_event(None)? })
    }
}

fn copy(source: &[u8], target: &mut [u8]) {
    if source.len() <= UNSHARED_READS * READ_BYTES {
        return target.copy_from_slice(source);
    }
    let parts = target.par_chunks_mut(READ_BYTES).zip(source.par_chunks(READ_BYTES));
    parts.for_each(|(target, source)| target.copy_from_slice(source));
}

impl CudaMath {
    pub fn program() -> Program {
        program()
    }

    /// `Math::wait` says when a matrix may pass from one stream to another.
    pub fn streams(gpu: &Arc<Gpu>, count: usize) -> Result<Vec<Self>> {
        let module = gpu.load(&Self::program())?;
        let has_bf16 = gpu.context.compute_capability()? >= AMPERE;
        let stream = |_| {
            let algebra = Algebra::new(gpu, module.clone())?;
            let staging =
                [StagingBuffer::new(&algebra.stream)?, StagingBuffer::new(&algebra.stream)?].into();
            let lane = CudaLane::new(gpu)?.into();
            Ok(Self { algebra, has_bf16, staging, latest_parts: Mutex::default(), lane })
        };
        (0..count).map(stream).collect()
    }

    pub fn release_memory(&self) -> Result<()> {
        lock(&self.latest_parts).take();
        self.algebra.release_memory()
    }

    /// A matrix for a kernel to fill.
    pub(super) fn blank(&self, rows: usize, cols: usize) -> Result<CudaMatrix> {
        Ok(CudaMatrix::new(self.algebra.buffer(rows * cols * size_of::<f32>())?, rows, cols))
    }

    pub(super) fn zeroed(&self, rows: usize, cols: usize) -> Result<CudaMatrix> {
        let mut matrix = self.blank(rows, cols)?;
        self.algebra.stream.memset_zeros(matrix.buffer_mut().bytes_mut())?;
        Ok(matrix)
    }

    /// The driver has copied pageable memory to a buffer of its own by the time that it returns, so
    /// `values` need not outlive the call. Page-locked memory goes through `with_staging`.
    pub(super) fn send<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let mut buffer = self.algebra.buffer(size_of_val(values))?;
        let bytes: &[u8] = bytemuck::cast_slice(values);
        if bytes.len() <= UNSTAGED_BYTES {
            self.algebra.stream.memcpy_htod(bytes, buffer.bytes_mut())?;
            return Ok(buffer);
        }
        for (first, bytes) in (0..).step_by(STAGED_BYTES).zip(bytes.chunks(STAGED_BYTES)) {
            self.with_staging(|memory| {
                copy(bytes, memory.host_mut(bytes.len())?);
                let mut target = buffer.bytes_mut().slice_mut(first..);
                Ok(self.algebra.stream.memcpy_htod(memory.host::<u8>(bytes.len())?, &mut target)?)
            })?;
        }
        Ok(buffer)
    }

    /// Waits for the stream. A copy to pageable memory would hold up other threads' calls meanwhile.
    pub(super) fn fetch<T: Pod>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(count);
        let parts = bytemuck::cast_slice_mut::<T, u8>(&mut values).chunks_mut(STAGED_BYTES);
        for (first, bytes) in (0..).step_by(STAGED_BYTES).zip(parts) {
            self.with_staging(|memory| {
                let host = memory.host_mut(bytes.len())?;
                let source = buffer.bytes().slice(first..first + bytes.len());
                self.algebra.stream.memcpy_dtoh(&source, host)?;
                self.algebra.stream.synchronize()?;
                copy(host, bytes);
                Ok(())
            })?;
        }
        Ok(values)
    }

    /// Uploads whole tensors as they are stored. All threads share the reading of as many as fit a
    /// staging buffer.
    pub(super) fn read_all(&self, tensors: &[&FloatReader]) -> Result<Vec<Buffer>> {
        let size = |tensor: &FloatReader| tensor.view.elements() as usize * tensor.float.bytes();
        let buffers = tensors.iter().map(|tensor| self.algebra.buffer(size(tensor)));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let reads = tensors.iter().enumerate().flat_map(|(number, tensor)| {
            let (all, firsts) = (size(tensor), (0..size(tensor)).step_by(READ_BYTES));
            firsts.map(move |first| (number, first..all.min(first + READ_BYTES)))
        });
        for reads in Vec::from_iter(reads).chunks(STAGED_BYTES / READ_BYTES) {
            self.with_staging(|memory| {
                let slots = memory.host_mut(reads.len() * READ_BYTES)?.par_chunks_mut(READ_BYTES);
                let together = if reads.len() <= UNSHARED_READS { UNSHARED_READS } else { 1 };
                slots.zip(reads).with_min_len(together).try_for_each(
                    |(slot, (number, bytes))| {
                        let tensor = tensors[*number];
                        tensor.fill(
                            (bytes.start / tensor.float.bytes()) as u64,
                            &mut slot[..bytes.len()],
                        )
                    },
                )?;
                let mut host = memory.host::<u8>(reads.len() * READ_BYTES)?;
                for own in reads.chunk_by(|first, second| first.0 == second.0) {
                    let (number, bytes) = (own[0].0, own[0].1.start..own[own.len() - 1].1.end);
                    let source = &host[..bytes.len()];
                    self.algebra
                        .stream
                        .memcpy_htod(source, &mut buffers[number].bytes_mut().slice_mut(bytes))?;
                    host = &host[own.len() * READ_BYTES..];
                }
                Ok(())
            })?;
        }
        Ok(buffers)
    }

    /// Uploads some of a tensor's values, as they are stored or, if it `widens`, as F32.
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
            self.with_staging(|memory| {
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

    fn with_staging(&self, body: impl FnOnce(&mut Mirrored) -> Result<()>) -> Result<()> {
        let mut staging = lock(&self.staging);
        staging.reverse();
        staging[0].idle.synchronize()?;
        let outcome = body(&mut staging[0].memory);
        staging[0].idle.record(&self.algebra.stream)?;
        outcome
    }
}

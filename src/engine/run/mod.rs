//! Carries out a plan.
//!
//! Each lane of the device is a thread that reads a chunk and computes it. Each output file has a
//! writer that hands chunks to the lanes a few ahead, and hashes and writes the results in order.

mod blocks;
mod convert;
mod floats;
mod pool;
mod quantize;
mod reorder;
mod writer;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

pub use floats::FloatReader;

use super::error::{Error, Result};
use super::io::{Destination, WrittenFile};
use super::kernels::cpu::CpuLane;
use super::kernels::cuda::{CudaLane, Gpu};
use super::kernels::{ErrorSums, Lane, ScaleSums};
use super::plan::Plan;
use super::report::Report;
use pool::Pool;

/// Weights in a chunk: small enough for a CPU's cache, and large enough to hide a GPU's launch.
const CPU_CHUNK: u64 = 1 << 19;
const GPU_CHUNK: u64 = 1 << 22;
/// More lanes than these add memory but no speed, since hashing and writing are then the limit.
const MAX_CPU_LANES: usize = 16;
const MAX_GPU_LANES: usize = 8;
/// Files written at once. One file is hashed by one thread.
const MAX_WRITERS: usize = 4;

/// How far a run has come, and the switch that stops it.
#[derive(Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    pub fn fraction(&self) -> f64 {
        let total = self.total.load(Ordering::Relaxed).max(1);
        self.done.load(Ordering::Relaxed) as f64 / total as f64
    }

    /// Begins to count other work. A cancellation stays.
    pub fn restart(&self) {
        self.done.store(0, Ordering::Relaxed);
        self.total.store(0, Ordering::Relaxed);
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub fn expect(&self, amount: u64) {
        self.total.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn advance(&self, amount: u64) {
        self.done.fetch_add(amount, Ordering::Relaxed);
    }
}

/// What was measured for one tensor.
#[derive(Clone, Copy, Default)]
pub struct Measured {
    pub errors: ErrorSums,
    pub scales: ScaleSums,
}

pub struct Outcome {
    pub files: Vec<WrittenFile>,
    pub report: Report,
}

/// What a run works on.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub plan: &'a Plan,
    pub destination: &'a dyn Destination,
    /// A directory for the nameless files that hold bytes until their turn.
    pub scratch: &'a Path,
    pub progress: &'a Progress,
}

/// A CPU or one GPU, with the buffers that it keeps from job to job.
pub struct Device {
    /// `cpu` or `cuda:N`.
    pub id: String,
    pub description: String,
    lanes: Vec<Box<dyn Lane>>,
    chunk: u64,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Device {
    /// One of `shares` devices that split the machine's cores.
    pub fn cpu(shares: usize) -> Self {
        let threads = cores().div_ceil(shares).min(MAX_CPU_LANES);
        let lanes = (0..threads).map(|_| Box::new(CpuLane::default()) as Box<dyn Lane>).collect();
        Self {
            id: "cpu".into(),
            description: format!("CPU, {threads} threads"),
            lanes,
            chunk: CPU_CHUNK,
        }
    }

    pub fn cuda(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let lane = |_| Ok(Box::new(CudaLane::new(&gpu)?) as Box<dyn Lane>);
        let lanes = (0..cores().clamp(3, MAX_GPU_LANES)).map(lane).collect::<Result<_>>()?;
        Ok(Self {
            id: format!("cuda:{ordinal}"),
            description: gpu.name()?,
            lanes,
            chunk: GPU_CHUNK,
        })
    }

    #[cfg(test)]
    pub fn of_lanes(lanes: Vec<Box<dyn Lane>>, chunk: u64) -> Self {
        Self { id: "test".into(), description: String::new(), lanes, chunk }
    }

    pub fn run(&mut self, work: Work) -> Result<Outcome> {
        let plan = work.plan;
        work.progress.expect(plan.tensors.iter().map(|planned| planned.tensor.elements()).sum());
        let weight_files = plan.files.iter().filter(|file| !file.tensors.is_empty()).count();
        let writers = weight_files.clamp(1, MAX_WRITERS);
        let lookahead = (2 * self.lanes.len()).div_ceil(writers) + 1;
        let shared = writer::Shared::new(work, self.chunk, lookahead);
        let (next_file, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        Pool::run(&mut self.lanes, |pool| {
            let write_files = || {
                while let Some(file) = plan.files.get(next_file.fetch_add(1, Ordering::Relaxed)) {
                    let result = writer::write_file(&shared, pool, file);
                    if result.is_err() {
                        work.progress.cancel();
                    }
                    results.lock().unwrap_or_else(PoisonError::into_inner).push((file, result));
                }
            };
            std::thread::scope(|scope| (0..writers).for_each(|_| drop(scope.spawn(write_files))));
        })?;

        let mut results = results.into_inner().unwrap_or_else(PoisonError::into_inner);
        // A failure cancels the other files, and it is the failure that has to be reported.
        results.sort_by_key(|(file, result)| {
            (matches!(result, Err(Error::Cancelled)), file.tensors.is_empty(), &file.path)
        });
        let (mut files, mut measured) = (Vec::new(), vec![Measured::default(); plan.tensors.len()]);
        for (file, result) in results {
            let (written, tensors) = result?;
            measured[file.tensors.clone()].copy_from_slice(&tensors);
            files.push(written);
        }
        Ok(Outcome { files, report: Report::new(plan, &measured) })
    }
}

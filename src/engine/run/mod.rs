//! Carries out a plan.
//!
//! Each lane of the device is a thread that reads a chunk and computes it. Each output file has a
//! writer that hands chunks to the lanes a few ahead, and hashes and writes the results in order.

mod blocks;
mod calibrate;
mod coder;
mod convert;
mod damage;
mod floats;
mod pool;
mod quantize;
mod reorder;
mod stages;
mod writer;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

pub use floats::FloatReader;
pub use stages::Notes;

use super::error::{Error, Result};
use super::io::{Destination, WrittenFile};
use super::kernels::cpu::{CpuLane, CpuMath};
use super::kernels::cuda::{CudaLane, CudaMath, Gpu};
use super::kernels::{ErrorSums, Lane, ScaleSums};
use super::plan::Plan;
use super::report::Report;
use calibrate::Calibrated;
use pool::{Pool, STACK_BYTES};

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
        (self.done.load(Ordering::Relaxed) as f64 / total as f64).min(1.0)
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
    /// Of a calibrated job.
    pub notes: Option<Notes>,
}

/// What a run works on.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub plan: &'a Plan,
    pub destination: &'a dyn Destination,
    /// A directory for the nameless files that hold bytes until their turn.
    pub scratch: &'a Path,
    pub progress: &'a Progress,
    pub notes: Option<&'a Notes>,
}

/// A CPU or one GPU, with the buffers that it keeps from job to job.
pub struct Device {
    /// `cpu` or `cuda:N`.
    pub id: String,
    pub description: String,
    lanes: Vec<Box<dyn Lane>>,
    chunk: u64,
    gpu: Option<Arc<Gpu>>,
    /// Made for the first job that runs a model.
    math: Option<CudaMath>,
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
            gpu: None,
            math: None,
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
            gpu: Some(gpu),
            math: None,
        })
    }

    #[cfg(test)]
    pub fn of_lanes(lanes: Vec<Box<dyn Lane>>, chunk: u64) -> Self {
        Self { id: "test".into(), description: String::new(), lanes, chunk, gpu: None, math: None }
    }

    /// The same for devices that give the same calibrated results.
    pub fn kind(&self) -> String {
        if self.gpu.is_some() {
            return self.description.clone();
        }
        // Matrix products split their sums by the instruction set and the sizes of the caches.
        let facts = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let keys = ["model", "CPU part", "cache size", "flags", "Features"];
        let first_core = facts.lines().take_while(|line| !line.is_empty());
        let telling = first_core.filter(|line| keys.iter().any(|key| line.starts_with(key)));
        telling.chain([self.description.as_str()]).collect()
    }

    pub fn run(&mut self, work: Work) -> Result<Outcome> {
        let plan = work.plan;
        work.progress.expect(plan.tensors.iter().map(|planned| planned.tensor.elements()).sum());
        if plan.model.is_none() && plan.budget.is_none() {
            let (files, measured) = self.write(work, &Calibrated::new(work))?;
            return Ok(Outcome { files, report: Report::new(plan, &measured, None), notes: None });
        }
        let threads =
            if self.gpu.is_some() { cores().min(MAX_CPU_LANES) } else { self.lanes.len() };
        let threads = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES);
        threads.build().map_err(std::io::Error::other)?.install(|| {
            let Some(gpu) = self.gpu.as_ref().filter(|_| plan.model.is_some()) else {
                return stages::run(self, &CpuMath, work);
            };
            let math = self.math.take().map_or_else(|| CudaMath::new(gpu), Ok)?;
            let outcome = stages::run(self, &math, work);
            let released = self.math.insert(math).release_memory();
            outcome.and_then(|outcome| released.map(|()| outcome))
        })
    }

    fn write(
        &mut self,
        work: Work,
        calibrated: &Calibrated,
    ) -> Result<(Vec<WrittenFile>, Vec<Measured>)> {
        let plan = work.plan;
        let weight_files = plan.files.iter().filter(|file| !file.tensors.is_empty()).count();
        let writers = weight_files.clamp(1, MAX_WRITERS);
        let lookahead = (2 * self.lanes.len()).div_ceil(writers) + 1;
        let shared = writer::Shared::new(work, calibrated, self.chunk, lookahead);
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
        Ok((files, measured))
    }
}

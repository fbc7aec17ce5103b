//! What a worker computes on.

use std::sync::Arc;

use super::quality::Pair;
use super::stages;
use super::work::{Lanes, Outcome, Work};
use crate::engine::base::error::{Error, Result};
use crate::engine::base::{Progress, memory};
use crate::engine::encode::STACK_BYTES;
use crate::engine::io::Span;
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::kernels::cuda::{CudaLane, Gpu};
use crate::engine::kernels::{Decode, DecodeInput, Lane};
use crate::engine::math::{CpuMath, CudaMath};
use crate::engine::plan::{Hardware, Processor};
use crate::engine::report::PairQuality;
use crate::engine::scheme::FloatType;

/// A chunk has so many weights: few enough for a CPU's cache, and enough to hide a GPU's launch.
const CPU_CHUNK: u64 = 1 << 19;
const GPU_CHUNK: u64 = 1 << 22;
/// More lanes than these add memory but no speed, since hashing and writing are then the limit.
const MAX_CPU_LANES: usize = 16;
const MAX_GPU_LANES: usize = 12;
/// One stream runs the model. The others round, which leaves most of a card idle.
const GPU_STREAMS: usize = 17;
const CPU_STREAMS: usize = 3;
/// What a job may take between its plan and its look at the free memory, such as the streams' buffers.
const CPU_RESERVED_BYTES: u64 = 512 << 20;
const GPU_RESERVED_BYTES: u64 = 1 << 30;

/// A CPU or one GPU, with the buffers that it keeps from job to job.
pub struct Device {
    /// `cpu` or `cuda:N`.
    pub id: String,
    pub description: String,
    lanes: Vec<Box<dyn Lane>>,
    chunk: u64,
    gpu: Option<Arc<Gpu>>,
    /// These streams are made for the first job that runs a model.
    maths: Vec<CudaMath>,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Compiles and runs one small kernel, so that a card on which none can run takes no job.
fn run_trial_kernel(lane: &mut dyn Lane) -> Result<()> {
    let values: [f32; 64] = std::array::from_fn(|index| index as f32 - 0.5);
    lane.input(size_of_val(&values))?.copy_from_slice(bytemuck::cast_slice(&values));
    let tiling = Span { row: 0, rows: 1, col: 0, cols: 64 }.tiling(1, 64);
    let call =
        Decode { input: DecodeInput::Floats(FloatType::F32), tiling, output: FloatType::Bf16 };
    let expected = values.map(half::bf16::from_f32);
    if lane.decode(&call)?.values != bytemuck::cast_slice::<_, u8>(&expected) {
        return Err(Error::Device("a trial kernel gave wrong values".into()));
    }
    Ok(())
}

impl Device {
    /// Makes one of `shares` devices that split the machine's cores.
    pub fn cpu(shares: usize) -> Self {
        let threads = cores().div_ceil(shares).min(MAX_CPU_LANES);
        let lanes = (0..threads).map(|_| Box::new(CpuLane::default()) as Box<dyn Lane>).collect();
        let description = format!("CPU, {threads} threads");
        Self {
            id: "cpu".into(),
            description,
            lanes,
            chunk: CPU_CHUNK,
            gpu: None,
            maths: Vec::new(),
        }
    }

    pub fn cuda(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let lane = |_| Ok(Box::new(CudaLane::new(&gpu)?) as Box<dyn Lane>);
        let mut lanes: Vec<_> =
            (0..cores().clamp(3, MAX_GPU_LANES)).map(lane).collect::<Result<_>>()?;
        run_trial_kernel(&mut *lanes[0])?;
        Ok(Self {
            id: format!("cuda:{ordinal}"),
            description: gpu.name()?,
            lanes,
            chunk: GPU_CHUNK,
            gpu: Some(gpu),
            maths: Vec::new(),
        })
    }

    #[cfg(test)]
    pub fn of_lanes(lanes: Vec<Box<dyn Lane>>, chunk: u64) -> Self {
        Self { lanes, chunk, ..Self::cpu(1) }
    }

    /// Devices of one kind give the same calibrated results.
    pub fn kind(&self) -> String {
        if self.gpu.is_some() {
            return self.description.clone();
        }
        // Matrix products split their sums by the instruction set and the sizes of the caches.
        let facts = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let keys = ["model", "CPU part", "cache size", "flags", "Features"];
        let first_core = facts.lines().take_while(|line| !line.is_empty());
        let relevant = first_core.filter(|line| keys.iter().any(|key| line.starts_with(key)));
        relevant.chain([self.description.as_str()]).collect()
    }

    pub fn processor(&self) -> Processor {
        match self.gpu {
            Some(_) => Processor::Gpu,
            None => Processor::Cpu { threads: self.lanes.len() },
        }
    }

    /// Describes the device with the memory that is free now.
    pub fn hardware(&self) -> Result<Hardware> {
        let free_bytes = match &self.gpu {
            Some(gpu) => gpu.free_bytes()?.saturating_sub(GPU_RESERVED_BYTES),
            None => memory::available().saturating_sub(CPU_RESERVED_BYTES),
        };
        Ok(Hardware { processor: self.processor(), free_bytes, reads_weights: true })
    }

    /// Whether a GPU has had a fault after which CUDA refuses this process all further work.
    pub fn is_lost(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| !gpu.works())
    }

    pub fn run(&mut self, work: Work) -> Result<Outcome> {
        let runs_model = work.plan.model.is_some() || work.plan.graph.is_some();
        if runs_model || work.plan.budget.is_some() {
            start_threads();
        }
        match self.gpu.clone().filter(|_| runs_model) {
            Some(gpu) => {
                self.with_streams(&gpu, |device, maths| stages::run(device.lanes(), maths, work))
            }
            None => {
                stages::run(self.lanes(), &[(); CPU_STREAMS].map(|()| CpuMath::default()), work)
            }
        }
    }

    pub fn evaluate(&mut self, pair: &Pair, progress: &Progress) -> Result<PairQuality> {
        start_threads();
        match self.gpu.clone() {
            Some(gpu) => self
                .with_streams(&gpu, |device, maths| pair.evaluate(&device.id, &maths[0], progress)),
            None => pair.evaluate(&self.id, &CpuMath::default(), progress),
        }
    }

    fn lanes(&mut self) -> Lanes<'_> {
        Lanes { device_id: &self.id, all: &mut self.lanes, chunk_weights: self.chunk }
    }

    fn with_streams<T>(
        &mut self,
        gpu: &Arc<Gpu>,
        work: impl FnOnce(&mut Self, &[CudaMath]) -> Result<T>,
    ) -> Result<T> {
        if self.maths.is_empty() {
            self.maths = CudaMath::streams(gpu, GPU_STREAMS)?;
        }
        let maths = std::mem::take(&mut self.maths);
        let outcome = work(self, &maths);
        let released = maths.iter().try_for_each(CudaMath::release_memory);
        if released.is_ok() {
            self.maths = maths;
        } else {
            // cudarc panics if a handle cannot be destroyed.
            std::mem::forget(maths);
        }
        outcome.and_then(|outcome| released.map(|()| outcome))
    }
}

fn start_threads() {
    // This fails only if the pool is there already.
    _ = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build_global();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_kernel_expects_what_the_cpu_computes() {
        run_trial_kernel(&mut CpuLane::default()).unwrap();
    }
}

//! The CUDA kernels. The driver and NVRTC are loaded at run time, so building needs neither.
#![expect(unsafe_code, reason = "the CUDA driver and NVRTC are C libraries")]

mod buffers;
mod lane;
mod program;
mod resident;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUdevice_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, DriverError};
use cudarc::nvrtc::Ptx;

pub use buffers::Mirrored;
pub use lane::CudaLane;
pub use program::{Program, THREADS};
pub use resident::{ResidentChunk, ResidentPool};

use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;

/// At most so many compiled kernels are kept. Real jobs use a handful; `custom` can ask for very
/// many.
const MAX_CACHED_KERNELS: usize = 512;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Device(match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                "the GPU is out of memory; another process may be using it. Try again, or ask for device=cpu".into()
            }
            _ => format!("CUDA reported {error}"),
        })
    }
}

/// How many GPUs can be used, or why none can.
pub fn device_count() -> Result<usize, String> {
    // SAFETY: this only loads NVIDIA's driver library, whose initialisers have no preconditions.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err("the NVIDIA driver (libcuda.so) is not installed".into());
    }
    let count = CudaContext::device_count().map_err(|error| format!("CUDA reported {error}"))?;
    // SAFETY: as above, for NVRTC.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err("NVRTC (libnvrtc.so, .so.13 or .so.12) is not on the library path".into());
    }
    usize::try_from(count).ok().filter(|&count| count > 0).ok_or("the driver sees no GPU".into())
}

/// One card, with the kernels compiled for it so far.
pub struct Gpu {
    pub context: Arc<CudaContext>,
    multiprocessors: u32,
    kernels: Mutex<HashMap<Program, Arc<Mutex<Option<CompiledKernel>>>>>,
}

#[derive(Clone)]
struct CompiledKernel {
    function: CudaFunction,
    /// How many thread blocks the card runs at once. Kernels loop over the rest of their work.
    resident_blocks: u32,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        device_count().map_err(Error::Device)?;
        let context = CudaContext::new(ordinal)?;
        // SAFETY: each lane uses its buffers on its own stream alone, and waits for that stream
        // before it touches or frees them.
        unsafe { context.disable_event_tracking() };
        let count =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Arc::new(Self { context, multiprocessors: count as u32, kernels: Mutex::default() }))
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.context.name()?)
    }

    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.context.mem_get_info()?.0 as u64)
    }

    pub fn works(&self) -> bool {
        // The first look may only bring up an error that an earlier clean-up met.
        (0..2).any(|_| self.context.synchronize().is_ok())
    }

    pub fn load(&self, program: &Program) -> Result<Arc<CudaModule>> {
        let image = program.compile(self.context.compute_capability()?)?;
        Ok(self.context.load_module(Ptx::from_binary(image))?)
    }

    /// Lanes that want the same kernel wait for one compilation; others go on.
    fn kernel(&self, program: &Program) -> Result<CompiledKernel> {
        let slot = {
            let mut kernels = lock(&self.kernels);
            if kernels.len() > MAX_CACHED_KERNELS {
                kernels.clear();
            }
            kernels.entry(program.clone()).or_default().clone()
        };
        let mut slot = lock(&slot);
        if let Some(kernel) = &*slot {
            return Ok(kernel.clone());
        }
        let function = self.load(program)?.load_function("run")?;
        let threads = program::THREADS as u32;
        let resident = function.occupancy_max_active_blocks_per_multiprocessor(threads, 0, None)?;
        let kernel = CompiledKernel { function, resident_blocks: resident * self.multiprocessors };
        Ok(slot.insert(kernel).clone())
    }
}

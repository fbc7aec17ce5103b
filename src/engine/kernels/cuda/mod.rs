//! The CUDA kernels. The driver and NVRTC are loaded at run time, so building needs neither.
#![expect(unsafe_code, reason = "the CUDA driver and NVRTC are C libraries")]

mod algebra;
mod buffers;
mod lane;
mod math;
mod program;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::CUdevice_attribute;
use cudarc::driver::{CudaContext, CudaFunction, DriverError};
use cudarc::nvrtc::Ptx;

pub use lane::CudaLane;
pub use math::CudaMath;
pub use program::Program;

use crate::engine::error::{Error, Result};

/// Compiled kernels to keep. Real jobs use a handful; `custom` can ask for very many.
const MAX_CACHED_KERNELS: usize = 512;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Device(format!("CUDA reported {error}"))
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
        return Err("NVRTC (libnvrtc.so or libnvrtc.so.12) is not on the library path".into());
    }
    usize::try_from(count).ok().filter(|&count| count > 0).ok_or("the driver sees no GPU".into())
}

/// One card, with the kernels compiled for it so far.
pub struct Gpu {
    context: Arc<CudaContext>,
    multiprocessors: u32,
    kernels: Mutex<HashMap<Program, Arc<Mutex<Option<Kernel>>>>>,
}

#[derive(Clone)]
struct Kernel {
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

    /// Lanes that want the same kernel wait for one compilation; others go on.
    fn kernel(&self, program: &Program) -> Result<Kernel> {
        let slot = {
            let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
            if kernels.len() > MAX_CACHED_KERNELS {
                kernels.clear();
            }
            kernels.entry(program.clone()).or_default().clone()
        };
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = &*slot {
            return Ok(kernel.clone());
        }
        let cubin = program.compile(self.context.compute_capability()?)?;
        let function = self.context.load_module(Ptx::from_binary(cubin))?.load_function("run")?;
        let threads = program::THREADS as u32;
        let resident = function.occupancy_max_active_blocks_per_multiprocessor(threads, 0, None)?;
        let kernel = Kernel { function, resident_blocks: resident * self.multiprocessors };
        Ok(slot.insert(kernel).clone())
    }
}

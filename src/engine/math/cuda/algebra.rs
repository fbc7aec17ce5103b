//! One stream on a GPU, with safe ways to call cuBLAS, cuSOLVER and quantd's kernels.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use cudarc::cublas::sys::{cublasMath_t, cublasOperation_t};
use cudarc::cublas::{self, CudaBlas, Gemm, GemmConfig};
use cudarc::cusolver::{self, DnHandle};
use cudarc::driver::result::{device, mem_pool};
use cudarc::driver::sys::{CUmemPool_attribute, CUmemoryPool};
use cudarc::driver::{
    CudaFunction, CudaModule, CudaSlice, CudaStream, CudaView, DevicePtr, LaunchConfig,
    PushKernelArg,
};

use super::launch::Kernel;
use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::kernels::cuda::{Gpu, THREADS};

/// A row-major matrix within a buffer, or the transpose of one.
pub struct Operand<'a> {
    pub values: CudaView<'a, f32>,
    pub stride: usize,
    pub is_transposed: bool,
}

pub struct Algebra {
    pub stream: Arc<CudaStream>,
    blas: Mutex<CudaBlas>,
    solver: Mutex<DnHandle>,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<&'static str, CudaFunction>>,
}

fn reported(error: impl Debug) -> Error {
    Error::Device(format!("a CUDA library reported {error:?}"))
}

pub fn address<T>(buffer: &CudaSlice<T>) -> u64 {
    buffer.device_ptr(buffer.stream()).0
}

/// `None` on a card that has none.
fn memory_pool(stream: &CudaStream) -> Option<CUmemoryPool> {
    // SAFETY: the device is that of a live context.
    unsafe { device::get_default_mem_pool(stream.context().cu_device()) }.ok()
}

impl Algebra {
    /// `module` holds the kernels of this folder.
    pub fn new(gpu: &Gpu, module: Arc<CudaModule>) -> Result<Self> {
        // SAFETY: this only loads NVIDIA's libraries, whose initialisers have no preconditions.
        if !unsafe { cublas::sys::is_culib_present() && cusolver::sys::is_culib_present() } {
            let message = "running a model on a GPU needs cuBLAS and cuSOLVER on the library path; \
                           install them, or ask for device=cpu";
            return Err(Error::Device(message.into()));
        }
        let stream = gpu.context.new_stream()?;
        if let Some(pool) = memory_pool(&stream) {
            // By default each wait for the stream gives freed memory back, which is slow to get again.
            let (limit, mut bytes) =
                (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            // SAFETY: the pool lives as long as its card, and this attribute is a `u64`.
            unsafe { mem_pool::set_attribute(pool, limit, (&raw mut bytes).cast()) }?;
        }
        Ok(Self {
            blas: CudaBlas::new(stream.clone()).map_err(reported)?.into(),
            solver: DnHandle::new(stream.clone()).map_err(reported)?.into(),
            module,
            functions: Mutex::default(),
            stream,
        })
    }

    /// Gives the memory of freed buffers back to the driver.
    pub fn release_memory(&self) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: the pool lives as long as its card, and keeps whatever is in use.
        Ok(memory_pool(&self.stream)
            .map_or(Ok(()), |pool| unsafe { mem_pool::trim_to(pool, 0) })?)
    }

    pub fn allow_tf32(&self, allowed: bool) -> Result<()> {
        use cublasMath_t::{CUBLAS_DEFAULT_MATH, CUBLAS_TF32_TENSOR_OP_MATH};
        let mode = if allowed { CUBLAS_TF32_TENSOR_OP_MATH } else { CUBLAS_DEFAULT_MATH };
        // SAFETY: the handle is live, and the lock keeps other calls away from it.
        let status = unsafe { cublas::sys::cublasSetMathMode(*lock(&self.blas).handle(), mode) };
        status.result().map_err(reported)
    }

    /// Queues a kernel. Each argument lies in the low bytes of its word.
    ///
    /// # Safety
    /// The arguments are those that the kernel declares, and its buffers have the sizes it assumes.
    pub unsafe fn launch(&self, kernel: Kernel, arguments: &[u64]) -> Result<()> {
        let Kernel { name, threads, shared_bytes } = kernel;
        let mut functions = lock(&self.functions);
        if !functions.contains_key(name) {
            functions.insert(name, self.module.load_function(name)?);
        }
        let config = LaunchConfig {
            grid_dim: (threads.div_ceil(THREADS) as u32, 1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: shared_bytes as u32,
        };
        let threads = threads as u64;
        let mut builder = self.stream.launch_builder(&functions[name]);
        for argument in [&threads].into_iter().chain(arguments) {
            builder.arg(argument);
        }
        // SAFETY: the caller vouches for the arguments.
        unsafe { builder.launch(config) }?;
        Ok(())
    }

    /// Sets the first `cols` columns of `output` to `left * right + kept * output`.
    pub fn product(
        &self,
        [left, right]: [Operand; 2],
        [rows, inner, cols]: [usize; 3],
        (output, stride): (&mut CudaSlice<f32>, usize),
        kept: f32,
    ) -> Result<()> {
        let holds = |operand: &Operand, rows: usize, cols: usize| {
            let (rows, cols) = if operand.is_transposed { (cols, rows) } else { (rows, cols) };
            (rows - 1) * operand.stride + cols <= operand.values.len()
        };
        assert!(holds(&left, rows, inner) && holds(&right, inner, cols));
        assert!((rows - 1) * stride + cols <= output.len());
        let operation = |operand: &Operand| match operand.is_transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        };
        // cuBLAS is column-major, so it is asked for the transposed product.
        let config = GemmConfig {
            transa: operation(&right),
            transb: operation(&left),
            m: cols as i32,
            n: rows as i32,
            k: inner as i32,
            alpha: 1.0,
            lda: right.stride as i32,
            ldb: left.stride as i32,
            beta: kept,
            ldc: stride as i32,
        };
        self.stream.context().bind_to_thread()?;
        // SAFETY: each buffer holds its matrix, as asserted above.
        unsafe { lock(&self.blas).gemm(config, &right.values, &left.values, output) }
            .map_err(reported)
    }

    /// Puts a symmetric matrix's Cholesky factor in its lower half. Returns whether it has one.
    pub fn cholesky(&self, square: &mut CudaSlice<f32>, size: usize) -> Result<bool> {
        assert_eq!(square.len(), size * size);
        // To a column-major library, that half is the upper one.
        let half = cusolver::sys::cublasFillMode_t::CUBLAS_FILL_MODE_UPPER;
        let (solver, size, mut length) = (lock(&self.solver), size as i32, 0);
        let (handle, matrix) = (solver.cu(), address(square) as *mut f32);
        self.stream.context().bind_to_thread()?;
        // SAFETY: the handle is live, and the matrix has this size.
        let status = unsafe {
            cusolver::sys::cusolverDnSpotrf_bufferSize(
                handle,
                half,
                size,
                matrix,
                size,
                &raw mut length,
            )
        };
        status.result().map_err(reported)?;
        let workspace = self.stream.alloc_zeros::<f32>(length.max(1) as usize)?;
        let failed_pivot = self.stream.alloc_zeros::<i32>(1)?;
        let (work, info) = (address(&workspace) as *mut f32, address(&failed_pivot) as *mut i32);
        // SAFETY: as above, and the workspace has the length that cuSOLVER asked for.
        let status = unsafe {
            cusolver::sys::cusolverDnSpotrf(handle, half, size, matrix, size, work, length, info)
        };
        status.result().map_err(reported)?;
        Ok(self.stream.clone_dtoh(&failed_pivot)? == [0])
    }
}

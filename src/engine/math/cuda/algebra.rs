//! One stream on a GPU, with safe ways to call cuBLAS and quantd's kernels.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t, cudaDataType,
};
use cudarc::cublas::{self, CudaBlas};
use cudarc::cusolver::{self, DnHandle};
use cudarc::driver::result::{device, mem_pool};
use cudarc::driver::sys::{CUmemPool_attribute, CUmemoryPool};
use cudarc::driver::{CudaFunction, CudaModule, CudaStream, LaunchConfig, PushKernelArg};

use super::buffers::{Allocator, Buffer, CudaMatrix, Element};
use super::launch::Kernel;
use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::kernels::cuda::{Gpu, THREADS};

/// Row-major matrices within a buffer, or their transposes. Distances are in elements.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    buffer: &'a Buffer,
    element: Element,
    first: usize,
    /// The distance from row to row.
    stride: usize,
    /// The distance from one matrix of a batch to the next.
    spacing: usize,
    is_transposed: bool,
}

impl<'a> Operand<'a> {
    pub fn new(buffer: &'a Buffer, element: Element, stride: usize) -> Self {
        Self { buffer, element, first: 0, stride, spacing: 0, is_transposed: false }
    }

    pub fn of(matrix: &'a CudaMatrix) -> Self {
        Self::new(matrix.buffer(), Element::F32, matrix.cols)
    }

    /// Moves the start on by so many elements.
    pub fn further(self, elements: usize) -> Self {
        Self { first: self.first + elements, ..self }
    }

    pub fn spaced(self, spacing: usize) -> Self {
        Self { spacing, ..self }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// Asserts that `batch` matrices of this shape lie within the buffer.
    fn address(&self, batch: usize, rows: usize, cols: usize) -> u64 {
        let (rows, cols) = if self.is_transposed { (cols, rows) } else { (rows, cols) };
        let end = self.first + (batch - 1) * self.spacing + (rows - 1) * self.stride + cols;
        assert!(end * self.element.bytes() <= self.buffer.bytes().len());
        self.buffer.address() + (self.first * self.element.bytes()) as u64
    }

    fn operation(&self) -> cublasOperation_t {
        match self.is_transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        }
    }

    fn data_type(&self) -> cudaDataType {
        match self.element {
            Element::F32 => cudaDataType::CUDA_R_32F,
            Element::Bf16 => cudaDataType::CUDA_R_16BF,
        }
    }
}

/// `left * right`, for each matrix of a batch.
pub struct Product<'a> {
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    pub output: Operand<'a>,
    /// The rows of `left`, its columns, and those of `right`.
    pub sizes: [usize; 3],
    pub batch: usize,
    /// Whether it is added to what `output` holds.
    pub adds: bool,
}

pub struct Algebra {
    pub stream: Arc<CudaStream>,
    allocator: Arc<Allocator>,
    allows_tf32: AtomicBool,
    blas: Mutex<CudaBlas>,
    pub(super) solver: Mutex<DnHandle>,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<&'static str, CudaFunction>>,
}

pub(super) fn reported(error: impl Debug) -> Error {
    Error::Device(format!("a CUDA library reported {error:?}"))
}

/// The libraries say "internal error" or "not initialized" when they get no memory for a handle.
fn not_started(error: impl Debug) -> Error {
    Error::Device(format!(
        "a CUDA library could not start ({error:?}), most likely because another process has filled the GPU's memory. Try again, or ask for device=cpu"
    ))
}

/// Returns `None` on a card that has no memory pool.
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
            allocator: Allocator::new(stream.clone()),
            allows_tf32: false.into(),
            blas: CudaBlas::new(stream.clone()).map_err(not_started)?.into(),
            solver: DnHandle::new(stream.clone()).map_err(not_started)?.into(),
            module,
            functions: Mutex::default(),
            stream,
        })
    }

    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        self.allocator.buffer(bytes)
    }

    /// Gives the memory of freed buffers back to the driver.
    pub fn release_memory(&self) -> Result<()> {
        self.allocator.drop_spares();
        self.stream.synchronize()?;
        // SAFETY: the pool lives as long as its card, and keeps whatever is in use.
        Ok(memory_pool(&self.stream)
            .map_or(Ok(()), |pool| unsafe { mem_pool::trim_to(pool, 0) })?)
    }

    pub fn allows_tf32(&self) -> bool {
        self.allows_tf32.load(Ordering::Relaxed)
    }

    pub fn allow_tf32(&self, allowed: bool) -> Result<()> {
        use cublasMath_t::{CUBLAS_DEFAULT_MATH, CUBLAS_TF32_TENSOR_OP_MATH};
        self.allows_tf32.store(allowed, Ordering::Relaxed);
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

    pub fn multiply(&self, product: Product) -> Result<()> {
        let Product { left, right, output, sizes: [rows, inner, cols], batch, adds } = product;
        let factors = [1.0, f32::from(adds)];
        // cuBLAS is column-major, so it is asked for the transposed product. Its two functions
        // differ only in the arguments that describe a batch.
        macro_rules! call {
            ($function:ident $(, $spacing:ident, $batch:expr)?) => {
                cublas::result::$function(
                    *lock(&self.blas).handle(),
                    right.operation(), left.operation(),
                    cols as i32, rows as i32, inner as i32,
                    (&raw const factors[0]).cast(),
                    right.address(batch, inner, cols) as _, right.data_type(), right.stride as i32,
                    $(right.$spacing as i64,)?
                    left.address(batch, rows, inner) as _, left.data_type(), left.stride as i32,
                    $(left.$spacing as i64,)?
                    (&raw const factors[1]).cast(),
                    output.address(batch, rows, cols) as _, output.data_type(), output.stride as i32,
                    $(output.$spacing as i64, $batch,)?
                    cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            };
        }
        self.stream.context().bind_to_thread()?;
        // SAFETY: the handle is live and locked, and `address` asserts that each buffer holds its
        // matrices.
        let queued = unsafe {
            match batch {
                1 => call!(gemm_ex),
                _ => call!(gemm_strided_batched_ex, spacing, batch as i32),
            }
        };
        queued.map_err(reported)
    }

    /// Makes single products that differ only in where their operands lie. `send` takes the
    /// addresses to the card.
    pub fn multiply_each(
        &self,
        products: &[Product],
        send: impl FnOnce(&[u64]) -> Result<Buffer>,
    ) -> Result<()> {
        let Product { left, right, output, sizes: [rows, inner, cols], adds, .. } = products[0];
        let layouts = |it: &Product| {
            [it.left, it.right, it.output].map(|it| (it.element, it.stride, it.is_transposed))
        };
        assert!(products.iter().all(|product| layouts(product) == layouts(&products[0])));
        let rights = products.iter().map(|it| it.right.address(1, inner, cols));
        let lefts = products.iter().map(|it| it.left.address(1, rows, inner));
        let outputs = products.iter().map(|it| it.output.address(1, rows, cols));
        let addresses = send(&Vec::from_iter(rights.chain(lefts).chain(outputs)))?;
        let list = |number: usize| addresses.address() + (number * products.len() * 8) as u64;
        let factors = [1.0, f32::from(adds)];
        self.stream.context().bind_to_thread()?;
        // SAFETY: the handle is live and locked. Each list has an address for every product, and
        // `address` has asserted that a matrix of this layout lies there.
        let status = unsafe {
            cublas::sys::cublasGemmBatchedEx(
                *lock(&self.blas).handle(),
                right.operation(),
                left.operation(),
                cols as i32,
                rows as i32,
                inner as i32,
                (&raw const factors[0]).cast(),
                list(0) as _,
                right.data_type(),
                right.stride as i32,
                list(1) as _,
                left.data_type(),
                left.stride as i32,
                (&raw const factors[1]).cast(),
                list(2) as _,
                output.data_type(),
                output.stride as i32,
                products.len() as i32,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        status.result().map_err(reported)
    }
}

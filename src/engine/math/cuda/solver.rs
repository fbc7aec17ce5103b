//! Cholesky factors through cuSOLVER's 64-bit interface. The older one counts in 32 bits, which a
//! matrix of over 46,340 columns exceeds.

use std::ptr::null_mut;

use cudarc::cusolver::sys::cudaDataType::CUDA_R_32F;
use cudarc::cusolver::sys::{
    cublasFillMode_t, cusolverDnXpotrf, cusolverDnXpotrf_bufferSize, cusolverDnXpotrs,
};

use super::algebra::reported;
use super::buffers::CudaMatrix;
use super::stream::CudaMath;
use crate::engine::base::error::Result;
use crate::engine::base::lock;

/// To a column-major library, our lower half is the upper one.
const LOWER_HALF: cublasFillMode_t = cublasFillMode_t::CUBLAS_FILL_MODE_UPPER;

/// Puts a symmetric matrix's Cholesky factor in its lower half. Returns false if it has none.
pub fn factor(math: &CudaMath, square: &mut CudaMatrix) -> Result<bool> {
    assert_eq!(square.rows, square.cols);
    let algebra = &math.algebra;
    let solver = lock(&algebra.solver);
    let size = square.rows as i64;
    let matrix = square.buffer_mut().address();
    let (mut device_bytes, mut host_bytes) = (0, 0);
    algebra.stream.context().bind_to_thread()?;
    // SAFETY: the handle is live and locked, null parameters choose the default algorithm, and the
    // matrix has this size.
    let status = unsafe {
        cusolverDnXpotrf_bufferSize(
            solver.cu(),
            null_mut(),
            LOWER_HALF,
            size,
            CUDA_R_32F,
            matrix as _,
            size,
            CUDA_R_32F,
            &raw mut device_bytes,
            &raw mut host_bytes,
        )
    };
    status.result().map_err(reported)?;
    let on_device = algebra.buffer(device_bytes)?;
    let mut on_host = vec![0u64; host_bytes.div_ceil(size_of::<u64>())];
    let failed_pivot = algebra.buffer(size_of::<i32>())?;
    // SAFETY: as above. Both workspaces have the lengths that cuSOLVER asked for, and they outlive
    // its work, since `fetch` waits for the stream.
    let status = unsafe {
        cusolverDnXpotrf(
            solver.cu(),
            null_mut(),
            LOWER_HALF,
            size,
            CUDA_R_32F,
            matrix as _,
            size,
            CUDA_R_32F,
            on_device.address() as _,
            device_bytes,
            on_host.as_mut_ptr().cast(),
            host_bytes,
            failed_pivot.address() as _,
        )
    };
    let failed_pivot = math.fetch::<i32>(&failed_pivot, 1)?;
    status.result().map_err(reported)?;
    Ok(failed_pivot == [0])
}

/// Multiplies `rows` by the inverse of the matrix that has this Cholesky factor.
pub fn solve(math: &CudaMath, rows: &mut CudaMatrix, factor: &CudaMatrix) -> Result<()> {
    assert!(factor.rows == rows.cols && factor.cols == rows.cols);
    let algebra = &math.algebra;
    let size = rows.cols as i64;
    let count = rows.rows as i64;
    let bad_argument = algebra.buffer(size_of::<i32>())?;
    algebra.stream.context().bind_to_thread()?;
    // SAFETY: the handle is live and locked, and the matrices have these sizes.
    let status = unsafe {
        cusolverDnXpotrs(
            lock(&algebra.solver).cu(),
            null_mut(),
            LOWER_HALF,
            size,
            count,
            CUDA_R_32F,
            factor.buffer().address() as _,
            size,
            CUDA_R_32F,
            rows.buffer_mut().address() as _,
            size,
            bad_argument.address() as _,
        )
    };
    status.result().map_err(reported)
}

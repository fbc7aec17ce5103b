//! How the kernels of this folder are compiled and given their arguments.

use cudarc::driver::{CudaSlice, DevicePtr};

use super::buffers::{Buffer, CudaMatrix};
use crate::engine::kernels::blocks::ENTRY_MASK;
use crate::engine::kernels::cuda::Program;
use crate::engine::math::{GPTQ_BLOCK, Unary};
use crate::engine::scheme::VECTOR;

pub const WARP: usize = 32;
/// A thread takes so many values in the kernels that are bound by memory, which need several loads
/// in flight.
pub const VALUES_PER_THREAD: usize = 4;
/// Entries of a recurrence's state that one thread keeps in registers.
pub const SCAN_HELD: usize = 16;

pub fn program() -> Program {
    let mut program = Program::of_floats(concat!(
        include_str!("warp.cuh"),
        include_str!("elementwise.cu"),
        include_str!("rows.cu"),
        include_str!("activations.cu"),
        include_str!("mixers.cu"),
        include_str!("logits.cu"),
        include_str!("gptq.cu"),
        include_str!("gradients.cu"),
    ));
    program.define("int GPTQ_BLOCK", GPTQ_BLOCK);
    program.define("int VECTOR", VECTOR);
    program.define("u32 ENTRY_MASK", ENTRY_MASK);
    program.define("int SCAN_HELD", SCAN_HELD);
    program.define("int VALUES_PER_THREAD", VALUES_PER_THREAD);
    program
}

pub fn all_below(indices: &[u32], limit: usize) -> bool {
    indices.iter().all(|&index| (index as usize) < limit)
}

pub struct Kernel {
    pub name: &'static str,
    pub threads: usize,
    /// Each thread block gets so much shared memory.
    pub shared_bytes: usize,
}

impl Kernel {
    pub fn new(name: &'static str, threads: usize) -> Self {
        Self { name, threads, shared_bytes: 0 }
    }
}

pub trait Argument {
    fn word(&self) -> u64;
}

impl Argument for usize {
    fn word(&self) -> u64 {
        *self as u64
    }
}

impl Argument for bool {
    fn word(&self) -> u64 {
        (*self).into()
    }
}

impl Argument for f32 {
    fn word(&self) -> u64 {
        self.to_bits().into()
    }
}

impl<T> Argument for CudaSlice<T> {
    fn word(&self) -> u64 {
        self.device_ptr(self.stream()).0
    }
}

impl Argument for Buffer {
    fn word(&self) -> u64 {
        self.address()
    }
}

impl Argument for CudaMatrix {
    fn word(&self) -> u64 {
        self.buffer().address()
    }
}

impl Argument for Option<&CudaMatrix> {
    fn word(&self) -> u64 {
        self.map_or(0, CudaMatrix::word)
    }
}

/// A function's number in `elementwise.cu`, and its parameter.
pub fn function_code(function: Unary) -> (usize, f32) {
    match function {
        Unary::Identity => (0, 0.0),
        Unary::Silu => (1, 0.0),
        Unary::Gelu => (2, 0.0),
        Unary::ReluSquared => (3, 0.0),
        Unary::Sigmoid => (4, 0.0),
        Unary::Tanh => (5, 0.0),
        Unary::Softplus => (6, 0.0),
        Unary::Exp => (7, 0.0),
        Unary::SignedSqrt => (8, 0.0),
        Unary::Scale(factor) => (9, factor),
        Unary::Shift(term) => (10, term),
        Unary::AtLeast(limit) => (11, limit),
        Unary::AtMost(limit) => (12, limit),
        Unary::Reciprocal => (13, 0.0),
        Unary::ExactGelu => (14, 0.0),
    }
}

/// `launch!(math, kernel; arguments)`, with the arguments in the order of the kernel's declaration.
macro_rules! launch {
    ($math:expr, $kernel:expr; $($argument:expr),+ $(,)?) => {{
        let kernel = $kernel;
        let arguments = [$($argument.word()),+];
        // SAFETY: each caller takes the sizes from the buffers that it passes, and asserts whatever
        // else the kernel relies on.
        unsafe { $math.algebra.launch(kernel, &arguments) }
    }};
}

pub(super) use launch;

//! Turns a tensor into chunks of its stored form, on the lanes of a device.
//!
//! Each lane is a thread that reads a chunk and computes it. Encoders know nothing of files.

pub mod blocks;
pub mod carry;
pub mod convert;
mod grid;
mod pool;
mod quantize;

pub use grid::{FittedScales, GridEncoder, with_unit_mean};
pub use pool::{Pending, Pool, STACK_BYTES};
pub use quantize::{ResidentSpan, TensorEncoder, quantize};

use super::base::Progress;
use super::base::error::Result;
use super::io::{Part, Span};
use super::kernels::{ErrorSums, Lane, Measured};

/// The next bytes of some of a tensor's parts, and what was measured while making them.
#[derive(Default)]
pub struct Chunk {
    pub parts: Vec<(Part, Vec<u8>)>,
    pub measured: Measured,
    pub elements: usize,
}

impl Chunk {
    /// Makes a chunk of a span's codes or values, with no other part.
    fn of_data(bytes: Vec<u8>, span: Span, errors: ErrorSums) -> Self {
        let measured = Measured { errors, ..Measured::default() };
        Self { parts: vec![(Part::Data, bytes)], measured, elements: span.elements() }
    }
}

/// Takes a tensor's chunks, in order.
pub trait Sink<'a> {
    /// How many weights a chunk should have.
    fn chunk_weights(&self) -> u64;

    fn progress(&self) -> &'a Progress;

    fn pool(&self) -> &Pool<'a>;

    /// Has a lane make the next chunk.
    fn submit(
        &mut self,
        task: impl FnOnce(&mut dyn Lane) -> Result<Chunk> + Send + 'a,
    ) -> Result<()>;

    fn push(&mut self, chunk: Chunk);
}

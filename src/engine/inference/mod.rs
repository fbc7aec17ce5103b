//! Runs ONNX graphs on users' samples, in the embedded runtime `rten`.
//!
//! A graph is a user's program, so it runs in a child process. That process gets only the part of the
//! graph that a step needs, and the values between steps wait on disk.

mod array;
mod divergence;
mod extract;
mod interpreter;
mod lower;
pub mod process;
mod samples;
mod support;

pub use array::{Array, Values};
pub use divergence::{Divergence, OutputSums};
pub use extract::Lifetimes;
pub use interpreter::{Interpreter, Program};
pub use samples::{SampleSets, Samples};
pub use support::check_operators;

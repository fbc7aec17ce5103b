//! Carries out a plan.
//!
//! Each lane of the device is a thread that reads a chunk and computes it. Each output file has a
//! writer that hands chunks to the lanes a few ahead, and hashes and writes the results in order.

mod blocks;
mod calibrate;
mod coder;
mod convert;
mod damage;
mod device;
mod files;
mod peaks;
mod pool;
mod quantize;
mod reorder;
mod stages;
mod writer;

use std::path::Path;

pub use device::Device;
pub use stages::Notes;

use super::base::Progress;
use super::io::{Destination, WrittenFile};
use super::plan::Plan;
use super::report::Report;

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

//! Carries out a plan.
//!
//! Each output file has a writer that hands chunks to the device's lanes a few ahead, and hashes and
//! writes the results in order.

pub mod cache_keys;
mod device;
mod files;
mod peaks;
mod quality;
mod reorder;
mod shared;
mod smallest;
mod stages;
mod values;
mod writer;

use std::path::Path;

pub use device::Device;
pub use quality::Pair;
pub use shared::is_sampled_text;

use super::base::Progress;
pub use super::calibrate::Notes;
use super::io::{Destination, LayerStore, WrittenFile};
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
    /// Lets a calibration be resumed.
    pub layers: Option<&'a dyn LayerStore>,
    /// Where the jobs of a batch leave for each other what they would all compute. It belongs to one
    /// input and one kind of device.
    pub shared: Option<&'a dyn LayerStore>,
}

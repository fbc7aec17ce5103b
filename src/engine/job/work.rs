//! What a run is given, and what it returns.

use std::path::Path;

use crate::engine::base::Progress;
use crate::engine::calibrate::{CalibrationCache, FinishedTensors};
use crate::engine::io::{Destination, LayerStore, WrittenFile};
use crate::engine::kernels::Lane;
use crate::engine::plan::Plan;
use crate::engine::report::Report;

pub struct Outcome {
    pub files: Vec<WrittenFile>,
    pub report: Report,
    /// Only a calibrated job has one.
    pub calibration_cache: Option<CalibrationCache>,
}

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub plan: &'a Plan,
    pub destination: &'a dyn Destination,
    /// A directory for the nameless files that hold bytes until their turn.
    pub scratch: &'a Path,
    pub progress: &'a Progress,
    pub calibration_cache: Option<&'a CalibrationCache>,
    /// With this store a calibration can be resumed.
    pub layers: Option<&'a dyn LayerStore>,
    /// Where the jobs of a batch leave for each other what they would all compute. It belongs to one
    /// input and one kind of device.
    pub batch_cache: Option<&'a dyn LayerStore>,
}

/// The lanes of the device that a run is on.
pub struct Lanes<'a> {
    pub device_id: &'a str,
    pub all: &'a mut [Box<dyn Lane>],
    pub chunk_weights: u64,
}

/// What the writers of one set of files have in common.
pub struct WriteContext<'a> {
    pub work: Work<'a>,
    pub chunk_weights: u64,
    /// How many chunks a writer may have on the lanes at once.
    pub lookahead: usize,
    pub calibrated: &'a FinishedTensors<'a>,
}

//! Writes all the files of a plan, several at once.

use std::cmp::Reverse;
use std::sync::Mutex;

use super::arrival::FileQueue;
use super::peaks::PeakFinder;
use super::work::{Lanes, Work, WriteContext};
use super::writer;
use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::calibrate::FinishedTensors;
use crate::engine::encode::Pool;
use crate::engine::io::WrittenFile;
use crate::engine::kernels::Measured;
use crate::engine::plan::CalibratedMatrix;

pub struct Written {
    pub files: Vec<WrittenFile>,
    pub measured: Vec<Measured>,
}

/// While the writers run, `calibrate` makes the tensors that hold these `matrices`.
pub fn write<T>(
    lanes: &mut Lanes,
    work: Work,
    matrices: &[Vec<CalibratedMatrix>],
    calibrate: impl FnOnce(&FinishedTensors) -> Result<T>,
) -> Result<(Written, T)> {
    let plan = work.plan;
    let calibrated =
        &FinishedTensors::new(plan, matrices.iter().flatten(), work.scratch, work.progress);
    let weight_files = plan.files.iter().filter(|file| !file.tensors.is_empty()).count();
    let writers = weight_files.clamp(1, lanes.all.len().min(work.destination.max_open_files()));
    let lookahead = (2 * lanes.all.len()).div_ceil(writers) + 1;
    let context = WriteContext { work, chunk_weights: lanes.chunk_weights, lookahead, calibrated };
    let peaks = PeakFinder::new(&context, writers);
    let mut in_turn = Vec::from_iter(&plan.files);
    // One thread hashes each file, so a large one that began late would end alone. Calibrated tensors
    // arrive in about the plan's order, and would only wait longer in any other.
    if matrices.is_empty() {
        in_turn.sort_by_cached_key(|file| Reverse(file.bytes()));
    }
    let queue = FileQueue::new(work, in_turn);
    let results = Mutex::new(Vec::new());
    let calibration = Pool::run(lanes.all, |pool| {
        let write_files = || {
            while let Some(file) = queue.take() {
                let write = || writer::write_file(&context, &peaks, pool, file);
                let result = work.progress.cancel_on_failure(write);
                lock(&results).push((file, result));
            }
        };
        std::thread::scope(|scope| {
            (0..writers).for_each(|_| drop(scope.spawn(write_files)));
            work.progress.cancel_on_failure(|| calibrate(calibrated))
        })
    })?;

    // A failure cancels all else, and it is the failure that has to be reported.
    let calibration = match calibration {
        Err(Error::Cancelled) => None,
        other => Some(other?),
    };
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_by_key(|(file, result)| {
        (matches!(result, Err(Error::Cancelled)), file.tensors.is_empty(), &file.path)
    });
    let mut files = Vec::new();
    let mut measured = vec![Measured::default(); plan.tensors.len()];
    for (file, result) in results {
        let (written, tensors) = result?;
        measured[file.tensors.clone()].copy_from_slice(&tensors);
        files.push(written);
    }
    Ok((Written { files, measured }, calibration.ok_or(Error::Cancelled)?))
}

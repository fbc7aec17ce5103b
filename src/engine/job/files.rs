//! Writes all the files of a plan, several at once.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::peaks::Peaks;
use super::writer::{self, Shared};
use super::{Device, Work};
use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::calibrate::Calibrated;
use crate::engine::encode::Pool;
use crate::engine::io::WrittenFile;
use crate::engine::kernels::Measured;

/// One file is hashed by one thread.
const MAX_WRITERS: usize = 8;

/// Meanwhile `supply` makes the calibrated tensors.
pub fn write<T>(
    device: &mut Device,
    work: Work,
    is_calibrated: bool,
    supply: impl FnOnce(&Calibrated) -> Result<T>,
) -> Result<(Vec<WrittenFile>, Vec<Measured>, T)> {
    let plan = work.plan;
    let calibrated = &Calibrated::new(plan, is_calibrated, work.scratch, work.progress);
    let weight_files = plan.files.iter().filter(|file| !file.tensors.is_empty()).count();
    let writers = weight_files.clamp(1, MAX_WRITERS.min(device.lanes.len()));
    let lookahead = (2 * device.lanes.len()).div_ceil(writers) + 1;
    let peaks = Peaks::new(plan.tensors.len());
    let shared = Shared { work, chunk: device.chunk, lookahead, calibrated, peaks };
    let (next_file, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let supplied = Pool::run(&mut device.lanes, |pool| {
        let write_files = || {
            while let Some(file) = plan.files.get(next_file.fetch_add(1, Ordering::Relaxed)) {
                let result =
                    work.progress.cancel_on_failure(|| writer::write_file(&shared, pool, file));
                lock(&results).push((file, result));
            }
        };
        std::thread::scope(|scope| {
            (0..writers).for_each(|_| drop(scope.spawn(write_files)));
            work.progress.cancel_on_failure(|| supply(calibrated))
        })
    })?;

    // A failure cancels all else, and it is the failure that has to be reported.
    let supplied = match supplied {
        Err(Error::Cancelled) => None,
        other => Some(other?),
    };
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_by_key(|(file, result)| {
        (matches!(result, Err(Error::Cancelled)), file.tensors.is_empty(), &file.path)
    });
    let (mut files, mut measured) = (Vec::new(), vec![Measured::default(); plan.tensors.len()]);
    for (file, result) in results {
        let (written, tensors) = result?;
        measured[file.tensors.clone()].copy_from_slice(&tensors);
        files.push(written);
    }
    Ok((files, measured, supplied.ok_or(Error::Cancelled)?))
}

//! Turns the engine's count of work done into a stage, progress, a rate and a time left.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::engine::base::{Forecast, Progress, Stage, lock};
use crate::server::store::AttemptProgress;

#[derive(Default)]
pub struct ProgressTracker {
    pub progress: Arc<Progress>,
    pass: Mutex<Option<Pass>>,
}

/// A pass over the input either fetches it or quantizes it.
struct Pass {
    began: Instant,
    bytes: u64,
    /// The pass stands for this part of the attempt's progress.
    share: Range<f64>,
}

impl ProgressTracker {
    pub fn begin(&self, bytes: u64, share: Range<f64>) {
        let mut pass = lock(&self.pass);
        self.progress.schedule(Vec::new());
        *pass = Some(Pass { began: Instant::now(), bytes, share });
    }

    pub fn read(&self) -> AttemptProgress {
        let pass = lock(&self.pass);
        let Forecast { stage, fraction, seconds_left } = self.progress.forecast();
        let Some(Pass { began, bytes, share }) = &*pass else {
            return AttemptProgress { stage, progress: fraction, ..AttemptProgress::default() };
        };
        let rate = *bytes as f64 * fraction / began.elapsed().as_secs_f64();
        AttemptProgress {
            stage,
            progress: share.start + fraction * (share.end - share.start),
            bytes_per_second: (fraction > 0.0).then_some(rate.ceil() as i64),
            // The job is planned only once it has its input.
            seconds_left: seconds_left
                .filter(|_| stage != Some(Stage::Fetch))
                .map(|it| it.ceil() as i64),
        }
    }
}

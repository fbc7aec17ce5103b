//! Turns the engine's count of work done into progress, a rate and a time left.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::engine::base::{Progress, lock};
use crate::server::store::Pace;

#[derive(Default)]
pub struct Gauge {
    pub progress: Arc<Progress>,
    stage: Mutex<Option<Stage>>,
}

/// One pass over the input: fetching it, or quantizing it.
struct Stage {
    began: Instant,
    bytes: u64,
    /// Its part of the whole attempt.
    share: Range<f64>,
}

impl Gauge {
    pub fn begin(&self, bytes: u64, share: Range<f64>) {
        let mut stage = lock(&self.stage);
        self.progress.restart();
        *stage = Some(Stage { began: Instant::now(), bytes, share });
    }

    pub fn read(&self) -> Pace {
        let stage = lock(&self.stage);
        let fraction = self.progress.fraction();
        let Some(Stage { began, bytes, share }) = &*stage else {
            return Pace { progress: fraction, bytes_per_second: None, seconds_left: None };
        };
        let (seconds, done) = (began.elapsed().as_secs_f64(), fraction * (share.end - share.start));
        let progress = share.start + done;
        let once_moving = |figure: f64| (done > 0.0).then_some(figure.ceil() as i64);
        Pace {
            progress,
            bytes_per_second: once_moving(*bytes as f64 * fraction / seconds),
            seconds_left: once_moving((1.0 - progress) / done * seconds),
        }
    }
}

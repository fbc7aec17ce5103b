//! The count of work done, which other threads watch.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use super::error::{Error, Result};
use super::lock;
use super::schedule::{Forecast, Schedule, Stage};

/// A run reports its progress here, and learns here that it was cancelled.
#[derive(Default)]
pub struct Progress {
    /// The count is of the current stage, in units of that stage's own choosing.
    done: AtomicU64,
    total: AtomicU64,
    cancelled: AtomicBool,
    schedule: Mutex<Schedule>,
}

impl Progress {
    fn stage_fraction(&self) -> f64 {
        let total = self.total.load(Ordering::Relaxed).max(1);
        (self.done.load(Ordering::Relaxed) as f64 / total as f64).min(1.0)
    }

    pub fn forecast(&self) -> Forecast {
        let schedule = lock(&self.schedule);
        schedule.forecast(self.stage_fraction(), Instant::now())
    }

    /// Starts on other work, which has these stages and their estimated seconds. A cancellation stays.
    pub fn schedule(&self, stages: Vec<(Stage, f64)>) {
        let mut schedule = lock(&self.schedule);
        *schedule = Schedule::new(stages);
        self.done.store(0, Ordering::Relaxed);
    }

    /// Begins a stage that consists of `work` units.
    pub fn begin(&self, stage: Stage, work: u64) {
        let mut schedule = lock(&self.schedule);
        schedule.begin(stage, Instant::now());
        self.done.store(0, Ordering::Relaxed);
        self.total.store(work, Ordering::Relaxed);
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Stops the other threads of a run if this one's `work` fails or panics, since they may be
    /// waiting for it.
    pub fn cancel_on_failure<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let panicked = |_| Err(std::io::Error::other("a thread of the job panicked").into());
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked).inspect_err(|_| self.cancel())
    }

    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub fn expect(&self, amount: u64) {
        self.total.fetch_add(amount, Ordering::Relaxed);
    }

    /// Takes work that an earlier attempt has done out of the count.
    pub fn skip(&self, amount: u64) {
        self.total.fetch_sub(amount, Ordering::Relaxed);
    }

    pub fn advance(&self, amount: u64) {
        self.done.fetch_add(amount, Ordering::Relaxed);
    }
}

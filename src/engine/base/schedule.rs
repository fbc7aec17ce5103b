//! A job's stages, and the time that they are likely still to take.
//!
//! The plan's estimates only have to be right in proportion. The running stage is timed by its own
//! rate, and the later ones are scaled by how the estimates have fared so far.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::names::named_enum;

named_enum! {
    /// What a job is doing.
    pub enum Stage {
        /// It copies its `source`.
        Fetch = "fetch",
        /// It finds the scales that `rotate` folds in, to even out the channels of activations.
        Smooth = "smooth",
        /// The model writes its calibration text.
        Sample = "sample",
        /// It finds the fixed scales of activations.
        Activations = "activations",
        /// It runs the backward pass of `effort=best`.
        Gradients = "gradients",
        /// It chooses each tensor's type.
        Budget = "budget",
        /// It quantizes without calibration, and writes the files.
        Write = "write",
        /// It calibrates, and writes the files.
        Calibrate = "calibrate",
        /// It holds the result's predictions against the original's.
        Evaluate = "evaluate",
        /// It rounds the model plainly and evaluates that, to hold the calibrated result against it.
        Baseline = "baseline",
    }
}

/// A stage's measured rate counts as much as its estimate once this fraction of it is done.
const TRUSTED_FRACTION: f64 = 0.05;
/// The estimates are taken to have been right for so many seconds before the job, so that its first
/// moments do not set the pace.
const PRIOR_SECONDS: f64 = 1.0;

#[derive(Default)]
pub struct Schedule {
    began: Option<Instant>,
    /// The estimated seconds of the stages that have ended.
    finished: f64,
    current: Option<Running>,
    upcoming: VecDeque<(Stage, f64)>,
    /// The fraction stays at or above this when an unforeseen stage begins.
    least_fraction: f64,
}

struct Running {
    stage: Stage,
    estimate: f64,
    began: Instant,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Forecast {
    pub stage: Option<Stage>,
    /// It goes from 0 to 1, and never falls.
    pub fraction: f64,
    /// Work that has no stages has no estimate.
    pub seconds_left: Option<f64>,
}

impl Forecast {
    /// Returns the ratio of the time taken so far to its estimate.
    pub fn pace(taken: Duration, estimated_seconds: f64) -> f64 {
        (taken.as_secs_f64() + PRIOR_SECONDS) / (estimated_seconds + PRIOR_SECONDS)
    }
}

impl Schedule {
    pub fn new(stages: Vec<(Stage, f64)>) -> Self {
        Self { upcoming: stages.into(), ..Self::default() }
    }

    /// Stages that were to come before this one are dropped. One that was not foreseen has no estimate.
    pub fn begin(&mut self, stage: Stage, now: Instant) {
        self.least_fraction = self.forecast(1.0, now).fraction * f64::from(self.current.is_some());
        self.finished += self.current.take().map_or(0.0, |running| running.estimate);
        let place = self.upcoming.iter().position(|(upcoming, _)| *upcoming == stage);
        let estimate = place.and_then(|place| self.upcoming.drain(..=place).next_back());
        let estimate = estimate.map_or(0.0, |(_, seconds)| seconds);
        self.current = Some(Running { stage, estimate, began: now });
        self.began.get_or_insert(now);
    }

    /// `done` is the current stage's share that is done.
    pub fn forecast(&self, done: f64, now: Instant) -> Forecast {
        let (Some(began), Some(running)) = (self.began, &self.current) else {
            return Forecast { fraction: done, ..Forecast::default() };
        };
        let later: f64 = self.upcoming.iter().map(|(_, seconds)| seconds).sum();
        let covered = self.finished + done * running.estimate;
        let whole = self.finished + running.estimate + later;
        let pace = Forecast::pace(now - began, covered);
        let expected = TRUSTED_FRACTION * pace * running.estimate;
        let own = ((now - running.began).as_secs_f64() + expected) / (done + TRUSTED_FRACTION);
        Forecast {
            stage: Some(running.stage),
            fraction: if whole > 0.0 { covered / whole } else { done }.max(self.least_fraction),
            seconds_left: Some((1.0 - done) * own + later * pace),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_pace_of_a_machine_that_is_three_times_as_slow() {
        let stages = vec![(Stage::Sample, 20.0), (Stage::Calibrate, 60.0), (Stage::Evaluate, 20.0)];
        let (mut schedule, start) = (Schedule::new(stages), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        schedule.begin(Stage::Sample, start);
        assert!((schedule.forecast(0.0, start).seconds_left.unwrap() - 100.0).abs() < 1e-9);
        schedule.begin(Stage::Calibrate, at(60));
        let halfway = schedule.forecast(0.5, at(150));
        assert_eq!((halfway.stage, halfway.fraction), (Some(Stage::Calibrate), 0.5));
        assert!((halfway.seconds_left.unwrap() - 150.0).abs() < 2.0, "{halfway:?}");
    }

    #[test]
    fn stages_that_are_skipped_or_added_never_take_the_fraction_back() {
        let stages = vec![(Stage::Sample, 50.0), (Stage::Calibrate, 30.0), (Stage::Evaluate, 10.0)];
        let (mut schedule, now) = (Schedule::new(stages), Instant::now());
        let fractions = [Stage::Calibrate, Stage::Calibrate, Stage::Evaluate].map(|stage| {
            schedule.begin(stage, now);
            [0.0, 1.0].map(|done| schedule.forecast(done, now).fraction)
        });
        assert_eq!(fractions, [[0.0, 0.75], [0.75, 0.75], [0.75, 1.0]]);
    }
}

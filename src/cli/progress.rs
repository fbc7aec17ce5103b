//! Shows how a job stands: as a bar on a terminal, and otherwise as a line now and then.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::terminal;
use crate::engine::base::{Forecast, Stage};

/// A job that ends sooner writes no line.
const FIRST_LINE: Duration = Duration::from_secs(3);
const BETWEEN_LINES: Duration = Duration::from_secs(15);

pub struct ProgressDisplay {
    bar: ProgressBar,
    began: Instant,
    /// This holds the stage that the latest line named, and when that line was written.
    latest: Option<(String, Instant)>,
}

pub fn stage_name(stage: Stage) -> &'static str {
    match stage {
        Stage::Fetch => "Fetching",
        Stage::Smooth => "Smoothing activations",
        Stage::Sample => "Sampling a text",
        Stage::Activations => "Measuring activations",
        Stage::Gradients => "Finding gradients",
        Stage::Budget => "Choosing types",
        Stage::Write => "Quantizing",
        Stage::Calibrate => "Calibrating",
        Stage::Evaluate => "Evaluating",
        Stage::Baseline => "Comparing with plain rounding",
    }
}

/// Rounds coarsely, since the duration is an estimate.
pub fn duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{:.0} s", seconds.ceil()),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

impl ProgressDisplay {
    pub fn new() -> Self {
        Self { bar: terminal::job_bar(), began: Instant::now(), latest: None }
    }

    pub fn is_drawn(&self) -> bool {
        !self.bar.is_hidden()
    }

    pub fn show(&mut self, activity: String, Forecast { fraction, seconds_left, .. }: Forecast) {
        let left = seconds_left.map(|seconds| format!(", about {} left", duration(seconds)));
        let standing = format!("{:.0}%{}", (100.0 * fraction).floor(), left.unwrap_or_default());
        if self.is_drawn() {
            self.bar.set_prefix(activity);
            self.bar.set_message(standing);
            return self.bar.set_position((100.0 * fraction) as u64);
        }
        let is_due = match &self.latest {
            Some((named, at)) => *named != activity || at.elapsed() >= BETWEEN_LINES,
            None => self.began.elapsed() >= FIRST_LINE,
        };
        if is_due {
            terminal::note(&format!("{activity}: {standing}"));
            self.latest = Some((activity, Instant::now()));
        }
    }

    /// Erases the bar until it is next shown, so that other lines can be written.
    pub fn clear(&mut self) {
        self.bar = terminal::job_bar();
    }
}

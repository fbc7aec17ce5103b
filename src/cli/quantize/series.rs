//! The progress of several results that are made one after the other, as one whole.

use std::time::Instant;

use crate::engine::base::{Forecast, Stage};
use crate::engine::plan::Plan;

pub struct Series {
    /// Each result is expected to take this many seconds.
    estimates: Vec<f64>,
    began: Instant,
}

impl Series {
    /// Tells each plan what it will find done.
    pub fn new(plans: &mut [Plan]) -> Self {
        let evaluates =
            |plan: &&mut Plan| plan.model.as_ref().is_some_and(|model| model.evaluation.is_some());
        plans.iter_mut().filter(evaluates).skip(1).for_each(|plan| plan.shares_evaluation = true);
        let mut has_sampled = false;
        let estimate = |plan: &Plan| {
            let stages = plan.schedule().into_iter();
            // The first result that needs a sampled text leaves it for the others.
            let is_due = |(stage, _): &(Stage, f64)| {
                *stage != Stage::Sample || !std::mem::replace(&mut has_sampled, true)
            };
            stages.filter(is_due).map(|(_, seconds)| seconds).sum()
        };
        Self { estimates: plans.iter().map(estimate).collect(), began: Instant::now() }
    }

    /// `own` is how the result with this number stands.
    pub fn forecast(&self, number: usize, own: Forecast) -> Forecast {
        let sum = |estimates: &[f64]| estimates.iter().sum::<f64>();
        let (before, later) = (sum(&self.estimates[..number]), sum(&self.estimates[number + 1..]));
        let covered = before + own.fraction * self.estimates[number];
        let pace = Forecast::pace(self.began.elapsed(), covered);
        Forecast {
            stage: own.stage,
            fraction: covered / sum(&self.estimates).max(f64::MIN_POSITIVE),
            seconds_left: own.seconds_left.map(|seconds| seconds + later * pace),
        }
    }
}

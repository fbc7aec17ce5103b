//! Times a job's stages.

use std::time::Instant;

use crate::engine::base::error::Result;
use crate::engine::base::{Progress, Stage};
use crate::engine::report::StageTime;

pub struct StageTimer<'a> {
    pub progress: &'a Progress,
    pub times: Vec<StageTime>,
}

impl StageTimer<'_> {
    /// Runs a stage that counts so much `work` in a span of its own, and adds to the time that it has taken.
    pub fn time<T>(
        &mut self,
        stage: Stage,
        work: u64,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _entered = tracing::info_span!("stage", %stage).entered();
        let start = Instant::now();
        self.progress.begin(stage, work);
        let result = body()?;
        let seconds = start.elapsed().as_secs_f64();
        tracing::info!(seconds, "stage finished");
        match self.times.iter_mut().find(|earlier| earlier.stage == stage) {
            Some(earlier) => earlier.seconds += seconds,
            None => self.times.push(StageTime { stage, seconds }),
        }
        Ok(result)
    }
}

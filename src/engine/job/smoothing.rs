//! The first stage of a job that smooths its matrices' inputs, without which no weight can be read.

use super::timer::StageTimer;
use crate::engine::base::Stage;
use crate::engine::base::error::Result;
use crate::engine::math::Math;
use crate::engine::model::{Random, Runner, Sampling, Sequences, sample};
use crate::engine::plan::Plan;

/// The size of each channel takes far fewer tokens to find than a Hessian does.
const TOKEN_SHARE: usize = 8;
const MAX_TOKENS: usize = 8192;
const MAX_LENGTH: usize = 128;

pub fn measure<M: Math>(math: &M, plan: &Plan, stages: &mut StageTimer) -> Result<()> {
    let Some((smoothing, planned)) = plan.smoothing.as_deref().zip(plan.calibrating()) else {
        return Ok(());
    };
    let progress = stages.progress;
    let length = planned.length.min(MAX_LENGTH);
    let count = (planned.tokens / TOKEN_SHARE).min(MAX_TOKENS).div_ceil(length);
    let passes = if planned.text.is_some() { 1 } else { 2 };
    stages.time(Stage::Smooth, passes * smoothing.model.work(count * length), || {
        let text = match &planned.text {
            Some(text) => spread_over(text, count).excerpt(count, length),
            None => {
                let runner = Runner::new(math, &smoothing.model, length, progress)?;
                let sampling = Sampling { tokens: count * length, length, ..planned.sampling() };
                sample(&runner, sampling, Random::default())?
            }
        };
        smoothing.measure(math, &text, progress)
    })
}

/// Returns about `count` sequences from all over a text.
fn spread_over(text: &Sequences, count: usize) -> Sequences {
    let sequences = text.tokens.chunks(text.length).step_by((text.count() / count).max(1));
    Sequences { length: text.length, tokens: sequences.flatten().copied().collect() }
}

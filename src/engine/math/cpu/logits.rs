//! What is done with one row of logits.

use super::vectors::{dot, largest, total};
use crate::engine::math::Score;
use crate::engine::math::elementwise::exp;

/// Sums of so many odds keep their digits in F32.
const RUN: usize = 256;

/// Fills `odds` with those of a run of logits, relative to the `top` one's.
#[inline(always)]
fn odds_of<'a>(run: &[f32], top: f32, odds: &'a mut [f32; RUN]) -> &'a [f32] {
    odds.iter_mut().zip(run).for_each(|(odds, logit)| *odds = exp(logit - top));
    &odds[..run.len()]
}

/// Returns the first place at which the running sum passes `rest`, and takes the earlier ones off it.
fn pick(odds: impl ExactSizeIterator<Item = f64>, rest: &mut f64) -> usize {
    let last = odds.len() - 1;
    let is_reached = |odds: f64| {
        let is_reached = *rest < odds;
        *rest -= if is_reached { 0.0 } else { odds };
        is_reached
    };
    odds.take(last).position(is_reached).unwrap_or(last)
}

#[inline(always)]
pub fn sample(logits: &[f32], draw: f32) -> u32 {
    let (top, mut odds) = (largest(logits), [0.0; RUN]);
    let mut totals = Vec::new();
    for run in logits.chunks(RUN) {
        totals.push(f64::from(total(odds_of(run, top, &mut odds))));
    }
    let mut rest = f64::from(draw) * totals.iter().sum::<f64>();
    let first = RUN * pick(totals.into_iter(), &mut rest);
    let odds = odds_of(&logits[first..logits.len().min(first + RUN)], top, &mut odds);
    (first + pick(odds.iter().map(|&odds| odds.into()), &mut rest)) as u32
}

#[inline(always)]
pub fn score(logits: [&[f32]; 2], next: u32) -> Score {
    let tops = [largest(logits[0]), largest(logits[1])];
    let (mut totals, mut gap) = ([0.0f64; 2], 0.0);
    let (mut odds, mut differences) = ([0.0; RUN], [0.0; RUN]);
    for (original, result) in logits[0].chunks(RUN).zip(logits[1].chunks(RUN)) {
        for ((difference, original), result) in differences.iter_mut().zip(original).zip(result) {
            *difference = (original - tops[0]) - (result - tops[1]);
        }
        totals[1] += f64::from(total(odds_of(result, tops[1], &mut odds)));
        let odds = odds_of(original, tops[0], &mut odds);
        totals[0] += f64::from(total(odds));
        gap += f64::from(dot(odds, &differences[..odds.len()]));
    }
    let favourite = |model: usize| logits[model].iter().position(|&logit| logit == tops[model]);
    let loss =
        |model: usize| totals[model].ln() as f32 + tops[model] - logits[model][next as usize];
    Score {
        kl_divergence: (gap / totals[0] + (totals[1] / totals[0]).ln()) as f32,
        agreement: f32::from(favourite(0) == favourite(1)),
        negative_log_likelihood: [loss(0), loss(1)],
    }
}

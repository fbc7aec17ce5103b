//! Chooses each token's experts from a router's logits.

use rayon::prelude::*;

use super::batch::Batch;
use super::memory::EXPERT_ROWS;
use crate::engine::base::error::Result;
use crate::engine::math::Math;
use crate::engine::spec::{Router, Routing, Scoring};

/// Waking another thread takes about as long as routing so many tokens.
const TOKENS_PER_TASK: usize = 128;

/// The tokens that go to one expert.
#[derive(Clone, Default)]
pub struct Route {
    /// The rows are counted through all batches.
    pub rows: Vec<u32>,
    /// How much of the expert's output each takes.
    pub weights: Vec<f32>,
}

impl Route {
    /// Adds the tokens of a route whose rows begin at `first`.
    pub fn append(&mut self, other: Self, first: usize) {
        self.rows.extend(other.rows.into_iter().map(|row| first as u32 + row));
        self.weights.extend(other.weights);
    }

    /// Splits the rows and their weights into parts that pass an expert at once.
    pub fn parts(&self) -> impl Iterator<Item = (&[u32], &[f32])> {
        self.rows.chunks(EXPERT_ROWS).zip(self.weights.chunks(EXPERT_ROWS))
    }
}

/// Returns a route for each expert.
pub fn route<M: Math>(
    math: &M,
    routing: &Routing,
    batches: &[Batch<M::Matrix>],
) -> Result<Vec<Route>> {
    let count = routing.logits.width;
    let vector = |value: Option<_>, usual| match value {
        Some(value) => math.download(batches[0].get(value)),
        None => Ok(vec![usual; count]),
    };
    let bias = vector(routing.selection_bias, 0.0)?;
    let scales = vector(routing.scales, 1.0)?;
    let logits = batches.iter().map(|batch| math.download(batch.get(routing.logits)));
    let logits = logits.collect::<Result<Vec<_>>>()?.concat();
    let tokens = logits.par_chunks(count).with_min_len(TOKENS_PER_TASK);
    let choices: Vec<_> = tokens.map(|logits| choose(&routing.router, logits, &bias)).collect();
    let mut routes = vec![Route::default(); count];
    for (row, chosen) in (0..).zip(choices) {
        for (expert, weight) in chosen {
            routes[expert].rows.push(row);
            routes[expert].weights.push(weight * scales[expert]);
        }
    }
    Ok(routes)
}

/// Returns the positions of the largest few scores. The first of equal scores wins.
fn top(scores: &[f32], count: usize) -> Vec<usize> {
    let mut positions = Vec::from_iter(0..scores.len());
    positions.select_nth_unstable_by(count - 1, |&a, &b| {
        scores[b].total_cmp(&scores[a]).then(a.cmp(&b))
    });
    positions.truncate(count);
    positions
}

fn scores(scoring: Scoring, logits: &[f32]) -> Vec<f32> {
    match scoring {
        Scoring::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
        Scoring::Softmax => {
            let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let odds = Vec::from_iter(logits.iter().map(|logit| (logit - largest).exp()));
            let total: f32 = odds.iter().sum();
            odds.iter().map(|odds| odds / total).collect()
        }
    }
}

fn choose(router: &Router, logits: &[f32], bias: &[f32]) -> Vec<(usize, f32)> {
    let scores = scores(router.scoring, logits);
    let mut ranked: Vec<_> = scores.iter().zip(bias).map(|(score, bias)| score + bias).collect();
    if router.top_groups < router.groups {
        let size = ranked.len() / router.groups;
        let best_two = |group: &[f32]| top(group, size.min(2)).iter().map(|&at| group[at]).sum();
        let open = top(&Vec::from_iter(ranked.chunks(size).map(best_two)), router.top_groups);
        let closed = ranked.chunks_mut(size).enumerate().filter(|(group, _)| !open.contains(group));
        closed.for_each(|(_, scores)| scores.fill(f32::NEG_INFINITY));
    }
    let chosen = top(&ranked, router.top_k);
    let total: f32 = chosen.iter().map(|&expert| scores[expert]).sum();
    let factor = if router.normalizes { router.factor / (total + 1e-20) } else { router.factor };
    chosen.into_iter().map(|expert| (expert, scores[expert] * factor)).collect()
}

/// Returns the gradient of one token's logits. `chosen` has each of its experts, with the gradient of the
/// logarithm of that expert's routing weight. Which experts are chosen counts as fixed.
pub(super) fn logit_gradient(router: &Router, logits: &[f32], chosen: &[(usize, f32)]) -> Vec<f32> {
    let scores = scores(router.scoring, logits);
    let total: f32 = chosen.iter().map(|&(expert, _)| scores[expert]).sum();
    let pull: f32 = chosen.iter().map(|(_, slope)| slope).sum();
    let shared = if router.normalizes { pull / (total + 1e-20) } else { 0.0 };
    // These are the gradients of the scores' logarithms, until the last step.
    let mut gradient = vec![0.0; logits.len()];
    chosen.iter().for_each(|&(expert, slope)| gradient[expert] = slope - shared * scores[expert]);
    let sum: f32 = gradient.iter().sum();
    for (slope, score) in gradient.iter_mut().zip(scores) {
        *slope -= score * if router.scoring == Scoring::Softmax { sum } else { *slope };
    }
    gradient
}

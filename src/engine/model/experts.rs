//! A mixture of experts: sends each token to its experts, and runs those one after the other.

use std::sync::mpsc;
use std::thread;

use rayon::prelude::*;

use super::{BATCH_TOKENS, Batch, Loaded, Runner};
use crate::engine::base::error::{Error, Result};
use crate::engine::math::Math;
use crate::engine::spec::{Expert, Experts, Router, Routing, Scoring, Value};

/// Rows that pass an expert at once.
pub const EXPERT_ROWS: usize = 4 * BATCH_TOKENS;

/// The tokens that go to one expert.
#[derive(Clone, Default)]
pub struct Route {
    /// Counted through all batches.
    pub rows: Vec<u32>,
    /// How much of the expert's output each takes.
    pub weights: Vec<f32>,
}

impl Route {
    /// Its rows and their weights, as many at a time as pass an expert.
    pub fn parts(&self) -> impl Iterator<Item = (&[u32], &[f32])> {
        self.rows.chunks(EXPERT_ROWS).zip(self.weights.chunks(EXPERT_ROWS))
    }
}

impl<M: Math> Runner<'_, M> {
    /// Returns each batch's output.
    pub(super) fn mix_experts<'m>(
        &self,
        loaded: &Loaded<M>,
        mixture: &'m Experts,
        batches: &[Batch<M::Matrix>],
    ) -> Result<Vec<M::Matrix>> {
        let routes = self.route(&mixture.routing, batches)?;
        let inputs = self.join_batches(batches, mixture.input)?;
        let mut outputs = self.math.zeros(Batch::rows(batches), mixture.input.width)?;
        let experts =
            || mixture.experts.iter().zip(&routes).filter(|(_, route)| !route.rows.is_empty());
        let load = |expert: &'m Expert| self.load_expert(&expert.layer, loaded);
        // An expert is loaded while the one before it runs.
        let is_ahead = |expert: &Expert| {
            expert.layer.matrices().any(|weight| !loaded.matrices.contains_key(&weight))
        };
        let ahead = Vec::from_iter(experts().filter(|(expert, _)| is_ahead(expert)));
        thread::scope(|scope| -> Result<()> {
            let (sender, arrivals) = mpsc::sync_channel(0);
            if !ahead.is_empty() {
                let send = move |(expert, _)| sender.send(load(expert)).ok();
                scope.spawn(|| ahead.into_iter().try_for_each(send));
            }
            for (expert, route) in experts() {
                let weights = match is_ahead(expert) {
                    true => arrivals.recv().unwrap_or(Err(Error::Cancelled))?,
                    false => load(expert)?,
                };
                for (rows, shares) in route.parts() {
                    let mut batch =
                        [Batch::of_expert(expert, self.math.select_rows(&inputs, rows)?)];
                    self.run(&weights, &mut batch, None)?;
                    self.math.add_rows(&mut outputs, rows, shares, batch[0].get(expert.output))?;
                }
            }
            Ok(())
        })?;
        drop(inputs);
        self.split_batches(&outputs, batches)
    }

    /// One matrix of a value's rows in all batches.
    pub fn join_batches(&self, batches: &[Batch<M::Matrix>], value: Value) -> Result<M::Matrix> {
        let mut joined = self.math.zeros(Batch::rows(batches), value.width)?;
        let mut first = 0;
        for batch in batches {
            self.math.set_rows(&mut joined, first, batch.get(value))?;
            first += batch.current_tokens().len();
        }
        Ok(joined)
    }

    /// Undoes [`Self::join_batches`].
    pub fn split_batches(
        &self,
        joined: &M::Matrix,
        batches: &[Batch<M::Matrix>],
    ) -> Result<Vec<M::Matrix>> {
        let mut rows = 0..;
        let part = |batch: &Batch<M::Matrix>| {
            let rows = Vec::from_iter(rows.by_ref().take(batch.current_tokens().len()));
            self.math.select_rows(joined, &rows)
        };
        batches.iter().map(part).collect()
    }

    pub fn route(&self, routing: &Routing, batches: &[Batch<M::Matrix>]) -> Result<Vec<Route>> {
        let count = routing.logits.width;
        let vector = |value: Option<_>, usual| match value {
            Some(value) => self.math.download(batches[0].get(value)),
            None => Ok(vec![usual; count]),
        };
        let bias = vector(routing.selection_bias, 0.0)?;
        let scales = vector(routing.scales, 1.0)?;
        let logits = batches.iter().map(|batch| self.math.download(batch.get(routing.logits)));
        let logits = logits.collect::<Result<Vec<_>>>()?.concat();
        let tokens = logits.par_chunks(count).with_min_len(256);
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
}

/// The positions of the largest few scores. Of equal ones, the first wins.
fn top(scores: &[f32], count: usize) -> Vec<usize> {
    let mut positions = Vec::from_iter(0..scores.len());
    positions.select_nth_unstable_by(count - 1, |&a, &b| {
        scores[b].total_cmp(&scores[a]).then(a.cmp(&b))
    });
    positions.truncate(count);
    positions
}

/// One token's experts, with their weights.
fn choose(router: &Router, logits: &[f32], bias: &[f32]) -> Vec<(usize, f32)> {
    let scores: Vec<_> = match router.scoring {
        Scoring::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
        Scoring::Softmax => {
            let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let odds = Vec::from_iter(logits.iter().map(|logit| (logit - largest).exp()));
            let total: f32 = odds.iter().sum();
            odds.iter().map(|odds| odds / total).collect()
        }
    };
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

//! A mixture of experts: sends each token to its experts, and runs those one after the other.

use std::sync::Arc;

use rayon::prelude::*;

use super::{BATCH_TOKENS, Batch, Loaded, Observer, Runner};
use crate::engine::base::error::Result;
use crate::engine::math::{Math, Window};
use crate::engine::spec::{Expert, Experts, Router, Routing, Scoring};

/// The tokens that go to one expert.
#[derive(Clone, Default)]
pub struct Route {
    /// Counted through all batches.
    pub rows: Vec<u32>,
    /// How much of the expert's output each takes.
    pub weights: Vec<f32>,
}

impl<M: Math> Runner<'_, M> {
    /// Returns each batch's output.
    pub(super) fn mix_experts(
        &self,
        loaded: &Loaded<M>,
        mixture: &Experts,
        batches: &[Batch<M::Matrix>],
        observer: &mut dyn Observer<M::Matrix>,
    ) -> Result<Vec<M::Matrix>> {
        let math = self.math;
        let routes = self.route(&mixture.routing, batches)?;
        let tokens = batches.iter().map(|batch| batch.current_tokens().len()).sum();
        let mut inputs = math.zeros(tokens, mixture.input.width)?;
        let (mut spans, mut first) = (Vec::new(), 0);
        for batch in batches {
            math.set_rows(&mut inputs, first as usize, batch.get(mixture.input))?;
            let end = first + batch.current_tokens().len() as u32;
            spans.push(first..end);
            first = end;
        }
        let mut outputs = math.zeros(tokens, mixture.input.width)?;
        for (expert, route) in mixture.experts.iter().zip(&routes) {
            let rows = [&route.rows[..], &observer.begin_expert(expert, route, tokens)].concat();
            if rows.is_empty() {
                continue;
            }
            let weights = self.load_expert(&expert.layer, loaded)?;
            for first in (0..rows.len()).step_by(4 * BATCH_TOKENS) {
                let part = first..rows.len().min(first + 4 * BATCH_TOKENS);
                observer.expert_rows(part.clone())?;
                let input = math.select_rows(&inputs, &rows[part.clone()])?;
                let output = self.run_expert(expert, &weights, input, observer)?;
                let routed = first..part.end.min(route.rows.len());
                if !routed.is_empty() {
                    math.add_rows(
                        &mut outputs,
                        &rows[routed.clone()],
                        &route.weights[routed],
                        &output,
                    )?;
                }
            }
            observer.end_expert()?;
        }
        drop(inputs);
        spans.into_iter().map(|span| math.select_rows(&outputs, &Vec::from_iter(span))).collect()
    }

    fn run_expert(
        &self,
        expert: &Expert,
        weights: &Loaded<M>,
        input: M::Matrix,
        observer: &mut dyn Observer<M::Matrix>,
    ) -> Result<Arc<M::Matrix>> {
        // An expert looks at neither tokens nor positions.
        let mut batches = [Batch::new(Vec::new(), Window { sequences: 1, first_position: 0 })];
        batches[0].values.insert(expert.input.id, Arc::new(input));
        self.run(weights, &mut batches, None, observer)?;
        Ok(batches[0].values[&expert.output.id].clone())
    }

    fn route(&self, routing: &Routing, batches: &[Batch<M::Matrix>]) -> Result<Vec<Route>> {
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

//! A mixture of experts: sends each token to its experts, and runs those one after the other.

use std::sync::{Arc, mpsc};
use std::thread;

use rayon::prelude::*;

use super::{BATCH_TOKENS, Batch, Loaded, Observer, Runner};
use crate::engine::base::error::{Error, Result};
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

/// An expert that is ready to run.
struct Running<'a, M: Math> {
    expert: &'a Expert,
    weights: Loaded<'a, M>,
    route: &'a Route,
    /// The tokens that only the observer wants it to see.
    more: Vec<u32>,
}

impl<M: Math> Runner<'_, M> {
    /// Returns each batch's output.
    pub(super) fn mix_experts<'m>(
        &self,
        loaded: &Loaded<M>,
        mixture: &'m Experts,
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
        let experts = || mixture.experts.iter().zip(&routes);
        let load = |expert: &'m Expert| self.load_expert(&expert.layer, loaded);
        // An expert that has tokens is loaded while the one before it runs.
        let is_ahead = |expert: &Expert, route: &Route| {
            let is_missing = |weight| !loaded.matrices.contains_key(&weight);
            !route.rows.is_empty() && expert.layer.matrices().any(is_missing)
        };
        let ahead = Vec::from_iter(experts().filter(|(expert, route)| is_ahead(expert, route)));
        thread::scope(|scope| -> Result<()> {
            let (sender, arrivals) = mpsc::sync_channel(0);
            if !ahead.is_empty() {
                let send = move |(expert, _)| sender.send(load(expert)).ok();
                scope.spawn(|| ahead.into_iter().try_for_each(send));
            }
            for (expert, route) in experts() {
                let more = observer.begin_expert(expert, route, tokens);
                if route.rows.is_empty() && more.is_empty() {
                    continue;
                }
                let weights = match is_ahead(expert, route) {
                    true => arrivals.recv().unwrap_or(Err(Error::Cancelled))?,
                    false => load(expert)?,
                };
                let running = Running { expert, weights, route, more };
                self.add_expert(running, &inputs, &mut outputs, observer)?;
            }
            Ok(())
        })?;
        drop(inputs);
        spans.into_iter().map(|span| math.select_rows(&outputs, &Vec::from_iter(span))).collect()
    }

    fn add_expert(
        &self,
        Running { expert, weights, route, more }: Running<M>,
        inputs: &M::Matrix,
        outputs: &mut M::Matrix,
        observer: &mut dyn Observer<M::Matrix>,
    ) -> Result<()> {
        let rows = [&route.rows[..], &more].concat();
        for first in (0..rows.len()).step_by(4 * BATCH_TOKENS) {
            let part = first..rows.len().min(first + 4 * BATCH_TOKENS);
            observer.expert_rows(part.clone())?;
            let input = self.math.select_rows(inputs, &rows[part.clone()])?;
            let output = self.run_expert(expert, &weights, input, observer)?;
            let routed = first..part.end.min(route.rows.len());
            if !routed.is_empty() {
                let factors = &route.weights[routed.clone()];
                self.math.add_rows(outputs, &rows[routed], factors, &output)?;
            }
        }
        observer.end_expert()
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

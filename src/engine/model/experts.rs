//! Runs all of a mixture's experts at once, as one layer whose matrices differ from row to row.
//!
//! A GPU takes as long to launch an expert on a few tokens as to run it on thousands. So where the
//! experts are on the device together, each token's row is copied to a slot for each of its experts,
//! the slots are sorted by expert, and the first expert's steps run on all of them.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Batch, Loaded, Route, Runner};
use crate::engine::base::error::Result;
use crate::engine::math::Math;
use crate::engine::spec::{Experts, Op};

/// Which token each slot holds. An expert's slots are padded to a number that suits the device.
pub struct Slots {
    /// How many slots each expert has.
    counts: Vec<usize>,
    /// Each slot's row among the tokens, and its routing weight, which is 0 for padding.
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
    /// For each token, its `top_k` slots in the order of their experts.
    pub of_tokens: Vec<u32>,
    pub top_k: usize,
}

impl Slots {
    pub fn new(routes: &[Route], top_k: usize, multiple: usize) -> Self {
        let tokens = routes.iter().map(|route| route.rows.len()).sum::<usize>() / top_k;
        let (mut counts, mut rows, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        let (mut of_tokens, mut filled) = (vec![0; tokens * top_k], vec![0; tokens]);
        for route in routes {
            for (slot, &row) in (rows.len() as u32..).zip(&route.rows) {
                of_tokens[row as usize * top_k + filled[row as usize]] = slot;
                filled[row as usize] += 1;
            }
            let count = route.rows.len().next_multiple_of(multiple);
            let end = rows.len() + count;
            rows.extend(&route.rows);
            rows.resize(end, 0);
            weights.extend(&route.weights);
            weights.resize(end, 0.0);
            counts.push(count);
        }
        Self { counts, rows, weights, of_tokens, top_k }
    }

    /// Returns the expert of each slot.
    pub fn experts(&self) -> Vec<u32> {
        let slots = |(expert, &count)| std::iter::repeat_n(expert, count);
        (0..).zip(&self.counts).flat_map(slots).collect()
    }

    /// Adds up each token's slots, each times its routing weight.
    pub fn mix<M: Math>(&self, math: &M, outputs: &M::Matrix) -> Result<M::Matrix> {
        let weights = Vec::from_iter(self.of_tokens.iter().map(|&at| self.weights[at as usize]));
        math.mix_rows(outputs, &self.of_tokens, &weights, self.top_k)
    }
}

impl<'l, M: Math> Loaded<'l, M> {
    /// Returns the first expert's layer, made to stand for all experts on their slots.
    pub fn stacked<'m>(
        &self,
        math: &M,
        mixture: &'m Experts,
        slots: &Slots,
    ) -> Result<Loaded<'m, M>> {
        let layer = &mixture.experts[0].layer;
        let (mut vectors, mut segments) = (HashMap::new(), HashMap::new());
        for (number, step) in layer.steps.iter().enumerate() {
            let weights =
                mixture.experts.iter().filter_map(|it| it.layer.steps[number].op.weight());
            match step.op {
                Op::Linear { weight, .. } => {
                    let used = weights.zip(slots.counts.iter().copied()).filter(|it| it.1 > 0);
                    segments.insert(weight, used.collect());
                }
                Op::Load(weight) => {
                    let mut table = math.zeros(mixture.experts.len(), step.output.width)?;
                    for (expert, own) in weights.enumerate() {
                        math.set_rows(&mut table, expert, &self.vectors[&own])?;
                    }
                    vectors.insert(weight, Arc::new(math.select_rows(&table, &slots.experts())?));
                }
                _ => {}
            }
        }
        Ok(Loaded { layer, matrices: self.matrices.clone(), vectors, segments })
    }
}

impl<M: Math> Runner<'_, M> {
    pub(super) fn runs_at_once(&self, loaded: &Loaded<M>, mixture: &Experts) -> bool {
        let mut weights = mixture.experts.iter().flat_map(|expert| expert.layer.matrices());
        weights.all(|weight| loaded.matrices.contains_key(&weight))
            && self.model.loads_experts_together(loaded.layer)
    }

    /// Returns the mixture's output for one batch. All experts have to be `loaded`.
    pub(super) fn mix_at_once(
        &self,
        loaded: &Loaded<M>,
        mixture: &Experts,
        batch: &Batch<M::Matrix>,
    ) -> Result<M::Matrix> {
        let (slots, inputs) = self.fill_slots(mixture, batch)?;
        let mut batches = [inputs];
        self.run(&loaded.stacked(self.math, mixture, &slots)?, &mut batches, None)?;
        slots.mix(self.math, batches[0].get(mixture.experts[0].output))
    }

    /// Routes a batch, and returns the slots with the first expert's input.
    pub(super) fn fill_slots(
        &self,
        mixture: &Experts,
        batch: &Batch<M::Matrix>,
    ) -> Result<(Slots, Batch<M::Matrix>)> {
        let routes = super::route(self.math, &mixture.routing, std::slice::from_ref(batch))?;
        let slots = Slots::new(&routes, mixture.routing.router.top_k, M::SEGMENT_ROWS);
        let rows = self.math.select_rows(batch.get(mixture.input), &slots.rows)?;
        Ok((slots, Batch::of_expert(&mixture.experts[0], rows)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_go_by_expert_and_are_padded_with_no_weight() {
        let route =
            |rows: &[u32], weights: &[f32]| Route { rows: rows.into(), weights: weights.into() };
        let routes = [
            route(&[1], &[0.5]),
            route(&[], &[]),
            route(&[0, 1], &[0.25, 1.0]),
            route(&[0], &[2.0]),
        ];
        let slots = Slots::new(&routes, 2, 2);
        assert_eq!(slots.rows, [1, 0, 0, 1, 0, 0]);
        assert_eq!(slots.weights, [0.5, 0.0, 0.25, 1.0, 2.0, 0.0]);
        assert_eq!(slots.experts(), [0, 0, 2, 2, 3, 3]);
        assert_eq!(slots.of_tokens, [2, 4, 0, 3]);
    }
}

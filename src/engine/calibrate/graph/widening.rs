//! Gives wider forms to the few weights that cause most of the outputs' error.

use std::iter::successors;

use super::trials::Trials;
use crate::engine::base::Reason;
use crate::engine::base::error::Result;
use crate::engine::plan::{Plan, PlannedGraph};
use crate::engine::recipe::Action;
use crate::engine::targets::Target;
use crate::engine::targets::onnx::Form;

/// An error of 1% needs no mending.
const NEGLIGIBLE_LOSS: f64 = 1e-4;
/// A weight is one of the few if it causes this share of the loss.
const MIN_SHARE: f64 = 0.04;
/// The allowance is spent once the result has grown by this share, or once this share of the weights
/// that compute in integers has gone back to computing in floats.
const MAX_GROWTH: f64 = 0.05;
const MAX_SLOWED: f64 = 0.15;
/// Spending the whole allowance has to be worth this share of the loss.
const MIN_RETURN: f64 = 0.25;

/// A change of one tensor's action.
struct Offer {
    index: usize,
    /// This is the place of the action among the tensor's wider ones.
    rung: usize,
    /// These are the shares of the loss that it saves, and of the allowance that it takes.
    gain: f64,
    cost: f64,
}

/// Returns the tensors that are to change, each with its new action.
pub fn widen(
    trials: &mut Trials,
    plan: &Plan,
    graph: &PlannedGraph,
) -> Result<Vec<(usize, Action)>> {
    let own =
        plan.tensors.iter().map(|it| Vec::from_iter(it.is_quantized().then(|| it.action.clone())));
    let losses = Vec::from_iter(
        trials.losses(&Vec::from_iter(own))?.iter().map(|own| own.iter().sum::<f64>()),
    );
    let total: f64 = losses.iter().sum();
    let ladder = |index: usize| {
        let planned = &plan.tensors[index];
        let is_candidate = total > NEGLIGIBLE_LOSS
            && losses[index] >= MIN_SHARE * total
            && planned.reason != Some(Reason::Rule);
        let first = graph.target.wider(index, &planned.action).filter(|_| is_candidate);
        Vec::from_iter(successors(first, |action| graph.target.wider(index, action)))
    };
    let ladders = Vec::from_iter((0..losses.len()).map(ladder));
    let mut offers = Vec::new();
    for (index, wider) in trials.losses(&ladders)?.into_iter().enumerate() {
        for (rung, loss) in wider.into_iter().enumerate() {
            let cost = cost(plan, graph, index, &ladders[index][rung]);
            offers.push(Offer { index, rung, gain: (losses[index] - loss) / total, cost });
        }
    }
    Ok(accepted(offers)
        .into_iter()
        .map(|it| (it.index, ladders[it.index][it.rung].clone()))
        .collect())
}

/// The result does not grow past the job's limits on its size.
fn cost(plan: &Plan, graph: &PlannedGraph, index: usize, action: &Action) -> f64 {
    let planned = &plan.tensors[index];
    let bytes = plan.output_bytes() as f64;
    let room =
        (MAX_GROWTH * bytes).min(plan.limits.most_bytes(plan.original_bytes) - bytes).max(1.0);
    let growth = (graph.target.tensor_bytes(&planned.tensor, action) - planned.output_bytes) as f64;
    let fast = plan.tensors.iter().filter(|it| Form::of(&it.action) == Form::Integers);
    let fast: u64 = fast.map(|it| it.tensor.elements()).sum();
    let slowed = match Form::of(&planned.action) {
        Form::Integers => planned.tensor.elements() as f64 / fast as f64,
        _ => 0.0,
    };
    (growth / room).max(slowed / MAX_SLOWED)
}

/// Takes each tensor's offer with the best surplus, and of those the best returns first.
fn accepted(mut offers: Vec<Offer>) -> Vec<Offer> {
    let surplus = |offer: &Offer| offer.gain - MIN_RETURN * offer.cost;
    offers
        .retain(|offer| surplus(offer) > 0.0 && offer.gain >= MIN_SHARE / 2.0 && offer.cost <= 1.0);
    offers.sort_by(|a, b| a.index.cmp(&b.index).then(surplus(b).total_cmp(&surplus(a))));
    offers.dedup_by_key(|offer| offer.index);
    offers.sort_by(|a, b| (b.gain * a.cost).total_cmp(&(a.gain * b.cost)));
    let mut allowance = 1.0;
    offers.retain(|offer| {
        let fits = offer.cost <= allowance;
        allowance -= if fits { offer.cost } else { 0.0 };
        fits
    });
    offers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_returns_are_taken_until_the_allowance_is_spent() {
        let offers = [
            (0, 0, 0.30, 0.1),
            // Floats would save a little more, at a far higher cost.
            (0, 1, 0.32, 0.9),
            (1, 0, 0.25, 0.6),
            // This one no longer fits, and the next is not worth its cost.
            (2, 0, 0.20, 0.6),
            (3, 0, 0.04, 0.2),
            (4, 0, 0.06, 0.2),
        ];
        let offers = offers.map(|(index, rung, gain, cost)| Offer { index, rung, gain, cost });
        let taken = Vec::from_iter(accepted(offers.into()).iter().map(|it| (it.index, it.rung)));
        assert_eq!(taken, [(0, 0), (1, 0), (4, 0)]);
    }
}

//! Estimates, from a sample of its rows, the loss of quality that each of a tensor's choices
//! causes.
//!
//! It works on the CPU and sums in order, so that every device makes the same choices from it.

use std::collections::HashMap;

use rayon::prelude::*;

use super::cache::CalibrationCache;
use super::finished::peak;
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::encode::{GridEncoder, with_unit_mean};
use crate::engine::families::unknown;
use crate::engine::io::Span;
use crate::engine::kernels::Lane;
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::plan::{Columns, Plan, PlannedModel};
use crate::engine::recipe::PlannedTensor;
use crate::engine::spec::ModelSpec;

const SAMPLE_WEIGHTS: u64 = 1 << 16;
/// A model with thousands of experts gets smaller samples, which then add up.
const ALL_SAMPLES_WEIGHTS: u64 = 1 << 27;
/// This is a whole number of blocks of any GGUF type.
const SAMPLE_COLUMNS: u64 = 1 << 14;
/// Without calibration, the error of an embedding or a head counts so many times.
const SENSITIVE_FACTOR: f64 = 8.0;

/// Finds what a unit of squared error costs in each column of each tensor that the model uses. A
/// layer's first expert stands for the others.
fn costs(plan: &Plan, model: &PlannedModel, cache: &CalibrationCache) -> HashMap<usize, Vec<f32>> {
    let spec = model.original.spec();
    let uses_gradients = model.calibration.as_ref().is_some_and(|planned| planned.uses_gradients);
    let inputs = cache.statistics(spec).map(|(weights, input)| (weights, &input.importance));
    let lookup = (&[ModelSpec::EMBEDDING][..], &vec![(spec.hidden as f32).recip(); spec.hidden]);
    let mut costs = HashMap::new();
    for (weights, importance) in inputs.chain([lookup]) {
        let mut counted = Vec::new();
        for &id in weights {
            let weight = &spec.weights[id];
            let stored = &model.stored[id];
            if counted.contains(&stored.index) {
                continue;
            }
            counted.push(stored.index);
            let shape = &plan.tensors[stored.index].tensor.shape;
            let mut shares = Columns::of(&stored.place.steps, shape).stored(importance);
            // The other experts have other inputs, of which only the mean importance is alike.
            if shares.is_empty() || weight.expert.is_some() {
                let mean = importance.iter().sum::<f32>() / importance.len() as f32;
                shares = vec![mean; shape[shape.len() - 1] as usize];
            }
            let sums = costs.entry(stored.index).or_insert_with(|| vec![0.0; shares.len()]);
            let sensitivity = (cache.sensitivity(&weight.name, uses_gradients) as f32).max(1e-20);
            sums.iter_mut().zip(shares).for_each(|(sum, share)| *sum += sensitivity * share);
        }
    }
    let mut firsts = HashMap::new();
    for (weight, stored) in spec.weights.iter().zip(&model.stored) {
        if weight.expert.is_some() && weight.input.is_some() {
            let first = *firsts.entry((weight.layer, weight.role)).or_insert(stored.index);
            let shared = costs[&first].clone();
            costs.entry(stored.index).or_insert(shared);
        }
    }
    costs
}

/// Returns a figure for each choice of each tensor. If sensitivities were measured, it is the KL
/// divergence to expect. Otherwise it is the relative squared error times the number of weights.
pub fn estimate_losses(
    plan: &Plan,
    measured: Option<(&PlannedModel, &CalibrationCache)>,
    progress: &Progress,
) -> Result<Vec<Vec<f64>>> {
    let costs = measured.map(|(model, cache)| costs(plan, model, cache)).unwrap_or_default();
    let sample_weights = SAMPLE_WEIGHTS.min(ALL_SAMPLES_WEIGHTS / plan.tensors.len() as u64);
    let of_tensor = |lane: &mut CpuLane, (index, planned): (usize, &PlannedTensor)| {
        let PlannedTensor { tensor, choices, .. } = planned;
        let costs = costs.get(&index).map_or(&[][..], Vec::as_slice);
        let mut losses = Vec::new();
        let mut rate = None;
        for choice in choices {
            progress.check()?;
            let encoder =
                GridEncoder::new(tensor, choice, || peak([tensor].into_iter(), progress))?;
            let [error, energy] = sample(&encoder, lane, costs, sample_weights)?;
            let factor = unknown::sensitive(&tensor.name).map_or(1.0, |_| SENSITIVE_FACTOR);
            let factor =
                if costs.is_empty() { factor / energy.max(f64::MIN_POSITIVE) } else { 1.0 };
            losses.push(error * factor * tensor.elements() as f64);
            let total: f64 = costs.iter().map(|&cost| f64::from(cost)).sum();
            rate = (!costs.is_empty()).then(|| total / costs.len() as f64 * energy);
        }
        Ok(Estimate { losses, rate })
    };
    let estimates = plan.tensors.par_iter().enumerate().map_init(CpuLane::default, of_tensor);
    Ok(in_one_unit(estimates.collect::<Result<_>>()?))
}

struct Estimate {
    losses: Vec<f64>,
    /// If the tensor was measured, a unit of the relative figure stands for this KL divergence.
    rate: Option<f64>,
}

/// A tower or a table that was not measured is taken to matter as much as the median tensor that
/// was.
fn in_one_unit(estimates: Vec<Estimate>) -> Vec<Vec<f64>> {
    let mut rates = Vec::from_iter(estimates.iter().filter_map(|estimate| estimate.rate));
    rates.sort_by(f64::total_cmp);
    let median = rates.get(rates.len() / 2).copied().unwrap_or(1.0);
    let convert = |Estimate { losses, rate }| {
        let factor = if rate.is_some() { 1.0 } else { median };
        losses.into_iter().map(|loss| loss * factor).collect()
    };
    estimates.into_iter().map(convert).collect()
}

/// Returns the mean cost of a weight's error, and the mean square of a weight.
fn sample(
    encoder: &GridEncoder,
    lane: &mut CpuLane,
    costs: &[f32],
    weights: u64,
) -> Result<[f64; 2]> {
    let tiles = encoder.tiles;
    let cols = tiles.cols.min(SAMPLE_COLUMNS);
    let rows = (weights / cols).clamp(1, tiles.rows);
    let costs = &costs[..costs.len().min(cols as usize)];
    let importance = with_unit_mean(costs);
    let mut buffers = Default::default();
    let mut sums = [0.0; 2];
    for row in (0..rows).map(|sample| sample * tiles.rows / rows) {
        let span = Span { row, rows: 1, col: 0, cols };
        let start = span.start(tiles.cols);
        let weights = encoder.reader().read_f32(start..start + cols, &mut buffers)?;
        lane.input(size_of_val(weights))?.copy_from_slice(bytemuck::cast_slice(weights));
        let rounded = encoder.rounded(encoder.fit(lane, span, &importance)?, weights);
        for (col, (&weight, value)) in weights.iter().zip(rounded).enumerate() {
            let error = f64::from(weight - value);
            sums[0] += error * error * costs.get(col).map_or(1.0, |&cost| cost.into());
            sums[1] += f64::from(weight).powi(2);
        }
    }
    Ok(sums.map(|sum| sum / (rows * cols) as f64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmeasured_tensor_counts_at_the_median_rate() {
        let estimate = |rate| Estimate { losses: vec![8.0], rate };
        let found = in_one_unit([Some(4.0), None, Some(0.125), Some(0.25)].map(estimate).into());
        assert_eq!(found, [[8.0], [2.0], [8.0], [8.0]]);
        assert_eq!(in_one_unit(vec![estimate(None)]), [[8.0]]);
    }
}

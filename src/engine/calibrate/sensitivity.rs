//! Finds how much an error in each kind of matrix harms the model's predictions.
//!
//! Each kind in turn is perturbed, and a short text runs on from there. All these runs pass a layer
//! together, so that it is loaded once.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cache::CalibrationCache;
use super::fisher::Fisher;
use crate::engine::base::error::Result;
use crate::engine::io::Floats;
use crate::engine::math::{Math, Quantizing};
use crate::engine::model::{
    Batch, Loaded, Model, Runner, SENSITIVITY_LENGTH, SENSITIVITY_SEQUENCES, Sequences,
};
use crate::engine::spec::{Layer, ModelSpec, WeightId};
use crate::engine::tensor::{FloatReader, Tensor};

const TOKENS: usize = SENSITIVITY_SEQUENCES * SENSITIVITY_LENGTH;
/// The step that perturbed weights are rounded to, in their root mean squares. It does about the
/// harm of four or five bits.
const STEP: f64 = 0.25;

pub fn work(model: &Model) -> u64 {
    model.work(TOKENS * model.sensitivity_runs() / 2)
}

/// Measures the KL divergence that a unit of importance-weighted squared error causes in each kind
/// of matrix. A kind goes by the name of its first weight.
pub fn measure<M: Math>(runner: &Runner<M>, text: &Sequences) -> Result<BTreeMap<String, f64>> {
    let spec = runner.model.spec();
    let text = text.excerpt(SENSITIVITY_SEQUENCES, SENSITIVITY_LENGTH);
    // The first batch stays clean, and each later one has met one perturbed kind.
    let mut batches = Batch::of_text(&text, TOKENS);
    let mut perturbed = Vec::new();
    for layer in &spec.body {
        let mut loaded = runner.load(layer)?;
        let clean = batches[0].clone();
        runner.run(&loaded, &mut batches, None)?;
        for kind in kinds(spec, layer) {
            let mut batch = [clean.clone()];
            let originals: Vec<_> =
                kind.iter().filter_map(|id| loaded.matrices.remove_entry(id)).collect();
            perturbed.push((kind[0], perturb(runner, &kind, &mut loaded)?));
            runner.run(&loaded, &mut batch, None)?;
            loaded.matrices.retain(|id, _| !kind.contains(id));
            loaded.matrices.extend(originals);
            batches.extend(batch);
        }
        runner.count(layer, TOKENS * batches.len());
    }

    let mut head = runner.load(&spec.head)?;
    let expected = runner.logits(&head, &batches[0])?;
    let mut found = BTreeMap::new();
    let mut record = |weight: WeightId, error: f64, logits: Arc<M::Matrix>| -> Result<()> {
        let scores = runner.math.score([&expected, &logits], &batches[0].tokens)?;
        let total: f64 = scores.iter().map(|score| f64::from(score.kl_divergence)).sum();
        let sensitivity =
            if error > 0.0 { total.max(0.0) / scores.len() as f64 / error } else { 0.0 };
        // The passes of a repeated layer add up.
        *found.entry(spec.weights[weight].name.clone()).or_default() += sensitivity;
        Ok(())
    };
    for ((weight, error), batch) in perturbed.into_iter().zip(&batches[1..]) {
        record(weight, error, runner.logits(&head, batch)?)?;
    }
    head.matrices.clear();
    let error = perturb(runner, &[spec.head_weight()], &mut head)?;
    record(spec.head_weight(), error, runner.logits(&head, &batches[0])?)?;
    Ok(found)
}

/// Estimates the sensitivity of each matrix that a gradient has reached, as the Fisher information
/// of its rows times the energy of its input. That rests on the whole text, and allows for what
/// YAQA will compensate.
pub fn by_gradients<M: Quantizing>(
    runner: &Runner<M>,
    fisher: &Fisher,
    cache: &CalibrationCache,
) -> Result<BTreeMap<String, f64>> {
    let spec = runner.model.spec();
    let mut found = BTreeMap::new();
    for (weights, input) in cache.statistics(spec) {
        // An expert's measured figure stands for a whole kind of matrix.
        for &id in weights
            .iter()
            .filter(|&&id| spec.weights[id].expert.is_none() && id != spec.head_weight())
        {
            let weight = &spec.weights[id];
            let rows = weight.shape[0] as usize;
            let cost = fisher.mean_row_cost(runner.math, id, rows, runner.progress)?;
            found.extend(cost.map(|cost| (weight.name.clone(), cost * f64::from(input.energy))));
        }
    }
    Ok(in_measured_units(found, &cache.sensitivities))
}

/// Scales figures so that their median ratio to the measured ones is 1. They have to compete with
/// those of the embedding, the head and the experts, which have no figure from gradients.
fn in_measured_units(
    mut figures: BTreeMap<String, f64>,
    measured: &BTreeMap<String, f64>,
) -> BTreeMap<String, f64> {
    let mut ratios = Vec::from_iter(figures.iter().map(|(name, figure)| measured[name] / figure));
    ratios.sort_by(f64::total_cmp);
    figures.values_mut().for_each(|figure| *figure *= ratios[ratios.len() / 2]);
    figures
}

/// Groups a layer's calibrated matrices, and the embedding, by their kinds.
fn kinds(spec: &ModelSpec, layer: &Layer) -> Vec<Vec<WeightId>> {
    let mut kinds = Vec::<Vec<WeightId>>::new();
    let matrices = [layer].into_iter().chain(layer.inner()).flat_map(Layer::matrices);
    for id in matrices.filter(|&id| id == ModelSpec::EMBEDDING || spec.weights[id].input.is_some())
    {
        let is_alike =
            |kind: &&mut Vec<WeightId>| spec.weights[kind[0]].is_of_kind(&spec.weights[id]);
        match kinds.iter_mut().find(is_alike) {
            Some(kind) => kind.push(id),
            None => kinds.push(vec![id]),
        }
    }
    kinds
}

/// Loads these weights coarsely rounded. Returns their squared error for each column.
fn perturb<M: Math>(runner: &Runner<M>, kind: &[WeightId], loaded: &mut Loaded<M>) -> Result<f64> {
    let mut total = 0.0;
    for &id in kind {
        let tensor = &runner.model.weights[id];
        let mut buffers = Default::default();
        let values = FloatReader::new(tensor)?.read_f32(0..tensor.elements(), &mut buffers)?;
        let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
        let step = ((STEP * (squares / values.len() as f64).sqrt()) as f32).max(1e-30);
        let rounded =
            Vec::from_iter(values.iter().map(|value| (value / step).round_ties_even() * step));
        let errors =
            rounded.iter().zip(values).map(|(rounded, value)| f64::from(rounded - value).powi(2));
        let error: f64 = errors.sum();
        drop(buffers);
        let rounded = Tensor::of_floats(tensor.shape.clone(), Floats(rounded));
        loaded.matrices.insert(id, runner.load_matrix(&rounded)?);
        total += error / tensor.shape[1] as f64;
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_from_gradients_keep_their_proportions_and_take_the_measured_scale() {
        let named = |figures: &[f64]| {
            BTreeMap::from_iter(
                ["a", "b", "c", "head"].map(String::from).into_iter().zip(figures.to_vec()),
            )
        };
        let found = in_measured_units(named(&[8.0, 16.0, 32.0]), &named(&[2.0, 0.0, 64.0, 5.0]));
        assert_eq!(found, named(&[2.0, 4.0, 8.0]));
    }
}

//! Finds how much an error in each matrix harms the model's predictions.
//!
//! Each matrix in turn is roughened, and a short text runs on from there. All these runs pass a
//! layer together, so that it is loaded once.

use std::collections::BTreeMap;

use super::forward::Batch;
use super::{EMBEDDING, HEAD, LINEARS, Model, Runner, Sequences, weight_name};
use crate::engine::base::error::Result;
use crate::engine::math::Math;

const SEQUENCES: usize = 4;
const LENGTH: usize = 64;
pub const PROBE_TOKENS: usize = SEQUENCES * LENGTH;
/// In root mean squares of the weights. It does about the harm of four or five bits.
const ROUGH_STEP: f64 = 0.25;

impl Model {
    pub fn probing_work(&self) -> u64 {
        self.work(PROBE_TOKENS * LINEARS.len() * (self.layers + 1) / 2)
    }
}

impl<M: Math> Runner<'_, M> {
    /// For each matrix, the KL divergence that a unit of importance-weighted squared error causes.
    pub fn sensitivities(&self, text: &Sequences) -> Result<BTreeMap<String, f64>> {
        let (math, text) = (self.math, text.excerpt(SEQUENCES, LENGTH));
        let (tokens, mut clean) = (text.by_position(), self.embed(&text, PROBE_TOKENS)?.remove(0));
        let (embedding, error) = self.roughen(EMBEDDING, &self.load(EMBEDDING)?)?;
        let hidden = math.select_rows(&embedding, &tokens)?;
        drop(embedding);
        let mut probes = vec![(EMBEDDING.to_owned(), error, Batch { hidden, at: clean.at })];
        for number in 0..self.model.layers {
            let mut layer = self.layer(number)?;
            for (_, _, batch) in &mut probes {
                *batch = self.step(&layer, batch)?;
            }
            for linear in 0..LINEARS.len() {
                let name = weight_name(number, linear);
                let (rough, error) = self.roughen(&name, &layer.weights[linear])?;
                let smooth = std::mem::replace(&mut layer.weights[linear], rough);
                probes.push((name, error, self.step(&layer, &clean)?));
                layer.weights[linear] = smooth;
            }
            clean = self.step(&layer, &clean)?;
            self.count(PROBE_TOKENS * probes.len());
        }

        let mut head = self.head()?;
        let expected = self.logits(&head, &clean)?;
        let sensitivity = |logits, error: f64| -> Result<f64> {
            let scores = math.score([&expected, &logits], &tokens)?;
            let total: f64 = scores.iter().map(|score| f64::from(score.kl_divergence)).sum();
            Ok(if error > 0.0 { total.max(0.0) / scores.len() as f64 / error } else { 0.0 })
        };
        let mut found = BTreeMap::new();
        for (name, error, batch) in probes {
            found.insert(name, sensitivity(self.logits(&head, &batch)?, error)?);
        }
        let error;
        (head.weights, error) = self.roughen(HEAD, &head.weights)?;
        found.insert(HEAD.to_owned(), sensitivity(self.logits(&head, &clean)?, error)?);
        Ok(found)
    }

    /// Returns the rounded weights, and their squared error for each column.
    fn roughen(&self, name: &str, weights: &M::Matrix) -> Result<(M::Matrix, f64)> {
        let (mut values, cols) = (self.math.download(weights)?, self.model.tensors[name].shape[1]);
        let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
        let step = ((ROUGH_STEP * (squares / values.len() as f64).sqrt()) as f32).max(1e-30);
        let mut error = 0.0;
        for value in &mut values {
            let rounded = (*value / step).round_ties_even() * step;
            error += f64::from(rounded - *value).powi(2);
            *value = rounded;
        }
        Ok((self.math.upload(values, cols as usize)?, error / cols as f64))
    }
}

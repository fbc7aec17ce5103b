//! Quantizes a layer's matrices in the order of their use, each so that the quantized model gives
//! the original's output, as in Qronos (Zhang et al., 2025) and QEP (Arai and Ichikawa, 2025).
//!
//! Both models run side by side. A matrix `W` gets the input `X` in the original, and `X'` in the
//! model as it is quantized so far. Its output then misses the original's by `M = (X - X')Wᵀ`. We
//! regress `M` on `X'`, add the result to `W`, and round that with the Hessian of `X'`.
//!
//! Two things are added to the papers' method. Where the output goes into the residual stream, `M`
//! is taken after that sum, so the matrix also undoes what it can of the drift so far. And each token
//! is weighed as the next norm will weigh it, or the few with huge activations would decide everything.

use std::sync::Arc;

use super::experts;
use super::gptq::Rounding;
use super::hessian::Hessian;
use super::slab::Shift;
use super::stops::{self, Input, Stop};
use crate::engine::base::error::Result;
use crate::engine::math::{Math, Observed, Quantizing, Sums, Unary};
use crate::engine::model::{Batch, Loaded, Runner};
use crate::engine::spec::{Layer, Step};

/// Keeps the weight of a token whose row is all zeros finite.
const NORM_EPSILON: f32 = 1e-6;

/// The same tokens in both models, between two layers.
pub struct Activations<T> {
    pub original: Vec<Batch<T>>,
    pub quantized: Vec<Batch<T>>,
    pub tokens: usize,
    /// For each batch, a column with the weight of each token. Empty if all count alike.
    pub token_weights: Vec<T>,
}

pub struct Pass<'a, M: Math> {
    pub runner: &'a Runner<'a, M>,
    pub rounding: &'a Rounding<'a>,
    pub helpers: &'a [M],
    /// Memory in which values may wait. Without it they are computed again, to the same result.
    pub spare_bytes: u64,
}

/// One of the two models, within a layer.
struct Side<'a, M: Math> {
    weights: Loaded<'a, M>,
    batches: &'a mut [Batch<M::Matrix>],
    /// The step at which the batches wait.
    next: usize,
}

impl<M: Math> Side<'_, M> {
    fn advance_to(&mut self, runner: &Runner<M>, end: usize) -> Result<()> {
        let steps = std::mem::replace(&mut self.next, end)..end;
        runner.run_steps(&self.weights, steps, self.batches, None)
    }

    /// A copy of one batch, further on.
    fn peek(&self, runner: &Runner<M>, batch: usize, end: usize) -> Result<Batch<M::Matrix>> {
        let mut batch = self.batches[batch].clone();
        runner.advance(&self.weights, self.next..end, &mut batch).map(|()| batch)
    }
}

impl<M: Quantizing> Pass<'_, M> {
    /// Takes the activations through a layer. Returns how many tokens went to each of its experts.
    pub fn layer(
        &self,
        layer: &Layer,
        activations: &mut Activations<M::Matrix>,
    ) -> Result<Vec<u64>> {
        let Activations { original, quantized, tokens, token_weights } = activations;
        let runner = self.runner;
        let weights = runner.load(layer)?;
        let mut original = Side { weights: weights.clone(), batches: original, next: 0 };
        let mut quantized = Side { weights, batches: quantized, next: 0 };
        let mut routed = Vec::new();
        for stop in stops::of(runner.model.spec(), layer) {
            match stop {
                Stop::Input(input) if self.rounding.calibrated.readers(input.number).is_empty() => {
                }
                Stop::Input(input) => {
                    let sums = self.compare(
                        &input,
                        &mut original,
                        &mut quantized,
                        *tokens,
                        token_weights,
                    )?;
                    self.quantize(&input, sums, *tokens, &mut quantized)?;
                }
                Stop::Experts { step, mixture } => {
                    original.advance_to(runner, step)?;
                    quantized.advance_to(runner, step)?;
                    let routes = runner.route(&mixture.routing, quantized.batches)?;
                    routed.extend(routes.iter().map(|route| route.rows.len() as u64));
                    let sides = [&*original.batches, &*quantized.batches];
                    let outputs = experts::calibrate(self, mixture, &routes, sides)?;
                    for (batch, output) in quantized.batches.iter_mut().zip(outputs) {
                        batch.record(&layer.steps[step], Arc::new(output));
                    }
                    quantized.next = step + 1;
                    original.advance_to(runner, step + 1)?;
                }
            }
        }
        original.advance_to(runner, layer.steps.len())?;
        quantized.advance_to(runner, layer.steps.len())?;
        Ok(routed)
    }

    /// Whether `tokens` of both models fit in memory after these first steps of a layer.
    fn can_wait_after(&self, steps: &[Step], tokens: usize) -> bool {
        let made: usize = steps.iter().map(|step| step.output.width).sum();
        let freed: usize =
            steps.iter().flat_map(|step| &step.last_uses).map(|value| value.width).sum();
        (2 * size_of::<f32>() * tokens * made.saturating_sub(freed)) as u64 <= self.spare_bytes
    }

    /// For an input with several readers it compares `X` and `X'` themselves, which serves them all.
    fn compare(
        &self,
        input: &Input,
        original: &mut Side<M>,
        quantized: &mut Side<M>,
        tokens: usize,
        token_weights: &[M::Matrix],
    ) -> Result<Sums<M::Matrix>> {
        let (runner, math) = (self.runner, self.runner.math);
        let (end, compared) = input
            .output
            .as_ref()
            .map_or((input.step, input.value), |output| (output.end, output.value));
        let is_normalized = input.output.as_ref().is_some_and(|output| output.is_normalized);
        let steps = &original.weights.layer.steps;
        let original_waits = self.can_wait_after(&steps[..end], tokens);
        let quantized_waits = self.can_wait_after(&steps[..input.step], tokens);
        let mut sums = Sums::new(math, input.value.width, compared.width)?;
        for number in 0..original.batches.len() {
            let wanted = original.peek(runner, number, end)?;
            let before = quantized.peek(runner, number, input.step)?;
            let mut got = before.clone();
            runner.advance(&quantized.weights, input.step..end, &mut got)?;
            let norms = || math.inverse_rms(wanted.get(compared), compared.width, NORM_EPSILON);
            let norms = (is_normalized && token_weights.is_empty()).then(norms).transpose()?;
            let weights = token_weights.get(number).or(norms.as_ref());
            let observed = Observed {
                inputs: before.get(input.value),
                wanted: wanted.get(compared),
                got: got.get(compared),
                weights,
            };
            math.add_observed(&mut sums, observed)?;
            if original_waits {
                original.batches[number] = wanted;
            }
            if quantized_waits {
                quantized.batches[number] = before;
            }
        }
        original.next = if original_waits { end } else { original.next };
        quantized.next = if quantized_waits { input.step } else { quantized.next };
        Ok(sums)
    }

    /// All readers of an input share one factor, and so the order that any of them needs.
    fn hessian(&self, input: usize, matrix: M::Matrix) -> Result<Hessian<'_, M>> {
        let mut hessian = Hessian::new(self.runner, input, matrix)?;
        if self.rounding.calibrated.readers(input).iter().any(|reader| reader.has_codebook) {
            hessian.keep_vectors_whole();
        }
        Ok(hessian)
    }

    /// Rounds an input's readers, and puts the result in the quantized model.
    fn quantize(
        &self,
        input: &Input,
        Sums { hessian, products }: Sums<M::Matrix>,
        tokens: usize,
        quantized: &mut Side<M>,
    ) -> Result<()> {
        let (runner, math) = (self.runner, self.runner.math);
        let hessian = self.hessian(input.number, hessian)?;
        let found = hessian.regress(products, tokens)?;
        let shift = match &input.output {
            Some(output) => {
                Shift::Added(math.elementwise(found, Unary::Scale(output.factor.recip()), None)?)
            }
            None => Shift::OfInputs(found),
        };
        let factored = hessian.factor(false)?;
        drop(hessian);
        for (weight, rounded) in self.rounding.readers(self, input.number, &factored, &shift)? {
            quantized.weights.matrices.insert(weight, Arc::new(rounded));
        }
        let steps = &quantized.weights.layer.steps;
        match &input.output {
            Some(output) if self.can_wait_after(&steps[..output.end], tokens) => {
                quantized.advance_to(runner, output.end)
            }
            _ => Ok(()),
        }
    }

    /// Its input is looked at even if it is kept, so that a model that computes NaN is refused.
    pub fn head(&self, activations: Activations<M::Matrix>) -> Result<()> {
        let Runner { math, model, .. } = *self.runner;
        let (number, value) = (model.spec().last_input(), model.spec().head_input);
        let mut sums = Sums::new(math, value.width, value.width)?;
        for (wanted, got) in activations.original.into_iter().zip(activations.quantized) {
            self.runner.progress.check()?;
            let (wanted, got) = (wanted.get(value), got.get(value));
            math.add_observed(&mut sums, Observed { inputs: got, wanted, got, weights: None })?;
        }
        let hessian = self.hessian(number, sums.hessian)?;
        // A shift would change the embedding too.
        let shift = match model.is_tied {
            true => Shift::None,
            false => Shift::OfInputs(hessian.regress(sums.products, activations.tokens)?),
        };
        self.rounding.readers(self, number, &hessian.factor(model.is_tied)?, &shift).map(drop)
    }
}

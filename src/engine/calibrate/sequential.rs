//! Quantizes a layer's matrices in the order of their use, each so that the quantized model gives
//! the original's output, as in Qronos (Zhang et al., 2025) and QEP (Arai and Ichikawa, 2025).
//!
//! Both models run side by side. A matrix `W` gets the input `X` in the original, and `X'` in the
//! model as it is quantized so far. Its output then has the error `E = (X - X')Wᵀ`. We regress `E`
//! on `X'`, add the result (the shift) to `W`, and round that with the Hessian of `X'`.
//!
//! Three things are added to the papers' method. Where the output goes into the residual stream,
//! `E` is taken after that sum, so the matrix also undoes what it can of the drift so far. Tokens
//! are weighted, as [`super::token_weights`] says. And [`super::regression`] checks each shift on
//! other tokens.

use std::sync::Arc;

use super::activations::{Activations, TokenInfo};
use super::experts::{self, MixtureInputs};
use super::hessian::{Factorization, Hessian};
use super::matrices::MatrixQuantizer;
use super::regression::Regression;
use super::slab::Shift;
use super::stops::{self, ExpertsStop, FollowedOutput, InputStop, Stop, Stops};
use super::token_weights::{Floor, TokenWeighter, row_rms};
use crate::engine::base::error::Result;
use crate::engine::math::{Binary, Math, Quantizing, Unary};
use crate::engine::model::{Batch, Loaded, Route, Runner, route};
use crate::engine::plan::{CalibratedMatrix, Safeguards};
use crate::engine::spec::{Experts, Layer, Step, Weight};

/// An expert with fewer tokens for each column of its input takes the shift that all tokens give there.
/// That is better founded than its own would be, and spares it half of its time.
const SCARCE_TOKENS: usize = 16;

fn rows<T>(tokens: &[TokenInfo<T>]) -> usize {
    tokens.iter().map(|batch| batch.emphasis.len()).sum()
}

pub struct SequentialPass<'a, M: Quantizing> {
    pub runner: &'a Runner<'a, M>,
    /// For each of the spec's inputs, the matrices to calibrate.
    pub matrices: &'a [Vec<CalibratedMatrix>],
    pub quantizer: MatrixQuantizer<'a, M>,
    pub safeguards: Safeguards,
    /// Values may wait in so much memory. Without it they are computed again, to the same result.
    pub spare_bytes: u64,
    /// In an expert's pass, the shift of its first matrices, if it is not to find its own.
    pub given_shift: Option<&'a Shift<M::Matrix>>,
}

/// One of the two models, within a layer.
struct Side<'a, M: Math> {
    weights: Loaded<'a, M>,
    batches: &'a mut [Batch<M::Matrix>],
    /// The step at which the batches wait.
    next: usize,
}

/// Both models within a layer, with what is known of each batch's tokens.
struct Sides<'a, M: Math> {
    original: Side<'a, M>,
    quantized: Side<'a, M>,
    tokens: &'a [TokenInfo<M::Matrix>],
}

impl<M: Math> Side<'_, M> {
    fn advance_to(&mut self, runner: &Runner<M>, end: usize) -> Result<()> {
        let steps = std::mem::replace(&mut self.next, end)..end;
        runner.run_steps(&self.weights, steps, self.batches, None)
    }

    /// Takes a copy of one batch on to the step `end`.
    fn peek(&self, runner: &Runner<M>, batch: usize, end: usize) -> Result<Batch<M::Matrix>> {
        let mut batch = self.batches[batch].clone();
        runner.advance(&self.weights, self.next..end, &mut batch).map(|()| batch)
    }
}

impl<M: Quantizing> SequentialPass<'_, M> {
    /// Takes the activations of each pass through a layer. Returns the tokens that went to each of its
    /// experts, whose rows are counted through all passes.
    pub fn layer<'l>(
        &self,
        passes: impl IntoIterator<Item = (&'l Layer, &'l mut Activations<M::Matrix>)>,
    ) -> Result<Vec<Route>>
    where
        M: 'l,
    {
        let runner = self.runner;
        let mut all = Vec::<Sides<M>>::new();
        let mut stops = Vec::new();
        for (layer, Activations { original, quantized, tokens }) in passes {
            let weights = runner.load_beside(layer, all.last().map(|it| &it.original.weights))?;
            let original = Side { weights: weights.clone(), batches: original, next: 0 };
            let quantized = Side { weights, batches: quantized, next: 0 };
            all.push(Sides { original, quantized, tokens });
            stops.push(stops::of(runner.model.spec(), layer));
        }
        let mut routed = Vec::new();
        for stop in stops::abreast(stops) {
            match stop {
                Stops::Inputs(inputs) if self.matrices[inputs[0].number].is_empty() => {
                    all.iter()
                        .flat_map(|it| it.tokens)
                        .for_each(|batch| self.count(&inputs[0], batch));
                }
                Stops::Inputs(inputs) => self.quantize(&inputs, &mut all)?,
                Stops::Experts(mixtures) => routed.extend(self.experts(&mixtures, &mut all)?),
            }
        }
        for Sides { original, quantized, .. } in &mut all {
            let end = original.weights.layer.steps.len();
            original.advance_to(runner, end)?;
            quantized.advance_to(runner, end)?;
        }
        Ok(routed)
    }

    /// Takes both sides past a mixture. Each expert gets a pass of its own, which keeps to one stream.
    fn experts(&self, stops: &[ExpertsStop], all: &mut [Sides<M>]) -> Result<Vec<Route>> {
        let Self { runner, spare_bytes, .. } = *self;
        let mixture = stops[0].mixture;
        let pass_rows = rows(all[0].tokens);
        let mut routes = vec![Route::default(); mixture.experts.len()];
        for (pass, (stop, sides)) in stops.iter().zip(&mut *all).enumerate() {
            sides.original.advance_to(runner, stop.step)?;
            sides.quantized.advance_to(runner, stop.step)?;
            let own = route(runner.math, &stop.mixture.routing, sides.quantized.batches)?;
            routes.iter_mut().zip(own).for_each(|(route, own)| route.append(own, pass * pass_rows));
        }
        let is_scarce = |route: &Route| route.rows.len() < SCARCE_TOKENS * mixture.input.width;
        let shared_shift = routes.iter().any(is_scarce);
        let shared_shift =
            shared_shift.then(|| self.shift_of_mixture(stops, all)).transpose()?.flatten();
        let mut inputs = Vec::new();
        for (stop, sides) in stops.iter().zip(&mut *all) {
            inputs.push(self.gather_mixture_inputs(stop.mixture, &stop.output, sides)?);
        }
        let inputs = MixtureInputs::concatenate(runner.math, inputs)?;
        let one_expert =
            |runner: &Runner<M>, spare_bytes, (layer, route): (&Layer, &Route), tokens: &mut _| {
                let quantizer =
                    MatrixQuantizer { math: runner.math, streams: &[], ..self.quantizer };
                let given_shift = shared_shift.as_ref().filter(|_| is_scarce(route));
                let pass = SequentialPass { runner, quantizer, spare_bytes, given_shift, ..*self };
                pass.layer([(layer, tokens)]).map(drop)
            };
        let streams = self.quantizer.streams;
        let outputs =
            experts::calibrate(runner, streams, spare_bytes, mixture, &routes, inputs, one_expert)?;
        for (pass, sides) in all.iter_mut().enumerate() {
            let Side { weights, batches, next } = &mut sides.quantized;
            let outputs = Batch::split(runner.math, &outputs, pass * pass_rows, batches)?;
            for (batch, output) in batches.iter_mut().zip(outputs) {
                batch.record(&weights.layer.steps[*next], Arc::new(output));
            }
            *next += 1;
        }
        Ok(routes)
    }

    /// Finds on all tokens the shift for the experts' first matrices. Returns `None` if an expert has
    /// only one such matrix, whose shift is then its own affair. Both sides wait before the mixture.
    fn shift_of_mixture(
        &self,
        stops: &[ExpertsStop],
        all: &mut [Sides<M>],
    ) -> Result<Option<Shift<M::Matrix>>> {
        let of_expert = stops::of(self.runner.model.spec(), &stops[0].mixture.experts[0].layer);
        let Some(&Stop::Input(InputStop { number, step: 0, output: None, .. })) = of_expert.first()
        else {
            return Ok(None);
        };
        let input = |stop: &ExpertsStop| InputStop {
            number,
            value: stop.mixture.input,
            step: stop.step,
            output: None,
        };
        let (_, shift) = self.regress(&Vec::from_iter(stops.iter().map(input)), all)?;
        Ok(Some(shift))
    }

    /// Gathers what experts are calibrated on. Both sides wait before the mixture, and this takes the
    /// original past it.
    fn gather_mixture_inputs(
        &self,
        mixture: &Experts,
        output: &FollowedOutput,
        Sides { original, quantized, tokens }: &mut Sides<M>,
    ) -> Result<MixtureInputs<M::Matrix>> {
        let (runner, math) = (self.runner, self.runner.math);
        let join = |side: &Side<M>| Batch::join(math, side.batches, mixture.input);
        let inputs = [join(original)?, join(quantized)?];
        let step = &quantized.weights.layer.steps[quantized.next];
        original.advance_to(runner, quantized.next + 1)?;
        let mut drift = math.zeros(rows(tokens), output.value.width)?;
        let mut residual_rms = Vec::new();
        let mut weighter = TokenWeighter::default();
        let floor = if output.is_normalized { Floor::None } else { Floor::Typical };
        for (number, batch) in quantized.batches.iter().enumerate() {
            let mut got = batch.clone();
            got.record(step, Arc::new(math.copy(original.batches[number].get(step.output))?));
            runner.advance(&quantized.weights, original.next..output.end, &mut got)?;
            let wanted = original.peek(runner, number, output.end)?;
            let wanted = wanted.get(output.value);
            let errors = math.subtract(wanted, math.copy(got.get(output.value))?)?;
            let errors = math.elementwise(errors, Unary::Scale(output.factor.recip()), None)?;
            math.set_rows(&mut drift, residual_rms.len(), &errors)?;
            let sizes = weighter.scales(&row_rms(math, wanted, output.value.width)?, floor);
            residual_rms.extend(sizes.into_iter().map(|size| size / output.factor.abs()));
        }
        let emphasis = tokens.iter().flat_map(|batch| &batch.emphasis).copied().collect();
        Ok(MixtureInputs { inputs, emphasis, residual_rms, drift })
    }

    /// Records that a batch has passed an input's matrices. An expert is counted as a whole.
    fn count(&self, input: &InputStop, batch: &TokenInfo<M::Matrix>) {
        let spec = self.runner.model.spec();
        let weights = spec.inputs[input.number].weights.iter().map(|&id| &spec.weights[id]);
        let count: u64 = weights.filter(|it| it.expert.is_none()).map(Weight::elements).sum();
        self.runner.progress.advance(count * batch.emphasis.len() as u64);
    }

    /// Whether `tokens` of both models fit in memory after these first steps of a layer.
    fn can_wait_after(&self, steps: &[Step], tokens: usize) -> bool {
        let made: usize = steps.iter().map(|step| step.output.width).sum();
        let freed: usize =
            steps.iter().flat_map(|step| &step.last_uses).map(|value| value.width).sum();
        (2 * size_of::<f32>() * tokens * made.saturating_sub(freed)) as u64 <= self.spare_bytes
    }

    /// Adds one pass's tokens to a regression over so many rows. If several matrices share the input,
    /// this compares `X` and `X'` themselves, which serves them all.
    fn regress_errors(
        &self,
        input: &InputStop,
        sides: &mut Sides<M>,
        regression: &mut Regression<M>,
        all_rows: usize,
    ) -> Result<()> {
        let Sides { original, quantized, tokens } = sides;
        let (runner, math) = (self.runner, self.runner.math);
        let (end, compared) = input.compared();
        let is_normalized = input.output.as_ref().is_some_and(|output| output.is_normalized);
        let steps = &original.weights.layer.steps;
        let is_layers_output = end == steps.len();
        let original_waits = self.can_wait_after(&steps[..end], all_rows);
        let quantized_waits = self.can_wait_after(&steps[..input.step], all_rows);
        let mut weighter = TokenWeighter::default();
        for (number, info @ TokenInfo { emphasis, residual }) in tokens.iter().enumerate() {
            let wanted = original.peek(runner, number, end)?;
            let before = quantized.peek(runner, number, input.step)?;
            let mut got = before.clone();
            runner.advance(&quantized.weights, input.step..end, &mut got)?;
            let mut errors = math.subtract(wanted.get(compared), math.copy(got.get(compared))?)?;
            let residual = residual.as_ref().filter(|_| is_layers_output);
            let weights = if self.safeguards.weighs_tokens {
                let (emphasis, floor) = match residual {
                    Some(residual) => {
                        errors = math.combine(errors, Binary::Add, &residual.drift)?;
                        (&residual.emphasis, Floor::Stream(&residual.rms))
                    }
                    None => (emphasis, if is_normalized { Floor::None } else { Floor::Typical }),
                };
                let sizes = |matrix| row_rms(math, matrix, compared.width);
                let weights =
                    weighter.weights(&sizes(wanted.get(compared))?, &sizes(&errors)?, floor);
                weights.iter().zip(emphasis).map(|(weight, factor)| weight * factor).collect()
            } else {
                emphasis.clone()
            };
            regression.add(before.get(input.value), &errors, weights)?;
            self.count(input, info);
            if original_waits {
                original.batches[number] = wanted;
            }
            if quantized_waits {
                quantized.batches[number] = before;
            }
        }
        original.next = if original_waits { end } else { original.next };
        quantized.next = if quantized_waits { input.step } else { quantized.next };
        Ok(())
    }

    /// Returns an input's Hessian in the quantized model, and the shift of its matrices.
    fn regress(
        &self,
        inputs: &[InputStop],
        all: &mut [Sides<M>],
    ) -> Result<(Hessian<'_, M>, Shift<M::Matrix>)> {
        let (math, input) = (self.runner.math, &inputs[0]);
        let all_rows = all.len() * rows(all[0].tokens);
        let batches = all.len() * all[0].tokens.len();
        let mut regression =
            Regression::new(math, input.value.width, input.compared().1.width, all_rows, batches)?;
        for (input, sides) in inputs.iter().zip(&mut *all) {
            self.regress_errors(input, sides, &mut regression, all_rows)?;
        }
        let (hessian, found) = self.solve(input.number, regression)?;
        let shift = match (found, &input.output) {
            (None, _) => Shift::None,
            (Some(found), None) => Shift::OfInputs(found),
            (Some(found), Some(output)) => {
                Shift::Added(math.elementwise(found, Unary::Scale(output.factor.recip()), None)?)
            }
        };
        Ok((hessian, shift))
    }

    fn solve<'r>(
        &'r self,
        input: usize,
        regression: Regression<'r, M>,
    ) -> Result<(Hessian<'r, M>, Option<M::Matrix>)> {
        let name = self.runner.model.first_weight_name(input);
        regression.finish(name, self.safeguards.checks_shifts, self.runner.progress)
    }

    /// Sums the Hessian of an input that the quantized side holds already.
    fn hessian_alone(&self, input: &InputStop, sides: &Sides<M>) -> Result<Hessian<'_, M>> {
        let Runner { math, model, .. } = *self.runner;
        let mut sum = math.zeros(input.value.width, input.value.width)?;
        for (batch, info) in sides.quantized.batches.iter().zip(sides.tokens) {
            let weights = math.upload(info.emphasis.clone(), 1)?;
            math.add_weighted_hessian(&mut sum, batch.get(input.value), &weights)?;
        }
        Hessian::new(math, model.first_weight_name(input.number), sum)
    }

    /// All matrices of an input share one factorization, and so the order that any of them needs.
    fn factor(
        &self,
        input: usize,
        mut hessian: Hessian<M>,
        is_tied: bool,
    ) -> Result<Factorization<M::Matrix>> {
        if self.matrices[input].iter().any(|matrix| matrix.has_codebook) {
            hessian.keep_vectors_whole();
        }
        hessian.factor(is_tied, self.runner.progress)
    }

    /// Rounds an input's matrices, and puts the result in the quantized model.
    fn quantize(&self, inputs: &[InputStop], all: &mut [Sides<M>]) -> Result<()> {
        let (runner, input) = (self.runner, &inputs[0]);
        let all_rows = all.len() * rows(all[0].tokens);
        let found;
        let (hessian, shift) = match self.given_shift.filter(|_| input.step == 0) {
            Some(shift) => (self.hessian_alone(input, &all[0])?, shift),
            None => {
                let hessian;
                (hessian, found) = self.regress(inputs, all)?;
                (hessian, &found)
            }
        };
        let factored = self.factor(input.number, hessian, false)?;
        let matrices = &self.matrices[input.number];
        let rounded = self.quantizer.quantize(matrices, &factored, shift, true)?;
        let rounded = Vec::from_iter(rounded.into_iter().map(|(id, it)| (id, Arc::new(it))));
        for (input, Sides { quantized, .. }) in inputs.iter().zip(all) {
            quantized.weights.matrices.extend(rounded.iter().cloned());
            let steps = &quantized.weights.layer.steps;
            if let Some(output) = &input.output
                && self.can_wait_after(&steps[..output.end], all_rows)
            {
                quantized.advance_to(runner, output.end)?;
            }
        }
        Ok(())
    }

    /// The head's input is examined even if the head is not quantized, so that a model that
    /// computes NaN is refused.
    pub fn head(&self, activations: Activations<M::Matrix>) -> Result<()> {
        let Runner { math, model, progress, .. } = *self.runner;
        let number = model.spec().last_input();
        let value = model.spec().head_input;
        let Activations { original, quantized, tokens } = activations;
        let mut regression =
            Regression::new(math, value.width, value.width, rows(&tokens), tokens.len())?;
        for ((wanted, got), tokens) in original.into_iter().zip(quantized).zip(tokens) {
            progress.check()?;
            let errors = math.subtract(wanted.get(value), math.copy(got.get(value))?)?;
            regression.add(got.get(value), &errors, tokens.emphasis)?;
        }
        let (hessian, found) = self.solve(number, regression)?;
        // A shift would change the embedding too.
        let shift = found.filter(|_| !model.is_tied).map_or(Shift::None, Shift::OfInputs);
        let factored = self.factor(number, hessian, model.is_tied)?;
        self.quantizer.quantize(&self.matrices[number], &factored, &shift, false).map(drop)
    }
}

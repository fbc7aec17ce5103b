//! The backward pass, a layer at a time. It finds the gradients of activations, and shows them to a visitor.
//!
//! Some steps are approximated. A recurrence passes its gradient straight to its values, and attention
//! passes none to its biases. A mixture whose experts are too large to be loaded together passes none
//! on, which leaves what the residual stream carries past it.

use std::collections::{HashMap, HashSet};

use super::routing::logit_gradient;
use super::{Batch, Loaded, Model, Runner};
use crate::engine::base::error::Result;
use crate::engine::math::{Binary, Gradients, Runs, Unary};
use crate::engine::spec::{Experts, Op, Step, Value, WeightId};

/// The gradient of each value that a later step has read, by its id.
pub type ValueGradients<T> = HashMap<usize, T>;

/// What the backward pass shows its visitor.
pub enum Visited<'a, T> {
    /// Each of the weights in `shares` has multiplied so many of the rows of `inputs`, in order.
    Product {
        shares: &'a [(WeightId, usize)],
        inputs: &'a T,
        gradient: &'a T,
    },
    Mixture {
        mixture: &'a Experts,
        gradient: &'a T,
    },
}

pub type Visitor<'v, T> = dyn FnMut(Visited<T>) -> Result<()> + 'v;

pub struct Backward<'a, M: Gradients> {
    runner: &'a Runner<'a, M>,
    /// RoPE's tables, with the opposite angles.
    rope_tables: Vec<M::Matrix>,
    /// The values that are the same for all tokens.
    constants: HashSet<usize>,
}

/// Where the steps of one batch put their gradients.
struct Accumulator<'a, M: Gradients> {
    math: &'a M,
    constants: &'a HashSet<usize>,
    pending: &'a mut ValueGradients<M::Matrix>,
}

impl<M: Gradients> Accumulator<'_, M> {
    fn add(&mut self, value: Value, gradient: impl FnOnce() -> Result<M::Matrix>) -> Result<()> {
        if self.constants.contains(&value.id) {
            return Ok(());
        }
        let mut sum = gradient()?;
        if let Some(earlier) = self.pending.remove(&value.id) {
            sum = self.math.combine(sum, Binary::Add, &earlier)?;
        }
        self.pending.insert(value.id, sum);
        Ok(())
    }
}

impl<'a, M: Gradients> Backward<'a, M> {
    pub fn new(runner: &'a Runner<'a, M>, length: usize) -> Result<Self> {
        let spec = runner.model.spec();
        let tables = spec.ropes.iter().map(|rope| {
            let mut table = rope.table(length);
            let sines = table.chunks_mut(rope.dims / 2).skip(1).step_by(2);
            sines.flatten().for_each(|sine| *sine = -*sine);
            runner.math.upload(table, rope.dims)
        });
        let mut constants = HashSet::new();
        let first_experts = spec.body.iter().flat_map(|layer| layer.inner().take(1));
        for Step { op, output, .. } in spec.steps().chain(first_experts.flat_map(|it| &it.steps)) {
            let reads_tokens = matches!(op, Op::Embed(_) | Op::ReadRows { .. });
            if !reads_tokens && op.inputs().iter().all(|input| constants.contains(&input.id)) {
                constants.insert(output.id);
            }
        }
        Ok(Self { runner, rope_tables: tables.collect::<Result<_>>()?, constants })
    }

    /// Takes the batches through a layer, and adds to each one's tape what [`Self::replay`] needs: the
    /// values that pass from layer to layer, and the outputs of experts.
    pub fn record(
        &self,
        loaded: &Loaded<M>,
        batches: &mut [Batch<M::Matrix>],
        tapes: &mut [Batch<M::Matrix>],
    ) -> Result<()> {
        let mut first = 0;
        for steps in loaded.layer.steps.split_inclusive(|step| matches!(step.op, Op::Experts(_))) {
            self.runner.run_steps(loaded, first..first + steps.len(), batches, None)?;
            first += steps.len();
            for (tape, batch) in tapes.iter_mut().zip(&*batches) {
                tape.values.extend(batch.values.clone());
            }
        }
        Ok(())
    }

    /// Returns the tape with all the values that a layer makes.
    pub fn replay(&self, loaded: &Loaded<M>, tape: &Batch<M::Matrix>) -> Result<Batch<M::Matrix>> {
        let (mut all, mut running) = (tape.clone(), tape.clone());
        for (number, Step { output, .. }) in loaded.layer.steps.iter().enumerate() {
            if !tape.values.contains_key(&output.id) {
                self.runner.advance(loaded, number..number + 1, &mut running)?;
                all.values.insert(output.id, running.values[&output.id].clone());
            }
        }
        Ok(all)
    }

    /// Takes the gradients from the end of a layer to its start. `visit` is shown the gradient at the
    /// output of each matrix and of each mixture.
    pub fn propagate(
        &self,
        loaded: &Loaded<M>,
        values: &Batch<M::Matrix>,
        pending: &mut ValueGradients<M::Matrix>,
        visit: &mut Visitor<M::Matrix>,
    ) -> Result<()> {
        let mut sums = Accumulator { math: self.runner.math, constants: &self.constants, pending };
        for step in loaded.layer.steps.iter().rev() {
            self.runner.progress.check()?;
            let Some(gradient) = sums.pending.remove(&step.output.id) else { continue };
            self.step(loaded, step, values, gradient, &mut sums, visit)?;
        }
        Ok(())
    }

    /// Runs the experts again, and takes the gradient through them and through the routing weights.
    fn mixture(
        &self,
        loaded: &Loaded<M>,
        (mixture, gradient): (&Experts, M::Matrix),
        values: &Batch<M::Matrix>,
        sums: &mut Accumulator<M>,
        visit: &mut Visitor<M::Matrix>,
    ) -> Result<()> {
        visit(Visited::Mixture { mixture, gradient: &gradient })?;
        if !self.runner.runs_at_once(loaded, mixture) {
            return Ok(());
        }
        let (math, expert, routing) = (self.runner.math, &mixture.experts[0], &mixture.routing);
        let (slots, inputs) = self.runner.fill_slots(mixture, values)?;
        let stacked = loaded.stacked(math, mixture, &slots)?;
        let inner = self.replay(&stacked, &inputs)?;
        let of_outputs = math.mix_rows(&gradient, &slots.rows, &slots.weights, 1)?;
        sums.add(routing.logits, || {
            let outputs = inner.get(expert.output);
            let products = math.combine(math.copy(&of_outputs)?, Binary::Multiply, outputs)?;
            let totals = Runs::Sum { run: 1, times: expert.output.width };
            let slopes = math.download(&math.rearrange(&products, totals)?)?;
            let (logits, experts) = (math.download(values.get(routing.logits))?, slots.experts());
            let of_token = |(logits, own): (&[f32], &[u32])| {
                let slope = |&slot: &u32| (experts[slot as usize] as usize, slopes[slot as usize]);
                logit_gradient(&routing.router, logits, &Vec::from_iter(own.iter().map(slope)))
            };
            let tokens =
                logits.chunks(routing.logits.width).zip(slots.of_tokens.chunks(slots.top_k));
            math.upload(tokens.flat_map(of_token).collect(), routing.logits.width)
        })?;
        let mut pending = ValueGradients::from([(expert.output.id, of_outputs)]);
        self.propagate(&stacked, &inner, &mut pending, visit)?;
        let ones = vec![1.0; slots.of_tokens.len()];
        let of_inputs = &pending[&expert.input.id];
        sums.add(mixture.input, || math.mix_rows(of_inputs, &slots.of_tokens, &ones, slots.top_k))
    }

    fn step(
        &self,
        loaded: &Loaded<M>,
        step: &Step,
        values: &Batch<M::Matrix>,
        gradient: M::Matrix,
        sums: &mut Accumulator<M>,
        visit: &mut Visitor<M::Matrix>,
    ) -> Result<()> {
        let math = self.runner.math;
        let rows = math.elements(&gradient) / step.output.width;
        match step.op {
            Op::Load(_) | Op::Embed(_) | Op::ReadRows { .. } | Op::LookUp { .. } => Ok(()),
            Op::Experts(ref mixture) => {
                self.mixture(loaded, (mixture, gradient), values, sums, visit)
            }
            Op::Scan { inputs, .. } => sums.add(inputs.values, || Ok(gradient)),
            Op::Linear { input, weight } => {
                let shares = &loaded.shares(weight, rows);
                visit(Visited::Product { shares, inputs: values.get(input), gradient: &gradient })?;
                sums.add(input, || math.matmul_gradient(&gradient, &loaded.segments(shares)))
            }
            Op::Elementwise { input, function, other } => {
                self.elementwise((input, function, other), values, gradient, sums)
            }
            Op::RmsNorm { input, run, gains, epsilon } => sums.add(input, || {
                let times = gains.map_or(1, |gains| input.width / gains.width);
                let gains = gains.map(|gains| {
                    math.rearrange(values.get(gains), Runs::Repeat { run: gains.width, times })
                });
                let gradient = match gains.transpose()? {
                    Some(gains) => math.combine(gradient, Binary::Multiply, &gains)?,
                    None => gradient,
                };
                self.rms_norm(gradient, values.get(input), run, epsilon)
            }),
            Op::Softmax { input, run } => {
                sums.add(input, || self.softmax(gradient, values.get(step.output), run))
            }
            Op::Delay { input, positions } => sums.add(input, || {
                let reach = positions * values.at.sequences;
                let mut padded = math.zeros(rows + reach, input.width)?;
                math.set_rows(&mut padded, 0, &gradient)?;
                math.select_rows(&padded, &Vec::from_iter(reach as u32..(rows + reach) as u32))
            }),
            Op::Rearrange { input, runs } => {
                sums.add(input, || self.rearrange(gradient, input, runs, rows))
            }
            Op::Rope { input, head_dim, table } => {
                let table = &self.rope_tables[table];
                sums.add(input, || math.rope(gradient, head_dim, table, values.at))
            }
            Op::Join { parts, runs } => {
                let run = step.output.width / runs;
                for (part, first) in parts.into_iter().zip([0, parts[0].width / runs]) {
                    let slice = Runs::Slice { run, first, count: part.width / runs };
                    sums.add(part, || math.rearrange(&gradient, slice))?;
                }
                Ok(())
            }
            Op::Attend { inputs, terms, attention } => {
                let seen = inputs.map(|input| values.get(input));
                let terms = terms.map(|term| values.get(term));
                let sequences = values.at.sequences;
                let found =
                    math.attention_gradients(&gradient, seen, terms, attention, sequences)?;
                sums.add(inputs.queries, || Ok(found.queries))?;
                sums.add(inputs.keys, || Ok(found.keys))?;
                sums.add(inputs.values, || Ok(found.values))
            }
            Op::Convolve { input, taps, dilation } => sums.add(input, || {
                let spacing = dilation * values.at.sequences;
                let mut padded = math.zeros(rows + (taps.width - 1) * spacing, input.width)?;
                math.set_rows(&mut padded, 0, &gradient)?;
                let mut reversed = math.download(values.get(taps))?;
                reversed.chunks_mut(taps.width).for_each(<[f32]>::reverse);
                math.convolve(&padded, &math.upload(reversed, taps.width)?, spacing)
            }),
        }
    }

    fn elementwise(
        &self,
        (input, function, other): (Value, Unary, Option<(Binary, Value)>),
        values: &Batch<M::Matrix>,
        mut gradient: M::Matrix,
        sums: &mut Accumulator<M>,
    ) -> Result<()> {
        let math = self.runner.math;
        if let Some((operation, other)) = other {
            sums.add(other, || {
                let terms = match operation {
                    Binary::Add => math.copy(&gradient)?,
                    Binary::Multiply => {
                        let inputs = math.copy(values.get(input))?;
                        math.elementwise(inputs, function, Some((Binary::Multiply, &gradient)))?
                    }
                };
                match input.width / other.width {
                    1 => Ok(terms),
                    times => math.rearrange(&terms, Runs::Sum { run: 1, times }),
                }
            })?;
            if operation == Binary::Multiply {
                gradient = math.combine(gradient, operation, values.get(other))?;
            }
        }
        sums.add(input, || match function {
            Unary::Identity => Ok(gradient),
            _ => math.function_gradient(gradient, values.get(input), function),
        })
    }

    /// With `s` as the softmax of a run, a gradient `g` becomes `s g - s sum(s g)`.
    fn softmax(&self, gradient: M::Matrix, shares: &M::Matrix, run: usize) -> Result<M::Matrix> {
        let math = self.runner.math;
        let products = math.combine(gradient, Binary::Multiply, shares)?;
        let totals = math.rearrange(&products, Runs::Sum { run: 1, times: run })?;
        math.subtract(&products, math.combine(math.copy(shares)?, Binary::Multiply, &totals)?)
    }

    /// With `n` as the normalized run, a gradient `g` becomes `(g - n mean(g n)) / rms`.
    fn rms_norm(
        &self,
        gradient: M::Matrix,
        input: &M::Matrix,
        run: usize,
        epsilon: f32,
    ) -> Result<M::Matrix> {
        let math = self.runner.math;
        let normalized = math.rms_norm(input, run, None, epsilon)?;
        let products = math.combine(math.copy(&gradient)?, Binary::Multiply, &normalized)?;
        let totals = math.rearrange(&products, Runs::Sum { run: 1, times: run })?;
        let mean = Unary::Scale(-(run as f32).recip());
        let along = math.elementwise(normalized, mean, Some((Binary::Multiply, &totals)))?;
        let across = math.combine(gradient, Binary::Add, &along)?;
        math.combine(across, Binary::Multiply, &math.inverse_rms(input, run, epsilon)?)
    }

    fn rearrange(
        &self,
        mut gradient: M::Matrix,
        input: Value,
        runs: Runs,
        rows: usize,
    ) -> Result<M::Matrix> {
        let math = self.runner.math;
        match runs {
            Runs::Repeat { run, times } => math.rearrange(&gradient, Runs::Sum { run, times }),
            Runs::Sum { run, times } => math.rearrange(&gradient, Runs::Repeat { run, times }),
            Runs::Slice { run, first, count } => {
                let runs = input.width / run;
                let zeros = |count| math.zeros(rows, runs * count);
                if first > 0 {
                    gradient = math.join([&zeros(first)?, &gradient], runs)?;
                }
                if first + count < run {
                    gradient = math.join([&gradient, &zeros(run - first - count)?], runs)?;
                }
                Ok(gradient)
            }
        }
    }
}

/// The kinds of block in a model whose gradients are approximated.
pub fn approximated(model: &Model) -> Vec<&'static str> {
    let layers = &model.spec().body;
    let has = |is_kind: fn(&Op) -> bool| {
        layers.iter().flat_map(|layer| &layer.steps).any(|step| is_kind(&step.op))
    };
    let kinds = [
        ("mixtures of so many experts", !layers.iter().all(|it| model.loads_experts_together(it))),
        ("recurrences", has(|op| matches!(op, Op::Scan { .. }))),
        (
            "biases by distance",
            has(|op| matches!(op, Op::Attend { terms, .. } if terms.by_distance.is_some())),
        ),
    ];
    kinds.into_iter().filter_map(|(name, is_there)| is_there.then_some(name)).collect()
}

//! The forward pass: carries out the steps of a spec on a device.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;

use super::{Batch, DecodeCache, Loaded, Model, route, tables};
use crate::engine::base::Progress;
use crate::engine::base::error::{Error, Result};
use crate::engine::math::{ActivationFormat, ActivationScale, AttentionSettings, Math};
use crate::engine::scheme::ValueType;
use crate::engine::spec::{Activation, Expert, Experts, Layer, Op, Step, Value};

const FP8_SOFTMAX_WEIGHTS: ActivationFormat =
    ActivationFormat { value: ValueType::E4M3, run: None, scale: ActivationScale::Peak };

/// A hook is shown an activation before it is used, and may give another in its place.
pub type Hook<'a, T> = dyn Fn(Activation, &T) -> Result<Option<T>> + Sync + 'a;

/// A model on a device. It holds none of the weights: callers load what they need.
pub struct Runner<'a, M: Math> {
    pub math: &'a M,
    pub model: &'a Model,
    pub progress: &'a Progress,
    pub hook: Option<&'a Hook<'a, M::Matrix>>,
    rope_tables: Vec<M::Matrix>,
}

impl<'a, M: Math> Runner<'a, M> {
    /// Sequences may have up to `length` tokens.
    pub fn new(
        math: &'a M,
        model: &'a Model,
        length: usize,
        progress: &'a Progress,
    ) -> Result<Self> {
        let tables =
            model.spec().ropes.iter().map(|rope| math.upload(rope.table(length), rope.dims));
        Ok(Self { math, model, progress, hook: None, rope_tables: tables.collect::<Result<_>>()? })
    }

    /// Makes a runner on another stream of the device. It runs only experts, which know no
    /// positions.
    pub fn for_experts(&self, math: &'a M) -> Self {
        Self { math, rope_tables: Vec::new(), ..*self }
    }

    /// Takes the batches through a layer. A cache serves a single batch.
    pub fn run(
        &self,
        loaded: &Loaded<M>,
        batches: &mut [Batch<M::Matrix>],
        cache: Option<&mut DecodeCache<M::Matrix>>,
    ) -> Result<()> {
        self.run_steps(loaded, 0..loaded.layer.steps.len(), batches, cache)
    }

    /// Takes one batch through some of a layer's steps.
    pub fn advance(
        &self,
        loaded: &Loaded<M>,
        steps: Range<usize>,
        batch: &mut Batch<M::Matrix>,
    ) -> Result<()> {
        self.run_steps(loaded, steps, std::slice::from_mut(batch), None)
    }

    pub fn run_steps(
        &self,
        loaded: &Loaded<M>,
        steps: Range<usize>,
        batches: &mut [Batch<M::Matrix>],
        mut cache: Option<&mut DecodeCache<M::Matrix>>,
    ) -> Result<()> {
        // Experts take all batches at once, so that each is loaded once.
        let is_plain = |step: &Step| !matches!(step.op, Op::Experts(_));
        let steps = &loaded.layer.steps[steps];
        for steps in steps.chunk_by(|first, second| is_plain(first) && is_plain(second)) {
            if let Op::Experts(mixture) = &steps[0].op {
                let outputs = self.mix_experts(loaded, mixture, batches)?;
                for (batch, output) in batches.iter_mut().zip(outputs) {
                    batch.record(&steps[0], Arc::new(output));
                }
                continue;
            }
            for batch in batches.iter_mut() {
                for step in steps {
                    self.progress.check()?;
                    let output = match step.op {
                        Op::Load(weight) => loaded.vectors[&weight].clone(),
                        _ => Arc::new(self.compute(loaded, step, batch, cache.as_deref_mut())?),
                    };
                    batch.record(step, output);
                }
            }
        }
        Ok(())
    }

    /// Returns each batch's output. Experts that have to be loaded run one after the other.
    fn mix_experts<'m>(
        &self,
        loaded: &Loaded<M>,
        mixture: &'m Experts,
        batches: &[Batch<M::Matrix>],
    ) -> Result<Vec<M::Matrix>> {
        // A hook has to be shown each expert's activations apart.
        if self.hook.is_none() && self.runs_at_once(loaded, mixture) {
            return batches.iter().map(|batch| self.mix_at_once(loaded, mixture, batch)).collect();
        }
        let routes = route(self.math, &mixture.routing, batches)?;
        let inputs = Batch::join(self.math, batches, mixture.input)?;
        let mut outputs = self.math.zeros(Batch::rows(batches), mixture.input.width)?;
        let used = mixture.experts.iter().zip(&routes).filter(|(_, route)| !route.rows.is_empty());
        let used = Vec::from_iter(used);
        let groups = || used.chunks(self.model.experts_at_once(mixture));
        let load = |group: &[(&'m Expert, _)]| {
            let steps = group.iter().flat_map(|(expert, _)| &expert.layer.steps);
            self.load_steps(&group[0].0.layer, steps, Some(loaded))
        };
        // Some experts are loaded while those before them run.
        thread::scope(|scope| -> Result<()> {
            let (sender, arrivals) = mpsc::sync_channel(0);
            scope.spawn(move || groups().try_for_each(|group| sender.send(load(group)).ok()));
            for group in groups() {
                let mut weights = arrivals.recv().unwrap_or(Err(Error::Cancelled))?;
                for (expert, route) in group {
                    weights.layer = &expert.layer;
                    for (rows, shares) in route.parts() {
                        let rows_in = self.math.select_rows(&inputs, rows)?;
                        let mut batch = [Batch::of_expert(expert, rows_in)];
                        self.run(&weights, &mut batch, None)?;
                        self.math.add_rows(
                            &mut outputs,
                            rows,
                            shares,
                            batch[0].get(expert.output),
                        )?;
                    }
                }
            }
            Ok(())
        })?;
        drop(inputs);
        Batch::split(self.math, &outputs, 0, batches)
    }

    /// Takes the batches through every layer but the head.
    pub fn run_body(&self, batches: &mut [Batch<M::Matrix>]) -> Result<()> {
        for layer in &self.model.spec().body {
            self.run(&self.load(layer)?, batches, None)?;
            self.count(layer, Batch::rows(batches));
        }
        Ok(())
    }

    /// The batch has to have passed the body.
    pub fn logits(&self, head: &Loaded<M>, batch: &Batch<M::Matrix>) -> Result<Arc<M::Matrix>> {
        let mut batches = [batch.clone()];
        self.run(head, &mut batches, None)?;
        Ok(batches[0].values[&self.model.spec().logits.id].clone())
    }

    pub fn value(&self, id: usize) -> Value {
        let mut made = self.model.spec().steps().map(|step| step.output);
        made.find(|value| value.id == id).expect("a step made it")
    }

    /// Records that so many tokens have passed a layer.
    pub fn count(&self, layer: &Layer, tokens: usize) {
        self.progress.advance(self.model.layer_work(layer) * tokens as u64);
    }

    fn compute(
        &self,
        loaded: &Loaded<M>,
        step: &Step,
        batch: &mut Batch<M::Matrix>,
        mut cache: Option<&mut DecodeCache<M::Matrix>>,
    ) -> Result<M::Matrix> {
        let math = self.math;
        match step.op {
            Op::Load(_) | Op::Experts(_) => unreachable!("`run_steps` takes these steps itself"),
            Op::Embed(weight) => math.look_up(&loaded.matrices[&weight], batch.current_tokens()),
            Op::LookUp { table, by } => math.look_up(&loaded.matrices[&table], &batch.rows_by(by)),
            Op::Linear { input, weight } => {
                let replaced = self.hooked(Activation::InputOf(weight), batch.get(input))?;
                let inputs = replaced.as_ref().unwrap_or(batch.get(input));
                match loaded.segments.get(&weight) {
                    Some(shares) => math.matmul_segments(inputs, &loaded.segments(shares)),
                    None => math.matmul(inputs, &loaded.matrices[&weight]),
                }
            }
            Op::Elementwise { input, function, other } => {
                let other =
                    other.map(|(operation, other)| (operation, batch.values[&other.id].clone()));
                let other = other.as_ref().map(|(operation, other)| (*operation, &**other));
                math.elementwise(self.take(step, batch, input)?, function, other)
            }
            Op::RmsNorm { input, run, gains, epsilon } => {
                math.rms_norm(batch.get(input), run, gains.map(|gains| batch.get(gains)), epsilon)
            }
            Op::Softmax { input, run } => math.softmax(self.take(step, batch, input)?, run),
            Op::Rearrange { input, runs } => math.rearrange(batch.get(input), runs),
            Op::Rope { input, head_dim, table } => {
                let heads = self.take(step, batch, input)?;
                math.rope(heads, head_dim, &self.rope_tables[table], batch.at)
            }
            Op::Join { parts, runs } => math.join(parts.map(|part| batch.get(part)), runs),
            Op::ReadRows { ref parts, ref ngrams } => {
                let rows = tables::read_rows(self.model, parts, ngrams.as_ref(), batch)?;
                math.upload(rows, step.output.width)
            }
            Op::Attend { inputs, terms, attention } => {
                let mut seen = inputs.map(|input| batch.get(input));
                if self.model.spec().is_bidirectional {
                    return math.attend_both_ways(seen, attention, batch.at.sequences);
                }
                if let Some(cache) = cache {
                    [seen.keys, seen.values] =
                        cache.append(math, step, [inputs.keys, inputs.values], batch)?;
                }
                let queries = self.hooked(Activation::Queries(step.output.id), seen.queries)?;
                let keys = self.hooked(Activation::Keys(step.output.id), seen.keys)?;
                let values = self.hooked(Activation::Values(step.output.id), seen.values)?;
                seen.queries = queries.as_ref().unwrap_or(seen.queries);
                seen.keys = keys.as_ref().unwrap_or(seen.keys);
                seen.values = values.as_ref().unwrap_or(seen.values);
                // A kernel that takes its queries in FP8 makes both of its products in FP8.
                let weight_format = queries.is_some().then_some(FP8_SOFTMAX_WEIGHTS);
                let attention = AttentionSettings { weight_format, ..attention };
                math.attend(seen, terms.map(|term| batch.get(term)), attention, batch.at)
            }
            Op::Convolve { input, taps, dilation } => {
                let spacing = dilation * batch.at.sequences;
                let reach = (taps.width - 1) * spacing;
                let padded = self.after_earlier_rows(step, batch, input, reach, cache)?;
                math.convolve(&padded, batch.get(taps), spacing)
            }
            Op::Delay { input, positions } => {
                let reach = positions * batch.at.sequences;
                let padded = self.after_earlier_rows(step, batch, input, reach, cache)?;
                math.select_rows(&padded, &Vec::from_iter(0..batch.current_tokens().len() as u32))
            }
            Op::Scan { inputs, decays, rates, key_dim } => {
                let empty = || math.zeros(batch.at.sequences, key_dim * inputs.values.width);
                let cached = cache.as_mut().and_then(|cache| cache.take_state(step));
                let mut state = cached.map_or_else(empty, Ok)?;
                let inputs = inputs.map(|input| batch.get(input));
                let rates = rates.map(|rates| batch.get(rates));
                let output = math.scan(inputs, batch.get(decays), rates, &mut state)?;
                if let Some(cache) = cache {
                    cache.keep_state(step, state);
                }
                Ok(output)
            }
        }
    }

    /// Returns the input's rows after the `reach` rows that came before them. Those are zeros at the
    /// start of the sequences.
    fn after_earlier_rows(
        &self,
        step: &Step,
        batch: &Batch<M::Matrix>,
        input: Value,
        reach: usize,
        cache: Option<&mut DecodeCache<M::Matrix>>,
    ) -> Result<M::Matrix> {
        let (math, rows) = (self.math, batch.current_tokens().len());
        let mut padded = math.zeros(reach + rows, input.width)?;
        math.set_rows(&mut padded, reach, batch.get(input))?;
        if let Some(cache) = cache.filter(|_| reach > 0) {
            if let Some(earlier) = cache.take_state(step) {
                math.set_rows(&mut padded, 0, &earlier)?;
            }
            let latest = Vec::from_iter(rows as u32..(rows + reach) as u32);
            cache.keep_state(step, math.select_rows(&padded, &latest)?);
        }
        Ok(padded)
    }

    fn hooked(&self, activation: Activation, values: &M::Matrix) -> Result<Option<M::Matrix>> {
        self.hook.map_or(Ok(None), |hook| hook(activation, values))
    }

    /// Returns an input for an operation to overwrite. It is copied unless nothing else will read
    /// it.
    fn take(&self, step: &Step, batch: &mut Batch<M::Matrix>, input: Value) -> Result<M::Matrix> {
        let shared = batch.values[&input.id].clone();
        if step.last_uses.iter().any(|value| value.id == input.id) {
            batch.values.remove(&input.id);
        }
        Arc::try_unwrap(shared).or_else(|shared| self.math.copy(&shared))
    }
}

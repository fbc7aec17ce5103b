//! The forward pass: carries out the steps of a spec on a device.

use std::collections::HashMap;
use std::sync::Arc;

use super::batch::Entry;
use super::{Batch, Cache, Model};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::math::{Math, Qkv, Window};
use crate::engine::spec::{Layer, Op, Step, Value, WeightId};
use crate::engine::tensor::{FloatReader, Tensor};

/// A model on a device. It holds none of the weights: callers load what they need.
pub struct Runner<'a, M: Math> {
    pub math: &'a M,
    pub model: &'a Model,
    pub progress: &'a Progress,
    rope_tables: Vec<M::Matrix>,
}

/// A layer with its weights on the device.
pub struct Loaded<'a, M: Math> {
    layer: &'a Layer,
    pub matrices: HashMap<WeightId, M::Weights>,
    vectors: HashMap<WeightId, Arc<M::Matrix>>,
}

/// Watches a run.
pub trait Observer<T> {
    /// Called with the rows of each of the spec's inputs, by its number.
    fn input(&mut self, _number: usize, _rows: &T) -> Result<()> {
        Ok(())
    }
}

impl<T> Observer<T> for () {}

impl<'a, M: Math> Runner<'a, M> {
    /// For sequences of `length` tokens.
    pub fn new(
        math: &'a M,
        model: &'a Model,
        length: usize,
        progress: &'a Progress,
    ) -> Result<Self> {
        let tables =
            model.spec().ropes.iter().map(|rope| math.upload(rope.table(length), rope.dims));
        Ok(Self { math, model, progress, rope_tables: tables.collect::<Result<_>>()? })
    }

    pub fn load_matrix(&self, tensor: &Tensor) -> Result<M::Weights> {
        self.progress.check()?;
        self.math.load_weights(&FloatReader::new(tensor)?, tensor.shape[1] as usize)
    }

    fn load_vector(&self, weight: WeightId) -> Result<Arc<M::Matrix>> {
        let tensor = &self.model.weights[weight];
        let cols = self.model.spec().weights[weight].columns();
        let rows = tensor.elements() as usize / cols;
        self.math.load(&FloatReader::new(tensor)?, 0..rows, cols).map(Arc::new)
    }

    pub fn load<'l>(&self, layer: &'l Layer) -> Result<Loaded<'l, M>> {
        let mut loaded = Loaded { layer, matrices: HashMap::new(), vectors: HashMap::new() };
        for step in &layer.steps {
            if let Some(weight) = step.op.matrix() {
                loaded.matrices.insert(weight, self.load_matrix(&self.model.weights[weight])?);
            } else if let Op::Load(weight) = step.op {
                loaded.vectors.insert(weight, self.load_vector(weight)?);
            }
        }
        Ok(loaded)
    }

    /// Takes the batches through a layer. A cache serves a single batch.
    pub fn run(
        &self,
        loaded: &Loaded<M>,
        batches: &mut [Batch<M::Matrix>],
        mut cache: Option<&mut Cache<M::Matrix>>,
        observer: &mut dyn Observer<M::Matrix>,
    ) -> Result<()> {
        for batch in batches {
            self.progress.check()?;
            for step in &loaded.layer.steps {
                self.show_input(step, batch, observer)?;
                self.step(loaded, step, batch, cache.as_deref_mut())?;
            }
        }
        Ok(())
    }

    /// Takes the batches through every layer but the head.
    pub fn run_body(&self, batches: &mut [Batch<M::Matrix>]) -> Result<()> {
        for layer in &self.model.spec().body {
            self.run(&self.load(layer)?, batches, None, &mut ())?;
            self.count(batches.iter().map(|batch| batch.tokens.len()).sum());
        }
        Ok(())
    }

    /// Of a batch that has passed the body.
    pub fn logits(&self, head: &Loaded<M>, batch: &Batch<M::Matrix>) -> Result<Arc<M::Matrix>> {
        let mut batches = [batch.clone()];
        self.run(head, &mut batches, None, &mut ())?;
        Ok(batches[0].values[&self.model.spec().logits.id].clone())
    }

    /// Records that so many tokens have passed one layer.
    pub fn count(&self, tokens: usize) {
        self.progress.advance(self.model.work(tokens) / self.model.spec().body.len() as u64);
    }

    /// An input is shown once, before the first of its readers.
    fn show_input(
        &self,
        step: &Step,
        batch: &Batch<M::Matrix>,
        observer: &mut dyn Observer<M::Matrix>,
    ) -> Result<()> {
        let spec = self.model.spec();
        if let Op::Linear { input, weight } = step.op
            && let Some(number) = spec.weights[weight].input
            && spec.inputs[number].readers[0] == weight
        {
            observer.input(number, batch.get(input))?;
        }
        Ok(())
    }

    fn step(
        &self,
        loaded: &Loaded<M>,
        step: &Step,
        batch: &mut Batch<M::Matrix>,
        cache: Option<&mut Cache<M::Matrix>>,
    ) -> Result<()> {
        let output = match step.op {
            Op::Load(weight) => loaded.vectors[&weight].clone(),
            _ => Arc::new(self.compute(loaded, step, batch, cache)?),
        };
        step.last_uses.iter().for_each(|value| drop(batch.values.remove(&value.id)));
        batch.values.insert(step.output.id, output);
        Ok(())
    }

    fn compute(
        &self,
        loaded: &Loaded<M>,
        step: &Step,
        batch: &mut Batch<M::Matrix>,
        cache: Option<&mut Cache<M::Matrix>>,
    ) -> Result<M::Matrix> {
        let math = self.math;
        match step.op {
            Op::Load(_) => unreachable!("`step` shares the loaded vector"),
            Op::Embed(weight) => math.look_up(&loaded.matrices[&weight], batch.current_tokens()),
            Op::Linear { input, weight } => {
                math.matmul(batch.get(input), &loaded.matrices[&weight])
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
            Op::Rearrange { input, runs } => math.rearrange(batch.get(input), runs),
            Op::Rope { input, head_dim, table } => math.rope(
                self.take(step, batch, input)?,
                head_dim,
                &self.rope_tables[table],
                batch.at,
            ),
            Op::Attend { inputs, sinks, attention } => {
                let mut seen = inputs.map(|input| batch.get(input));
                if let Some(cache) = cache {
                    let id = step.output.id;
                    self.remember(cache, (id, Entry::Keys), inputs.keys, batch)?;
                    self.remember(cache, (id, Entry::Values), inputs.values, batch)?;
                    let [keys, values] =
                        [Entry::Keys, Entry::Values].map(|entry| &cache.entries[&(id, entry)]);
                    seen = Qkv { keys, values, ..seen };
                }
                math.attend(seen, sinks.map(|sinks| batch.get(sinks)), attention, batch.at)
            }
        }
    }

    /// An input for an operation to overwrite. It is copied unless nothing else will read it.
    fn take(&self, step: &Step, batch: &mut Batch<M::Matrix>, input: Value) -> Result<M::Matrix> {
        let shared = batch.values[&input.id].clone();
        if step.last_uses.iter().any(|value| value.id == input.id) {
            batch.values.remove(&input.id);
        }
        Arc::try_unwrap(shared).or_else(|shared| self.math.copy(&shared))
    }

    /// Appends the batch's rows of a value to those of its earlier positions.
    fn remember(
        &self,
        cache: &mut Cache<M::Matrix>,
        key: (usize, Entry),
        value: Value,
        batch: &Batch<M::Matrix>,
    ) -> Result<()> {
        let Window { sequences, first_position } = batch.at;
        let known = cache.entries.remove(&key);
        let mut all =
            known.map_or_else(|| self.math.zeros(cache.length * sequences, value.width), Ok)?;
        self.math.set_rows(&mut all, first_position * sequences, batch.get(value))?;
        cache.entries.insert(key, all);
        Ok(())
    }
}

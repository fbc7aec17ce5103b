//! The forward pass.

use super::{EMBEDDING, HEAD, LINEARS, Model, Sequences, weight_name};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::math::{Attention, Binary, Math, Qkv, Unary, Window};
use crate::engine::tensor::FloatReader;

/// A model on a device. It holds none of the weights: callers load what they need.
pub struct Runner<'a, M: Math> {
    pub math: &'a M,
    pub model: &'a Model,
    pub progress: &'a Progress,
    turns: M::Matrix,
}

pub struct Layer<T> {
    /// Before attention, and after it.
    norms: [T; 2],
    /// Of each query head and each key head.
    head_norms: [Option<T>; 2],
    pub weights: Vec<T>,
    biases: Vec<Option<T>>,
}

pub struct Head<T> {
    norm: T,
    pub weights: T,
}

/// Some sequences on their way through the model.
pub struct Batch<T> {
    pub hidden: T,
    pub at: Window,
}

/// Is shown each of a layer's four inputs, with its number.
pub type Tap<'a, T> = &'a mut dyn FnMut(usize, &T) -> Result<()>;

impl<'a, M: Math> Runner<'a, M> {
    pub fn new(math: &'a M, model: &'a Model, progress: &'a Progress) -> Result<Self> {
        Ok(Self { math, model, progress, turns: math.upload(model.turns.clone(), model.head_dim)? })
    }

    pub fn load(&self, name: &str) -> Result<M::Matrix> {
        self.progress.check()?;
        let tensor = &self.model.tensors[name];
        let cols = tensor.shape[tensor.shape.len() - 1];
        let rows = (tensor.elements() / cols) as usize;
        self.math.load(&FloatReader::new(tensor)?, 0..rows, cols as usize)
    }

    pub fn layer(&self, layer: usize) -> Result<Layer<M::Matrix>> {
        let named = |part: &str| format!("model.layers.{layer}.{part}");
        let optional = |part: &str| {
            self.model
                .tensors
                .contains_key(&named(part))
                .then(|| self.load(&named(part)))
                .transpose()
        };
        let weights = (0..LINEARS.len()).map(|linear| self.load(&weight_name(layer, linear)));
        Ok(Layer {
            norms: [
                self.load(&named("input_layernorm.weight"))?,
                self.load(&named("post_attention_layernorm.weight"))?,
            ],
            head_norms: [
                optional("self_attn.q_norm.weight")?,
                optional("self_attn.k_norm.weight")?,
            ],
            weights: weights.collect::<Result<_>>()?,
            biases: LINEARS
                .iter()
                .map(|name| optional(&format!("{name}.bias")))
                .collect::<Result<_>>()?,
        })
    }

    pub fn head(&self) -> Result<Head<M::Matrix>> {
        Ok(Head { norm: self.load("model.norm.weight")?, weights: self.load(HEAD)? })
    }

    /// Batches of at most `tokens`, or of one sequence.
    pub fn embed(&self, text: &Sequences, tokens: usize) -> Result<Vec<Batch<M::Matrix>>> {
        let embedding = self.load(EMBEDDING)?;
        let batch = |part: Sequences| {
            let hidden = self.math.select_rows(&embedding, &part.by_position())?;
            Ok(Batch { hidden, at: Window { sequences: part.count(), first_position: 0 } })
        };
        text.parts(tokens).map(batch).collect()
    }

    /// Takes a batch through a layer, whose earlier keys and values are in `cache` if it has any.
    pub fn apply(
        &self,
        layer: &Layer<M::Matrix>,
        &Batch { ref hidden, at }: &Batch<M::Matrix>,
        cache: Option<&mut [M::Matrix; 2]>,
        tap: Tap<M::Matrix>,
    ) -> Result<Batch<M::Matrix>> {
        self.progress.check()?;
        let (math, Model { epsilon, head_dim, .. }) = (self.math, self.model);
        let add = |sum, term: &_| math.elementwise(sum, Unary::Identity, Some((Binary::Add, term)));
        let linear = |linear: usize, input: &M::Matrix| {
            let output = math.matmul(input, &layer.weights[linear])?;
            layer.biases[linear].iter().try_fold(output, add)
        };
        let turned = |which: usize, input: &M::Matrix| {
            let normalize = |heads, gains| math.rms_norm(&heads, *head_dim, Some(gains), *epsilon);
            let heads =
                layer.head_norms[which].iter().try_fold(linear(which, input)?, normalize)?;
            math.rope(heads, *head_dim, &self.turns, at)
        };

        let input = math.rms_norm(hidden, self.model.hidden, Some(&layer.norms[0]), *epsilon)?;
        tap(0, &input)?;
        let (queries, keys, values) = (turned(0, &input)?, turned(1, &input)?, linear(2, &input)?);
        let seen = match cache {
            None => [&keys, &values],
            Some([all_keys, all_values]) => {
                math.set_rows(all_keys, at.first_position * at.sequences, &keys)?;
                math.set_rows(all_values, at.first_position * at.sequences, &values)?;
                [&*all_keys, &*all_values]
            }
        };
        let scale = (*head_dim as f32).sqrt().recip();
        let attention = Attention { head_dim: *head_dim, scale, sliding_window: None };
        let inputs = Qkv { queries: &queries, keys: seen[0], values: seen[1] };
        let attended = math.attend(inputs, None, attention, at)?;
        tap(1, &attended)?;
        let hidden = add(linear(3, &attended)?, hidden)?;

        let input = math.rms_norm(&hidden, self.model.hidden, Some(&layer.norms[1]), *epsilon)?;
        tap(2, &input)?;
        let gated = math.elementwise(
            linear(4, &input)?,
            Unary::Silu,
            Some((Binary::Multiply, &linear(5, &input)?)),
        )?;
        tap(3, &gated)?;
        Ok(Batch { hidden: add(linear(6, &gated)?, &hidden)?, at })
    }

    pub fn step(
        &self,
        layer: &Layer<M::Matrix>,
        batch: &Batch<M::Matrix>,
    ) -> Result<Batch<M::Matrix>> {
        self.apply(layer, batch, None, &mut |_, _| Ok(()))
    }

    /// Each sequence by itself, after the last layer.
    pub fn through_layers(&self, text: &Sequences) -> Result<Vec<Batch<M::Matrix>>> {
        let mut batches = self.embed(text, 1)?;
        for layer in 0..self.model.layers {
            let layer = self.layer(layer)?;
            for batch in &mut batches {
                *batch = self.step(&layer, batch)?;
            }
            self.count(text.tokens.len());
        }
        Ok(batches)
    }

    pub fn head_input(
        &self,
        head: &Head<M::Matrix>,
        batch: &Batch<M::Matrix>,
    ) -> Result<M::Matrix> {
        self.progress.check()?;
        self.math.rms_norm(&batch.hidden, self.model.hidden, Some(&head.norm), self.model.epsilon)
    }

    pub fn logits(&self, head: &Head<M::Matrix>, batch: &Batch<M::Matrix>) -> Result<M::Matrix> {
        self.math.matmul(&self.head_input(head, batch)?, &head.weights)
    }

    /// Records that so many tokens have passed one layer.
    pub fn count(&self, tokens: usize) {
        self.progress.advance(self.model.work(tokens) / self.model.layers as u64);
    }
}

impl Model {
    /// What running `tokens` adds to the progress, in which quantizing a weight counts as one.
    pub fn work(&self, tokens: usize) -> u64 {
        const TOKENS_PER_QUANTIZING: u64 = 128;
        self.parameters * tokens as u64 / TOKENS_PER_QUANTIZING
    }
}

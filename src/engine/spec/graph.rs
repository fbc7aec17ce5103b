//! The steps of the forward pass. Each makes one value, and no value changes once it is made.

use std::collections::HashSet;

use super::WeightId;
use crate::engine::math::{Attention, Binary, Qkv, Runs, Unary};

/// A matrix with a row for each token, or one that [`Op::Load`] made.
#[derive(Clone, Copy, Default)]
pub struct Value {
    pub id: usize,
    pub width: usize,
}

/// Steps whose weights are loaded together.
#[derive(Default)]
pub struct Layer {
    pub steps: Vec<Step>,
}

pub struct Step {
    pub op: Op,
    pub output: Value,
    /// The inputs that no later step reads.
    pub last_uses: Vec<Value>,
}

/// [`crate::engine::math::Math`] says what each computes.
pub enum Op {
    /// A small weight, such as a bias, as a value.
    Load(WeightId),
    Embed(WeightId),
    Linear {
        input: Value,
        weight: WeightId,
    },
    Elementwise {
        input: Value,
        function: Unary,
        other: Option<(Binary, Value)>,
    },
    RmsNorm {
        input: Value,
        run: usize,
        gains: Option<Value>,
        epsilon: f32,
    },
    Rearrange {
        input: Value,
        runs: Runs,
    },
    /// `table` is a position in [`super::ModelSpec::ropes`].
    Rope {
        input: Value,
        head_dim: usize,
        table: usize,
    },
    Attend {
        inputs: Qkv<Value>,
        sinks: Option<Value>,
        attention: Attention,
    },
}

/// A value that linear layers multiply. Calibration sums one Hessian for each.
pub struct Input {
    pub width: usize,
    pub readers: Vec<WeightId>,
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        let with = |first: &[Value], more: Option<Value>| [first, more.as_slice()].concat();
        match *self {
            Self::Load(_) | Self::Embed(_) => Vec::new(),
            Self::Linear { input, .. }
            | Self::Rearrange { input, .. }
            | Self::Rope { input, .. } => vec![input],
            Self::Elementwise { input, other, .. } => with(&[input], other.map(|(_, other)| other)),
            Self::RmsNorm { input, gains, .. } => with(&[input], gains),
            Self::Attend { inputs: Qkv { queries, keys, values }, sinks, .. } => {
                with(&[queries, keys, values], sinks)
            }
        }
    }

    /// The weight that it multiplies by, or looks tokens up in.
    pub fn matrix(&self) -> Option<WeightId> {
        match *self {
            Self::Embed(weight) | Self::Linear { weight, .. } => Some(weight),
            _ => None,
        }
    }
}

/// Fills in each step's `last_uses`.
pub(super) fn mark_last_uses<'a>(steps: impl DoubleEndedIterator<Item = &'a mut Step>) {
    let mut read_later = HashSet::new();
    for step in steps.rev() {
        step.last_uses = step.op.inputs();
        step.last_uses.retain(|input| read_later.insert(input.id));
    }
}

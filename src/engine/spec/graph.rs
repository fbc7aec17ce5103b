//! The steps of the forward pass. Each makes one value, and no value changes once it is made.

use std::collections::HashSet;

use super::{Role, WeightId};
use crate::engine::math::{AttentionSettings, Binary, Qkv, Runs, ScoreTerms, Unary};

/// A matrix with a row for each token, or one that [`Op::Load`] made.
#[derive(Clone, Copy, Default)]
pub struct Value {
    pub id: usize,
    pub width: usize,
}

/// A server such as vLLM may quantize these operands at run time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    InputOf(WeightId),
    /// The number is the id of the attention step's output.
    Queries(usize),
    Keys(usize),
    Values(usize),
}

/// What picks a token's row of a small table.
#[derive(Clone, Copy)]
pub enum Lookup {
    Position,
    /// The type tells the second text of a pair from the first.
    TokenType,
}

impl Lookup {
    pub fn role(self) -> Role {
        match self {
            Self::Position => Role::PositionEmbedding,
            Self::TokenType => Role::TokenTypeEmbedding,
        }
    }
}

/// Steps whose weights are loaded together.
#[derive(Default)]
pub struct Layer {
    pub steps: Vec<Step>,
}

pub struct Step {
    pub op: Op,
    pub output: Value,
    /// No later step reads these inputs, so they can be freed.
    pub last_uses: Vec<Value>,
}

/// [`crate::engine::math::Math`] says what each computes.
pub enum Op {
    /// Loads a small weight, such as a bias, as a value.
    Load(WeightId),
    Embed(WeightId),
    LookUp {
        table: WeightId,
        by: Lookup,
    },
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
    Softmax {
        input: Value,
        run: usize,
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
        terms: ScoreTerms<Value>,
        attention: AttentionSettings,
    },
    /// Looks tokens up in a table too large to load, which may be in several parts.
    ReadRows {
        parts: Vec<WeightId>,
        ngrams: Option<Ngrams>,
    },
    Join {
        parts: [Value; 2],
        runs: usize,
    },
    /// The last tap reads the token itself, and the others every `dilation`th token before it.
    Convolve {
        input: Value,
        taps: Value,
        dilation: usize,
    },
    /// Gives each token the row of the one so many positions before it, or zeros.
    Delay {
        input: Value,
        positions: usize,
    },
    Scan {
        inputs: Qkv<Value>,
        decays: Value,
        rates: Option<Value>,
        key_dim: usize,
    },
    Experts(Box<Experts>),
}

/// Picks rows by hashing the last two tokens, the last three, and so on, each for several heads.
pub struct Ngrams {
    pub longest: usize,
    /// `multipliers` has an integer for each token of the longest n-gram, the next two for each head.
    pub multipliers: WeightId,
    pub sizes: WeightId,
    pub offsets: WeightId,
    /// No n-gram reaches back past this token, which also pads one that is too short.
    pub end_of_text: u32,
}

/// A mixture of experts. Each token's output is the weighted sum of its chosen experts'.
pub struct Experts {
    pub input: Value,
    pub routing: Routing,
    pub experts: Vec<Expert>,
}

pub struct Expert {
    /// This value holds the rows of the tokens that were routed to the expert.
    pub input: Value,
    pub layer: Layer,
    pub output: Value,
}

pub struct Routing {
    pub router: Router,
    pub logits: Value,
    pub selection_bias: Option<Value>,
    /// Each expert's routing weight is multiplied by its entry here.
    pub scales: Option<Value>,
}

#[derive(Clone, Copy)]
pub struct Router {
    pub scoring: Scoring,
    pub top_k: usize,
    /// A token's experts come from the `top_groups` groups whose two best scores sum highest.
    pub groups: usize,
    pub top_groups: usize,
    /// Whether the chosen experts' weights are divided by their sum.
    pub normalizes: bool,
    pub factor: f32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

impl Layer {
    pub fn mixtures(&self) -> impl Iterator<Item = &Experts> {
        self.steps.iter().filter_map(|step| match &step.op {
            Op::Experts(mixture) => Some(&**mixture),
            _ => None,
        })
    }

    /// Returns the layers of this layer's experts.
    pub fn inner(&self) -> impl Iterator<Item = &Layer> {
        self.mixtures().flat_map(|mixture| &mixture.experts).map(|expert| &expert.layer)
    }

    /// Returns this layer's matrices, without those of its experts.
    pub fn matrices(&self) -> impl Iterator<Item = WeightId> {
        self.steps.iter().filter_map(|step| step.op.matrix())
    }
}

/// A value that linear layers multiply. Calibration sums one Hessian for each.
pub struct LinearInput {
    pub width: usize,
    pub weights: Vec<WeightId>,
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        let with = |first: &[Value], more: Option<Value>| [first, more.as_slice()].concat();
        match *self {
            Self::Load(_) | Self::Embed(_) | Self::LookUp { .. } | Self::ReadRows { .. } => {
                Vec::new()
            }
            Self::Linear { input, .. }
            | Self::Softmax { input, .. }
            | Self::Rearrange { input, .. }
            | Self::Delay { input, .. }
            | Self::Rope { input, .. } => vec![input],
            Self::Elementwise { input, other, .. } => with(&[input], other.map(|(_, other)| other)),
            Self::RmsNorm { input, gains, .. } => with(&[input], gains),
            Self::Attend { inputs: Qkv { queries, keys, values }, terms, .. } => {
                let bias = terms.by_distance.into_iter().flat_map(|bias| [bias.mixes, bias.table]);
                [queries, keys, values].into_iter().chain(terms.sinks).chain(bias).collect()
            }
            Self::Join { parts, .. } => parts.to_vec(),
            Self::Convolve { input, taps, .. } => vec![input, taps],
            Self::Scan { inputs: Qkv { queries, keys, values }, decays, rates, .. } => {
                with(&[queries, keys, values, decays], rates)
            }
            Self::Experts(ref mixture) => {
                let Routing { logits, selection_bias, scales, .. } = mixture.routing;
                with(&with(&[mixture.input, logits], selection_bias), scales)
            }
        }
    }

    /// Returns the weight that has to be on the device for the operation.
    pub fn weight(&self) -> Option<WeightId> {
        if let Self::Load(weight) = *self { Some(weight) } else { self.matrix() }
    }

    /// Returns the weight that the operation multiplies by, or looks tokens up in.
    pub fn matrix(&self) -> Option<WeightId> {
        match *self {
            Self::Embed(weight) | Self::Linear { weight, .. } => Some(weight),
            Self::LookUp { table, .. } => Some(table),
            _ => None,
        }
    }
}

pub(super) fn mark_last_uses<'a>(steps: impl DoubleEndedIterator<Item = &'a mut Step>) {
    let mut read_later = HashSet::new();
    for step in steps.rev() {
        step.last_uses = step.op.inputs();
        step.last_uses.retain(|input| read_later.insert(input.id));
    }
}

//! One matrix or vector of a model, and where it is stored.

use crate::engine::tensor::Transform;

/// A position in [`super::ModelSpec::weights`].
pub type WeightId = usize;

/// A weight is the smallest part that any format stores by itself: it lies in one tensor, which
/// may hold several.
#[derive(Clone)]
pub struct Weight {
    /// Its tensor's name, or that which it would have if it were not stacked with other experts.
    pub name: String,
    pub role: Role,
    /// Whether it is the bias of the layer that has this role.
    pub is_bias: bool,
    pub layer: Option<usize>,
    pub expert: Option<usize>,
    /// A matrix is `[outputs, inputs]`.
    pub shape: Vec<u64>,
    /// In the checkpoint.
    pub place: Place,
    /// What it multiplies, if it is calibrated.
    pub input: Option<usize>,
}

/// How to get a weight from a set of tensors.
#[derive(Clone)]
pub struct Place {
    pub tensor: String,
    pub steps: Vec<Transform>,
}

impl Weight {
    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1] as usize
    }

    /// Whether it stands for all weights of its kind: a layer's first expert does for the others.
    pub fn is_representative(&self) -> bool {
        self.expert.unwrap_or(0) == 0
    }

    pub fn purpose(&self) -> Purpose {
        use Role::*;
        match self.role {
            _ if self.is_bias || self.shape.len() != 2 => Purpose::NotLinear,
            Embedding => Purpose::Embedding,
            Head => Purpose::Head,
            _ => Purpose::Linear,
        }
    }
}

/// What a weight does in its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    FinalNorm,
    Head,

    /// Before and after attention, or whatever else mixes the tokens.
    MixerNorm,
    MixerPostNorm,
    FeedForwardNorm,
    FeedForwardPostNorm,

    Query,
    Key,
    Value,
    /// All three in one matrix.
    QueryKeyValue,
    QueryNorm,
    KeyNorm,
    AttentionOutput,

    Gate,
    Up,
    /// The gate's rows, and then the up projection's.
    GateUp,
    Down,
}

/// What a tensor is for, as far as that decides how it may be quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Linear,
    Embedding,
    Head,
    Router,
    /// A vector, or a matrix that is no linear layer's.
    NotLinear,
    /// A matrix of which the name does not tell whether it is a linear layer's.
    Unknown,
    /// Part of a vision or audio tower.
    Tower,
    /// Runtimes compute it by themselves.
    Derived,
}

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
    /// Of the tensor there.
    pub stored_shape: Vec<u64>,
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

    /// Whether both are parts of one matrix, or do the same in two experts of a layer.
    pub fn is_of_kind(&self, other: &Self) -> bool {
        let are_experts = self.expert.is_some() && other.expert.is_some();
        self.name == other.name
            || (are_experts && (self.layer, self.role) == (other.layer, other.role))
    }

    pub fn purpose(&self) -> Purpose {
        use Role::*;
        match self.role {
            _ if self.is_bias || self.shape.len() != 2 => Purpose::NotLinear,
            Convolution | NgramConvolution => Purpose::NotLinear,
            Embedding | LayerEmbedding | NgramEmbedding => Purpose::Embedding,
            Head => Purpose::Head,
            Router | SharedExpertGate => Purpose::Router,
            DeltaRate | DeltaDecay | LayerInputProjection | IndexerQuery | IndexerKey
            | Streams(..) => Purpose::Sensitive,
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
    AttentionGate,
    AttentionOutput,
    Sinks,
    /// What picks the tokens that sparse attention sees.
    IndexerQuery,
    IndexerKey,
    IndexerQueryNorm,
    IndexerKeyNorm,

    /// The low-rank projections of latent attention.
    QueryDown,
    QueryLatentNorm,
    QueryUp,
    KeyValueDown,
    KeyValueLatentNorm,
    KeyUp,
    ValueUp,

    /// Of a delta net, a Mamba-2 mixer or a short convolution.
    MixerInput,
    Convolution,
    MixerOutput,
    DeltaGate,
    DeltaRate,
    DeltaDecay,
    /// `-exp(A_log)`.
    DecayRates,
    StepBias,
    Skip,
    StateNorm,

    Gate,
    Up,
    Down,

    Router,
    /// Added to the router's scores to choose the experts, but not to weigh them.
    SelectionBias,
    SharedGate,
    SharedUp,
    SharedDown,
    /// How much of the shared expert's output each token takes.
    SharedExpertGate,
    /// Into and out of the narrower space that latent experts work in.
    LatentDown,
    LatentUp,

    /// These serve experts that run beside a dense network.
    RouterNorm,
    ExpertScales,
    ExpertsNorm,
    ExpertsPostNorm,
    DensePostNorm,

    /// These give each layer an input of its own.
    LayerEmbedding,
    LayerInputProjection,
    LayerInputNorm,
    LayerInputGate,
    LayerInputOutput,
    LayerInputPostNorm,
    LayerScale,

    /// These embed hashed n-grams.
    NgramEmbedding,
    NgramHash,
    NgramKey,
    NgramValue,
    NgramKeyNorm,
    NgramQueryNorm,
    NgramConvolutionNorm,
    NgramConvolution,

    /// This mixes parallel residual streams.
    Streams(Site, StreamsPart),
}

/// What reads the residual streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    Mixer,
    FeedForward,
    Head,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StreamsPart {
    Norm,
    Down,
    Up,
    Inject,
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
    /// A small matrix that steers a mixer, whose errors cost far more than its bytes.
    Sensitive,
    /// Part of a vision or audio tower.
    Tower,
    /// Part of a layer for multi-token prediction (MTP), which only speculative decoding runs.
    Draft,
    /// Stored, but never read.
    Unused,
    /// Runtimes compute it by themselves.
    Derived,
}

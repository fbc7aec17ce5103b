//! One matrix or vector of a model, and where it is stored.

use crate::engine::tensor::Transform;

/// A position in [`super::ModelSpec::weights`].
pub type WeightId = usize;

/// A weight is the smallest part that any format stores by itself: it lies in one tensor, which
/// may hold several.
#[derive(Clone)]
pub struct Weight {
    /// This is the tensor's name. A stacked expert gets the name that it would have unstacked.
    pub name: String,
    pub role: Role,
    /// Whether the weight is the bias of the layer that has this role.
    pub is_bias: bool,
    pub layer: Option<usize>,
    pub expert: Option<usize>,
    /// A matrix is `[outputs, inputs]`.
    pub shape: Vec<u64>,
    /// The checkpoint stores the weight here.
    pub place: Place,
    /// The tensor that `place` names has this shape.
    pub stored_shape: Vec<u64>,
    /// A calibrated matrix multiplies this entry of [`super::ModelSpec::inputs`].
    pub input: Option<usize>,
}

/// A weight results from applying `steps` to the tensor of this name.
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

    /// Whether the weight is no expert's, or belongs to the first expert, which represents the rest.
    pub fn is_representative(&self) -> bool {
        self.expert.unwrap_or(0) == 0
    }

    /// Whether both are parts of one matrix, or have the same role in two experts of a layer.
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
            DistanceTable | OperandTaps(_) | OutputTaps(_) | MessageQuery => Purpose::NotLinear,
            SinkProjection | OperandTapProjection(_) | Message(..) | DraftStreamProjection => {
                Purpose::Sensitive
            }
            QueryConvolution | KeyConvolution | ValueConvolution => Purpose::NotLinear,
            IndexerPoolGate | IndexerPoolPositions => Purpose::NotLinear,
            DecayDown | DecayUp | DeltaGateDown | DeltaGateUp => Purpose::Sensitive,
            Embedding | LayerEmbedding | NgramEmbedding => Purpose::Embedding,
            PositionEmbedding | TokenTypeEmbedding => Purpose::Embedding,
            Pooler | Classifier => Purpose::Sensitive,
            Head => Purpose::Head,
            Router | SharedExpertGate => Purpose::Router,
            DeltaRate | DeltaDecay | LayerInputProjection | IndexerQuery | IndexerKey
            | IndexerHeadWeights | Streams(..) => Purpose::Sensitive,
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

    /// An encoder adds these two to the tokens' embeddings, and normalizes the sum.
    PositionEmbedding,
    TokenTypeEmbedding,
    EmbeddingNorm,
    /// These make a reranker's score of the first token's state.
    Pooler,
    Classifier,

    /// A mixer is attention, or whatever else mixes the tokens. These norms come before and after it.
    MixerNorm,
    MixerPostNorm,
    FeedForwardNorm,
    FeedForwardPostNorm,

    Query,
    Key,
    Value,
    QueryKeyValue,
    QueryNorm,
    KeyNorm,
    AttentionGate,
    AttentionOutput,
    Sinks,
    /// The indexer picks the tokens that sparse attention sees.
    IndexerQuery,
    IndexerKey,
    IndexerQueryNorm,
    IndexerKeyNorm,
    IndexerKeyBias,
    /// This weighs the scores of the indexer's heads.
    IndexerHeadWeights,
    /// These pool the keys of neighbouring tokens.
    IndexerPoolGate,
    IndexerPoolPositions,

    /// These belong to attention that has a learned bias for each distance.
    DistanceMixes,
    DistanceScales,
    DistanceTable,
    QueryScales,
    SinkProjection,
    /// These serve attention whose queries, keys and values each have an input of their own.
    OperandNorm(Operand),
    /// These are short convolutions, and what makes their taps depend on the token.
    OperandTaps(Operand),
    OperandTapProjection(Operand),
    OutputTaps(Site),
    /// These bring a repeated layer the messages from its previous pass.
    MessageQuery,
    Message(Operand, MessagePart),

    /// These belong to multi-head latent attention (MLA).
    QueryDown,
    QueryLatentNorm,
    QueryUp,
    KeyValueDown,
    KeyValueLatentNorm,
    KeyUp,
    ValueUp,

    /// These belong to a recurrent mixer: a delta net, a state space model or a short convolution.
    MixerInput,
    Convolution,
    MixerOutput,
    DeltaGate,
    DeltaRate,
    DeltaDecay,
    /// The value is `-exp(A_log)`.
    DecayRates,
    StepBias,
    Skip,
    StateNorm,
    /// These belong to a delta net with separate convolutions, and with low-rank decays and gates.
    QueryConvolution,
    KeyConvolution,
    ValueConvolution,
    DecayDown,
    DecayUp,
    DeltaGateDown,
    DeltaGateUp,

    Gate,
    Up,
    Down,

    Router,
    /// This is added to the router's scores to choose the experts, but not to weigh them.
    SelectionBias,
    SharedGate,
    SharedUp,
    SharedDown,
    /// This decides how much of the shared expert's output each token takes.
    SharedExpertGate,
    /// These project into and out of the narrower space that latent experts work in.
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

    /// These merge a draft layer's two inputs. With several streams, each passes the projection.
    DraftEmbeddingNorm,
    DraftStateNorm,
    DraftProjection,
    DraftStreamProjection,

    /// These mix parallel residual streams (hyper-connections).
    Streams(Site, StreamsPart),
}

/// Names the block that reads the parallel residual streams.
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
    /// One matrix makes the logits of all mixing weights, which get a scale and a base.
    Mixes,
    Scales,
    Base,
    Query,
}

/// Names what a layer makes of one of its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Query,
    Key,
    Value,
    FeedForward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MessagePart {
    Down,
    Forget,
    Gain,
}

/// What a tensor is for, as far as that decides how it may be quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Linear,
    Embedding,
    Head,
    Router,
    /// The tensor is a vector, or a matrix that belongs to no linear layer.
    NotLinear,
    /// The tensor is a small matrix whose errors cost far more than its bytes.
    Sensitive,
    /// The tensor belongs to a vision or audio encoder, which is called a tower.
    Tower,
    /// The tensor belongs to a layer for multi-token prediction (MTP), which only drafting runs.
    Draft,
    Unused,
    /// Runtimes compute the tensor from the settings, as they do RoPE's `inv_freq`.
    Derived,
}

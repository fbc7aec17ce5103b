//! The reasons that plans and reports give for what happens to a tensor.

use super::names::named_enum;

named_enum! {
    /// Why a tensor does not simply take the job's scheme.
    pub enum Reason {
        Integer = "integer",
        Boolean = "boolean",
        UnsupportedType = "unsupported_dtype",
        Empty = "empty",
        Scalar = "scalar",
        OneDimensional = "one_dimensional",
        WouldGrow = "would_grow",
        ShapeMismatch = "shape_mismatch",
        BlockAdjusted = "block_adjusted",
        Embedding = "embedding",
        OutputHead = "output_head",
        Rule = "rule",
        NotQuantized = "not_quantized",
        SameType = "same_dtype",
        ActivationScale = "activation_scale",
        OptimizerState = "optimizer_state",
        OutsideStateDict = "outside_state_dict",
        /// It is part of an adapter, or an adapter replaces it.
        Merged = "merged",
        Tied = "tied",
        TiedHead = "tied_head",
        Router = "router",
        VisionTower = "vision_tower",
        /// A layer for multi-token prediction (MTP).
        DraftLayer = "draft_layer",
        /// A small matrix that steers a mixer.
        Sensitive = "sensitive",
        /// The model never reads it.
        Unused = "unused",
        NotLinear = "not_linear",
        /// It holds a normalizer's figures, a scale for each channel or the like, and no weights.
        Statistics = "statistics",
        /// The GGUF mix gives it another type than most.
        Mix = "mix",
        /// llama.cpp keeps tensors of this kind in floats.
        NeedsFloats = "needs_floats",
        /// The runtime loads tensors of this kind only as integers.
        NeedsIntegers = "needs_integers",
        /// Its weights are too small for the scheme's scales.
        SmallWeights = "small_weights",
        /// The runtime computes it by itself.
        Derived = "derived",
        /// GGUF holds its values among the keys.
        InMetadata = "in_metadata",
        /// `target_bytes` chooses its type.
        Budget = "budget",
        /// It keeps the codes that it was released with.
        CarriedOver = "carried_over",
        /// The format stores it across the groups that it was released in, so it takes 8 bits.
        Regrouped = "regrouped",
        /// It keeps its type, and takes the global scale of the matrices that a server fuses it with.
        SharedScale = "shared_scale",
        /// The nodes that would decode it take most of what it would save.
        Small = "small",
        /// The runtime has no narrower form for what the graph does with it.
        Needs8Bits = "needs_8_bits",
        /// It is one of the few that cause most of the outputs' error.
        OutputError = "output_error",
    }
}

impl Reason {
    /// Whether a matrix was denied the scheme asked for it, which `strict` refuses.
    pub fn is_fallback(self) -> bool {
        matches!(self, Self::WouldGrow | Self::ShapeMismatch | Self::BlockAdjusted)
    }
}

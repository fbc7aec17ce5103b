//! What merging an adapter has to know about a model's family, and cannot see in its tensors.

use serde_json::Value;

#[derive(Clone, Copy)]
pub struct AdapterPort {
    /// The rows of an expert's gate and up projections alternate in their fused matrix.
    pub interleaves_gate_and_up: bool,
    /// transformers runs a stack of experts as `[experts, inputs, outputs]`.
    pub has_transposed_experts: bool,
    /// The embedding module includes a norm, which PEFT bypasses.
    pub has_norm_in_embedding: bool,
    /// The classes for tasks have `Text` in their names, as in `*TextForSequenceClassification`.
    pub has_text_task_classes: bool,
    /// A sequence classifier needs a pooler, which a masked language model may lack.
    pub classifies_through_pooler: bool,
    /// More than the head is tied to the embedding, or the head is not called `lm_head`.
    pub has_irregular_ties: bool,
}

impl AdapterPort {
    pub const USUAL: Self = Self {
        interleaves_gate_and_up: false,
        has_transposed_experts: false,
        has_norm_in_embedding: false,
        has_text_task_classes: false,
        classifies_through_pooler: false,
        has_irregular_ties: false,
    };
}

/// Whether the model, or a part of it, stores its matrices transposed as GPT-2 does.
pub fn uses_conv1d(config: &Value) -> bool {
    const CONV1D: [&str; 5] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"];
    let nested = config.as_object().into_iter().flat_map(|config| config.values());
    let mut kinds = nested.chain([config]).filter_map(|part| part["model_type"].as_str());
    kinds.any(|kind| CONV1D.contains(&kind))
}

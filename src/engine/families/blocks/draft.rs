//! A draft layer for multi-token prediction (MTP). It merges each token's embedding with the main
//! model's state at the token before, and predicts from that as the main model would.

use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, Role, Value};

/// Names are relative to the prefix that the draft's tensors share.
pub struct DraftNames {
    /// The main model's embedding has this name in its stem. The draft may have its own.
    pub embedding: &'static str,
    pub embedding_norm: &'static str,
    pub state_norm: &'static str,
    pub projection: &'static str,
    /// The names of the layer itself begin with this.
    pub layer: &'static str,
    pub final_norm: &'static str,
}

impl DraftNames {
    pub const QWEN: Self = Self {
        embedding: "embed_tokens",
        embedding_norm: "pre_fc_norm_embedding",
        state_norm: "pre_fc_norm_hidden",
        projection: "fc",
        layer: "layers.0.",
        final_norm: "norm",
    };
    pub const DEEPSEEK: Self = Self {
        embedding: "embed_tokens",
        embedding_norm: "enorm",
        state_norm: "hnorm",
        projection: "eh_proj",
        layer: "",
        final_norm: "shared_head.norm",
    };

    /// Builds the draft of a model with `count` layers, and returns its logits.
    pub fn build(
        &self,
        model: &mut Builder,
        (prefix, count): (&str, usize),
        layer: impl FnOnce(&mut Builder, Value) -> Value,
    ) -> Value {
        let [embedded, states] = model.begin_draft(count, prefix, self.embedding, model.hidden());
        let embedded = model.norm(Role::DraftEmbeddingNorm, self.embedding_norm, embedded);
        let states = model.norm(Role::DraftStateNorm, self.state_norm, states);
        let both = model.join([embedded, states], 1);
        let stream = model.linear(Role::DraftProjection, self.projection, both, model.hidden());
        let stream = model.under(&format!("{prefix}{}", self.layer), |model| layer(model, stream));
        let input = model.norm(Role::FinalNorm, self.final_norm, stream);
        model.draft_head("shared_head.head", input)
    }
}

/// Builds a draft that is stored as one more numbered layer, under DeepSeek's names.
pub fn numbered_draft(
    config: &Config,
    model: &mut Builder,
    layer: impl FnOnce(&mut Builder, Value) -> Value,
) -> Result<Value> {
    let count = config.layer_count()?;
    let prefix = format!("{}layers.{count}.", model.stem());
    Ok(DraftNames::DEEPSEEK.build(model, (&prefix, count), layer))
}

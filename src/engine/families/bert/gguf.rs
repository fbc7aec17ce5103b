//! llama.cpp has one architecture for BERT and RoBERTa.

use crate::engine::base::error::Result;
use crate::engine::math::Unary;
use crate::engine::ports::gguf::GgufSpec;
use crate::engine::spec::{Config, Lookup, Role, unsupported};

pub fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::ensure(
        matches!(super::activation(config)?, Unary::ExactGelu | Unary::Gelu),
        "hidden_act",
    )?;
    let labels = spec.model.logits.width;
    if spec.model.classifies() && labels > 1 {
        return Err(unsupported(format!(
            "the classifier has {labels} labels, and llama.cpp's /rerank would give only the first one's \
             logit; use runtime=transformers"
        )));
    }
    let rms_epsilon = format!("{}.attention.layer_norm_rms_epsilon", spec.metadata.architecture());
    spec.metadata.0.retain(|key, _| *key != rms_epsilon);
    spec.set("attention.layer_norm_epsilon", spec.model.epsilon());
    spec.size("context_length", spec.model.rows_of(Lookup::Position));
    spec.size("feed_forward_length", config.size("intermediate_size")?);
    spec.size("attention.head_count", config.size("num_attention_heads")?);
    let types = spec.model.rows_of(Lookup::TokenType);
    spec.metadata.set("tokenizer.ggml.token_type_count", types as u32);
    spec.names.extend([
        (Role::MixerPostNorm, "attn_output_norm"),
        (Role::FeedForwardPostNorm, "layer_output_norm"),
    ]);
    Ok(())
}

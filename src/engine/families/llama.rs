//! Llama 1 to 3, and the many models that share their layout, such as SmolLM2.

use serde_json::json;

use super::Family;
use super::blocks::{self, Attention, Bias, Mlp, gguf};
use crate::engine::base::error::Result;
use crate::engine::math::Unary;
use crate::engine::spec::{Builder, Config, GgufSpec, Rope, Scaling, Value};

pub const FAMILY: Family =
    Family { model_type: "llama", wrappers: &[], defaults: || json!({}), build, gguf: Some(describe) };

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    build_with_window(config, model, None)
}

pub fn build_with_window(config: &Config, model: &mut Builder, sliding_window: Option<usize>) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let attention = Attention { bias: Bias::AsStored, sliding_window, ..Attention::read(config)? };
    let mlp = Mlp { bias: Bias::AsStored, ..Mlp::read(config)? };
    blocks::decoder(config, model, |model, _, stream| blocks::llama_layer(model, &attention, &mlp, stream))
}

pub fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = Attention::read(config)?;
    gguf::assume_activation(&Mlp::read(config)?, "hidden_act", Unary::Silu)?;
    spec.begin("llama");
    gguf::describe_sizes(config, &attention, spec)?;
    spec.size("vocab_size", spec.model.vocabulary);
    spec.size("rope.dimension_count", attention.head_dim);
    gguf::interleave_heads(attention.head_dim, spec);
    match &attention.rope {
        Some(rope @ Rope { scaling: Scaling::Llama3 { .. }, .. }) => {
            spec.number("rope.freq_base", rope.theta);
            spec.table("rope_freqs.weight", &rope.divisors(0));
            Ok(())
        }
        _ => gguf::describe_rope(&config.rope_settings(), &attention, spec),
    }
}

//! What llama.cpp is told of the blocks that families share.

use serde_json::Value;

use super::{Attention, Mlp, plain_norms};
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::math::Unary;
use crate::engine::spec::{Config, GgufSpec, Role, Scaling, unsupported};
use crate::engine::tensor::Transform;

/// The sizes that every transformer has.
pub fn describe_sizes(config: &Config, attention: &Attention, gguf: &mut GgufSpec) -> Result<()> {
    gguf.size("context_length", config.size_up_to("max_position_embeddings", u32::MAX as usize)?);
    gguf.size("feed_forward_length", config.size("intermediate_size")?);
    gguf.size("attention.head_count", attention.heads);
    gguf.size("attention.head_count_kv", attention.key_heads);
    gguf.size("attention.key_length", attention.head_dim);
    gguf.size("attention.value_length", attention.head_dim);
    gguf.set("attention.layer_norm_rms_epsilon", plain_norms(config)?.epsilon);
    Ok(())
}

/// For an architecture whose RoPE may be scaled linearly or by YaRN.
pub fn describe_rope(settings: &Config, attention: &Attention, gguf: &mut GgufSpec) -> Result<()> {
    let Some(rope) = &attention.rope else { return Ok(()) };
    gguf.number("rope.freq_base", rope.theta);
    match rope.scaling {
        Scaling::None => {}
        Scaling::Linear { factor } => {
            gguf.set("rope.scaling.type", "linear");
            gguf.number("rope.scaling.factor", factor);
        }
        Scaling::Yarn { factor, context, .. } => {
            GgufSpec::assume(settings, "attention_factor", Value::Null)?;
            GgufSpec::assume(settings, "mscale", Value::Null)?;
            GgufSpec::assume(settings, "truncate", true)?;
            gguf.set("rope.scaling.type", "yarn");
            gguf.number("rope.scaling.factor", factor);
            gguf.size("rope.scaling.original_context_length", context as usize);
            for (key, assumed) in [("beta_fast", 32.0), ("beta_slow", 1.0)] {
                GgufSpec::assume(settings, key, assumed)?;
                if settings.is_given(key) {
                    gguf.number(&format!("rope.scaling.yarn_{key}"), assumed);
                }
            }
        }
        _ => {
            let kind = excerpt(settings.rope_type());
            return Err(unsupported(format!("the rope scaling `{kind}` cannot be converted")));
        }
    }
    Ok(())
}

/// For an architecture that rotates neighbouring rows of the queries and keys, and not the halves
/// of a head.
pub fn interleave_heads(head_dim: usize, gguf: &mut GgufSpec) {
    let head_dim = head_dim as u64;
    gguf.transform(&[Role::Query, Role::Key], |weight| {
        Transform::transpose_positions(0, [weight.shape[0] / head_dim, 2, head_dim / 2])
    });
}

/// Each of llama.cpp's architectures has one activation.
pub fn assume_activation(mlp: &Mlp, key: &str, assumed: Unary) -> Result<()> {
    if mlp.activation == assumed { Ok(()) } else { Err(GgufSpec::ignored(key)) }
}

/// For an architecture in which llama.cpp has no sliding window.
pub fn warn_of_ignored_window(config: &Config, gguf: &mut GgufSpec) -> Result<()> {
    let context = config.positions("max_position_embeddings")?;
    if let Some(window) =
        config.positions("sliding_window")?.filter(|&window| Some(window) < context)
    {
        let message = format!(
            "llama.cpp has no sliding window for this model; keep its context to {window} tokens"
        );
        gguf.warn("sliding_window_ignored", message);
    }
    Ok(())
}

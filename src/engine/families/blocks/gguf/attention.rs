//! Attention's sizes, windows and row orders.

use super::{assume_yarn_gain, assume_yarn_ramp, write_rope};
use crate::engine::base::error::Result;
use crate::engine::families::blocks::{Attention, LatentAttention};
use crate::engine::ports::gguf::GgufSpec;
use crate::engine::spec::{Config, Role, Scaling, unsupported};
use crate::engine::tensor::Transform;

fn describe_context(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    spec.size("context_length", config.size_up_to("max_position_embeddings", u32::MAX as usize)?);
    Ok(())
}

pub fn describe_attention(
    config: &Config,
    attention: &Attention,
    spec: &mut GgufSpec,
) -> Result<()> {
    spec.size("attention.head_count", attention.heads);
    spec.size("attention.head_count_kv", attention.key_heads);
    spec.size("attention.key_length", attention.head_dim);
    spec.size("attention.value_length", attention.head_dim);
    describe_context(config, spec)
}

/// llama.cpp knows a hybrid's other layers by their lack of key heads.
pub fn describe_attending_layers(attention: &Attention, attends: &[bool], spec: &mut GgufSpec) {
    let key_heads = |&attends: &bool| if attends { attention.key_heads } else { 0 };
    spec.layer_sizes("attention.head_count_kv", attends.iter().map(key_heads));
}

/// Some of llama.cpp's architectures assume that `heads * head_dim` equals the hidden size.
pub fn assume_full_width(attention: &Attention, spec: &GgufSpec) -> Result<()> {
    GgufSpec::ensure(attention.query_width() == spec.model.hidden, "head_dim")
}

/// Permutes the rows of the queries and keys, for an architecture in which llama.cpp rotates
/// neighbouring rows, and not the halves of a head.
pub fn interleave_heads(head_dim: usize, spec: &mut GgufSpec) {
    let head_dim = head_dim as u64;
    spec.transform(&[Role::Query, Role::Key], |weight| {
        Transform::transpose_positions(0, [weight.shape[0] / head_dim, 2, head_dim / 2])
    });
}

/// With a `period`, llama.cpp gives every `period`th layer full attention, whatever the file says.
pub fn describe_window(
    config: &Config,
    slides: &[bool],
    period: Option<usize>,
    spec: &mut GgufSpec,
) -> Result<()> {
    if !slides.contains(&false) {
        return Err(unsupported(
            "llama.cpp aborts on a model in which every layer has a sliding window, as `layer_types` has it here",
        ));
    }
    let window = config.positions("sliding_window")?;
    spec.size(
        "attention.sliding_window",
        window.ok_or_else(|| GgufSpec::ignored("sliding_window"))?,
    );
    let Some(period) = period else {
        spec.set("attention.sliding_window_pattern", slides.to_vec());
        return Ok(());
    };
    let is_periodic = (1..).zip(slides).all(|(layer, &slides)| slides == (layer % period != 0));
    GgufSpec::ensure(is_periodic, "layer_types")
}

/// Ends the context at the sliding window, up to which that changes nothing. Families call this
/// after [`describe_attention`], if llama.cpp has no window in their architecture.
pub fn end_context_at_window(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let context = config.positions("max_position_embeddings")?;
    if let Some(window) =
        config.positions("sliding_window")?.filter(|&window| Some(window) < context)
    {
        spec.size("context_length", window);
        let message = format!(
            "llama.cpp has no sliding window for this model, so the file's context ends at the window's \
             {window} tokens; up to there, it computes what the original does"
        );
        spec.warn("context_shortened", message);
    }
    Ok(())
}

/// llama.cpp caches the latent itself as the one key and value head. So it multiplies each query
/// head by the transpose of its keys' matrix, and each head's output by its values' matrix.
pub fn describe_latent_attention(
    config: &Config,
    attention: &LatentAttention,
    spec: &mut GgufSpec,
) -> Result<()> {
    let LatentAttention { heads, query_rank, key_value_rank, plain_dim, value_dim, .. } =
        *attention;
    let rotary_dim = attention.rotary_dim();
    GgufSpec::ensure(!attention.has_bias, "attention_bias")?;
    GgufSpec::ensure(attention.is_interleaved, "rope_interleave")?;
    // llama.cpp knows the models whose queries have no latent by their sizes.
    let is_lite = spec.metadata.architecture() == "deepseek2"
        && matches!((spec.model.layer_count, spec.model.vocabulary), (26 | 27, _) | (48, 128_256));
    GgufSpec::ensure(!is_lite || query_rank.is_none(), "q_lora_rank")?;
    describe_context(config, spec)?;
    spec.size("attention.head_count", heads);
    spec.size("attention.head_count_kv", 1);
    spec.size("attention.q_lora_rank", query_rank.unwrap_or(0));
    spec.size("attention.kv_lora_rank", key_value_rank);
    spec.size("attention.key_length", key_value_rank + rotary_dim);
    spec.size("attention.value_length", key_value_rank);
    spec.size("attention.key_length_mla", plain_dim + rotary_dim);
    spec.size("attention.value_length_mla", value_dim);
    spec.size("rope.dimension_count", rotary_dim);
    spec.transform(&[Role::KeyUp, Role::ValueUp], |weight| {
        Transform::Reshape(vec![heads as u64, weight.shape[0] / heads as u64, weight.shape[1]])
    });
    spec.transform(&[Role::KeyUp], |_| Transform::Transpose);

    let Some(rope) = &attention.rope else { return Ok(()) };
    let settings = config.rope_settings();
    if let Scaling::Yarn { .. } = rope.scaling {
        // YaRN's temperature is wholly in the scale of the scores.
        GgufSpec::ensure(!settings.is_usual("mscale_all_dim", 0.0), "mscale_all_dim")?;
        spec.number("rope.scaling.yarn_log_multiplier", 0.1 * settings.number("mscale_all_dim")?);
        assume_yarn_gain(&settings, rope, 1.0)?;
        assume_yarn_ramp(&settings)?;
    } else {
        GgufSpec::ensure(rope.scaling == Scaling::None, "rope_scaling")?;
    }
    write_rope(&settings, rope, spec)
}

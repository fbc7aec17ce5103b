//! Gemma 4 in llama.cpp.

use super::{DecoderLayer, read_experts, read_layers};
use crate::engine::families::prelude::*;
use crate::engine::ports::gguf::ROPE_DIVISORS;

/// llama.cpp has one head size and one RoPE for each kind of layer.
fn describe_attention(config: &Config, layers: &[DecoderLayer], spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::assume(config, "attention_bias", false)?;
    let full = &layers[layers.len() - 1].attention;
    let sliding = layers.iter().find(|layer| layer.slides).map_or(full, |layer| &layer.attention);
    let first_shared = layers.iter().take_while(|layer| layer.source.is_none()).count();
    for layer in layers {
        let head_dim = if layer.slides { sliding } else { full }.head_dim;
        GgufSpec::ensure(layer.attention.head_dim == head_dim, "per_layer_config")?;
        // llama.cpp takes the last layer with keys of its own for full, and the one before for sliding.
        let assumed = first_shared.checked_sub(1 + usize::from(layer.slides));
        GgufSpec::ensure(
            layer.source.is_none() || layer.source == assumed,
            "num_kv_shared_layers",
        )?;
        let rope = layer.attention.rope.as_ref().map(|rope| &rope.scaling);
        let is_known = match rope {
            Some(Scaling::Proportional { .. } | Scaling::Linear { .. }) => !layer.slides,
            other => other == Some(&Scaling::None),
        };
        GgufSpec::ensure(is_known, "rope_parameters")?;
    }
    gguf::describe_attention(config, full, spec)?;
    let slides = Vec::from_iter(layers.iter().map(|layer| layer.slides));
    gguf::describe_window(config, &slides, None, spec)?;
    let key_heads = layers.iter().map(|layer| layer.attention.key_heads);
    spec.layer_sizes("attention.head_count_kv", key_heads);
    spec.size("attention.shared_kv_layers", layers.len() - first_shared);
    spec.size("attention.key_length_swa", sliding.head_dim);
    spec.size("attention.value_length_swa", sliding.head_dim);
    if let (Some(full), Some(sliding)) = (&full.rope, &sliding.rope) {
        spec.size("rope.dimension_count", full.dims);
        spec.size("rope.dimension_count_swa", sliding.dims);
        spec.number("rope.freq_base", full.theta);
        spec.number("rope.freq_base_swa", sliding.theta);
        // llama.cpp checks that a tensor's values are finite.
        let divisors =
            Vec::from_iter(full.divisors(0).into_iter().map(|divisor| divisor.min(1e30)));
        spec.table("rope_freqs.weight", &divisors);
    }
    Ok(())
}

pub fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let layers = read_layers(config)?;
    describe_attention(config, &layers, spec)?;
    gguf::assume_activation(&layers[0].mlp, "hidden_activation", Unary::Gelu)?;
    spec.layer_sizes("feed_forward_length", layers.iter().map(|layer| layer.mlp.width));
    if let Some(experts) = read_experts(config)? {
        gguf::describe_experts(&experts, spec)?;
        spec.joins_gate_and_up_of_experts = true;
    }
    let own_input = config.optional_size("hidden_size_per_layer_input")?;
    if own_input.is_some() {
        GgufSpec::assume(config, "vocab_size_per_layer_input", spec.model.vocabulary)?;
    }
    spec.size("embedding_length_per_layer_input", own_input.unwrap_or(0));
    // llama.cpp would otherwise cap the logits at 30.
    let cap = config.optional_number("final_logit_softcapping")?.unwrap_or(0.0);
    spec.number("final_logit_softcapping", cap);
    spec.never_adds_space = true;
    spec.joins_pieces_by_merges = true;
    spec.printed_tokens = &[
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        "<|\"|>",
    ];
    Ok(())
}

pub fn read(header: &GgufHeader) -> Result<serde_json::Value> {
    let layer_types = header.sliding_layers();
    let key_heads = header.by_layer("attention.head_count_kv");
    let sliding_head_dim = header.size("attention.key_length_swa");
    let of_layer = |layer: usize| {
        let head_dim = sliding_head_dim.filter(|_| layer_types[layer] == "sliding_attention");
        let own = json!({"head_dim": head_dim.unwrap_or(header.head_dim), "num_key_value_heads": key_heads[layer]});
        (layer.to_string(), own)
    };
    // A pair that does not rotate has a huge divisor.
    let divisors = header.floats(ROPE_DIVISORS)?.unwrap_or(vec![1.0]);
    let turning = divisors.iter().filter(|&&divisor| divisor < 1e20).count() as f64;
    let share = (turning + 0.25) / divisors.len() as f64;
    let full =
        json!({"rope_type": "proportional", "partial_rotary_factor": share, "factor": divisors[0]});
    let widths = header.by_layer("feed_forward_length");
    let first_full = (0..header.layers).find(|&layer| layer_types[layer] == "full_attention");
    Ok(json!({
        "per_layer_config": serde_json::Value::Object((0..header.layers).map(of_layer).collect()),
        "layer_types": layer_types,
        "rope_parameters": rope_by_layer_type(header.rope_with(full), header.number("rope.freq_base_swa").unwrap_or(1e4)),
        "partial_rotary_factor": null,
        "attention_k_eq_v": first_full.is_some_and(|layer| header.tensor(&format!("blk.{layer}.attn_v.weight")).is_none()),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths.iter().any(|&width| width != widths[0]),
        "num_kv_shared_layers": header.size("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": header.size("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": header.tensor("token_embd.weight").and_then(|table| table.shape.first()),
        "enable_moe_block": header.expert_count() > 0,
        "final_logit_softcapping": header.number("final_logit_softcapping").or(Some(30.0)).filter(|&cap| cap > 0.0),
    }))
}

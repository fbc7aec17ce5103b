//! llama.cpp's name for each weight.

use crate::engine::spec::{GgufSpec, Role, Weight};

fn usual(role: Role) -> &'static str {
    match role {
        Role::Embedding => "token_embd",
        Role::FinalNorm => "output_norm",
        Role::Head => "output",
        Role::MixerNorm => "attn_norm",
        Role::MixerPostNorm => "post_attention_norm",
        Role::FeedForwardNorm => "ffn_norm",
        Role::FeedForwardPostNorm => "post_ffw_norm",
        Role::Query => "attn_q",
        Role::Key => "attn_k",
        Role::Value => "attn_v",
        Role::QueryKeyValue => "attn_qkv",
        Role::QueryNorm => "attn_q_norm",
        Role::KeyNorm => "attn_k_norm",
        Role::AttentionOutput => "attn_output",
        Role::Gate => "ffn_gate",
        Role::Up => "ffn_up",
        Role::Down => "ffn_down",
        _ => unreachable!("no family that converts has this role"),
    }
}

/// Weights that have the same name are joined into one tensor.
pub fn name(weight: &Weight, spec: &GgufSpec) -> String {
    let own = spec.names.iter().find(|(role, _)| *role == weight.role);
    let module = own.map_or(usual(weight.role), |(_, name)| name);
    let layer = weight.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
    format!("{layer}{module}.{}", if weight.is_bias { "bias" } else { "weight" })
}

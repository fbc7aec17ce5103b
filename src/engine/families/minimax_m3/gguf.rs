//! MiniMax-M3 in llama.cpp.

use super::{BlockIndexer, attention, dense_layers, mixture};
use crate::engine::families::prelude::*;

pub fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    // The file has no keys for these, so only the release's values are known to be right.
    GgufSpec::assume(config, "swiglu_alpha", 1.702)?;
    GgufSpec::assume(config, "swiglu_limit", 7.0)?;
    let mixture = mixture(config)?;
    GgufSpec::assume(config, "shared_intermediate_size", mixture.experts.mlp.width)?;
    let is_dense = dense_layers(config)?;
    let leading = is_dense.iter().take_while(|&&is_dense| is_dense).count();
    let key = config.spelling(&["mlp_layer_types", "moe_layer_freq"]);
    GgufSpec::ensure(!is_dense[leading..].contains(&true), key)?;
    spec.needs_head = true;
    spec.size("leading_dense_block_count", leading);
    spec.size("feed_forward_length", config.size("dense_intermediate_size")?);
    gguf::describe_router(&mixture, spec)?;

    let attention = attention(config)?;
    gguf::describe_attention(config, &attention, spec)?;
    gguf::describe_partial_rope(&config.rope_settings(), &attention, spec)?;
    let indexer = BlockIndexer::read(config)?;
    spec.size("attention.indexer.head_count", indexer.heads);
    spec.size("attention.indexer.key_length", indexer.head_dim);
    spec.size("attention.indexer.top_k", indexer.top_blocks);
    spec.size("attention.indexer.block_size", indexer.block_size);
    spec.size("attention.indexer.local_blocks", indexer.local_blocks);
    spec.set(gguf::INDEXER_OWNERS, indexer.owners);
    Ok(())
}

pub fn read(header: &GgufHeader) -> Result<serde_json::Value> {
    let has_experts = |layer| header.tensor(&format!("blk.{layer}.ffn_gate_inp.weight")).is_some();
    let kind = |layer| {
        let has_indexer = header.tensor(&format!("blk.{layer}.indexer.k_proj.weight")).is_some();
        if has_indexer { "indexed_attention" } else { "full_attention" }
    };
    let width = header.size("expert_feed_forward_length");
    Ok(json!({
        "dense_intermediate_size": header.size("feed_forward_length"),
        "intermediate_size": width,
        "shared_intermediate_size": width,
        "routed_scaling_factor": header.number("expert_weights_scale"),
        "moe_layer_freq": Vec::from_iter((0..header.layers).map(has_experts).map(u8::from)),
        "layer_types": Vec::from_iter((0..header.layers).map(kind)),
        "index_n_heads": header.size("attention.indexer.head_count"),
        "index_head_dim": header.size("attention.indexer.key_length"),
        "index_topk_blocks": header.size("attention.indexer.top_k"),
        "index_block_size": header.size("attention.indexer.block_size"),
        "index_local_blocks": header.size("attention.indexer.local_blocks"),
    }))
}

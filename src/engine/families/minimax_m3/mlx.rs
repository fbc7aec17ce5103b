//! MiniMax-M3 in mlx-lm.

use super::{BlockIndexer, SPARSE, dense_layers};
use crate::engine::families::prelude::*;

pub const PORT: MlxPort = MlxPort {
    is_wrapped: true,
    stem: "language_model.model.",
    released_stem: "language_model.model.",
    activations: &[],
    expert_count: "num_local_experts",
    describe,
    ..MlxPort::new("minimax_m3_vl")
};

/// mlx-lm and mlx-vlm agree only on the releases' spelling of the layers.
fn describe(settings: &mut MlxConfig) -> Result<()> {
    let indexer = BlockIndexer::read(settings.config)?;
    let has_experts = dense_layers(settings.config)?.into_iter().map(|is_dense| !is_dense);
    settings.remove(&["mlp_layer_types"]);
    settings.file["moe_layer_freq"] = has_experts.map(u8::from).collect();
    settings.file[SPARSE] = json!({
        "use_sparse_attention": true,
        "sparse_attention_freq": Vec::from_iter(indexer.owners.into_iter().map(u8::from)),
        "sparse_num_index_heads": indexer.heads,
        "sparse_index_dim": indexer.head_dim,
        "sparse_block_size": indexer.block_size,
        "sparse_topk_blocks": indexer.top_blocks,
        "sparse_local_block": indexer.local_blocks,
    });
    settings.file["rotary_dim"] = json!(settings.rope(false).map(|(rope, _)| rope.dims));
    settings.file["rope_parameters"] = settings.rope_parameters(false)?;
    // mlx-vlm would otherwise want the shared expert stacked with the others.
    settings.file["pack_shared_expert"] = json!(false);
    Ok(())
}

//! What llama.cpp is told of the blocks that families share.

mod attention;
mod feed_forward;
mod indexer;
mod recurrent;
mod rope;

pub use attention::{
    assume_full_width, describe_attending_layers, describe_attention, describe_latent_attention,
    describe_window, end_context_at_window, interleave_heads,
};
pub use feed_forward::{
    SIGMOID_GATING, assume_activation, describe_experts, describe_mlp, describe_router, read_router,
};
pub use indexer::{INDEXER_OWNERS, describe_indexer, read_indexer};
pub use recurrent::{
    Mamba2Keys, describe_delta_net, describe_mamba2, read_delta_net, tile_value_heads,
};
pub use rope::{
    Sections, assume_yarn_gain, assume_yarn_ramp, describe_partial_rope, describe_rope,
    describe_sections, write_rope,
};

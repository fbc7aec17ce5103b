//! Gemma 4 12B: the dense Gemma 4, into which small projections feed images and sound directly.

mod tower;

use super::gemma4;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "gemma4_unified_text",
    wrappers: &[Wrapper {
        model_type: "gemma4_unified",
        ties_head: true,
        towers: Some(tower::convert),
    }],
    defaults,
    build,
    gguf: GgufPort { read: None, ..gemma4::FAMILY.gguf },
    ..gemma4::FAMILY
};

fn defaults() -> serde_json::Value {
    let own = json!({
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
    });
    merged((gemma4::FAMILY.defaults)(), own)
}

/// Releases carry these two settings of Gemma 4, although the model has neither part.
fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("hidden_size_per_layer_input", 0)?;
    config.require("enable_moe_block", false)?;
    (gemma4::FAMILY.build)(config, model)
}

//! The dense Qwen4, which has neither experts nor hashed n-grams.

use super::prelude::*;
use super::{qwen4_exp, qwen4_moe};

pub const FAMILY: Family = Family {
    model_type: "qwen4_text",
    wrappers: &[Wrapper { model_type: "qwen4", ties_head: false, towers: None }],
    defaults: || merged(qwen4_moe::defaults(), json!({"indexer_n_heads": 16})),
    build,
    gguf: GgufPort::NONE,
    mlx: None,
    serving: ServingPort { loads_cache_scales: false, ..ServingPort::USUAL },
};

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("ple_layer_ids", json!([]))?;
    qwen4_exp::build_with(config, model, &Mlp::read(config)?)
}

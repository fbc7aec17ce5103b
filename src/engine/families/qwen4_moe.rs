//! Qwen4 with experts, which is the experimental model under its final name.

use super::prelude::*;
use super::qwen4_exp;

pub const FAMILY: Family = Family {
    model_type: "qwen4_moe_text",
    wrappers: &[Wrapper { model_type: "qwen4_moe", ties_head: false, towers: None }],
    defaults,
    gguf: GgufPort::NONE,
    ..qwen4_exp::FAMILY
};

pub fn defaults() -> serde_json::Value {
    let indexer = json!({
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 256,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 4,
    });
    merged(qwen4_exp::defaults(), indexer)
}

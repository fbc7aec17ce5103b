//! Qwen3-VL with experts. With text alone, its M-RoPE is plain RoPE.

use serde_json::json;

use super::{Family, Wrapper, qwen3_moe};
use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, Value};

pub const FAMILY: Family = Family { model_type: "qwen3_vl_moe_text", wrappers: &[Wrapper { model_type: "qwen3_vl_moe", ties_head: false }], defaults: || json!({"rope_theta": 5e5}), build, gguf: None };

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("use_sliding_window", false)?;
    config.require("norm_topk_prob", true)?;
    qwen3_moe::build(&config.with("norm_topk_prob", true), model)
}

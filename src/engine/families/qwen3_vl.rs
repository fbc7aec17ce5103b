//! Qwen3-VL, whose language model is Qwen3. With text alone, its M-RoPE is plain RoPE.

use serde_json::json;

use super::{Family, Wrapper, qwen3};
use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, Value};

pub const FAMILY: Family = Family { model_type: "qwen3_vl_text", wrappers: &[Wrapper { model_type: "qwen3_vl", ties_head: false }], defaults: || json!({"head_dim": 128, "rope_theta": 5e5}), build, gguf: None };

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("use_sliding_window", false)?;
    qwen3::build(config, model)
}

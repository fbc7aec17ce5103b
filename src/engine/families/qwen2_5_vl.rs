//! Qwen2.5-VL, whose language model is Qwen2. With text alone, its M-RoPE is plain RoPE.

use serde_json::json;

use super::{Family, Wrapper, qwen2};

pub const FAMILY: Family = Family { model_type: "qwen2_5_vl_text", wrappers: &[Wrapper { model_type: "qwen2_5_vl", ties_head: false }], defaults, build: qwen2::build, gguf: None };

fn defaults() -> serde_json::Value {
    json!({
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": 4096,
    })
}

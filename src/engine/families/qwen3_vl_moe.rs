//! Qwen3-VL with experts. With text alone, its M-RoPE is plain RoPE.

use super::prelude::*;
use super::{qwen3_moe, qwen3_vl};

pub const FAMILY: Family = Family {
    model_type: "qwen3_vl_moe_text",
    wrappers: &[Wrapper {
        model_type: "qwen3_vl_moe",
        ties_head: false,
        towers: Some(qwen3_vl::tower::convert),
    }],
    defaults: || json!({"rope_theta": 5e5}),
    build,
    gguf: GgufPort::new(&["qwen3vlmoe"], describe_gguf),
    mlx: Some(qwen3_moe::MLX),
    serving: ServingPort { experts: ExpertLayout::Stacked, ..ServingPort::USUAL },
};

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("use_sliding_window", false)?;
    config.require("norm_topk_prob", true)?;
    qwen3_moe::build(&config.with("norm_topk_prob", true), model)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    qwen3_moe::describe_gguf(&config.with("norm_topk_prob", true), spec)?;
    qwen3_vl::describe_image_input(config, spec)
}

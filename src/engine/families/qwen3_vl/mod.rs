//! Qwen3-VL, whose language model is Qwen3. With text alone, its M-RoPE is plain RoPE.

pub mod tower;

use super::prelude::*;
use super::qwen3;

pub const FAMILY: Family = Family {
    model_type: "qwen3_vl_text",
    wrappers: &[Wrapper { model_type: "qwen3_vl", ties_head: false, towers: Some(tower::convert) }],
    defaults: || json!({"head_dim": 128, "rope_theta": 5e5}),
    build,
    gguf: GgufPort { reranks: true, ..GgufPort::new(&["qwen3vl"], describe_gguf) },
    mlx: Some(qwen3::MLX),
    serving: ServingPort::USUAL,
};

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("use_sliding_window", false)?;
    qwen3::build(config, model)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    qwen3::describe_attention(config, spec)?;
    describe_image_input(config, spec)
}

/// Writes what llama.cpp needs to pair the file with a vision tower.
pub fn describe_image_input(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let tapped = spec.file["vision_config"]["deepstack_visual_indexes"].as_array();
    spec.size("n_deepstack_layers", tapped.map_or(0, Vec::len));
    let sections = gguf::Sections::Interleaved([24, 20, 20]);
    gguf::describe_sections(&config.rope_settings(), &qwen3::attention(config)?, sections, spec)
}

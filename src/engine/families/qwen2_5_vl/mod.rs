//! Qwen2.5-VL, whose language model is Qwen2. With text alone, its M-RoPE is plain RoPE.

mod tower;

use super::prelude::*;
use super::qwen2;

pub const FAMILY: Family = Family {
    model_type: "qwen2_5_vl_text",
    wrappers: &[Wrapper {
        model_type: "qwen2_5_vl",
        ties_head: false,
        towers: Some(tower::convert),
    }],
    defaults,
    build: qwen2::build,
    gguf: GgufPort::new(&["qwen2vl"], describe_gguf),
    mlx: Some(qwen2::MLX),
    serving: ServingPort::USUAL,
};

fn defaults() -> serde_json::Value {
    json!({
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": 4096,
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    qwen2::describe_gguf(config, spec)?;
    let sections = gguf::Sections::Consecutive([16, 24, 24]);
    gguf::describe_sections(&config.rope_settings(), &Attention::read(config)?, sections, spec)
}

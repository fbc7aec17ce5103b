//! Qwen3.5 with experts, and a gated shared one.

use super::prelude::*;
use super::{qwen3_5, qwen3_moe, qwen3_vl};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    wrappers: &[Wrapper {
        model_type: "qwen3_5_moe",
        ties_head: false,
        towers: Some(qwen3_vl::tower::convert),
    }],
    defaults: qwen3_5::defaults,
    build,
    gguf: GgufPort {
        read: Some(gguf::read_delta_net),
        draft: Some(qwen3_5::draft_port(build_draft)),
        ..GgufPort::new(&["qwen35moe"], describe_gguf)
    },
    mlx: Some(MlxPort { model_type: "qwen3_5_moe", needs_stacked_experts: true, ..qwen3_5::MLX }),
    serving: ServingPort::USUAL,
};

pub fn mixture(config: &Config) -> Result<Mixture> {
    let routed = qwen3_moe::mixture(config)?;
    let width = config.size("shared_expert_intermediate_size")?;
    Ok(Mixture {
        shared: Some(Mlp::shared("mlp.shared_expert", width, routed.experts.mlp.activation)),
        shared_gate: Some("mlp.shared_expert_gate".into()),
        ..routed
    })
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("norm_topk_prob", true)?;
    let mixture = mixture(&config.with("norm_topk_prob", true))?;
    qwen3_5::Mixers::read(config)?.build_model(config, model, |_| &mixture)
}

fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    let mixture = mixture(&config.with("norm_topk_prob", true))?;
    qwen3_5::Mixers::read(config)?.build_draft(config, model, &mixture)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    qwen3_moe::describe_mixture(config, &mixture(&config.with("norm_topk_prob", true))?, spec)?;
    qwen3_5::Mixers::read(config)?.describe(config, spec)
}

//! Qwen3.5 with experts, and a gated shared one.

use super::{Family, Wrapper, qwen3_5, qwen3_moe};
use super::blocks::{Mixture, Mlp};
use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, Value};

pub const FAMILY: Family = Family { model_type: "qwen3_5_moe_text", wrappers: &[Wrapper { model_type: "qwen3_5_moe", ties_head: false }], defaults: qwen3_5::defaults, build, gguf: None };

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

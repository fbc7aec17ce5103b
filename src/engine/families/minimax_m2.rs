//! MiniMax-M2: norms over all query and key heads, RoPE on a part of each, and sigmoid-routed experts.

use super::prelude::*;
use crate::engine::spec::Scoring;

pub const FAMILY: Family = Family {
    model_type: "minimax_m2",
    wrappers: &[],
    defaults: || json!({"head_dim": 128, "rope_theta": 5e6}),
    build,
    gguf: GgufPort::new(&["minimax-m2"], describe_gguf),
    mlx: Some(MlxPort {
        scales_rope: false,
        expert_count: "num_local_experts",
        describe: describe_mlx,
        ..MlxPort::new("minimax_m2")
    }),
    serving: ServingPort::USUAL,
};

fn attention(config: &Config) -> Result<Attention> {
    config.require("use_qk_norm", true)?;
    config.require("qk_norm_type", "per_layer")?;
    config.require("sliding_window", serde_json::Value::Null)?;
    let head_dim = config.head_size("head_dim")?;
    let share = config.optional_size("rotary_dim")?.unwrap_or(head_dim) as f64 / head_dim as f64;
    let attention = Attention::read_partial(&config.with_default("partial_rotary_factor", share))?;
    Ok(Attention { qk_norm: QkNorm::Whole, ..attention })
}

fn mixture(config: &Config) -> Result<Mixture> {
    config.require("scoring_func", "sigmoid")?;
    config.require("use_routing_bias", true)?;
    let mut mixture = super::mixtral::mixture(config)?;
    mixture.experts.router.scoring = Scoring::Sigmoid;
    mixture.selection_bias = Some("block_sparse_moe.e_score_correction_bias".into());
    Ok(mixture)
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let (attention, mixture) = (attention(config)?, mixture(config)?);
    blocks::decoder(config, model, |model, _, stream| {
        blocks::llama_layer(model, &attention, &mixture, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = attention(config)?;
    let experts = mixture(config)?.experts;
    spec.needs_head = true;
    spec.size("expert_gating_func", gguf::SIGMOID_GATING);
    gguf::describe_mlp(&experts.mlp, spec)?;
    gguf::describe_experts(&experts, spec)?;
    gguf::describe_attention(config, &attention, spec)?;
    gguf::describe_partial_rope(&config.rope_settings(), &attention, spec)
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings.file["rotary_dim"] = json!(settings.rope(false).map(|(rope, _)| rope.dims));
    settings.fill(json!({"shared_intermediate_size": 0, "use_qk_norm": true}));
    Ok(())
}

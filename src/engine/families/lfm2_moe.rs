//! LFM2 with experts, after its first layers.

use super::lfm2;
use super::prelude::*;
use crate::engine::spec::{Router, Scoring};

pub const FAMILY: Family = Family {
    model_type: "lfm2_moe",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(lfm2::read_gguf), ..GgufPort::new(&["lfm2moe"], describe_gguf) },
    mlx: Some(MlxPort {
        model_type: "lfm2_moe",
        dense_module: Some("feed_forward"),
        describe: describe_mlx,
        ..lfm2::MLX
    }),
    serving: ServingPort { loads_cache_scales: false, ..ServingPort::USUAL },
};

fn defaults() -> serde_json::Value {
    json!({
        "conv_L_cache": 3,
        "norm_eps": 1e-5,
        "norm_topk_prob": true,
        "num_dense_layers": 2,
        "rope_theta": 1e6,
        "routed_scaling_factor": 1.0,
        "tie_word_embeddings": true,
        "use_expert_bias": true,
    })
}

fn mixture(config: &Config) -> Result<Mixture> {
    let mlp = Mlp {
        module: "feed_forward.experts".into(),
        ..lfm2::mlp(config.size("moe_intermediate_size")?)
    };
    let mut experts = RoutedExperts::new(config, mlp, "num_experts", "num_experts_per_tok")?;
    experts.router = Router {
        scoring: Scoring::Sigmoid,
        normalizes: config.flag("norm_topk_prob")?,
        factor: config.number("routed_scaling_factor")? as f32,
        ..experts.router
    };
    let selection_bias = config.flag("use_expert_bias")?.then(|| "feed_forward.expert_bias".into());
    Ok(Mixture { selection_bias, ..Mixture::new("feed_forward", experts) })
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let mixture = mixture(config)?;
    let mlp = lfm2::mlp(config.size("intermediate_size")?);
    let dense_layers = config.optional_size("num_dense_layers")?.unwrap_or(0);
    lfm2::build_with(config, model, |layer| if layer < dense_layers { &mlp } else { &mixture })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::ensure(config.flag("norm_topk_prob")?, "norm_topk_prob")?;
    GgufSpec::ensure(config.flag("use_expert_bias")?, "use_expert_bias")?;
    GgufSpec::assume(config, "routed_scaling_factor", 1.0)?;
    spec.size("feed_forward_length", config.size("intermediate_size")?);
    spec.size("leading_dense_block_count", config.optional_size("num_dense_layers")?.unwrap_or(0));
    spec.size("expert_gating_func", gguf::SIGMOID_GATING);
    gguf::describe_experts(&mixture(config)?.experts, spec)?;
    lfm2::describe_mixers(config, spec)
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings
        .exclude_mlx_vlm("would weigh the experts with a softmax, where this model has sigmoids");
    (lfm2::MLX.describe)(settings)
}

//! Qwen3 with experts.

use super::prelude::*;
use super::qwen3;

pub const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    wrappers: &[],
    defaults: || json!({"sliding_window": 4096}),
    build,
    gguf: GgufPort::new(&["qwen3moe"], describe_gguf),
    mlx: Some(MLX),
    serving: ServingPort { aliases, ..ServingPort::USUAL },
};

pub const MLX: MlxPort =
    MlxPort { model_type: "qwen3_moe", scales_rope: false, describe: describe_mlx, ..qwen3::MLX };

/// Each layer has the mixture, unless the configuration gives it a dense network.
pub struct FeedForwards {
    pub mixture: Mixture,
    pub dense: Vec<Option<Mlp>>,
}

impl FeedForwards {
    pub fn read(config: &Config, mixture: Mixture) -> Result<Self> {
        let listed = config
            .list("mlp_only_layers", |layer| Some(layer.as_u64()? as usize))?
            .unwrap_or_default();
        let step = config.with_default("decoder_sparse_step", 1).size("decoder_sparse_step")?;
        let dense = |layer| {
            (listed.contains(&layer) || (layer + 1) % step != 0)
                .then(|| Mlp::read(config))
                .transpose()
        };
        Ok(Self { mixture, dense: (0..config.layer_count()?).map(dense).collect::<Result<_>>()? })
    }

    pub fn of_layer(&self, layer: usize) -> &dyn Block {
        self.dense[layer].as_ref().map_or(&self.mixture, |mlp| mlp)
    }
}

pub fn mixture(config: &Config) -> Result<Mixture> {
    let mut experts = RoutedExperts::read(config, "mlp", "moe_intermediate_size")?;
    experts.router.normalizes = config.flag("norm_topk_prob")?;
    Ok(Mixture::new("mlp", experts))
}

pub fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let window =
        if config.flag("use_sliding_window")? { config.positions("sliding_window")? } else { None };
    let attention = qwen3::attention(config)?.with_window(window);
    let feed_forwards = FeedForwards::read(config, mixture(config)?)?;
    blocks::decoder(config, model, |model, layer, stream| {
        blocks::llama_layer(model, &attention, feed_forwards.of_layer(layer), stream)
    })
}

pub fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    assume_no_dense_layers(config)?;
    describe_mixture(config, &mixture(config)?, spec)?;
    qwen3::describe_attention(config, spec)
}

pub fn assume_no_dense_layers(config: &Config) -> Result<()> {
    GgufSpec::assume(config, "mlp_only_layers", json!([]))?;
    GgufSpec::assume(config, "decoder_sparse_step", 1)
}

pub fn describe_mixture(config: &Config, mixture: &Mixture, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::ensure(mixture.experts.router.normalizes, "norm_topk_prob")?;
    gguf::assume_activation(&mixture.experts.mlp, "hidden_act", Unary::Silu)?;
    if let Some(width) = config.optional_size("intermediate_size")? {
        spec.size("feed_forward_length", width);
    }
    if let Some(shared) = &mixture.shared {
        spec.size("expert_shared_feed_forward_length", shared.width);
    }
    gguf::describe_experts(&mixture.experts, spec)
}

pub fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let width = settings.config.get("moe_intermediate_size");
    settings
        .fill(json!({"decoder_sparse_step": 1, "mlp_only_layers": [], "intermediate_size": width}));
    Ok(())
}

/// vLLM asks about a dense layer among those with experts by its fused name.
fn aliases(module: &str) -> Vec<String> {
    Vec::from_iter(module.strip_suffix(".gate_proj").map(|parent| format!("{parent}.gate_up_proj")))
}

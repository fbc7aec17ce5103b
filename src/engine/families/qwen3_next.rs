//! Qwen3-Next: Qwen3.5 with experts, whose delta net has its projections fused.

use super::prelude::*;
use super::{qwen3_5, qwen3_5_moe, qwen3_moe};

pub const FAMILY: Family = Family {
    model_type: "qwen3_next",
    wrappers: &[],
    defaults: qwen3_5::defaults,
    build,
    gguf: GgufPort {
        read: Some(gguf::read_delta_net),
        draft: Some(qwen3_5::draft_port(build_draft)),
        ..GgufPort::new(&["qwen3next"], describe_gguf)
    },
    mlx: Some(MlxPort {
        model_type: "qwen3_next",
        is_wrapped: false,
        stem: "model.",
        ..qwen3_5::MLX
    }),
    serving: ServingPort::USUAL,
};

fn mixers(config: &Config) -> Result<qwen3_5::Mixers> {
    let mut mixers = qwen3_5::Mixers::read(config)?;
    mixers.delta_net.is_fused = true;
    Ok(mixers)
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let mixers = mixers(config)?;
    let feed_forwards = qwen3_moe::FeedForwards::read(config, qwen3_5_moe::mixture(config)?)?;
    mixers.build_model(config, model, |layer| feed_forwards.of_layer(layer))
}

fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    mixers(config)?.build_draft(config, model, &qwen3_5_moe::mixture(config)?)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    qwen3_moe::assume_no_dense_layers(config)?;
    qwen3_moe::describe_mixture(config, &qwen3_5_moe::mixture(config)?, spec)?;
    mixers(config)?.describe(config, spec)
}

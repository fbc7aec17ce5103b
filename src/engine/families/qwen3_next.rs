//! Qwen3-Next: Qwen3.5 with experts, whose delta net has its projections fused.

use super::{Family, qwen3_5, qwen3_5_moe, qwen3_moe};
use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, Value};

pub const FAMILY: Family = Family { model_type: "qwen3_next", wrappers: &[], defaults: qwen3_5::defaults, build, gguf: None };

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let mut mixers = qwen3_5::Mixers::read(config)?;
    mixers.delta_net.is_fused = true;
    let feed_forwards = qwen3_moe::FeedForwards::read(config, qwen3_5_moe::mixture(config)?)?;
    mixers.build_model(config, model, |layer| feed_forwards.of_layer(layer))
}

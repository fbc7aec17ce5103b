//! Granite 3's mixtures of experts.

use super::prelude::*;
use super::{granite, llama};

pub const FAMILY: Family = Family {
    model_type: "granitemoe",
    wrappers: &[],
    defaults,
    build: |config, model| build_with(config, model, None),
    gguf: GgufPort {
        read: Some(read_gguf),
        claims: |header| !header.has_module("ffn_up_shexp"),
        ..GgufPort::new(&["granitemoe"], |config, spec| describe_with(config, spec, None))
    },
    mlx: Some(MlxPort {
        model_type: "granitemoe",
        expert_count: "num_local_experts",
        ..granite::MLX
    }),
    serving: SERVING,
};

pub const SERVING: ServingPort = ServingPort {
    experts: ExpertLayout::Stacked,
    loads_expert_input_scales: false,
    ..ServingPort::USUAL
};

pub fn defaults() -> serde_json::Value {
    json!({"num_experts_per_tok": 2, "num_local_experts": 8})
}

pub fn mixture(config: &Config, shared: Option<Mlp>) -> Result<Mixture> {
    let mut experts = RoutedExperts::read(config, "block_sparse_moe", "intermediate_size")?;
    experts.stacks =
        ["input_linear", "output_linear"].map(|stack| format!("block_sparse_moe.{stack}.weight"));
    Ok(Mixture {
        router: "block_sparse_moe.router.layer".into(),
        shared: shared.map(|mlp| Mlp { is_shared: true, ..mlp }),
        ..Mixture::new("block_sparse_moe", experts)
    })
}

pub fn build_with(config: &Config, model: &mut Builder, shared: Option<Mlp>) -> Result<Value> {
    let attention = granite::attention(config, Attention::read(config)?)?;
    granite::build_with(config, model, |_| &attention, &mixture(config, shared)?)
}

pub fn describe_mixture(mixture: &Mixture, spec: &mut GgufSpec) -> Result<()> {
    gguf::describe_mlp(&mixture.experts.mlp, spec)?;
    gguf::describe_experts(&mixture.experts, spec)?;
    if let Some(shared) = &mixture.shared {
        spec.size("expert_shared_feed_forward_length", shared.width);
    }
    Ok(())
}

pub fn describe_with(config: &Config, spec: &mut GgufSpec, shared: Option<Mlp>) -> Result<()> {
    describe_mixture(&mixture(config, shared)?, spec)?;
    llama::describe_attention(config, &Attention::read(config)?, spec)?;
    granite::describe_multipliers(config, spec)
}

pub fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    Ok(merged(granite::read_gguf(header)?, json!({"num_local_experts": header.expert_count()})))
}

//! Mixtral: Mistral with experts.

use super::mistral;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "mixtral",
    wrappers: &[],
    defaults: || json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6}),
    build,
    gguf: GgufPort::new(&["llama"], describe_gguf),
    mlx: Some(MlxPort {
        scales_rope: false,
        reads_head_dim: false,
        expert_count: "num_local_experts",
        ..MlxPort::new("mixtral")
    }),
    serving: ServingPort::USUAL,
};

pub fn mixture(config: &Config) -> Result<Mixture> {
    let mut experts = RoutedExperts::read(config, "block_sparse_moe", "intermediate_size")?;
    experts.mlp.projections = Projections::NUMBERED;
    Ok(Mixture::new("block_sparse_moe", experts))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let attention = Attention::read(config)?.with_window(config.positions("sliding_window")?);
    let mixture = mixture(config)?;
    blocks::decoder(config, model, |model, _, stream| {
        blocks::llama_layer(model, &attention, &mixture, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    mistral::describe_gguf(config, spec)?;
    gguf::describe_experts(&mixture(config)?.experts, spec)
}

//! Llama 1 to 3, and the many models that share their layout, such as SmolLM2.

use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "llama",
    wrappers: &[],
    defaults: || json!({}),
    build: |config, model| build_with_window(config, model, None),
    gguf: GgufPort {
        claims: |header| header.expert_count() == 0,
        has_optional_biases: true,
        ..GgufPort::new(&["llama"], describe_gguf)
    },
    mlx: Some(MlxPort { describe: describe_mlx, ..MlxPort::new("llama") }),
    serving: ServingPort::USUAL,
};

pub fn build_with_window(
    config: &Config,
    model: &mut Builder,
    sliding_window: Option<usize>,
) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let attention = Attention { bias: Bias::AsStored, sliding_window, ..Attention::read(config)? };
    let mlp = Mlp { bias: Bias::AsStored, ..Mlp::read(config)? };
    blocks::decoder(config, model, |model, _, stream| {
        blocks::llama_layer(model, &attention, &mlp, stream)
    })
}

pub fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    describe_attention(config, &Attention::read(config)?, spec)
}

/// Describes everything of attention but RoPE's base and scaling.
pub fn describe_heads(config: &Config, attention: &Attention, spec: &mut GgufSpec) -> Result<()> {
    spec.size("vocab_size", spec.model.vocabulary);
    spec.size("rope.dimension_count", attention.head_dim);
    gguf::interleave_heads(attention.head_dim, spec);
    gguf::describe_attention(config, attention, spec)
}

/// Also accepts Llama 3's RoPE scaling, which llama.cpp reads as a table of divisors.
pub fn describe_attention(
    config: &Config,
    attention: &Attention,
    spec: &mut GgufSpec,
) -> Result<()> {
    describe_heads(config, attention, spec)?;
    match &attention.rope {
        Some(rope @ Rope { scaling: Scaling::Llama3 { .. }, .. }) => {
            spec.number("rope.freq_base", rope.theta);
            spec.table("rope_freqs.weight", &rope.divisors(0));
            Ok(())
        }
        _ => gguf::describe_rope(&config.rope_settings(), attention, spec),
    }
}

/// Whether all weights with these roles have a bias, or none has.
fn has_even_biases(settings: &MlxConfig, roles: &[Role]) -> bool {
    let weights = settings.spec.weights.iter().filter(|weight| roles.contains(&weight.role));
    let biases = weights.clone().filter(|weight| weight.is_bias).count();
    biases == 0 || 2 * biases == weights.count()
}

pub fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let attention = [Role::Query, Role::Key, Role::Value, Role::AttentionOutput];
    MlxConfig::ensure(has_even_biases(settings, &attention), "attention_bias")?;
    MlxConfig::ensure(has_even_biases(settings, &[Role::Gate, Role::Up, Role::Down]), "mlp_bias")
}

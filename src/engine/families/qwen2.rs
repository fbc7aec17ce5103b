//! Qwen2 and Qwen2.5: Llama, with biases on the queries, the keys and the values.

use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    wrappers: &[],
    defaults: || json!({"sliding_window": 4096, "max_window_layers": 28}),
    build,
    gguf: GgufPort::new(&["qwen2"], describe_gguf),
    mlx: Some(MLX),
    serving: ServingPort::USUAL,
};

pub const MLX: MlxPort = MlxPort { reads_head_dim: false, ..MlxPort::new("qwen2") };

pub fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    build_with(config, model, &Attention { bias: Bias::Inputs, ..Attention::read(config)? })
}

/// With `use_sliding_window`, the layers from `max_window_layers` on have one.
pub fn build_with(config: &Config, model: &mut Builder, attention: &Attention) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let mlp = Mlp::read(config)?;
    let window =
        if config.flag("use_sliding_window")? { config.positions("sliding_window")? } else { None };
    let first = config.optional_size("max_window_layers")?.unwrap_or(0);
    let slides = blocks::sliding_layers(config, |layer| layer >= first)?;
    blocks::decoder(config, model, |model, layer, stream| {
        let attention = attention.with_window(window.filter(|_| slides[layer]));
        blocks::llama_layer(model, &attention, &mlp, stream)
    })
}

pub fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = Attention::read(config)?;
    gguf::assume_full_width(&attention, spec)?;
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    describe_attention(config, &attention, spec)
}

pub fn describe_attention(
    config: &Config,
    attention: &Attention,
    spec: &mut GgufSpec,
) -> Result<()> {
    GgufSpec::assume(config, "use_sliding_window", false)?;
    gguf::describe_attention(config, attention, spec)?;
    gguf::describe_rope(&config.rope_settings(), attention, spec)
}

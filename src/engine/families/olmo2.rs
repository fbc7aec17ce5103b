//! OLMo 2: norms only after each block, and one norm over all query heads and one over all key heads.

use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "olmo2",
    wrappers: &[],
    defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}),
    build,
    // OLMo 3 has the same architecture in llama.cpp, which tells the two apart by the window.
    gguf: GgufPort {
        claims: |header| header.size("attention.sliding_window").unwrap_or(0) == 0,
        ..GgufPort::new(&["olmo2"], describe_gguf)
    },
    mlx: Some(MlxPort::new("olmo2")),
    serving: ServingPort::USUAL,
};

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let bias = Bias::if_set(config, "attention_bias", Bias::All)?;
    let attention = Attention { bias, qk_norm: QkNorm::Whole, ..Attention::read(config)? };
    let mlp = Mlp::read(config)?;
    blocks::decoder(config, model, |model, _, stream| {
        let attended = attention.build(model, stream);
        let stream = Sandwich::MIXER.close(model, attended, stream);
        let output = mlp.build(model, stream);
        Sandwich::FEED_FORWARD.close(model, output, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = Attention::read(config)?;
    GgufSpec::assume(config, "attention_bias", false)?;
    gguf::assume_full_width(&attention, spec)?;
    spec.needs_head = true;
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    gguf::describe_attention(config, &attention, spec)?;
    gguf::describe_rope(&config.rope_settings(), &attention, spec)
}

//! Phi-3 and Phi-4: Llama with fused projections, and LongRoPE on a part of each head.

use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "phi3",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["phi3"], describe_gguf) },
    mlx: Some(MlxPort { reads_head_dim: false, describe: describe_mlx, ..MlxPort::new("phi3") }),
    serving: ServingPort::USUAL,
};

fn defaults() -> serde_json::Value {
    json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})
}

fn attention(config: &Config) -> Result<Attention> {
    let plain = Attention::read_without_rope(config)?;
    let mut settings = config.rope_settings();
    // The first releases had these names for LongRoPE.
    if ["su", "yarn"].contains(&settings.rope_type()) {
        settings = settings.with("rope_type", "longrope");
    }
    Ok(Attention {
        rope: Some(Rope::read_partial(&settings, plain.head_dim)?),
        sliding_window: config.positions("sliding_window")?,
        is_fused: true,
        ..plain
    })
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let attention = attention(config)?;
    let projections = Projections::Fused { gate_up: "gate_up_proj", down: "down_proj" };
    let mlp = Mlp { projections, ..Mlp::read(config)? };
    blocks::decoder(config, model, |model, _, stream| {
        blocks::llama_layer(model, &attention, &mlp, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = attention(config)?;
    gguf::assume_full_width(&attention, spec)?;
    spec.name_for_stripping = Some("Phi-3");
    spec.names.push((Role::Gate, "ffn_up"));
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    gguf::describe_attention(config, &attention, spec)?;
    gguf::end_context_at_window(config, spec)?;
    spec.size("attention.sliding_window", attention.sliding_window.unwrap_or(0));
    let Some(Rope { dims, theta, scaling, .. }) = &attention.rope else { return Ok(()) };
    spec.size("rope.dimension_count", *dims);
    spec.number("rope.freq_base", *theta);
    match scaling {
        Scaling::None => Ok(()),
        Scaling::LongRope { short, long, context, gain } => {
            spec.size("rope.scaling.original_context_length", *context as usize);
            spec.number("rope.scaling.attn_factor", *gain);
            spec.table("rope_factors_short.weight", short);
            spec.table("rope_factors_long.weight", long);
            Ok(())
        }
        _ => Err(GgufSpec::ignored("rope_scaling")),
    }
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let context = header.size("rope.scaling.original_context_length");
    let gain = header.number("rope.scaling.attn_factor").unwrap_or(1.0);
    let Some(short) = header.floats("rope_factors_short.weight")? else {
        return Ok(serde_json::Value::Null);
    };
    let long = header.floats("rope_factors_long.weight")?;
    let scaling = json!({"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain});
    Ok(
        json!({"original_max_position_embeddings": context, "rope_parameters": header.rope_with(scaling)}),
    )
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let is_read = |rope: &Rope| matches!(rope.scaling, Scaling::None | Scaling::LongRope { .. });
    MlxConfig::ensure(settings.spec.ropes.iter().all(is_read), "rope_scaling")
}

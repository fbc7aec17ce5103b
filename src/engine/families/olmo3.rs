//! OLMo 3: norms only after each block, and three sliding layers to each full one.

use super::prelude::*;

const PERIOD: usize = 4;

pub const FAMILY: Family = Family {
    model_type: "olmo3",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["olmo2"], describe_gguf) },
    mlx: Some(MlxPort {
        windows: Windows::Alternating,
        describe: describe_mlx,
        ..MlxPort::new("olmo3")
    }),
    serving: ServingPort::USUAL,
};

fn defaults() -> serde_json::Value {
    json!({
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 4096,
    })
}

fn attention(config: &Config, slides: bool) -> Result<Attention> {
    let plain = Attention::read_without_rope(config)?;
    // transformers gives the sliding layers the default base, whatever `rope_theta` says.
    let settings = if slides {
        config.with("rope_theta", 5e5).sliding_rope_settings("rope_theta")
    } else {
        config.full_rope_settings()
    };
    Ok(Attention {
        rope: Some(Rope::read(&settings, plain.head_dim)?),
        sliding_window: config.positions("sliding_window")?.filter(|_| slides),
        bias: Bias::if_set(config, "attention_bias", Bias::All)?,
        qk_norm: QkNorm::Whole,
        ..plain
    })
}

fn sliding_layers(config: &Config) -> Result<Vec<bool>> {
    blocks::sliding_layers(config, |layer| (layer + 1) % PERIOD != 0)
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let (full, sliding) = (attention(config, false)?, attention(config, true)?);
    let slides = sliding_layers(config)?;
    let mlp = Mlp::read(config)?;
    blocks::decoder(config, model, |model, layer, stream| {
        let attended = if slides[layer] { &sliding } else { &full }.build(model, stream);
        let stream = Sandwich::MIXER.close(model, attended, stream);
        let output = mlp.build(model, stream);
        Sandwich::FEED_FORWARD.close(model, output, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let full = attention(config, false)?;
    let unscaled = full.rope.clone().map(|rope| Rope { scaling: Scaling::None, ..rope });
    GgufSpec::ensure(
        attention(config, true)?.rope == unscaled,
        config.spelling(&["rope_parameters", "rope_theta"]),
    )?;
    GgufSpec::assume(config, "attention_bias", false)?;
    gguf::assume_full_width(&full, spec)?;
    spec.needs_head = true;
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    gguf::describe_attention(config, &full, spec)?;
    gguf::describe_window(config, &sliding_layers(config)?, Some(PERIOD), spec)?;
    gguf::describe_rope(&config.full_rope_settings(), &full, spec)
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let theta = header.rope_theta();
    let full = header
        .rope_with(json!({"attention_factor": header.number("rope.scaling.yarn_attn_factor")}));
    Ok(json!({"rope_parameters": rope_by_layer_type(full, theta)}))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let is_plain = |(local, _): (&Rope, _)| {
        local.scaling == Scaling::None && settings.file["rope_theta"] == local.theta
    };
    MlxConfig::ensure(settings.rope(true).is_none_or(is_plain), "rope_theta")
}

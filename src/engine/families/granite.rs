//! Granite 3 and 4: Llama, with multipliers on the embedding, the scores, each block and the logits.

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "granite",
    wrappers: &[],
    defaults: || json!({}),
    build,
    gguf: GgufPort {
        read: Some(read_gguf),
        claims: has_rope,
        ..GgufPort::new(&["granite"], describe_gguf)
    },
    mlx: Some(MLX),
    serving: ServingPort::USUAL,
};

pub const MLX: MlxPort =
    MlxPort { reads_head_dim: false, describe: describe_mlx, ..MlxPort::new("granite") };

/// Each multiplier's key in GGUF, and in `config.json`.
const MULTIPLIERS: [(&str, &str); 4] = [
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];
/// For Granite's architectures, llama.cpp takes this key for whether there is RoPE.
pub const HAS_ROPE: &str = "rope.scaling.finetuned";

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let attention = attention(config, Attention::read(config)?)?;
    let mlp = Mlp { bias: Bias::if_set(config, "mlp_bias", Bias::All)?, ..Mlp::read(config)? };
    build_with(config, model, |_| &attention, &mlp)
}

pub fn multiplier(config: &Config, key: &str) -> Result<f64> {
    Ok(config.optional_number(key)?.unwrap_or(1.0))
}

pub fn attention(config: &Config, plain: Attention) -> Result<Attention> {
    let scale = multiplier(config, "attention_multiplier")? as f32;
    Ok(Attention { scale, bias: Bias::if_set(config, "attention_bias", Bias::All)?, ..plain })
}

fn scaled(block: &dyn Block, factor: f64) -> impl Block {
    move |model: &mut Builder, input| {
        let output = block.build(model, input);
        model.scale(output, factor)
    }
}

/// `mixer` returns the mixer of the layer with that number.
pub fn build_with<'a>(
    config: &Config,
    model: &mut Builder,
    mixer: impl Fn(usize) -> &'a dyn Block,
    feed_forward: &dyn Block,
) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let factor = multiplier(config, "residual_multiplier")?;
    let stream = model.embed("embed_tokens");
    let stream = model.scale(stream, multiplier(config, "embedding_multiplier")?);
    let stream = model.layers(config.layer_count()?, stream, |model, layer, stream| {
        let mixer = scaled(mixer(layer), factor);
        blocks::llama_layer(model, &mixer, &scaled(feed_forward, factor), stream)
    });
    let logits = blocks::norm_and_head(model, "norm", stream);
    Ok(model.scale(logits, multiplier(config, "logits_scaling")?.recip()))
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    llama::describe_attention(config, &Attention::read(config)?, spec)?;
    describe_multipliers(config, spec)
}

pub fn describe_multipliers(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    for (key, setting) in MULTIPLIERS {
        spec.number(key, multiplier(config, setting)?);
    }
    Ok(())
}

pub fn has_rope(header: &GgufHeader) -> bool {
    header.size(HAS_ROPE) != Some(0)
}

pub fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let mut settings = json!({
        "attention_multiplier": (header.head_dim as f64).sqrt().recip(),
        "attention_bias": header.has_ending(".attn_q.bias"),
        "mlp_bias": header.has_ending(".ffn_up.bias"),
    });
    for (key, setting) in MULTIPLIERS {
        if let Some(factor) = header.number(key).filter(|&factor| factor > 0.0) {
            settings[setting] = factor.into();
        }
    }
    Ok(settings)
}

pub fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings.fill(json!({
        "attention_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
    }));
    match settings.file["model_type"] == "granitemoehybrid" {
        true => Ok(()),
        false => divide_out_embedding_multiplier(settings),
    }
}

/// mlx-vlm multiplies the prompt's embeddings, but not those of generated tokens. Only norms read the
/// residual stream, so dividing all of it by the multiplier, and their epsilon by its square, changes
/// no output and no weight.
fn divide_out_embedding_multiplier(settings: &mut MlxConfig) -> Result<()> {
    let multiplier = settings.file["embedding_multiplier"].as_f64().unwrap_or(1.0);
    MlxConfig::ensure(multiplier > 0.0, "embedding_multiplier")?;
    for (key, power) in
        [("embedding_multiplier", 1), ("residual_multiplier", 1), ("rms_norm_eps", 2)]
    {
        settings.file[key] =
            json!(settings.file[key].as_f64().map(|it| it / multiplier.powi(power)));
    }
    Ok(())
}

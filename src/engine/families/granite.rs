//! Granite 3 and 4: Llama, with multipliers on the embedding, the scores, each block and the logits.

use serde_json::json;

use super::blocks::{self, Attention, Bias, Block, Mlp, gguf};
use super::{Family, Tested, llama};
use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, GgufSpec, Value};

pub const FAMILY: Family = Family {
    model_type: "granite",
    wrappers: &[],
    defaults: || json!({}),
    build,
    gguf: describe,
    tested: Tested::DENSE,
};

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

/// `mixer` gives each layer's.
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
        blocks::llama_layer(
            model,
            &scaled(mixer(layer), factor),
            &scaled(feed_forward, factor),
            stream,
        )
    });
    let logits = blocks::norm_and_head(model, "norm", stream);
    Ok(model.scale(logits, multiplier(config, "logits_scaling")?.recip()))
}

fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    spec.begin("granite");
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    llama::describe_attention(config, &Attention::read(config)?, spec)?;
    describe_multipliers(config, spec)
}

pub fn describe_multipliers(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    for (key, setting) in [
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ] {
        spec.number(key, multiplier(config, setting)?);
    }
    Ok(())
}

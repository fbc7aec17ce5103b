//! SmolLM3: Llama, without position embeddings in every fourth layer.

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort::new(&["smollm3"], describe_gguf),
    mlx: Some(MlxPort {
        windows: Windows::Listed,
        describe: describe_mlx,
        ..MlxPort::new("smollm3")
    }),
    serving: ServingPort::USUAL,
};

fn defaults() -> serde_json::Value {
    json!({
        "no_rope_layer_interval": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": true,
    })
}

/// Despite the setting's name, a 1 marks a layer that has RoPE.
fn rotating_layers(config: &Config) -> Result<Vec<bool>> {
    let interval = config.size("no_rope_layer_interval")?;
    config.by_layer(
        "no_rope_layers",
        |mark| Some(mark.as_u64()? != 0),
        |layer| (layer + 1) % interval != 0,
    )
}

fn sliding_layers(config: &Config) -> Result<Vec<bool>> {
    let rotates = rotating_layers(config)?;
    let uses_window = config.flag("use_sliding_window")?;
    blocks::sliding_layers(config, |layer| uses_window && !rotates[layer])
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let attention = Attention {
        bias: Bias::if_set(config, "attention_bias", Bias::All)?,
        ..Attention::read(config)?
    };
    let mlp = Mlp { bias: Bias::if_set(config, "mlp_bias", Bias::All)?, ..Mlp::read(config)? };
    let rotates = rotating_layers(config)?;
    let slides = sliding_layers(config)?;
    let window = config.positions("sliding_window")?;
    blocks::decoder(config, model, |model, layer, stream| {
        let rope = attention.rope.clone().filter(|_| rotates[layer]);
        let attention =
            Attention { rope, ..attention.with_window(window.filter(|_| slides[layer])) };
        blocks::llama_layer(model, &attention, &mlp, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let is_usual =
        (1..).zip(rotating_layers(config)?).all(|(layer, rotates)| rotates == (layer % 4 != 0));
    GgufSpec::ensure(is_usual, config.spelling(&["no_rope_layers", "no_rope_layer_interval"]))?;
    GgufSpec::ensure(
        !sliding_layers(config)?.contains(&true) || !config.has("sliding_window"),
        "sliding_window",
    )?;
    GgufSpec::assume(config, "attention_bias", false)?;
    GgufSpec::assume(config, "mlp_bias", false)?;
    let attention = Attention::read(config)?;
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    llama::describe_heads(config, &attention, spec)?;
    gguf::describe_rope(&config.rope_settings(), &attention, spec)
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let rotates =
        settings.by_layer(|layer| u8::from(layer.is_some_and(|layer| layer.rope.is_some())));
    settings.file["no_rope_layers"] = json!(rotates);
    Ok(())
}

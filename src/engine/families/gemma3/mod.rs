//! Gemma 3: norms before and after each block, and five sliding layers to each full one.

pub mod tower;

use super::prelude::*;

/// llama.cpp gives every sixth layer full attention, whatever the file says.
const PERIOD: usize = 6;
/// llama.cpp knows the one model that scales its queries differently by its number of layers.
const LAYERS_OF_27B: usize = 62;

pub const FAMILY: Family = Family {
    model_type: "gemma3_text",
    wrappers: &[Wrapper { model_type: "gemma3", ties_head: true, towers: Some(tower::convert) }],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["gemma3"], describe_gguf) },
    mlx: Some(MlxPort { head: Head::Copied, ..MLX }),
    serving: ServingPort {
        adapters: AdapterPort { has_text_task_classes: true, ..AdapterPort::USUAL },
        ..ServingPort::USUAL
    },
};

pub const MLX: MlxPort = MlxPort {
    windows: Windows::Listed,
    attention_bias: Some(false),
    activations: &[("hidden_activation", "gelu_pytorch_tanh")],
    describe: describe_mlx,
    ..MlxPort::new("gemma3_text")
};

fn defaults() -> serde_json::Value {
    json!({
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "sliding_window_pattern": PERIOD,
        "tie_word_embeddings": true,
    })
}

struct Blocks {
    full: Attention,
    sliding: Attention,
    slides: Vec<bool>,
    mlp: Mlp,
}

impl Blocks {
    fn read(config: &Config) -> Result<Self> {
        config.require("use_bidirectional_attention", false)?;
        config.require("attn_logit_softcapping", serde_json::Value::Null)?;
        let attention = Attention {
            scale: config.number("query_pre_attn_scalar")?.sqrt().recip() as f32,
            bias: Bias::if_set(config, "attention_bias", Bias::All)?,
            qk_norm: QkNorm::EachHead,
            ..Attention::read_without_rope(config)?
        };
        let rope = |settings| Rope::read(&settings, attention.head_dim).map(Some);
        let period = config.size("sliding_window_pattern")?;
        let activation = blocks::activation(config, "hidden_activation")?;
        Ok(Self {
            full: Attention { rope: rope(config.full_rope_settings())?, ..attention.clone() },
            sliding: Attention {
                rope: rope(config.sliding_rope_settings("rope_local_base_freq"))?,
                sliding_window: config.positions("sliding_window")?,
                ..attention
            },
            slides: blocks::sliding_layers(config, |layer| (layer + 1) % period != 0)?,
            mlp: Mlp::new("mlp", config.size("intermediate_size")?, activation),
        })
    }
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let Blocks { full, sliding, slides, mlp } = Blocks::read(config)?;
    model.norms = Norms { adds_one: true, ..blocks::plain_norms(config)? };
    let stream = model.embed("embed_tokens");
    let stream = model.scale(stream, (model.hidden() as f64).sqrt());
    let stream = model.layers(slides.len(), stream, |model, layer, stream| {
        let attention = if slides[layer] { &sliding } else { &full };
        let stream = Sandwich::MIXER.around(model, attention, stream);
        Sandwich::FEED_FORWARD.around(model, &mlp, stream)
    });
    let logits = blocks::norm_and_head(model, "norm", stream);
    Ok(model.soft_cap(logits, config.optional_number("final_logit_softcapping")?))
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let Blocks { full, sliding, slides, mlp } = Blocks::read(config)?;
    gguf::assume_activation(&mlp, "hidden_activation", Unary::Gelu)?;
    GgufSpec::assume(config, "attention_bias", false)?;
    GgufSpec::assume(config, "sliding_window_pattern", PERIOD)?;
    let is_27b = slides.len() == LAYERS_OF_27B;
    let scalar = if is_27b { spec.model.hidden / full.heads } else { full.head_dim };
    GgufSpec::assume(config, "query_pre_attn_scalar", scalar)?;
    let Some(Rope { theta, scaling: Scaling::None, .. }) = sliding.rope else {
        return Err(GgufSpec::ignored("rope_parameters"));
    };
    spec.size("feed_forward_length", mlp.width);
    gguf::describe_attention(config, &full, spec)?;
    gguf::describe_rope(&config.full_rope_settings(), &full, spec)?;
    spec.number("rope.freq_base_swa", theta);
    gguf::describe_window(config, &slides, Some(PERIOD), spec)?;
    if let Some(cap) = config.optional_number("final_logit_softcapping")? {
        spec.number("final_logit_softcapping", cap);
    }
    spec.never_adds_space = true;
    // The text models share their tokenizer with those that see images.
    spec.spare_token = Some("<image_soft_token>");
    Ok(())
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    Ok(json!({
        "query_pre_attn_scalar": if header.layers == LAYERS_OF_27B { header.hidden / header.heads } else { header.head_dim },
        "rope_parameters": rope_by_layer_type(header.rope(), header.number("rope.freq_base_swa").unwrap_or(1e4)),
        "final_logit_softcapping": header.number("final_logit_softcapping").filter(|&cap| cap > 0.0),
    }))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings.assume("final_logit_softcapping", serde_json::Value::Null)?;
    let pattern =
        mlx::period(&settings.by_layer(|layer| layer.is_some_and(|layer| layer.window.is_none())));
    MlxConfig::ensure(pattern.is_some(), "layer_types")?;
    settings.file["sliding_window_pattern"] = json!(pattern);
    settings.file["rope_global_base_freq"] = settings.file["rope_theta"].clone();
    let Some((local, _)) = settings.rope(true) else { return Ok(()) };
    settings.file["rope_local_base_freq"] = json!(local.theta);
    MlxConfig::ensure(local.scaling == Scaling::None, "rope_parameters")
}

//! LFM2: most layers mix tokens by a gated short convolution.

use super::blocks::Names;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "lfm2",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["lfm2"], describe_gguf) },
    mlx: Some(MLX),
    serving: ServingPort { loads_cache_scales: false, ..ServingPort::USUAL },
};

pub const MLX: MlxPort = MlxPort {
    head: Head::Tied,
    scales_rope: false,
    reads_head_dim: false,
    activations: &[],
    describe: describe_mlx,
    ..MlxPort::new("lfm2")
};

fn defaults() -> serde_json::Value {
    json!({
        "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "conv_L_cache": 3,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": true,
    })
}

struct ShortConvolution {
    taps: usize,
    has_bias: bool,
}

impl Block for ShortConvolution {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let projected =
            model.affine(Role::MixerInput, "conv.in_proj", input, 3 * input.width, self.has_bias);
        let [before, after, signal] = model.split(projected, [input.width; 3]);
        let gated = model.multiply(signal, before);
        let mut mixed = model.convolve(Role::Convolution, "conv.conv", gated, self.taps, 1);
        if self.has_bias {
            mixed = model.bias(Role::Convolution, "conv.conv", mixed);
        }
        let gated = model.multiply(mixed, after);
        model.affine(Role::MixerOutput, "conv.out_proj", gated, input.width, self.has_bias)
    }
}

pub fn attention(config: &Config) -> Result<Attention> {
    let names = Names {
        module: "self_attn",
        output: "out_proj",
        query_norm: "q_layernorm",
        key_norm: "k_layernorm",
    };
    Ok(Attention { names, qk_norm: QkNorm::EachHead, ..Attention::read(config)? })
}

pub fn attending_layers(config: &Config) -> Result<Vec<bool>> {
    let listed = config.list("full_attn_idxs", |layer| Some(layer.as_u64()? as usize))?;
    let usual = |layer| listed.as_ref().is_none_or(|listed| listed.contains(&layer));
    blocks::layer_types(config, &[("full_attention", true), ("conv", false)], usual)
}

pub fn mlp(width: usize) -> Mlp {
    Mlp { projections: Projections::NUMBERED, ..Mlp::new("feed_forward", width, Unary::Silu) }
}

fn feed_forward_width(config: &Config) -> Result<usize> {
    let stated = config.size(config.spelling(&["block_ff_dim", "intermediate_size"]))?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let narrowed = 2 * stated / 3;
    let Some(multiplier) = config.optional_number("block_ffn_dim_multiplier")? else {
        return Ok(narrowed);
    };
    let scaled = (multiplier * narrowed as f64) as u32 as usize;
    Ok(scaled.next_multiple_of(config.size("block_multiple_of")?))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let mlp = mlp(feed_forward_width(config)?);
    build_with(config, model, |_| &mlp)
}

/// `feed_forward` returns the network of the layer with that number.
pub fn build_with<'a>(
    config: &Config,
    model: &mut Builder,
    feed_forward: impl Fn(usize) -> &'a dyn Block,
) -> Result<Value> {
    model.norms = Norms { epsilon: config.number("norm_eps")? as f32, adds_one: false };
    let attention = attention(config)?;
    let convolution = ShortConvolution {
        taps: config.size_up_to("conv_L_cache", MAX_TAPS)?,
        has_bias: config.flag("conv_bias")?,
    };
    let attends = attending_layers(config)?;
    let stream = model.embed("embed_tokens");
    let stream = model.layers(attends.len(), stream, |model, layer, stream| {
        let mixer: &dyn Block = if attends[layer] { &attention } else { &convolution };
        let stream = blocks::pre_norm(model, (Role::MixerNorm, "operator_norm"), mixer, stream);
        blocks::pre_norm(model, (Role::FeedForwardNorm, "ffn_norm"), feed_forward(layer), stream)
    });
    Ok(blocks::norm_and_head(model, "embedding_norm", stream))
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    spec.size("feed_forward_length", feed_forward_width(config)?);
    describe_mixers(config, spec)
}

pub fn describe_mixers(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = attention(config)?;
    GgufSpec::assume(config, "conv_bias", false)?;
    gguf::assume_full_width(&attention, spec)?;
    gguf::describe_attention(config, &attention, spec)?;
    gguf::describe_attending_layers(&attention, &attending_layers(config)?, spec);
    spec.size("vocab_size", spec.model.vocabulary);
    spec.size("shortconv.l_cache", config.size("conv_L_cache")?);
    spec.names.extend([
        (Role::FinalNorm, "token_embd_norm"),
        (Role::MixerInput, "shortconv.in_proj"),
        (Role::Convolution, "shortconv.conv"),
        (Role::MixerOutput, "shortconv.out_proj"),
    ]);
    gguf::describe_rope(&config.rope_settings(), &attention, spec)
}

pub fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let layer_types = header.layer_types("attention.head_count_kv", ["full_attention", "conv"]);
    Ok(json!({"layer_types": layer_types, "block_auto_adjust_ff_dim": false}))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let attending = Vec::from_iter(
        (0..).zip(&settings.layers).filter_map(|(number, layer)| layer.map(|_| number)),
    );
    MlxConfig::ensure(!attending.is_empty(), "layer_types")?;
    settings.file["full_attn_idxs"] = json!(attending);
    settings.file["block_dim"] = json!(settings.spec.hidden);
    settings.file["block_ff_dim"] = json!(mlx::outputs(settings, Role::Up));
    settings.file["block_auto_adjust_ff_dim"] = json!(false);
    settings.fill(json!({"conv_bias": false}));
    Ok(())
}

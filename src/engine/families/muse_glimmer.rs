//! Muse Glimmer: gated attention, whose sliding layers have RoPE and whose full ones have none.

use super::blocks::Gate;
use super::gemma3;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "muse_glimmer_text",
    wrappers: &[Wrapper { model_type: "muse_glimmer", ties_head: false, towers: None }],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["muse-glimmer"], describe_gguf) },
    mlx: Some(MlxPort {
        model_type: "muse_glimmer",
        is_wrapped: true,
        head: Head::Separate,
        scales_rope: false,
        activations: &[("hidden_activation", "silu")],
        describe: describe_mlx,
        ..gemma3::MLX
    }),
    serving: ServingPort {
        adapters: AdapterPort { has_norm_in_embedding: true, ..AdapterPort::USUAL },
        ..ServingPort::USUAL
    },
};

fn defaults() -> serde_json::Value {
    json!({
        "final_logit_softcapping": 20.0,
        "head_dim": 128,
        "output_multiplier": 0.196_116_135_138_184_04,
        "post_norm_eps": 1e-8,
        "qk_scale_factor": 3.87,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
    })
}

fn attentions(config: &Config) -> Result<Vec<Attention>> {
    let plain = Attention::read(config)?;
    let attention = Attention {
        scale: plain.scale * config.number("qk_scale_factor")? as f32,
        bias: Bias::if_set(config, "attention_bias", Bias::All)?,
        qk_norm: QkNorm::Weightless,
        gate: Gate::Separate,
        ..plain
    };
    let last = config.layer_count()? - 1;
    let is_local = |layer: usize| !(last - layer).is_multiple_of(4);
    let theta = attention.rope.as_ref().map(|rope| rope.theta);
    // transformers looks only at whether a layer's base is zero.
    let rotates = |base: &serde_json::Value| {
        (base.as_f64()? == 0.0).then_some(false).or((base.as_f64() == theta).then_some(true))
    };
    let rotates = config.by_layer("layer_rope_theta", rotates, is_local)?;
    let window = config.positions("sliding_window")?;
    let of_layer = |(slides, rotates)| Attention {
        rope: attention.rope.clone().filter(|_| rotates),
        ..attention.with_window(window.filter(|_| slides))
    };
    Ok(blocks::sliding_layers(config, is_local)?.into_iter().zip(rotates).map(of_layer).collect())
}

fn mlp(config: &Config) -> Result<Mlp> {
    Ok(Mlp::new(
        "mlp",
        config.size("intermediate_size")?,
        blocks::activation(config, "hidden_activation")?,
    ))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let plain = blocks::plain_norms(config)?;
    let after = Norms { epsilon: config.number("post_norm_eps")? as f32, adds_one: true };
    let attentions = attentions(config)?;
    let mlp = mlp(config)?;
    let around = |model: &mut Builder, norms: Sandwich, block: &dyn Block, stream| {
        let input = norms.open(model, stream);
        let output = block.build(model, input);
        model.with_norms(after, |model| norms.close(model, output, stream))
    };
    let stream = model.embed("embed_tokens");
    let stream = model.rms_norm(stream, stream.width, None, plain.epsilon);
    model.norms = Norms { adds_one: true, ..plain };
    let stream = model.layers(attentions.len(), stream, |model, layer, stream| {
        let stream = around(model, Sandwich::MIXER, &attentions[layer], stream);
        around(model, Sandwich::FEED_FORWARD, &mlp, stream)
    });
    model.norms = plain;
    let logits = blocks::norm_and_head(model, "norm", stream);
    let logits = model.scale(logits, config.number("output_multiplier")?);
    Ok(model.soft_cap(logits, Some(config.number("final_logit_softcapping")?)))
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attentions = attentions(config)?;
    let slides =
        Vec::from_iter(attentions.iter().map(|attention| attention.sliding_window.is_some()));
    let rotates_where_it_slides = attentions
        .iter()
        .zip(&slides)
        .all(|(attention, &slides)| attention.rope.is_some() == slides);
    GgufSpec::ensure(rotates_where_it_slides, "layer_rope_theta")?;
    GgufSpec::assume(config, "attention_bias", false)?;
    GgufSpec::assume(config, "post_norm_eps", 1e-8)?;
    let attention = Attention::read(config)?;
    let Some(Rope { theta, scaling: Scaling::None, .. }) = attention.rope else {
        return Err(GgufSpec::ignored("rope_parameters"));
    };
    let mlp = mlp(config)?;
    gguf::assume_activation(&mlp, "hidden_activation", Unary::Silu)?;
    spec.needs_head = true;
    gguf::describe_attention(config, &attention, spec)?;
    gguf::describe_window(config, &slides, None, spec)?;
    gguf::interleave_heads(attention.head_dim, spec);
    spec.size("feed_forward_length", mlp.width);
    spec.number("rope.freq_base", theta);
    spec.number("logit_scale", config.number("output_multiplier")?);
    spec.number("final_logit_softcapping", config.number("final_logit_softcapping")?);
    // llama.cpp's norms have gains, and those of the queries carry the scale.
    let scale = config.number("qk_scale_factor")? as f32;
    for layer in 0..attentions.len() {
        spec.table(&format!("blk.{layer}.attn_q_norm.weight"), &vec![scale; attention.head_dim]);
        spec.table(&format!("blk.{layer}.attn_k_norm.weight"), &vec![1.0; attention.head_dim]);
    }
    Ok(())
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let theta = header.rope_theta();
    let slides = header.by_layer("attention.sliding_window_pattern");
    Ok(json!({
        "layer_types": header.sliding_layers(),
        "layer_rope_theta": Vec::from_iter(slides.iter().map(|&slides| if slides > 0 { theta } else { 0.0 })),
        "qk_scale_factor": header.floats("blk.0.attn_q_norm.weight")?.map(|gains| gains[0]),
        "output_multiplier": header.number("logit_scale"),
        "final_logit_softcapping": header.number("final_logit_softcapping"),
    }))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let bases = settings
        .by_layer(|layer| layer.and_then(|layer| layer.rope).map_or(0.0, |rope| rope.theta));
    settings.file["layer_rope_theta"] = json!(bases);
    let is_read = |rope: &Rope| settings.file["rope_theta"] == rope.theta;
    MlxConfig::ensure(settings.spec.ropes.iter().all(is_read), "layer_rope_theta")
}

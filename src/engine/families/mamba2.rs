//! Mamba-2, in which every layer is one mixer.

use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "mamba2",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["mamba2"], describe_gguf) },
    mlx: Some(MlxPort { stem: "backbone.", describe: describe_mlx, ..MlxPort::new("mamba2") }),
    serving: ServingPort {
        loads_quantized_head: false,
        unpacked_module: Some("out_proj"),
        ..ServingPort::USUAL
    },
};

fn defaults() -> serde_json::Value {
    json!({
        "conv_kernel": 4,
        "head_dim": 64,
        "layer_norm_epsilon": 1e-5,
        "n_groups": 8,
        "num_heads": 128,
        "state_size": 128,
        "use_conv_bias": true,
    })
}

fn mixer(config: &Config) -> Result<Mamba2> {
    config.require("rms_norm", true)?;
    let heads = config.size("num_heads")?;
    Ok(Mamba2 {
        module: "mixer",
        heads,
        head_dim: config.head_size("head_dim")?,
        groups: config.divisor_of("n_groups", heads)?,
        state_size: config.head_size("state_size")?,
        taps: config.size_up_to("conv_kernel", MAX_TAPS)?,
        activation: blocks::activation(config, "hidden_act")?,
        has_bias: config.flag("use_bias")?,
        has_convolution_bias: config.flag("use_conv_bias")?,
        step_limits: Mamba2::read_step_limits(config, "time_step_limit")?,
    })
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = Norms { epsilon: config.number("layer_norm_epsilon")? as f32, adds_one: false };
    let mixer = mixer(config)?;
    let stream = model.embed("embeddings");
    let stream = model.layers(config.layer_count()?, stream, |model, _, stream| {
        blocks::pre_norm(model, (Role::MixerNorm, "norm"), &mixer, stream)
    });
    Ok(blocks::norm_and_head(model, "norm_f", stream))
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let mixer = mixer(config)?;
    spec.size("context_length", 1 << 20);
    spec.size("feed_forward_length", 0);
    // Build 9222 takes the mixer's heads from here, and later ones ignore it.
    spec.size("attention.head_count", mixer.heads);
    let keys = gguf::Mamba2Keys {
        activation: "hidden_act",
        bias: "use_bias",
        convolution_bias: "use_conv_bias",
    };
    gguf::describe_mamba2(&mixer, &keys, spec)
}

pub fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let (inner, heads) = (header.size("ssm.inner_size"), header.size("ssm.time_step_rank"));
    Ok(json!({
        "num_heads": heads,
        "head_dim": inner.zip(heads).and_then(|(inner, heads)| inner.checked_div(heads)),
        "n_groups": header.size("ssm.group_count"),
        "state_size": header.size("ssm.state_size"),
        "conv_kernel": header.size("ssm.conv_kernel"),
    }))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings.assume("layer_norm_epsilon", 1e-5)?;
    // mlx-lm normalizes all groups together.
    settings.assume("n_groups", 1)?;
    settings.file["ssm_state_size"] = json!(settings.config.size("state_size")?);
    let inner = settings.config.size("num_heads")? * settings.config.size("head_dim")?;
    settings.fill(json!({"intermediate_size": inner, "time_step_rank": "auto", "use_bias": false}));
    mlx::describe_step_limits(settings);
    Ok(())
}

//! Granite 4: Granite with Mamba-2 in most layers, and often with experts beside its dense network.

use super::granitemoeshared::shared_mlp;
use super::prelude::*;
use super::{granite, granitemoe, llama};

pub const FAMILY: Family = Family {
    model_type: "granitemoehybrid",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort {
        read: Some(read_gguf),
        ..GgufPort::new(&["granitehybrid", "granitemoe", "granite"], describe_gguf)
    },
    mlx: Some(MlxPort {
        model_type: "granitemoehybrid",
        scales_rope: false,
        expert_count: "num_local_experts",
        dense_module: Some("mlp"),
        describe: describe_mlx,
        ..granite::MLX
    }),
    serving: ServingPort {
        aliases: |module| vec![module.replace(".mamba.", ".mixer.")],
        ..granitemoe::SERVING
    },
};

fn defaults() -> serde_json::Value {
    json!({
        "mamba_conv_bias": true,
        "mamba_d_conv": 4,
        "mamba_d_state": 256,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_n_heads": 128,
        "num_experts_per_tok": 2,
        "num_local_experts": 8,
        "shared_intermediate_size": 1024,
    })
}

fn mamba(config: &Config) -> Result<Mamba2> {
    let inner = config.size("mamba_expand")? * config.size("hidden_size")?;
    let heads = config.divisor_of("mamba_n_heads", inner)?;
    if !config.is_usual("mamba_d_head", "auto") {
        config.require("mamba_d_head", inner / heads)?;
    }
    Ok(Mamba2 {
        module: "mamba",
        heads,
        head_dim: config.with("mamba_d_head", inner / heads).head_size("mamba_d_head")?,
        groups: config.divisor_of("mamba_n_groups", heads)?,
        state_size: config.head_size("mamba_d_state")?,
        taps: config.size_up_to("mamba_d_conv", MAX_TAPS)?,
        activation: blocks::activation(config, "hidden_act")?,
        has_bias: config.flag("mamba_proj_bias")?,
        has_convolution_bias: config.flag("mamba_conv_bias")?,
        step_limits: Mamba2::read_step_limits(config, "time_step_limit")?,
    })
}

fn attention(config: &Config) -> Result<Attention> {
    const KEY: &str = "position_embedding_type";
    let rotates = config.has(KEY) && config.choice(KEY, &[("rope", true), ("nope", false)])?;
    let plain =
        if rotates { Attention::read(config) } else { Attention::read_without_rope(config) }?;
    granite::attention(config, plain)
}

fn attending_layers(config: &Config) -> Result<Vec<bool>> {
    let kinds = [
        ("mamba", false),
        ("linear_attention", false),
        ("attention", true),
        ("full_attention", true),
    ];
    blocks::layer_types(config, &kinds, |_| false)
}

/// The dense network serves as the shared expert.
fn mixture(config: &Config) -> Result<Option<Mixture>> {
    let Some(count) = config.optional_size("num_local_experts")? else { return Ok(None) };
    granitemoe::mixture(&config.with("num_local_experts", count), Some(shared_mlp(config)?))
        .map(Some)
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let attention = attention(config)?;
    let mamba = mamba(config)?;
    let attends = attending_layers(config)?;
    let (mlp, mixture) = (shared_mlp(config)?, mixture(config)?);
    let feed_forward = mixture.as_ref().map_or(&mlp as &dyn Block, |mixture| mixture);
    let mixer = |layer: usize| if attends[layer] { &attention as &dyn Block } else { &mamba };
    granite::build_with(config, model, mixer, feed_forward)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = attention(config)?;
    let attends = attending_layers(config)?;
    let has_mamba = attends.contains(&false);
    let mixture = mixture(config)?;
    spec.restart_as(match (has_mamba, &mixture) {
        (true, _) => "granitehybrid",
        (false, Some(_)) => "granitemoe",
        (false, None) => "granite",
    });
    match &mixture {
        Some(mixture) => granitemoe::describe_mixture(mixture, spec)?,
        None => gguf::describe_mlp(&shared_mlp(config)?, spec)?,
    }
    llama::describe_attention(config, &attention, spec)?;
    gguf::describe_attending_layers(&attention, &attends, spec);
    spec.set(granite::HAS_ROPE, attention.rope.is_some());
    if has_mamba {
        let keys = gguf::Mamba2Keys {
            activation: "hidden_act",
            bias: "mamba_proj_bias",
            convolution_bias: "mamba_conv_bias",
        };
        gguf::describe_mamba2(&mamba(config)?, &keys, spec)?;
    }
    granite::describe_multipliers(config, spec)
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let has_experts = header.expert_count() > 0;
    let width =
        if has_experts { "expert_shared_feed_forward_length" } else { "feed_forward_length" };
    let inner = header.size("ssm.inner_size").unwrap_or(header.hidden);
    let hybrid = json!({
        "position_embedding_type": if granite::has_rope(header) { "rope" } else { "nope" },
        "layer_types": header.layer_types("attention.head_count_kv", ["attention", "mamba"]),
        "shared_intermediate_size": header.size(width),
        "mamba_expand": inner.checked_div(header.hidden),
        "mamba_n_heads": header.size("ssm.time_step_rank").unwrap_or(header.heads),
        "mamba_n_groups": header.size("ssm.group_count"),
        "mamba_d_state": header.size("ssm.state_size"),
        "mamba_d_conv": header.size("ssm.conv_kernel"),
    });
    Ok(merged(granitemoe::read_gguf(header)?, hybrid))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    // mlx-lm normalizes all groups together.
    settings.assume("mamba_n_groups", 1)?;
    let config = settings.config;
    let inner = config.size("mamba_expand")? * settings.spec.hidden;
    settings.file["mamba_d_head"] = json!(inner / config.size("mamba_n_heads")?);
    settings.file["layer_types"] =
        json!(settings.by_layer(|layer| layer.map_or("mamba", |_| "attention")));
    settings.file["position_embedding_type"] =
        json!(settings.rope(false).map_or("nope", |_| "rope"));
    if let Some(width) = mlx::outputs(settings, Role::Up) {
        settings.file["intermediate_size"] = json!(width);
    }
    settings.remove(&["layers_block_type"]);
    // mlx-vlm requires a base even if no layer has RoPE.
    settings.fill(json!({"rope_theta": 1e4}));
    mlx::fill_without_attention(settings);
    mlx::describe_step_limits(settings);
    granite::describe_mlx(settings)
}

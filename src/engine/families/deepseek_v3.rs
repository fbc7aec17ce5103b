//! DeepSeek-V3 and R1: latent attention, and experts after the first layers.

use super::blocks::LatentAttention;
use super::prelude::*;

/// mlx-lm drops the draft layer by this number, whatever the model.
const MLX_DRAFT_LAYER: usize = 61;

pub const FAMILY: Family = Family {
    model_type: "deepseek_v3",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["deepseek2"], describe_gguf) },
    mlx: Some(MLX),
    serving: ServingPort::USUAL,
};

pub const MLX: MlxPort = MlxPort {
    head: Head::Separate,
    expert_count: "n_routed_experts",
    describe: describe_mlx,
    ..MlxPort::new("deepseek_v3")
};

pub fn defaults() -> serde_json::Value {
    json!({
        "first_k_dense_replace": 3,
        "n_group": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": true,
        "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536,
        "rope_interleave": true,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
    })
}

pub fn dense_layers(config: &Config) -> Result<Vec<bool>> {
    config.require("moe_layer_freq", 1)?;
    let dense = config.optional_size("first_k_dense_replace")?.unwrap_or(0);
    Ok((0..config.layer_count()?).map(|layer| layer < dense).collect())
}

pub fn draft_layers(config: &Config) -> Result<usize> {
    let key = config.spelling(&["num_mtp_layers", "num_nextn_predict_layers"]);
    Ok(config.optional_size(key)?.unwrap_or(0))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    build_with(config, model, &LatentAttention::read(config)?, &dense_layers(config)?)
}

pub fn build_with(
    config: &Config,
    model: &mut Builder,
    mixer: &dyn Block,
    is_dense: &[bool],
) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    model.draft_layers = draft_layers(config)?;
    let (mlp, mixture) = (Mlp::read(config)?, Mixture::with_shared_experts(config)?);
    blocks::decoder(config, model, |model, layer, stream| {
        blocks::llama_layer(model, mixer, if is_dense[layer] { &mlp } else { &mixture }, stream)
    })
}

pub fn build_draft_with(config: &Config, model: &mut Builder, mixer: &dyn Block) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let mixture = Mixture::with_shared_experts(config)?;
    blocks::numbered_draft(config, model, |model, stream| {
        blocks::llama_layer(model, mixer, &mixture, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    describe_with(config, &dense_layers(config)?, spec)
}

pub fn describe_with(config: &Config, is_dense: &[bool], spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::ensure(config.optional_size("n_shared_experts")?.is_some(), "n_shared_experts")?;
    spec.size("vocab_size", spec.model.vocabulary);
    gguf::describe_latent_attention(config, &LatentAttention::read(config)?, spec)?;
    describe_feed_forwards(config, is_dense, spec)
}

pub fn describe_feed_forwards(
    config: &Config,
    is_dense: &[bool],
    spec: &mut GgufSpec,
) -> Result<()> {
    let leading = is_dense.iter().take_while(|&&is_dense| is_dense).count();
    GgufSpec::ensure(!is_dense[leading..].contains(&true), "mlp_layer_types")?;
    spec.size("leading_dense_block_count", leading);
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    gguf::describe_router(&Mixture::with_shared_experts(config)?, spec)
}

pub fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let rotated = header.size("rope.dimension_count").unwrap_or(0);
    let strength = 10.0 * header.number("rope.scaling.yarn_log_multiplier").unwrap_or(0.0);
    let attention = json!({
        "num_key_value_heads": header.heads,
        "q_lora_rank": header.size("attention.q_lora_rank").unwrap_or(0),
        "kv_lora_rank": header.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": header.size("attention.key_length_mla").map(|dims| dims.saturating_sub(rotated)),
        "v_head_dim": header.size("attention.value_length_mla"),
        "partial_rotary_factor": null,
        "rope_parameters": header.rope_with(json!({"mscale": strength, "mscale_all_dim": strength})),
    });
    Ok(merged(gguf::read_router(header), attention))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    MlxConfig::ensure(settings.spec.layer_count <= MLX_DRAFT_LAYER, "num_hidden_layers")?;
    describe_mlx_layers(settings)
}

pub fn describe_mlx_layers(settings: &mut MlxConfig) -> Result<()> {
    MlxConfig::ensure(settings.config.flag("rope_interleave")?, "rope_interleave")?;
    settings.file["q_lora_rank"] = json!(settings.config.optional_size("q_lora_rank")?);
    settings.remove(&["partial_rotary_factor"]);
    describe_mlx_experts(settings)
}

pub fn describe_mlx_experts(settings: &mut MlxConfig) -> Result<()> {
    let weights = settings.spec.weights.iter();
    let dense = weights.filter(|weight| weight.role == Role::Down && weight.expert.is_none());
    let dense = Vec::from_iter(dense.filter_map(|weight| weight.layer));
    MlxConfig::ensure(dense.iter().copied().eq(0..dense.len()), "mlp_layer_types")?;
    settings.file["first_k_dense_replace"] = json!(dense.len());
    settings.file["moe_layer_freq"] = json!(1);
    // mlx-lm wants null for none, and transformers, which loads the tokenizer for it, a number.
    MlxConfig::ensure(
        settings.config.optional_size("n_shared_experts")?.is_some(),
        "n_shared_experts",
    )?;
    settings.fill(json!({"use_qk_norm": false}));
    mlx::check_grouped_router(settings)
}

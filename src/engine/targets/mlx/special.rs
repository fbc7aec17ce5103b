//! The settings that only one of mlx-lm's models reads, or fails to read.

use serde_json::{Value, json};

use super::settings::{MlxConfig, ensure};
use crate::engine::base::error::Result;
use crate::engine::math::Unary;
use crate::engine::spec::{Op, Role, Rope, Scaling};

/// mlx-lm drops DeepSeek-V3's draft layer by this number, whatever the model.
const DEEPSEEK_LAYERS: usize = 61;

/// The period with which the last of every so many layers is marked, if they are.
fn period(marks: &[bool]) -> Option<usize> {
    let period = marks.iter().position(|&mark| mark)? + 1;
    (1..).zip(marks).all(|(layer, &mark)| mark == (layer % period == 0)).then_some(period)
}

/// The layers all have a bias for each of these roles, or for none.
fn has_even_biases(mlx: &MlxConfig, roles: &[Role]) -> bool {
    let weights = mlx.spec.weights.iter().filter(|weight| roles.contains(&weight.role));
    let biases = weights.clone().filter(|weight| weight.is_bias).count();
    biases == 0 || 2 * biases == weights.count()
}

/// The first width that a matrix of this role makes, outside the experts.
fn outputs(mlx: &MlxConfig, role: Role) -> Option<u64> {
    let mut weights = mlx.spec.weights.iter().filter(|weight| weight.expert.is_none());
    weights.find(|weight| weight.role == role).map(|weight| weight.shape[0])
}

pub fn llama(mlx: &mut MlxConfig) -> Result<()> {
    let attention = [Role::Query, Role::Key, Role::Value, Role::AttentionOutput];
    ensure(has_even_biases(mlx, &attention), "attention_bias")?;
    ensure(has_even_biases(mlx, &[Role::Gate, Role::Up, Role::Down]), "mlp_bias")
}

pub fn ministral3(mlx: &mut MlxConfig) -> Result<()> {
    let mut parameters = mlx.rope_parameters(false)?;
    if let Some(growth) = mlx.spec.ropes.iter().find_map(|rope| rope.growth) {
        parameters["llama_4_scaling_beta"] = json!(growth.beta);
        parameters["original_max_position_embeddings"] = json!(growth.context as u64);
    }
    mlx.file["rope_parameters"] = parameters;
    mlx.remove(&["rope_scaling"]);
    Ok(())
}

pub fn minimax(mlx: &mut MlxConfig) -> Result<()> {
    mlx.file["rotary_dim"] = json!(mlx.rope(false).map(|(rope, _)| rope.dims));
    mlx.fill(json!({"shared_intermediate_size": 0, "use_qk_norm": true}));
    Ok(())
}

pub fn qwen3_moe(mlx: &mut MlxConfig) -> Result<()> {
    let width = mlx.config.get("moe_intermediate_size");
    mlx.fill(json!({"decoder_sparse_step": 1, "mlp_only_layers": [], "intermediate_size": width}));
    Ok(())
}

pub fn qwen3_5(mlx: &mut MlxConfig) -> Result<()> {
    let interval = period(&mlx.by_layer(|layer| layer.is_some()));
    ensure(interval.is_some(), "layer_types")?;
    mlx.file["full_attention_interval"] = json!(interval);
    mlx.file["rope_parameters"] = mlx.rope_parameters(false)?;
    qwen3_moe(mlx)
}

pub fn gemma3(mlx: &mut MlxConfig) -> Result<()> {
    mlx.assume("final_logit_softcapping", Value::Null)?;
    let pattern = period(&mlx.by_layer(|layer| layer.is_some_and(|layer| layer.window.is_none())));
    ensure(pattern.is_some(), "layer_types")?;
    mlx.file["sliding_window_pattern"] = json!(pattern);
    let Some((local, _)) = mlx.rope(true) else { return Ok(()) };
    mlx.file["rope_local_base_freq"] = json!(local.theta);
    ensure(local.scaling == Scaling::None, "rope_parameters")
}

pub fn gemma4(mlx: &mut MlxConfig) -> Result<()> {
    let keys = [
        (true, ["head_dim", "num_key_value_heads"]),
        (false, ["global_head_dim", "num_global_key_value_heads"]),
    ];
    for (slides, [head_dim, key_heads]) in keys {
        let layers = mlx.layers.iter().flatten().filter(|layer| layer.window.is_some() == slides);
        let mut sizes = Vec::from_iter(layers.map(|layer| (layer.head_dim, layer.key_heads)));
        sizes.dedup();
        ensure(sizes.len() <= 1, "per_layer_config")?;
        for sizes in sizes {
            (mlx.file[head_dim], mlx.file[key_heads]) = (json!(sizes.0), json!(sizes.1));
        }
    }
    let has_one_count = mlx.file["num_key_value_heads"] == mlx.file["num_global_key_value_heads"];
    ensure(has_one_count || mlx.config.flag("attention_k_eq_v")?, "per_layer_config")?;
    mlx.file["rope_parameters"] = json!({"sliding_attention": mlx.rope_parameters(true)?, "full_attention": mlx.rope_parameters(false)?});
    mlx.remove(&["per_layer_config", "rope_scaling"]);
    mlx.fill(json!({
        "final_logit_softcapping": null,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": false,
    }));
    Ok(())
}

pub fn muse_glimmer(mlx: &mut MlxConfig) -> Result<()> {
    let bases =
        mlx.by_layer(|layer| layer.and_then(|layer| layer.rope).map_or(0.0, |rope| rope.theta));
    mlx.file["layer_rope_theta"] = json!(bases);
    Ok(())
}

pub fn phi3(mlx: &mut MlxConfig) -> Result<()> {
    let is_read = |rope: &Rope| matches!(rope.scaling, Scaling::None | Scaling::LongRope { .. });
    ensure(mlx.spec.ropes.iter().all(is_read), "rope_scaling")
}

pub fn olmo3(mlx: &mut MlxConfig) -> Result<()> {
    let is_plain = |(local, _): (&Rope, _)| {
        local.scaling == Scaling::None && mlx.file["rope_theta"] == local.theta
    };
    ensure(mlx.rope(true).is_none_or(is_plain), "rope_theta")
}

pub fn smollm3(mlx: &mut MlxConfig) -> Result<()> {
    let rotates = mlx.by_layer(|layer| u8::from(layer.is_some_and(|layer| layer.rope.is_some())));
    mlx.file["no_rope_layers"] = json!(rotates);
    Ok(())
}

pub fn granite(mlx: &mut MlxConfig) -> Result<()> {
    mlx.fill(json!({
        "attention_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
    }));
    Ok(())
}

/// mlx-lm has no such model, but its hybrid is one if every layer attends.
pub fn granite_shared(mlx: &mut MlxConfig) -> Result<()> {
    if outputs(mlx, Role::SharedDown).is_some() {
        mlx.file["layer_types"] = json!(mlx.by_layer(|_| "attention"));
        mlx.file["position_embedding_type"] = json!("rope");
    } else {
        mlx.file["model_type"] = json!("granitemoe");
    }
    granite(mlx)
}

pub fn granite_hybrid(mlx: &mut MlxConfig) -> Result<()> {
    let config = mlx.config;
    let inner = config.size("mamba_expand")? * mlx.spec.hidden;
    mlx.file["mamba_d_head"] = json!(inner / config.size("mamba_n_heads")?);
    mlx.file["layer_types"] = json!(mlx.by_layer(|layer| layer.map_or("mamba", |_| "attention")));
    mlx.file["position_embedding_type"] = json!(mlx.rope(false).map_or("nope", |_| "rope"));
    if let Some(width) = outputs(mlx, Role::Up) {
        mlx.file["intermediate_size"] = json!(width);
    }
    mlx.remove(&["layers_block_type"]);
    fill_without_attention(mlx);
    describe_step_limits(mlx);
    granite(mlx)
}

/// A hybrid model wants these even if none of its layers attends.
fn fill_without_attention(mlx: &mut MlxConfig) {
    let heads = mlx.config.get("num_attention_heads");
    mlx.fill(json!({
        "attention_bias": false,
        "max_position_embeddings": mlx.spec.max_length,
        "mlp_bias": false,
        "num_key_value_heads": heads,
        "rms_norm_eps": 1e-6,
    }));
}

/// JSON has no infinity, and no step comes near the largest float.
fn describe_step_limits(mlx: &mut MlxConfig) {
    let mut limits = [0.0, f32::MAX];
    for step in mlx.spec.steps() {
        match step.op {
            Op::Elementwise { function: Unary::AtLeast(limit), .. } => limits[0] = limit,
            Op::Elementwise { function: Unary::AtMost(limit), .. } => {
                limits[1] = limit.min(f32::MAX)
            }
            _ => {}
        }
    }
    mlx.file["time_step_limit"] = json!(limits);
}

pub fn lfm2(mlx: &mut MlxConfig) -> Result<()> {
    let attending =
        Vec::from_iter((0..).zip(&mlx.layers).filter_map(|(number, layer)| layer.map(|_| number)));
    ensure(!attending.is_empty(), "layer_types")?;
    mlx.file["full_attn_idxs"] = json!(attending);
    mlx.file["block_dim"] = json!(mlx.spec.hidden);
    mlx.file["block_ff_dim"] = json!(outputs(mlx, Role::Up));
    mlx.file["block_auto_adjust_ff_dim"] = json!(false);
    mlx.fill(json!({"conv_bias": false}));
    Ok(())
}

pub fn gpt_oss(mlx: &mut MlxConfig) -> Result<()> {
    mlx.assume("swiglu_alpha", 1.702)?;
    mlx.assume("swiglu_limit", 7.0)
}

pub fn glm4_moe(mlx: &mut MlxConfig) -> Result<()> {
    let weights = mlx.spec.weights.iter();
    let dense = weights.filter(|weight| weight.role == Role::Down && weight.expert.is_none());
    let dense = Vec::from_iter(dense.filter_map(|weight| weight.layer));
    ensure(dense.iter().copied().eq(0..dense.len()), "mlp_layer_types")?;
    mlx.file["first_k_dense_replace"] = json!(dense.len());
    mlx.file["moe_layer_freq"] = json!(1);
    // mlx-lm wants null for none, and transformers, which loads the tokenizer for it, a number.
    ensure(mlx.config.optional_size("n_shared_experts")?.is_some(), "n_shared_experts")?;
    mlx.fill(json!({"use_qk_norm": false}));
    check_grouped_router(mlx)
}

/// mlx-lm's does not normalize the weight of a single expert.
fn check_grouped_router(mlx: &MlxConfig) -> Result<()> {
    let is_single = mlx.file["num_experts_per_tok"] == 1;
    ensure(!is_single || mlx.file["norm_topk_prob"] != true, "norm_topk_prob")
}

/// mlx-lm gives the two low-rank norms the others' epsilon, and not their own 1e-6. The release's
/// 1e-5 makes no difference.
pub fn glm4_moe_lite(mlx: &mut MlxConfig) -> Result<()> {
    ensure(mlx.config.number("rms_norm_eps")? <= 1e-5, "rms_norm_eps")?;
    latent_attention(mlx)
}

fn latent_attention(mlx: &mut MlxConfig) -> Result<()> {
    ensure(mlx.config.flag("rope_interleave")?, "rope_interleave")?;
    mlx.file["q_lora_rank"] = json!(mlx.config.optional_size("q_lora_rank")?);
    mlx.remove(&["partial_rotary_factor"]);
    glm4_moe(mlx)
}

pub fn deepseek_v3(mlx: &mut MlxConfig) -> Result<()> {
    ensure(mlx.spec.layer_count <= DEEPSEEK_LAYERS, "num_hidden_layers")?;
    latent_attention(mlx)
}

pub fn nemotron_h(mlx: &mut MlxConfig) -> Result<()> {
    let config = mlx.config;
    let mut pattern = vec!['-'; mlx.spec.layer_count];
    for weight in &mlx.spec.weights {
        match (weight.layer, weight.role) {
            (Some(layer), Role::MixerInput) => pattern[layer] = 'M',
            (Some(layer), Role::Query) => pattern[layer] = '*',
            (Some(layer), Role::Router) => pattern[layer] = 'E',
            _ => {}
        }
    }
    mlx.file["hybrid_override_pattern"] = json!(String::from_iter(pattern));
    mlx.remove(&["layers_block_type"]);
    let spellings = [
        ["mamba_n_groups", "n_groups"],
        ["mamba_d_conv", "conv_kernel"],
        ["mamba_conv_bias", "use_conv_bias"],
    ];
    for keys @ [_, own] in spellings {
        mlx.file[own] = config.get(config.spelling(&keys)).clone();
    }
    mlx.file["mamba_proj_bias"] = json!(config.flag("use_bias")?);
    mlx.file["moe_latent_size"] = json!(config.optional_size("moe_latent_size")?);
    mlx.fill(json!({"intermediate_size": 0, "n_shared_experts": 1, "use_bias": false}));
    fill_without_attention(mlx);
    describe_step_limits(mlx);
    check_grouped_router(mlx)
}

pub fn mamba2(mlx: &mut MlxConfig) -> Result<()> {
    mlx.assume("layer_norm_epsilon", 1e-5)?;
    mlx.file["ssm_state_size"] = json!(mlx.config.size("state_size")?);
    let inner = mlx.config.size("num_heads")? * mlx.config.size("head_dim")?;
    mlx.fill(json!({"intermediate_size": inner, "time_step_rank": "auto", "use_bias": false}));
    describe_step_limits(mlx);
    Ok(())
}

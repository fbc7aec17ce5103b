//! The `config.json` that a GGUF file's metadata stands for, with llama.cpp's defaults.

use serde_json::{Value, json};

use super::ROPE_DIVISORS;
use super::header::Header;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::spec::MAX_LAYERS;

type Particulars = fn(&Header, &Sizes) -> Result<Value>;

/// llama.cpp's name, transformers' model type, and what the common settings leave to be said.
const ARCHITECTURES: [(&str, &str, Particulars); 29] = [
    ("llama", "llama", llama),
    ("qwen2", "qwen2", nothing),
    ("qwen2vl", "qwen2_5_vl_text", nothing),
    ("qwen3", "qwen3", nothing),
    ("qwen3vl", "qwen3_vl_text", nothing),
    ("qwen3moe", "qwen3_moe", nothing),
    ("qwen3vlmoe", "qwen3_vl_moe_text", nothing),
    ("qwen35", "qwen3_5_text", delta_net),
    ("qwen35moe", "qwen3_5_moe_text", delta_net),
    ("qwen3next", "qwen3_next", delta_net),
    ("gemma3", "gemma3_text", gemma_3),
    ("gemma4", "gemma4_text", gemma_4),
    ("phi3", "phi3", phi_3),
    ("mistral3", "ministral3", ministral_3),
    ("smollm3", "smollm3", nothing),
    ("olmo2", "olmo3", olmo_3),
    ("lfm2", "lfm2", lfm_2),
    ("lfm2moe", "lfm2_moe", lfm_2),
    ("muse-glimmer", "muse_glimmer_text", muse_glimmer),
    ("glm4moe", "glm4_moe", glm_4),
    ("minimax-m2", "minimax_m2", nothing),
    ("gpt-oss", "gpt_oss", gpt_oss),
    ("deepseek2", "deepseek_v3", deepseek),
    ("granite", "granite", granite),
    ("granitemoe", "granitemoe", granite),
    ("granitehybrid", "granitemoehybrid", granite),
    ("nemotron_h", "nemotron_h", nemotron),
    ("nemotron_h_moe", "nemotron_h", nemotron),
    ("mamba2", "mamba2", mamba_2),
];

/// Whole numbers that families call by any of these names.
const SIZES: [(&str, &[&str]); 15] = [
    ("embedding_length", &["hidden_size"]),
    ("context_length", &["max_position_embeddings"]),
    ("feed_forward_length", &["intermediate_size"]),
    ("attention.head_count", &["num_attention_heads"]),
    ("attention.head_count_kv", &["num_key_value_heads"]),
    ("attention.sliding_window", &["sliding_window"]),
    ("expert_count", &["num_experts", "num_local_experts", "n_routed_experts"]),
    ("expert_used_count", &["num_experts_per_tok", "top_k_experts"]),
    ("expert_feed_forward_length", &["moe_intermediate_size"]),
    (
        "expert_shared_feed_forward_length",
        &["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"],
    ),
    ("expert_group_count", &["n_group"]),
    ("expert_group_used_count", &["topk_group"]),
    ("full_attention_interval", &["full_attention_interval"]),
    ("moe_latent_size", &["moe_latent_size"]),
    ("shortconv.l_cache", &["conv_L_cache"]),
];

struct Sizes {
    layers: usize,
    hidden: u64,
    heads: u64,
    head_dim: u64,
}

fn merged(mut settings: Value, more: Value) -> Value {
    for (key, value) in more.as_object().into_iter().flatten() {
        settings[key] = value.clone();
    }
    settings
}

pub fn settings(header: &Header) -> Result<Value> {
    let architecture = header.metadata.architecture();
    let Some((_, model_type, particulars)) =
        ARCHITECTURES.iter().find(|(name, ..)| *name == architecture)
    else {
        let known = Vec::from_iter(ARCHITECTURES.map(|(name, ..)| name)).join(", ");
        let message =
            format!("its architecture is `{}`, and quantd runs {known}", excerpt(architecture));
        return Err(Fault::UnsupportedArchitecture.because(message));
    };
    let layers = header.size("block_count").unwrap_or(0).saturating_sub(header.draft_layers());
    let (hidden, heads) = (
        header.size("embedding_length").unwrap_or(0),
        header.size("attention.head_count").unwrap_or(0).max(1),
    );
    let head_dim = header.size("attention.key_length").unwrap_or(hidden / heads);
    let sizes = Sizes { layers: (layers as usize).clamp(1, MAX_LAYERS), hidden, heads, head_dim };
    let epsilon = header.number("attention.layer_norm_rms_epsilon");
    let dense_layers = header.size("leading_dense_block_count").unwrap_or(0);
    // Rounding must not lose a pair.
    let rotated = header.size("rope.dimension_count").filter(|&dims| dims != head_dim);
    let mut settings = json!({
        "model_type": model_type,
        "vocab_size": header.tensor("token_embd.weight").and_then(|table| table.shape.first()),
        "tie_word_embeddings": header.tensor("output.weight").is_none(),
        "bos_token_id": header.metadata.number("tokenizer.ggml.bos_token_id"),
        "num_hidden_layers": layers,
        "head_dim": head_dim,
        "sliding_window": null,
        "rms_norm_eps": epsilon, "norm_eps": epsilon, "layer_norm_epsilon": epsilon,
        "rope_parameters": rope(header),
        "partial_rotary_factor": rotated.map_or(1.0, |dims| (dims as f64 + 0.5) / head_dim as f64),
        "first_k_dense_replace": dense_layers, "num_dense_layers": dense_layers,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "num_key_value_heads": heads,
    });
    for (setting, names) in SIZES {
        if let Some(size) = header.size(setting).filter(|&size| size > 0) {
            names.iter().for_each(|&name| settings[name] = size.into());
        }
    }
    Ok(merged(settings, particulars(header, &sizes)?))
}

fn rope(header: &Header) -> Value {
    let factor = header.number("rope.scaling.factor").filter(|&factor| factor > 0.0);
    let kind = header.text("rope.scaling.type").unwrap_or("linear");
    let sections =
        header.numbers("rope.dimension_sections").into_iter().take(3).map(|pairs| pairs as u64);
    let mut rope = json!({
        "rope_type": if kind == "none" || factor.is_none() { "default" } else { kind },
        "rope_theta": header.number("rope.freq_base").unwrap_or(1e4),
        "factor": factor,
        "original_max_position_embeddings": header.size("rope.scaling.original_context_length"),
        "beta_fast": header.number("rope.scaling.yarn_beta_fast"),
        "beta_slow": header.number("rope.scaling.yarn_beta_slow"),
        "mrope_section": Some(Vec::from_iter(sections)).filter(|sections| !sections.is_empty()),
    });
    rope.as_object_mut().into_iter().for_each(|rope| rope.retain(|_, value| !value.is_null()));
    rope
}

/// `layer_types`, by whether each layer has a number above zero in the setting.
fn layer_types(header: &Header, sizes: &Sizes, setting: &str, [with, without]: [&str; 2]) -> Value {
    let numbers = header.by_layer(setting, sizes.layers).into_iter();
    numbers.map(|number| if number > 0 { with } else { without }).collect()
}

fn sliding_layers(header: &Header, sizes: &Sizes) -> Value {
    layer_types(
        header,
        sizes,
        "attention.sliding_window_pattern",
        ["sliding_attention", "full_attention"],
    )
}

fn rope_by_layer_type(full: Value, sliding_theta: f64) -> Value {
    json!({"full_attention": full, "sliding_attention": {"rope_theta": sliding_theta}})
}

fn nothing(_: &Header, _: &Sizes) -> Result<Value> {
    Ok(Value::Null)
}

fn llama(header: &Header, _: &Sizes) -> Result<Value> {
    let has_experts = header.size("expert_count").unwrap_or(0) > 0;
    Ok(json!({"model_type": if has_experts { "mixtral" } else { "llama" }}))
}

fn delta_net(header: &Header, _: &Sizes) -> Result<Value> {
    let head_dim = header.size("ssm.state_size");
    Ok(json!({
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "linear_key_head_dim": head_dim,
        "linear_value_head_dim": head_dim,
        "linear_num_key_heads": header.size("ssm.group_count"),
        "linear_num_value_heads": header.size("ssm.time_step_rank"),
    }))
}

fn gemma_3(header: &Header, sizes: &Sizes) -> Result<Value> {
    const LAYERS_OF_27B: usize = 62;
    Ok(json!({
        "query_pre_attn_scalar": if sizes.layers == LAYERS_OF_27B { sizes.hidden / sizes.heads } else { sizes.head_dim },
        "rope_parameters": rope_by_layer_type(rope(header), header.number("rope.freq_base_swa").unwrap_or(1e4)),
        "final_logit_softcapping": header.number("final_logit_softcapping").filter(|&cap| cap > 0.0),
    }))
}

fn gemma_4(header: &Header, sizes: &Sizes) -> Result<Value> {
    let layer_types = sliding_layers(header, sizes);
    let key_heads = header.by_layer("attention.head_count_kv", sizes.layers);
    let sliding_head_dim = header.size("attention.key_length_swa");
    let of_layer = |layer: usize| {
        let head_dim = sliding_head_dim.filter(|_| layer_types[layer] == "sliding_attention");
        let own = json!({"head_dim": head_dim.unwrap_or(sizes.head_dim), "num_key_value_heads": key_heads[layer]});
        (layer.to_string(), own)
    };
    // A pair that does not turn has a vast divisor.
    let divisors = header.floats(ROPE_DIVISORS)?.unwrap_or(vec![1.0]);
    let turning = divisors.iter().filter(|&&divisor| divisor < 1e20).count() as f64;
    let share = (turning + 0.25) / divisors.len() as f64;
    let full =
        json!({"rope_type": "proportional", "partial_rotary_factor": share, "factor": divisors[0]});
    let widths = header.by_layer("feed_forward_length", sizes.layers);
    let first_full = (0..sizes.layers).find(|&layer| layer_types[layer] == "full_attention");
    Ok(json!({
        "per_layer_config": Value::Object((0..sizes.layers).map(of_layer).collect()),
        "layer_types": layer_types,
        "rope_parameters": rope_by_layer_type(merged(rope(header), full), header.number("rope.freq_base_swa").unwrap_or(1e4)),
        "partial_rotary_factor": null,
        "attention_k_eq_v": first_full.is_some_and(|layer| header.tensor(&format!("blk.{layer}.attn_v.weight")).is_none()),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths.iter().any(|&width| width != widths[0]),
        "num_kv_shared_layers": header.size("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": header.size("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": header.tensor("token_embd.weight").and_then(|table| table.shape.first()),
        "enable_moe_block": header.size("expert_count").unwrap_or(0) > 0,
        "final_logit_softcapping": header.number("final_logit_softcapping").or(Some(30.0)).filter(|&cap| cap > 0.0),
    }))
}

fn phi_3(header: &Header, _: &Sizes) -> Result<Value> {
    let context = header.size("rope.scaling.original_context_length");
    let gain = header.number("rope.scaling.attn_factor").unwrap_or(1.0);
    let Some(short) = header.floats("rope_factors_short.weight")? else { return Ok(Value::Null) };
    let long = header.floats("rope_factors_long.weight")?;
    let scaling = json!({"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain});
    Ok(
        json!({"original_max_position_embeddings": context, "rope_parameters": merged(rope(header), scaling)}),
    )
}

fn ministral_3(header: &Header, _: &Sizes) -> Result<Value> {
    let scaling = json!({
        "mscale": 1.0,
        "mscale_all_dim": header.number("rope.scaling.yarn_log_multiplier").unwrap_or(0.0),
        "llama_4_scaling_beta": header.number("attention.temperature_scale").unwrap_or(0.0),
    });
    Ok(json!({"rope_parameters": merged(rope(header), scaling)}))
}

fn olmo_3(header: &Header, _: &Sizes) -> Result<Value> {
    let theta = header.number("rope.freq_base").unwrap_or(1e4);
    let full = merged(
        rope(header),
        json!({"attention_factor": header.number("rope.scaling.yarn_attn_factor")}),
    );
    Ok(json!({"rope_parameters": rope_by_layer_type(full, theta)}))
}

fn lfm_2(header: &Header, sizes: &Sizes) -> Result<Value> {
    let layer_types =
        layer_types(header, sizes, "attention.head_count_kv", ["full_attention", "conv"]);
    Ok(json!({"layer_types": layer_types, "block_auto_adjust_ff_dim": false}))
}

fn muse_glimmer(header: &Header, sizes: &Sizes) -> Result<Value> {
    let theta = header.number("rope.freq_base").unwrap_or(1e4);
    let slides = header.by_layer("attention.sliding_window_pattern", sizes.layers);
    Ok(json!({
        "layer_types": sliding_layers(header, sizes),
        "layer_rope_theta": Vec::from_iter(slides.iter().map(|&slides| if slides > 0 { theta } else { 0.0 })),
        "qk_scale_factor": header.floats("blk.0.attn_q_norm.weight")?.map(|gains| gains[0]),
        "output_multiplier": header.number("logit_scale"),
        "final_logit_softcapping": header.number("final_logit_softcapping"),
    }))
}

/// DeepSeek-V3's.
fn router(header: &Header) -> Value {
    json!({
        "norm_topk_prob": header.size("expert_weights_norm") == Some(1),
        "routed_scaling_factor": header.number("expert_weights_scale").filter(|&scale| scale > 0.0).unwrap_or(1.0),
        "n_shared_experts": header.size("expert_shared_count").unwrap_or(0),
    })
}

fn glm_4(header: &Header, _: &Sizes) -> Result<Value> {
    let attention = json!({"attention_bias": header.has_ending(".attn_q.bias"), "use_qk_norm": header.has_module("attn_q_norm")});
    Ok(merged(router(header), attention))
}

fn gpt_oss(header: &Header, _: &Sizes) -> Result<Value> {
    Ok(json!({"rope_parameters": merged(rope(header), json!({"truncate": false}))}))
}

fn deepseek(header: &Header, sizes: &Sizes) -> Result<Value> {
    let rotated = header.size("rope.dimension_count").unwrap_or(0);
    let strength = 10.0 * header.number("rope.scaling.yarn_log_multiplier").unwrap_or(0.0);
    let attention = json!({
        "num_key_value_heads": sizes.heads,
        "q_lora_rank": header.size("attention.q_lora_rank").unwrap_or(0),
        "kv_lora_rank": header.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": header.size("attention.key_length_mla").map(|dims| dims.saturating_sub(rotated)),
        "v_head_dim": header.size("attention.value_length_mla"),
        "partial_rotary_factor": null,
        "rope_parameters": merged(rope(header), json!({"mscale": strength, "mscale_all_dim": strength})),
    });
    Ok(merged(router(header), attention))
}

fn granite(header: &Header, sizes: &Sizes) -> Result<Value> {
    let factor = |setting| header.number(setting).filter(|&factor| factor > 0.0);
    let mut settings = json!({
        "attention_multiplier": factor("attention.scale").unwrap_or((sizes.head_dim as f64).sqrt().recip()),
        "embedding_multiplier": factor("embedding_scale"),
        "residual_multiplier": factor("residual_scale"),
        "logits_scaling": factor("logit_scale"),
        "attention_bias": header.has_ending(".attn_q.bias"),
        "mlp_bias": header.has_ending(".ffn_up.bias"),
    });
    let rotates = header.size("rope.scaling.finetuned") != Some(0);
    if rotates && header.metadata.architecture() == "granite" {
        return Ok(settings);
    }
    let experts = header.size("expert_count").unwrap_or(0);
    if header.metadata.architecture() == "granitemoe" && !header.has_module("ffn_up_shexp") {
        return Ok(merged(settings, json!({"num_local_experts": experts})));
    }
    let width =
        if experts > 0 { "expert_shared_feed_forward_length" } else { "feed_forward_length" };
    let inner = header.size("ssm.inner_size").unwrap_or(sizes.hidden);
    settings["model_type"] = "granitemoehybrid".into();
    let hybrid = json!({
        "position_embedding_type": if rotates { "rope" } else { "nope" },
        "layer_types": layer_types(header, sizes, "attention.head_count_kv", ["attention", "mamba"]),
        "num_local_experts": experts,
        "shared_intermediate_size": header.size(width),
        "mamba_expand": inner.checked_div(sizes.hidden),
        "mamba_n_heads": header.size("ssm.time_step_rank").unwrap_or(sizes.heads),
        "mamba_n_groups": header.size("ssm.group_count"),
        "mamba_d_state": header.size("ssm.state_size"),
        "mamba_d_conv": header.size("ssm.conv_kernel"),
    });
    Ok(merged(settings, hybrid))
}

fn mamba_2(header: &Header, _: &Sizes) -> Result<Value> {
    let (inner, heads) = (header.size("ssm.inner_size"), header.size("ssm.time_step_rank"));
    Ok(json!({
        "num_heads": heads,
        "head_dim": inner.zip(heads).and_then(|(inner, heads)| inner.checked_div(heads)),
        "n_groups": header.size("ssm.group_count"),
        "state_size": header.size("ssm.state_size"),
        "conv_kernel": header.size("ssm.conv_kernel"),
    }))
}

fn nemotron(header: &Header, sizes: &Sizes) -> Result<Value> {
    let network = if header.size("expert_count").unwrap_or(0) > 0 { 'E' } else { '-' };
    let kind = |(width, key_heads)| match (width, key_heads) {
        (0, 0) => 'M',
        (0, _) => '*',
        _ => network,
    };
    let widths = header.by_layer("feed_forward_length", sizes.layers).into_iter();
    let kinds = widths.zip(header.by_layer("attention.head_count_kv", sizes.layers)).map(kind);
    let mamba = mamba_2(header, sizes)?;
    let own = json!({
        "hybrid_override_pattern": String::from_iter(kinds),
        "head_dim": sizes.head_dim,
        "mamba_num_heads": mamba["num_heads"],
        "mamba_head_dim": mamba["head_dim"],
        "ssm_state_size": mamba["state_size"],
    });
    Ok(merged(merged(router(header), mamba), own))
}

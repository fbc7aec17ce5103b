//! GLM-4.5 to GLM-4.7: RoPE on half of each head, and DeepSeek-V3's experts.

use super::deepseek_v3;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "glm4_moe",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort {
        read: Some(read_gguf),
        draft: Some(DraftPort::new(build_draft)),
        ..GgufPort::new(&["glm4moe"], describe_gguf)
    },
    mlx: Some(MlxPort {
        model_type: "glm4_moe",
        scales_rope: false,
        describe: deepseek_v3::describe_mlx_experts,
        ..deepseek_v3::MLX
    }),
    serving: ServingPort::USUAL,
};

fn defaults() -> serde_json::Value {
    json!({
        "first_k_dense_replace": 1,
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": true,
        "num_nextn_predict_layers": 1,
        "topk_group": 1,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.0,
    })
}

fn attention(config: &Config) -> Result<Attention> {
    Ok(Attention {
        bias: Bias::if_set(config, "attention_bias", Bias::Inputs)?,
        qk_norm: if config.flag("use_qk_norm")? { QkNorm::EachHead } else { QkNorm::None },
        ..Attention::read_partial(config)?
    })
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    deepseek_v3::build_with(config, model, &attention(config)?, &deepseek_v3::dense_layers(config)?)
}

fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    deepseek_v3::build_draft_with(config, model, &attention(config)?)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attention = attention(config)?;
    spec.names.push((Role::FeedForwardNorm, "post_attention_norm"));
    gguf::describe_attention(config, &attention, spec)?;
    gguf::describe_partial_rope(&config.rope_settings(), &attention, spec)?;
    deepseek_v3::describe_feed_forwards(config, &deepseek_v3::dense_layers(config)?, spec)
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let attention = json!({"attention_bias": header.has_ending(".attn_q.bias"), "use_qk_norm": header.has_module("attn_q_norm")});
    Ok(merged(gguf::read_router(header), attention))
}

//! GLM-4.7-Flash, which is built as DeepSeek-V3 is.

use super::blocks::LatentAttention;
use super::deepseek_v3;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "glm4_moe_lite",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort {
        read: None,
        draft: Some(DraftPort::new(build_draft)),
        ..GgufPort::new(&["deepseek2"], describe_gguf)
    },
    mlx: Some(MlxPort { model_type: "glm4_moe_lite", describe: describe_mlx, ..deepseek_v3::MLX }),
    serving: ServingPort::USUAL,
};

fn defaults() -> serde_json::Value {
    json!({
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": true,
        "num_nextn_predict_layers": 1,
        "topk_group": 1,
        "q_lora_rank": 768,
        "rms_norm_eps": 1e-5,
        "rope_interleave": true,
        "routed_scaling_factor": 1.8,
    })
}

fn dense_layers(config: &Config) -> Result<Vec<bool>> {
    blocks::dense_layers(config, |layer| layer == 0)
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    deepseek_v3::build_with(config, model, &LatentAttention::read(config)?, &dense_layers(config)?)
}

fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    deepseek_v3::build_draft_with(config, model, &LatentAttention::read(config)?)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    deepseek_v3::describe_with(config, &dense_layers(config)?, spec)
}

/// mlx-lm gives the two low-rank norms the others' epsilon, and not their own 1e-6. The release's
/// 1e-5 makes no difference.
fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    MlxConfig::ensure(settings.config.number("rms_norm_eps")? <= 1e-5, "rms_norm_eps")?;
    deepseek_v3::describe_mlx_layers(settings)
}

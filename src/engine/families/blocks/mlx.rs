//! What mlx-lm is told of the blocks that families share.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::math::Unary;
use crate::engine::ports::mlx::MlxConfig;
use crate::engine::spec::{Op, Role};

/// Returns `n` if exactly every `n`th layer is marked.
pub fn period(marks: &[bool]) -> Option<usize> {
    let period = marks.iter().position(|&mark| mark)? + 1;
    (1..).zip(marks).all(|(layer, &mark)| mark == (layer % period == 0)).then_some(period)
}

/// Returns the output width of the first matrix with this role, outside the experts.
pub fn outputs(settings: &MlxConfig, role: Role) -> Option<u64> {
    let mut weights = settings.spec.weights.iter().filter(|weight| weight.expert.is_none());
    weights.find(|weight| weight.role == role).map(|weight| weight.shape[0])
}

/// mlx-lm's hybrid models want these settings even if no layer has attention.
pub fn fill_without_attention(settings: &mut MlxConfig) {
    let heads = settings.config.get("num_attention_heads");
    settings.fill(json!({
        "attention_bias": false,
        "max_position_embeddings": settings.spec.max_length,
        "mlp_bias": false,
        "num_key_value_heads": heads,
        "rms_norm_eps": 1e-6,
    }));
}

/// JSON has no infinity, and no step comes near the largest float.
pub fn describe_step_limits(settings: &mut MlxConfig) {
    let mut limits = [0.0, f32::MAX];
    for step in settings.spec.steps() {
        match step.op {
            Op::Elementwise { function: Unary::AtLeast(limit), .. } => limits[0] = limit,
            Op::Elementwise { function: Unary::AtMost(limit), .. } => {
                limits[1] = limit.min(f32::MAX)
            }
            _ => {}
        }
    }
    settings.file["time_step_limit"] = json!(limits);
}

/// mlx-lm's grouped router does not normalize the weight if each token has a single expert.
pub fn check_grouped_router(settings: &MlxConfig) -> Result<()> {
    let is_single = settings.file["num_experts_per_tok"] == 1;
    MlxConfig::ensure(!is_single || settings.file["norm_topk_prob"] != true, "norm_topk_prob")
}

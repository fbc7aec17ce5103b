//! Dense networks, experts and their routers.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::families::blocks::{Mixture, Mlp, RoutedExperts};
use crate::engine::math::Unary;
use crate::engine::ports::gguf::{GgufHeader, GgufSpec};
use crate::engine::spec::unsupported;

const MAX_EXPERTS: usize = 1024;
/// llama.cpp's number for a router that scores with the sigmoid.
pub const SIGMOID_GATING: usize = 2;

/// Each of llama.cpp's architectures has one activation.
pub fn assume_activation(mlp: &Mlp, key: &str, assumed: Unary) -> Result<()> {
    GgufSpec::ensure(mlp.activation == assumed, key)
}

/// Assumes SwiGLU, and refuses any other activation.
pub fn describe_mlp(mlp: &Mlp, spec: &mut GgufSpec) -> Result<()> {
    spec.size("feed_forward_length", mlp.width);
    assume_activation(mlp, "hidden_act", Unary::Silu)
}

pub fn describe_experts(experts: &RoutedExperts, spec: &mut GgufSpec) -> Result<()> {
    if experts.count > MAX_EXPERTS {
        return Err(unsupported(format!(
            "llama.cpp takes at most {MAX_EXPERTS} experts in a layer"
        )));
    }
    spec.size("expert_count", experts.count);
    spec.size("expert_used_count", experts.router.top_k);
    spec.size("expert_feed_forward_length", experts.mlp.width);
    Ok(())
}

/// Writes all settings of DeepSeek-V3's router, for an architecture that reads them.
pub fn describe_router(
    Mixture { experts, shared, .. }: &Mixture,
    spec: &mut GgufSpec,
) -> Result<()> {
    let router = experts.router;
    // llama.cpp aborts unless some group is left out, and each has several experts.
    let [groups, top_groups] =
        if router.top_groups < router.groups { [router.groups, router.top_groups] } else { [1, 1] };
    GgufSpec::ensure(groups < experts.count, "n_group")?;
    spec.size("expert_group_count", groups);
    spec.size("expert_group_used_count", top_groups);
    spec.size("expert_gating_func", SIGMOID_GATING);
    spec.set("expert_weights_norm", router.normalizes);
    spec.set("expert_weights_scale", router.factor);
    spec.size(
        "expert_shared_count",
        shared.as_ref().map_or(0, |mlp| mlp.width / experts.mlp.width),
    );
    describe_experts(experts, spec)
}

/// Reads what [`describe_router`] writes.
pub fn read_router(header: &GgufHeader) -> serde_json::Value {
    json!({
        "norm_topk_prob": header.size("expert_weights_norm") == Some(1),
        "routed_scaling_factor": header.number("expert_weights_scale").filter(|&scale| scale > 0.0).unwrap_or(1.0),
        "n_shared_experts": header.size("expert_shared_count").unwrap_or(0),
    })
}

//! The gated delta net and Mamba-2, which llama.cpp describes with the same keys.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::families::blocks::{DeltaNet, Mamba2};
use crate::engine::math::Unary;
use crate::engine::ports::gguf::{GgufHeader, GgufSpec};
use crate::engine::spec::Role;
use crate::engine::tensor::Transform;

pub fn describe_delta_net(net: &DeltaNet, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::ensure(net.activation == Unary::Silu, "hidden_act")?;
    GgufSpec::ensure(net.value_dim == net.key_dim, "linear_value_head_dim")?;
    spec.size("ssm.conv_kernel", net.taps);
    spec.size("ssm.state_size", net.key_dim);
    spec.size("ssm.group_count", net.key_heads);
    spec.size("ssm.time_step_rank", net.value_heads);
    spec.size("ssm.inner_size", net.value_heads * net.value_dim);
    spec.names.push((Role::MixerInput, "attn_qkv"));
    Ok(())
}

/// transformers keeps together the value heads that a key head serves. From Qwen3.5 on, llama.cpp
/// wants the first of every key head, then the second of each, and so on.
pub fn tile_value_heads(net: &DeltaNet, spec: &mut GgufSpec) {
    let served = net.value_heads / net.key_heads;
    // The heads, of `size` positions each, come after `skipped` others.
    let tiled = |axis, skipped: usize, size: usize| {
        let source = |head: usize| head % net.key_heads * served + head / net.key_heads;
        let positions = |head| (0..size).map(move |within| skipped + source(head) * size + within);
        let order = (0..skipped).chain((0..net.value_heads).flat_map(positions));
        Transform::Permute { axis, order: order.map(|position| position as u32).collect() }
    };
    let [queries, keys, _] = net.widths();
    let for_each_head = [Role::DeltaRate, Role::DeltaDecay, Role::DecayRates, Role::StepBias];
    for (roles, step) in [
        (&[Role::MixerInput, Role::Convolution][..], tiled(0, queries + keys, net.value_dim)),
        (&[Role::DeltaGate], tiled(0, 0, net.value_dim)),
        (&for_each_head, tiled(0, 0, 1)),
        (&[Role::MixerOutput], tiled(1, 0, net.value_dim)),
    ] {
        spec.transform(roles, |_| step.clone());
    }
}

/// A family has these names for the settings whose usual value llama.cpp assumes.
pub struct Mamba2Keys {
    pub activation: &'static str,
    pub bias: &'static str,
    pub convolution_bias: &'static str,
}

pub fn describe_mamba2(mixer: &Mamba2, keys: &Mamba2Keys, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::ensure(mixer.activation == Unary::Silu, keys.activation)?;
    GgufSpec::ensure(!mixer.has_bias, keys.bias)?;
    GgufSpec::ensure(mixer.has_convolution_bias, keys.convolution_bias)?;
    GgufSpec::ensure(mixer.step_limits == [0.0, f32::INFINITY], "time_step_limit")?;
    spec.size("ssm.conv_kernel", mixer.taps);
    spec.size("ssm.state_size", mixer.state_size);
    spec.size("ssm.group_count", mixer.groups);
    spec.size("ssm.time_step_rank", mixer.heads);
    spec.size("ssm.inner_size", mixer.inner_width());
    let groups = mixer.groups as u64;
    spec.transform(&[Role::DecayRates, Role::Skip], |weight| {
        Transform::Reshape(vec![weight.shape[0], 1])
    });
    spec.transform(&[Role::StateNorm], |weight| {
        Transform::Reshape(vec![groups, weight.shape[0] / groups])
    });
    Ok(())
}

pub fn read_delta_net(header: &GgufHeader) -> Result<serde_json::Value> {
    let head_dim = header.size("ssm.state_size");
    Ok(json!({
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "linear_key_head_dim": head_dim,
        "linear_value_head_dim": head_dim,
        "linear_num_key_heads": header.size("ssm.group_count"),
        "linear_num_value_heads": header.size("ssm.time_step_rank"),
    }))
}

//! GLM-5.3-Flash in llama.cpp.

use super::{DeltaAttention, SparseAttention, Streams, attending_layers, dense_layers};
use crate::engine::families::blocks::Indexer;
use crate::engine::families::deepseek_v3;
use crate::engine::families::prelude::*;
use crate::engine::spec::unsupported;
use crate::engine::tensor::Transform;

const CLAMPS: [&str; 2] = ["swiglu_clamp_exp", "swiglu_clamp_shexp"];
const INDEXER_EPSILON: f32 = 1e-6;

pub fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let sparse = SparseAttention::read(config)?;
    GgufSpec::ensure(config.optional_size("n_shared_experts")?.is_some(), "n_shared_experts")?;
    spec.size("vocab_size", spec.model.vocabulary);
    gguf::describe_latent_attention(config, &sparse.attention, spec)?;
    gguf::describe_indexer(&sparse.indexer, spec);
    spec.set("attention.layer_norm_epsilon", INDEXER_EPSILON);
    spec.size("attention.indexer.kpool", sparse.pool);
    spec.set("attention.indexer.kpool_select_tail", true);
    spec.set(gguf::INDEXER_OWNERS, Indexer::owners(config)?);

    let delta = DeltaAttention::read(config)?;
    GgufSpec::ensure(delta.heads == sparse.attention.heads, "linear_num_heads")?;
    spec.size("ssm.conv_kernel", delta.taps);
    spec.size("kda.head_dim", delta.head_dim);
    spec.set("kda.gate_lower_bound", delta.lower_bound);
    spec.names.push((Role::MixerOutput, "attn_output"));
    let convolutions = [Role::QueryConvolution, Role::KeyConvolution, Role::ValueConvolution];
    spec.transform(&convolutions, |taps| {
        Transform::Reshape(vec![1, taps.shape[0], 1, taps.shape[1]])
    });

    let streams = Streams::read(config)?;
    spec.size("hyper_connection.count", streams.count);
    spec.size("hyper_connection.sinkhorn_iterations", streams.iterations);
    spec.set("hyper_connection.epsilon", streams.epsilon);
    deepseek_v3::describe_feed_forwards(config, &dense_layers(config)?, spec)?;
    describe_layers(config, &attending_layers(config)?, spec)
}

pub fn describe_draft(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    describe_layers(config, &[attending_layers(config)?, vec![true]].concat(), spec)
}

/// llama.cpp knows the layers with delta attention by their lack of key heads.
fn describe_layers(config: &Config, attends: &[bool], spec: &mut GgufSpec) -> Result<()> {
    spec.sizes("attention.head_count_kv", attends.iter().copied().map(usize::from));
    let limit = config.number("swiglu_limit")? as f32;
    for key in CLAMPS {
        spec.set(key, vec![limit; attends.len()]);
    }
    Ok(())
}

pub fn read(header: &GgufHeader) -> Result<serde_json::Value> {
    let dense = header.size("leading_dense_block_count").unwrap_or(0);
    let feed_forward = |layer| if layer < dense { "dense" } else { "sparse" };
    // This leaves the limits unread, so a file is refused unless they all equal the first.
    let key = format!("{}.{}", header.metadata.architecture(), CLAMPS[0]);
    let limit = header.metadata.numbers(&key).and_then(|limits| limits.first().copied());
    let limit = limit.ok_or_else(|| unsupported(format!("it lacks `{key}`")))?;
    let own = json!({
        "layer_types": header.layer_types("attention.head_count_kv", ["indexed_attention", "linear_attention"]),
        "mlp_layer_types": Vec::from_iter((0..header.layers as u64).map(feed_forward)),
        "swiglu_limit": limit,
        "index_kpool": header.size("attention.indexer.kpool"),
        "linear_num_heads": header.heads,
        "linear_head_dim": header.size("kda.head_dim"),
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "linear_lower_bound": header.number("kda.gate_lower_bound"),
        "hc_mult": header.size("hyper_connection.count"),
        "hc_sinkhorn_iters": header.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": header.number("hyper_connection.epsilon"),
    });
    Ok(merged(merged(deepseek_v3::read_gguf(header)?, gguf::read_indexer(header)), own))
}

//! What llama.cpp is told of Inkling 2.

use super::Layers;
use crate::engine::families::prelude::*;
use crate::engine::spec::{Site, StreamsPart};
use crate::engine::tensor::Transform;

const QUERIES: [(Role, &str); 3] = [
    (Role::Streams(Site::Mixer, StreamsPart::Query), "attn_res_query"),
    (Role::Streams(Site::FeedForward, StreamsPart::Query), "ffn_res_query"),
    (Role::Streams(Site::Head, StreamsPart::Query), "output_res_query"),
];

pub fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let Layers { sliding, full, slides, experts, layers_per_block } = Layers::read(config)?;
    GgufSpec::ensure(full.taps > 1, "sconv_kernel_size")?;
    spec.needs_head = true;
    spec.joins_gate_and_up_of_experts = true;
    spec.names.extend(QUERIES);
    let flattened = [Role::QueryScales, Role::DistanceScales, QUERIES[0].0];
    spec.transform(&flattened, |weight| Transform::Reshape(weight.stored_shape.clone()));

    // llama.cpp would otherwise guess at the end of a turn from the tokens' texts.
    if let Some(end) =
        config.get("eos_token_id").as_u64().filter(|&id| id < spec.model.vocabulary as u64)
    {
        spec.metadata.set("tokenizer.ggml.eot_token_id", end as u32);
    }
    let context_key = config.spelling(&["model_max_length", "max_position_embeddings"]);
    spec.size("context_length", config.size_up_to(context_key, u32::MAX as usize)?);
    spec.size("vocab_size", config.size("vocab_size")?);
    spec.size("vocab_size_unpadded", spec.model.vocabulary);
    spec.size("attn_res.block_size", layers_per_block);
    spec.size("shortconv.l_cache", full.taps);
    spec.number("final_logit_softcapping", config.number("final_logit_softcapping")?);

    let attentions = || slides.iter().map(|&slides| if slides { &sliding } else { &full });
    spec.sizes("attention.head_count", attentions().map(|it| it.heads));
    spec.sizes("attention.head_count_kv", attentions().map(|it| it.key_heads));
    for part in ["key", "value"] {
        spec.size(&format!("attention.{part}_length"), full.head_dim);
        spec.size(&format!("attention.{part}_length_swa"), sliding.head_dim);
    }
    spec.size("rope.dimension_count", 0);
    spec.size("attention.sliding_window", sliding.extent);
    spec.set("attention.sliding_window_pattern", slides.clone());
    spec.size("attention.relative_length", full.rank);
    spec.size("attention.relative_extent", full.extent);
    spec.number("attention.qk_clip", full.head_limit);
    spec.number("attention.relative_clip", full.mix_limit);
    let floor = config.size_up_to("log_scaling_n_floor", u32::MAX as usize)?;
    spec.size("attention.log_scale_floor", floor);
    let is_scaled = !config.is_usual("log_scaling_alpha", 0.0);
    let strength = if is_scaled { config.number("log_scaling_alpha")? } else { 0.0 };
    spec.number("attention.log_scale_alpha", strength);

    spec.size("feed_forward_length", experts.experts.mlp.width);
    spec.size("expert_gating_func", gguf::SIGMOID_GATING);
    spec.set("expert_weights_scale", experts.experts.router.factor);
    spec.number("activation.situ_beta", experts.gate_cap);
    spec.number("activation.situ_linear_beta", experts.up_cap);
    gguf::describe_experts(&experts.experts, spec)
}

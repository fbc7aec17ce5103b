//! GLM-5.3-Flash: Kimi's delta attention in three layers of four, sparse latent attention without RoPE
//! in the rest, clamped SwiGLUs, and several residual streams.

mod delta_attention;
mod gguf;
mod streams;

use self::delta_attention::DeltaAttention;
use self::streams::Streams;
use super::blocks::{Gating, Indexer, LatentAttention};
use super::deepseek_v3;
use super::prelude::*;
use crate::engine::math::Runs;
use crate::engine::spec::Site;

pub const FAMILY: Family = Family {
    model_type: "glm5_next_text",
    wrappers: &[Wrapper { model_type: "glm5_next", ties_head: false, towers: None }],
    defaults,
    build,
    gguf: GgufPort {
        read: Some(gguf::read),
        draft: Some(DraftPort { describe: gguf::describe_draft, ..DraftPort::new(build_draft) }),
        ..GgufPort::new(&["glm5-next"], gguf::describe)
    },
    mlx: None,
    serving: ServingPort {
        aliases,
        fused_with_sensitive: &["q_proj", "k_proj", "v_proj", "f_a_proj", "g_a_proj", "b_proj"],
        joined_floats: Some("q_conv1d"),
        ..ServingPort::USUAL
    },
};

fn defaults() -> serde_json::Value {
    json!({
        "hc_eps": 1e-6,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "index_head_dim": 128,
        "index_kpool": 16,
        "index_n_heads": 32,
        "index_topk": 2048,
        "linear_conv_kernel_dim": 4,
        "linear_head_dim": 128,
        "linear_lower_bound": -5.0,
        "linear_num_heads": 64,
        "max_position_embeddings": 1_048_576,
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": true,
        "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 2.5,
        "swiglu_limit": 10.0,
        "topk_group": 1,
    })
}

/// Latent attention, whose indexer chooses among pools of neighbouring tokens.
struct SparseAttention {
    attention: LatentAttention,
    indexer: Indexer,
    pool: usize,
}

impl SparseAttention {
    fn read(config: &Config) -> Result<Self> {
        // Otherwise even a short text would lose the tokens that fill no pool yet.
        config.require("index_kpool_always_select_tail", true)?;
        config.require("index_kpool_compress", true)?;
        config.require("qk_rope_head_dim", 0)?;
        config.require("mla_use_nope", true)?;
        let indexer = Indexer::read(config)?;
        Ok(Self {
            attention: LatentAttention {
                latent_norms: blocks::plain_norms(config)?,
                ..LatentAttention::read_without_rope(config)?
            },
            pool: config.divisor_of("index_kpool", indexer.top_k)?,
            indexer,
        })
    }

    fn declare_indexer(&self, model: &mut Builder) {
        self.indexer.declare(model);
        let head_dim = self.indexer.head_dim;
        let weights = [
            (Role::IndexerPoolGate, "gate", [head_dim, model.hidden()]),
            (Role::IndexerPoolPositions, "ape", [self.pool, head_dim]),
        ];
        for (role, name, shape) in weights {
            let name = format!("self_attn.indexer.index_kpool_compress_{name}");
            model.weight(role, &name, &shape, Vec::new());
        }
    }
}

/// Returns true for each layer with latent attention.
fn attending_layers(config: &Config) -> Result<Vec<bool>> {
    let kinds = [
        ("linear_attention", false),
        ("deepseek_sparse_attention", true),
        ("indexed_attention", true),
        ("full_attention", true),
    ];
    blocks::layer_types(config, &kinds, |layer| layer % 4 == 3)
}

/// transformers passes over `first_k_dense_replace`.
fn dense_layers(config: &Config) -> Result<Vec<bool>> {
    blocks::dense_layers(config, |layer| layer < 3)
}

fn feed_forwards(config: &Config) -> Result<(Mlp, Mixture)> {
    // transformers gives the routed experts SiLU, whatever this setting says.
    config.require("hidden_act", "silu")?;
    let gating = Gating::Clamped { limit: config.number("swiglu_limit")? as f32 };
    let mixture = Mixture::with_shared_experts(config)?.with_gating(gating);
    Ok((Mlp { gating, ..Mlp::read(config)? }, mixture))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    model.draft_layers = deepseek_v3::draft_layers(config)?;
    let streams = Streams::read(config)?;
    let delta = DeltaAttention::read(config)?;
    let sparse = SparseAttention::read(config)?;
    let attends = attending_layers(config)?;
    let has_indexer = Indexer::owners(config)?;
    let (mlp, mixture) = feed_forwards(config)?;
    let is_dense = dense_layers(config)?;
    let embedded = model.embed("embed_tokens");
    let copies = model.tile(embedded, streams.count);
    let last = model.layers(config.layer_count()?, copies, |model, layer, all| {
        if attends[layer] && has_indexer[layer] {
            sparse.declare_indexer(model);
        }
        let mixer: &dyn Block = if attends[layer] { &sparse.attention } else { &delta };
        let all = streams.around(model, Site::Mixer, mixer, all);
        let feed_forward: &dyn Block = if is_dense[layer] { &mlp } else { &mixture };
        streams.around(model, Site::FeedForward, feed_forward, all)
    });
    let sum = model.rearrange(last, Runs::Sum { run: model.hidden(), times: streams.count });
    let mean = model.scale(sum, (streams.count as f64).recip());
    Ok(blocks::norm_and_head(model, "norm", mean))
}

/// The draft has a single residual stream.
fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let sparse = SparseAttention::read(config)?;
    let (_, mixture) = feed_forwards(config)?;
    blocks::numbered_draft(config, model, |model, stream| {
        sparse.declare_indexer(model);
        blocks::llama_layer(model, &sparse.attention, &mixture, stream)
    })
}

/// transformers moves the decays' projections into a module of their own.
fn aliases(module: &str) -> Vec<String> {
    let moved = module.replace(".self_attn.f_", ".self_attn.forget_gate.f_");
    Vec::from_iter((moved != module).then_some(moved))
}

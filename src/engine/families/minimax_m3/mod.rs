//! MiniMax-M3: clamped SwiGLUs, a shared expert, and attention to the best blocks of tokens.
//!
//! The indexer keeps every block until a text has more than `index_topk_blocks`. So it is not run,
//! and sequences stay within that length.

mod gguf;
mod mlx;

use super::blocks::Gating;
use super::prelude::*;
use crate::engine::spec::Scoring;

pub const FAMILY: Family = Family {
    model_type: "minimax_m3_vl_text",
    wrappers: &[Wrapper { model_type: "minimax_m3_vl", ties_head: false, towers: None }],
    defaults,
    build,
    gguf: GgufPort { read: Some(gguf::read), ..GgufPort::new(&["minimax-m3"], gguf::describe) },
    mlx: Some(mlx::PORT),
    serving: ServingPort {
        aliases,
        fused_with_sensitive: &["q_proj", "k_proj", "v_proj", "index_q_proj", "index_k_proj"],
        loads_cache_scales: false,
        joined_floats: Some("gate_proj"),
        unpacked_module: Some("gate_proj"),
        ..ServingPort::USUAL
    },
};

/// Releases keep the indexer's settings in this object, from which transformers moves them out.
const SPARSE: &str = "sparse_attention_config";

fn defaults() -> serde_json::Value {
    json!({
        "dense_intermediate_size": 12288,
        "head_dim": 128,
        "index_block_size": 128,
        "index_head_dim": 128,
        "index_local_blocks": 1,
        "index_n_heads": 4,
        "index_topk_blocks": 16,
        "max_position_embeddings": 524_288,
        "num_key_value_heads": 4,
        "rope_theta": 5e6,
        "routed_scaling_factor": 2.0,
        "shared_intermediate_size": 3072,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    })
}

struct BlockIndexer {
    heads: usize,
    head_dim: usize,
    block_size: usize,
    top_blocks: usize,
    local_blocks: usize,
    /// Each layer has an indexer if its entry is true, and else sees every token.
    owners: Vec<bool>,
}

/// Reads a list with a 0 or a 1 for each layer.
fn switches(config: &Config, key: &str, usual: bool) -> Result<Vec<bool>> {
    config.by_layer(key, |entry| Some(entry.as_u64()? != 0), |_| usual)
}

impl BlockIndexer {
    fn read(config: &Config) -> Result<Self> {
        let nested = config.get(SPARSE).as_object().into_iter().flatten();
        let config = nested
            .filter(|(key, _)| key.starts_with("sparse_") || *key == "use_sparse_attention")
            .fold(config.clone(), |config, (key, value)| config.with(key, value.clone()));
        config.require("use_sparse_attention", true)?;
        config.require("sparse_score_type", "max")?;
        config.require("sparse_init_block", 0)?;
        let key = |nested, flat| config.spelling(&[nested, flat]);
        let listed = switches(&config, "sparse_attention_freq", false)?;
        let kinds =
            [("full_attention", false), ("indexed_attention", true), ("minimax_m3_sparse", true)];
        Ok(Self {
            heads: config.size(key("sparse_num_index_heads", "index_n_heads"))?,
            head_dim: config.head_size(key("sparse_index_dim", "index_head_dim"))?,
            block_size: config.size_up_to(key("sparse_block_size", "index_block_size"), 1 << 12)?,
            top_blocks: config
                .size_up_to(key("sparse_topk_blocks", "index_topk_blocks"), 1 << 16)?,
            local_blocks: config
                .optional_size(key("sparse_local_block", "index_local_blocks"))?
                .unwrap_or(0),
            owners: blocks::layer_types(&config, &kinds, |layer| listed[layer])?,
        })
    }

    fn declare(&self, model: &mut Builder) {
        for (role, name, heads) in
            [(Role::IndexerQuery, "q", self.heads), (Role::IndexerKey, "k", 1)]
        {
            let shape = [heads * self.head_dim, model.hidden()];
            model.weight(role, &format!("self_attn.index_{name}_proj.weight"), &shape, Vec::new());
        }
        model.declare_gains(Role::IndexerQueryNorm, "self_attn.index_q_norm", self.head_dim);
        model.declare_gains(Role::IndexerKeyNorm, "self_attn.index_k_norm", self.head_dim);
        model.limit_length(self.top_blocks * self.block_size);
    }
}

/// transformers and vLLM go by `partial_rotary_factor`, and pass over `rotary_dim`.
fn attention(config: &Config) -> Result<Attention> {
    config.require("use_qk_norm", true)?;
    config.require("qk_norm_type", "per_head")?;
    config.require("attention_output_gate", false)?;
    Ok(Attention { qk_norm: QkNorm::EachHead, ..Attention::read_partial(config)? })
}

fn dense_layers(config: &Config) -> Result<Vec<bool>> {
    let has_experts = switches(config, "moe_layer_freq", true)?;
    blocks::dense_layers(config, |layer| !has_experts[layer])
}

fn mlp(config: &Config, module: &str, width_key: &str) -> Result<Mlp> {
    // transformers saves the second word for the same function.
    if !config.is_usual("hidden_act", "swigluoai") {
        config.require("hidden_act", "silu")?;
    }
    let plain = Mlp::new(module, config.size(width_key)?, Unary::Silu);
    Ok(Mlp { gating: Gating::read_shifted(config)?, ..plain })
}

fn mixture(config: &Config) -> Result<Mixture> {
    config.require("scoring_func", "sigmoid")?;
    config.require("use_routing_bias", true)?;
    config.require("n_shared_experts", 1)?;
    let expert = mlp(config, "block_sparse_moe.experts", "intermediate_size")?;
    let expert = Mlp { projections: Projections::NUMBERED, ..expert };
    let count_key = config.spelling(&["num_experts", "num_local_experts"]);
    let mut experts = RoutedExperts::new(config, expert, count_key, "num_experts_per_tok")?;
    experts.router.scoring = Scoring::Sigmoid;
    experts.router.factor = config.number("routed_scaling_factor")? as f32;
    let shared = mlp(config, "block_sparse_moe.shared_experts", "shared_intermediate_size")?;
    Ok(Mixture {
        selection_bias: Some("block_sparse_moe.e_score_correction_bias".into()),
        shared: Some(Mlp { is_shared: true, ..shared }),
        ..Mixture::new("block_sparse_moe", experts)
    })
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("use_gemma_norm", true)?;
    model.norms = Norms { adds_one: true, ..blocks::plain_norms(config)? };
    let attention = attention(config)?;
    let indexer = BlockIndexer::read(config)?;
    let dense = mlp(config, "mlp", "dense_intermediate_size")?;
    let mixture = mixture(config)?;
    let is_dense = dense_layers(config)?;
    blocks::decoder(config, model, |model, layer, stream| {
        if indexer.owners[layer] {
            indexer.declare(model);
        }
        let feed_forward: &dyn Block = if is_dense[layer] { &dense } else { &mixture };
        blocks::llama_layer(model, &attention, feed_forward, stream)
    })
}

/// transformers renames these modules as it loads them, and joins the gate with the up projection.
fn aliases(module: &str) -> Vec<String> {
    let renamed = module
        .replace(".index_", ".indexer.")
        .replace(".block_sparse_moe.", ".mlp.")
        .replace(".gate_proj", ".gate_up_proj");
    Vec::from_iter((renamed != module).then_some(renamed))
}

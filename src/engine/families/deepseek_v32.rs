//! DeepSeek-V3.2: DeepSeek-V3 with sparse attention.

use super::blocks::{Indexer, LatentAttention};
use super::deepseek_v3;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "deepseek_v32",
    wrappers: &[],
    defaults,
    build: |config, model| build_with(config, model, &vec![true; config.layer_count()?]),
    gguf: GgufPort {
        read: Some(read_gguf),
        draft: Some(DraftPort::new(build_draft)),
        ..GgufPort::new(&["deepseek32"], describe_gguf)
    },
    mlx: Some(MlxPort { model_type: "deepseek_v32", describe: describe_mlx, ..deepseek_v3::MLX }),
    serving: ServingPort::USUAL,
};

pub fn defaults() -> serde_json::Value {
    let own = json!({
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 2048,
        "max_position_embeddings": 163_840,
    });
    merged(deepseek_v3::defaults(), own)
}

fn dense_layers(config: &Config) -> Result<Vec<bool>> {
    let leading = deepseek_v3::dense_layers(config)?;
    blocks::dense_layers(config, |layer| leading[layer])
}

/// `has_indexer` has an entry for each layer.
pub fn build_with(config: &Config, model: &mut Builder, has_indexer: &[bool]) -> Result<Value> {
    // transformers rotates neighbouring columns, whatever this setting says.
    if !config.flag("rope_interleave")? {
        return Err(config.refuse("rope_interleave"));
    }
    let sparse = [("indexed_attention", ()), ("deepseek_sparse_attention", ())];
    blocks::layer_types(config, &sparse, |_| ())?;
    model.norms = blocks::plain_norms(config)?;
    model.draft_layers = deepseek_v3::draft_layers(config)?;
    let attention = LatentAttention::read(config)?;
    let indexer = Indexer::read(config)?;
    let mlp = Mlp::read(config)?;
    let mixture = Mixture::with_shared_experts(config)?;
    let is_dense = dense_layers(config)?;
    blocks::decoder(config, model, |model, layer, stream| {
        if has_indexer[layer] {
            indexer.declare(model);
        }
        let feed_forward: &dyn Block = if is_dense[layer] { &mlp } else { &mixture };
        blocks::llama_layer(model, &attention, feed_forward, stream)
    })
}

/// The draft always has an indexer of its own.
pub fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    let attention = LatentAttention::read(config)?;
    let indexer = Indexer::read(config)?;
    deepseek_v3::build_draft_with(config, model, &|model: &mut Builder, input| {
        indexer.declare(model);
        attention.build(model, input)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::assume(config, "indexer_rope_interleave", false)?;
    describe_layers(config, spec)
}

pub fn describe_layers(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    gguf::describe_indexer(&Indexer::read(config)?, spec);
    deepseek_v3::describe_with(config, &dense_layers(config)?, spec)
}

pub fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    Ok(merged(deepseek_v3::read_gguf(header)?, gguf::read_indexer(header)))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings.assume("indexer_rope_interleave", false)?;
    settings.exclude_mlx_vlm("would rotate the wrong columns in this model's indexer");
    deepseek_v3::describe_mlx_layers(settings)
}

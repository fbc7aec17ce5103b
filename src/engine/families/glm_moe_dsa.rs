//! GLM-5 to GLM-5.3, built as DeepSeek-V3.2 is. From 5.2 on, several layers share one indexer.

use super::blocks::Indexer;
use super::prelude::*;
use super::{deepseek_v3, deepseek_v32};

pub const FAMILY: Family = Family {
    model_type: "glm_moe_dsa",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort {
        read: Some(deepseek_v32::read_gguf),
        draft: Some(DraftPort::new(deepseek_v32::build_draft)),
        ..GgufPort::new(&["glm-dsa"], describe_gguf)
    },
    mlx: Some(MlxPort { model_type: "glm_moe_dsa", describe: describe_mlx, ..deepseek_v3::MLX }),
    serving: ServingPort::USUAL,
};

fn defaults() -> serde_json::Value {
    let own = json!({
        "index_n_heads": 32,
        "max_position_embeddings": 202_752,
        "n_group": 1,
        "q_lora_rank": 2048,
        "rms_norm_eps": 1e-5,
        "topk_group": 1,
    });
    merged(deepseek_v32::defaults(), own)
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let owners = Indexer::owners(config)?;
    if !owners[0] {
        return Err(config.refuse("indexer_types"));
    }
    deepseek_v32::build_with(config, model, &owners)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::assume(config, "indexer_rope_interleave", true)?;
    spec.set(gguf::INDEXER_OWNERS, Indexer::owners(config)?);
    deepseek_v32::describe_layers(config, spec)
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings.assume("indexer_rope_interleave", true)?;
    // mlx-lm wants an indexer in every layer.
    MlxConfig::ensure(!Indexer::owners(settings.config)?.contains(&false), "indexer_types")?;
    settings.file["rope_parameters"] = settings.rope_parameters(false)?;
    // The share is of `qk_rope_head_dim`, and not of the whole head.
    settings.file["rope_parameters"]["partial_rotary_factor"] = json!(1.0);
    settings.fill(json!({"scoring_func": "sigmoid", "topk_method": "noaux_tc"}));
    deepseek_v3::describe_mlx_layers(settings)
}

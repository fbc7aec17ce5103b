//! Mistral: Llama, with a sliding window in the first releases.

use serde_json::json;

use super::{Family, llama};
use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, GgufSpec, Value};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    wrappers: &[],
    defaults: || json!({"sliding_window": 4096}),
    build,
    gguf: Some(describe),
};

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    llama::build_with_window(config, model, config.positions("sliding_window")?)
}

fn describe(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let context = config.positions("max_position_embeddings")?;
    if let Some(window) = config.positions("sliding_window")?.filter(|&window| Some(window) < context) {
        let message = format!(
            "llama.cpp has no sliding window for this model; keep its context to {window} tokens"
        );
        spec.warn("sliding_window_ignored", message);
    }
    llama::describe(config, spec)
}

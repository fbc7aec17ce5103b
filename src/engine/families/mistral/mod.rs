//! Mistral: Llama, with a sliding window in the first releases.

mod tower;

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "mistral",
    wrappers: &[Wrapper { model_type: "mistral3", ties_head: true, towers: Some(tower::convert) }],
    defaults: || json!({"sliding_window": 4096}),
    build,
    gguf: GgufPort { read: None, ..GgufPort::new(&["llama"], describe_gguf) },
    mlx: Some(MlxPort { describe: llama::describe_mlx, ..MlxPort::new("mistral") }),
    serving: ServingPort::USUAL,
};

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    llama::build_with_window(config, model, config.positions("sliding_window")?)
}

pub fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    llama::describe_gguf(config, spec)?;
    gguf::end_context_at_window(config, spec)
}

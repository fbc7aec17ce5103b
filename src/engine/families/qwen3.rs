//! Qwen3: Qwen2, with a norm on each query and key head in place of the biases.

use super::prelude::*;
use super::qwen2;

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    wrappers: &[],
    defaults: || json!({"head_dim": 128, "sliding_window": 4096, "max_window_layers": 28}),
    build,
    gguf: GgufPort { reranks: true, ..GgufPort::new(&["qwen3"], describe_gguf) },
    mlx: Some(MLX),
    serving: ServingPort::USUAL,
};

pub const MLX: MlxPort = MlxPort { attention_bias: Some(false), ..MlxPort::new("qwen3") };

pub fn attention(config: &Config) -> Result<Attention> {
    let bias = Bias::if_set(config, "attention_bias", Bias::All)?;
    Ok(Attention { bias, qk_norm: QkNorm::EachHead, ..Attention::read(config)? })
}

pub fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    qwen2::build_with(config, model, &attention(config)?)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    describe_attention(config, spec)
}

pub fn describe_attention(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::assume(config, "attention_bias", false)?;
    qwen2::describe_attention(config, &attention(config)?, spec)
}

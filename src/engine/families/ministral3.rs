//! Ministral 3: Mistral with YaRN, and queries that grow with their position.

use super::llama;
use super::prelude::*;
use crate::engine::math::Qkv;
use crate::engine::spec::Growth;

pub const FAMILY: Family = Family {
    model_type: "ministral3",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["mistral3"], describe_gguf) },
    mlx: Some(MlxPort { describe: describe_mlx, ..MlxPort::new("ministral3") }),
    serving: ServingPort { respelled_setting: query_scaling_for_vllm, ..ServingPort::USUAL },
};

fn defaults() -> serde_json::Value {
    json!({
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
    })
}

/// Returns the attention, and the queries' RoPE, which also scales them by position.
fn attention(config: &Config) -> Result<(Attention, Rope)> {
    let settings = config.rope_settings();
    let attention =
        Attention::read_without_rope(config)?.with_window(config.positions("sliding_window")?);
    let rope = Rope::read(&settings, attention.head_dim)?;
    const BETA: &str = "llama_4_scaling_beta";
    let beta = settings.get(BETA).as_f64().ok_or_else(|| settings.refuse(BETA))?;
    let growth = Growth { beta, context: settings.number("original_max_position_embeddings")? };
    Ok((attention, Rope { growth: Some(growth), ..rope }))
}

/// Without Mistral's own key, vLLM would leave the queries unscaled past the original context.
fn query_scaling_for_vllm(config: &Config) -> Option<(&'static str, serde_json::Value)> {
    let Growth { beta, context } = attention(config).ok()?.1.growth?;
    let scaling = json!({"beta": beta, "original_max_position_embeddings": context as u64});
    Some(("llama_4_scaling", scaling))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let (attention, query_rope) = attention(config)?;
    let key_rope = Rope { growth: None, ..query_rope.clone() };
    let mixer = |model: &mut Builder, input| {
        let (Qkv { queries, keys, values }, _) = attention.inputs(model, input);
        let queries = model.rope(queries, attention.head_dim, &query_rope);
        let keys = model.rope(keys, attention.head_dim, &key_rope);
        let attended = attention.attend(model, Qkv { queries, keys, values }, None);
        attention.output(model, attended)
    };
    let mlp = Mlp::read(config)?;
    blocks::decoder(config, model, |model, _, stream| {
        blocks::llama_layer(model, &mixer, &mlp, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let (attention, rope) = attention(config)?;
    let settings = config.rope_settings();
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    llama::describe_heads(config, &attention, spec)?;
    gguf::end_context_at_window(config, spec)?;
    if let Scaling::Yarn { factor, .. } = rope.scaling {
        const KEY: &str = "mscale_all_dim";
        let overall = Scaling::yarn_temperature(&settings, KEY)?.unwrap_or(1.0);
        gguf::assume_yarn_gain(&settings, &rope, (1.0 + 0.1 * factor.max(1.0).ln()) / overall)?;
        GgufSpec::assume(&settings, "truncate", true)?;
        spec.number("rope.scaling.yarn_log_multiplier", settings.get(KEY).as_f64().unwrap_or(0.0));
        // Ollama reads these under their own names, and without them overstates the attention's scores.
        for key in ["mscale", KEY, "beta_fast", "beta_slow"] {
            if let Some(value) = settings.get(key).as_f64() {
                spec.number(&format!("rope.scaling.{key}"), value);
            }
        }
    }
    if let Some(Growth { beta, context }) = rope.growth {
        spec.number("attention.temperature_scale", beta);
        spec.number("rope.scaling_beta", beta);
        spec.size("rope.scaling.original_context_length", context as usize);
    }
    gguf::write_rope(&settings, &rope, spec)
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let scaling = json!({
        "mscale": 1.0,
        "mscale_all_dim": header.number("rope.scaling.yarn_log_multiplier").unwrap_or(0.0),
        "llama_4_scaling_beta": header.number("attention.temperature_scale").unwrap_or(0.0),
    });
    Ok(json!({"rope_parameters": header.rope_with(scaling)}))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let mut parameters = settings.rope_parameters(false)?;
    if let Some(growth) = settings.spec.ropes.iter().find_map(|rope| rope.growth) {
        parameters["llama_4_scaling_beta"] = json!(growth.beta);
        parameters["original_max_position_embeddings"] = json!(growth.context as u64);
    }
    settings.file["rope_parameters"] = parameters;
    settings.remove(&["rope_scaling"]);
    Ok(())
}

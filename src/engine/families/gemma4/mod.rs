//! Gemma 4. Small models give each layer an input of its own, and late layers reuse earlier keys
//! and values. Large ones may run experts beside the dense network.

mod gguf;
mod mlx;
pub mod tower;

use super::prelude::*;
use crate::engine::math::{Qkv, Runs};
use crate::engine::ports::gguf::OllamaRenderer;
use crate::engine::spec::Routing;

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    wrappers: &[Wrapper { model_type: "gemma4", ties_head: true, towers: Some(tower::convert) }],
    defaults,
    build,
    gguf: GgufPort {
        read: Some(gguf::read),
        ollama_renderers: &[SMALL_RENDERER, LARGE_RENDERER],
        ..GgufPort::new(&["gemma4"], gguf::describe)
    },
    mlx: Some(mlx::PORT),
    serving: ServingPort { experts: ExpertLayout::Stacked, aliases, ..ServingPort::USUAL },
};

/// The first releases, and the models tuned from them, lack the line break that their makers added later.
const THINKING_CHATS: &[&str] = &[
    "<|turn>system\n<|think|>\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\nA<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n",
    "<|turn>system\n<|think|>S<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\nA<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n",
];
const SMALL_RENDERER: OllamaRenderer = OllamaRenderer {
    name: "gemma4-small",
    parser: "gemma4",
    question: "<|turn>user\nU<turn|>\n<|turn>model\n",
    thinking_chats: THINKING_CHATS,
    // Some of the templates leave it out.
    thought: "",
    requires: None,
};
/// A large model that is not to think gets an empty thought.
const LARGE_RENDERER: OllamaRenderer = OllamaRenderer {
    name: "gemma4-large",
    question: "<|turn>user\nU<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
    ..SMALL_RENDERER
};

fn defaults() -> serde_json::Value {
    json!({
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "per_layer_config": null,
        "sliding_window": 512,
        "tie_word_embeddings": true,
        "vocab_size": 262_144,
        "vocab_size_per_layer_input": 262_144,
    })
}

struct DecoderLayer {
    slides: bool,
    attention: Attention,
    /// Whether the key projection serves as the values too.
    keys_are_values: bool,
    /// The layer reuses the keys and values of this earlier one.
    source: Option<usize>,
    mlp: Mlp,
}

/// Applies a layer's own head size and number of key heads, which have two spellings.
fn layer_config(config: &Config, layer: usize, slides: bool) -> Result<Config> {
    const KEY: &str = "per_layer_config";
    if !config.has(KEY) {
        let mut own = config.clone();
        if !slides {
            own = own.with("head_dim", config.size("global_head_dim")?);
            let key_heads = config.optional_size("num_global_key_value_heads")?;
            if let Some(count) = key_heads.filter(|_| config.get("attention_k_eq_v") == true) {
                own = own.with("num_key_value_heads", count);
            }
        }
        return Ok(own);
    }
    let mut layers = config.get(KEY).as_object().ok_or_else(|| config.refuse(KEY))?.iter();
    let own =
        layers.find(|(number, _)| number.parse() == Ok(layer)).and_then(|(_, own)| own.as_object());
    own.into_iter().flatten().try_fold(config.clone(), |own, (key, value)| {
        let is_known = ["head_dim", "num_key_value_heads"].contains(&key.as_str());
        is_known.then(|| own.with(key, value.clone())).ok_or_else(|| config.refuse(KEY))
    })
}

fn attention(config: &Config, slides: bool) -> Result<Attention> {
    let usual = json!({
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    });
    let config = &if config.has("rope_parameters") {
        config.clone()
    } else {
        config.with("rope_parameters", usual)
    };
    let settings = if slides {
        config.sliding_rope_settings("rope_theta")
    } else {
        config.full_rope_settings()
    };
    let plain = Attention::read_without_rope(config)?;
    Ok(Attention {
        scale: 1.0,
        rope: Some(Rope::read(&settings, plain.head_dim)?),
        sliding_window: config.positions("sliding_window")?.filter(|_| slides),
        bias: Bias::if_set(config, "attention_bias", Bias::All)?,
        qk_norm: QkNorm::EachHead,
        ..plain
    })
}

fn read_layers(config: &Config) -> Result<Vec<DecoderLayer>> {
    const SHARED: &str = "num_kv_shared_layers";
    // With "vision", only the tokens of an image see each other.
    config.require("use_bidirectional_attention", "vision")?;
    let mut slides = blocks::sliding_layers(config, |layer| (layer + 1) % 6 != 0)?;
    // transformers gives the last layer full attention, whatever the file says.
    slides.iter_mut().rev().take(1).for_each(|slides| *slides = false);
    let first_shared = slides.len().saturating_sub(config.optional_size(SHARED)?.unwrap_or(0));
    let activation = blocks::activation(config, "hidden_activation")?;
    let mut layers = Vec::<DecoderLayer>::new();
    for (number, &slides) in slides.iter().enumerate() {
        let attention = attention(&layer_config(config, number, slides)?, slides)?;
        let is_alike = |other: &DecoderLayer| {
            other.slides == slides && other.attention.head_dim == attention.head_dim
        };
        let source = || {
            layers[..first_shared].iter().rposition(is_alike).ok_or_else(|| config.refuse(SHARED))
        };
        let source = (number >= first_shared).then(source).transpose()?;
        let widening = if source.is_some() && config.flag("use_double_wide_mlp")? { 2 } else { 1 };
        let mlp = Mlp::new("mlp", widening * config.size("intermediate_size")?, activation);
        let keys_are_values = !slides && config.flag("attention_k_eq_v")?;
        layers.push(DecoderLayer { slides, attention, keys_are_values, source, mlp });
    }
    Ok(layers)
}

fn read_experts(config: &Config) -> Result<Option<RoutedExperts>> {
    if !config.flag("enable_moe_block")? {
        return Ok(None);
    }
    let activation = blocks::activation(config, "hidden_activation")?;
    let mlp = Mlp::new("experts", config.size("moe_intermediate_size")?, activation);
    RoutedExperts::new(config, mlp, "num_experts", "top_k_experts").map(Some)
}

impl DecoderLayer {
    /// `earlier` holds each earlier layer's inputs to attention, and gains this one's.
    fn attend(&self, model: &mut Builder, input: Value, earlier: &mut Vec<Qkv<Value>>) -> Value {
        let attention = &self.attention;
        let queries =
            attention.project(model, Role::Query, "q_proj", input, attention.query_width());
        let queries = attention.norm_and_rope(model, Role::QueryNorm, queries);
        let inputs = if let Some(source) = self.source {
            for part in ["k_proj", "v_proj", "k_norm"] {
                model.ignore(&format!("self_attn.{part}.weight"));
            }
            Qkv { queries, ..earlier[source] }
        } else {
            let keys = attention.project(model, Role::Key, "k_proj", input, attention.key_width());
            let values = if self.keys_are_values {
                keys
            } else {
                attention.project(model, Role::Value, "v_proj", input, attention.key_width())
            };
            let values = model.rms_norm(values, attention.head_dim, None, model.norms.epsilon);
            Qkv { queries, keys: attention.norm_and_rope(model, Role::KeyNorm, keys), values }
        };
        earlier.push(inputs);
        let attended = attention.attend(model, inputs, None);
        attention.output(model, attended)
    }

    fn feed_forward(
        &self,
        model: &mut Builder,
        experts: Option<&RoutedExperts>,
        stream: Value,
    ) -> Value {
        let input = Sandwich::FEED_FORWARD.open(model, stream);
        let mut output = self.mlp.build(model, input);
        if let Some(experts) = experts {
            let dense = model.norm(Role::DensePostNorm, "post_feedforward_layernorm_1", output);
            let gains = model.vector(Role::RouterNorm, "router.scale", stream.width);
            let normed = model.rms_norm(stream, stream.width, Some(gains), model.norms.epsilon);
            let normed = model.scale(normed, (stream.width as f64).sqrt().recip());
            let logits = model.linear(Role::Router, "router.proj", normed, experts.count);
            let scales =
                Some(model.vector(Role::ExpertScales, "router.per_expert_scale", experts.count));
            let input = model.norm(Role::ExpertsNorm, "pre_feedforward_layernorm_2", stream);
            let routed = experts.mix(model, Routing { scales, ..experts.routing(logits) }, input);
            let routed = model.norm(Role::ExpertsPostNorm, "post_feedforward_layernorm_2", routed);
            output = model.add(dense, routed);
        }
        Sandwich::FEED_FORWARD.close(model, output, stream)
    }

    fn add_own_input(&self, model: &mut Builder, own: Value, stream: Value) -> Value {
        let gates = model.linear(Role::LayerInputGate, "per_layer_input_gate", stream, own.width);
        let gated = model.gate(self.mlp.activation, gates, own);
        let output =
            model.linear(Role::LayerInputOutput, "per_layer_projection", gated, stream.width);
        let output = model.norm(Role::LayerInputPostNorm, "post_per_layer_input_norm", output);
        model.add(output, stream)
    }
}

/// Returns every layer's own input side by side, each a sum of a table row and a projected embedding.
fn layer_inputs(
    config: &Config,
    model: &mut Builder,
    embedded: Value,
    each: usize,
) -> Result<Value> {
    let width = config.layer_count()? * each;
    let shape = [config.size("vocab_size_per_layer_input")?, width];
    let table =
        model.weight(Role::LayerEmbedding, "embed_tokens_per_layer.weight", &shape, Vec::new());
    let rows = model.read_rows(vec![table], None, width);
    let rows = model.scale(rows, (each as f64).sqrt());
    let projected =
        model.linear(Role::LayerInputProjection, "per_layer_model_projection", embedded, width);
    let projected = model.scale(projected, (embedded.width as f64).sqrt().recip());
    let projected =
        model.norm_runs(Role::LayerInputNorm, "per_layer_projection_norm", projected, each);
    let sum = model.add(projected, rows);
    Ok(model.scale(sum, 0.5f64.sqrt()))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let layers = read_layers(config)?;
    let experts = read_experts(config)?;
    let stream = model.embed("embed_tokens");
    let stream = model.scale(stream, (stream.width as f64).sqrt());
    let each = config.optional_size("hidden_size_per_layer_input")?;
    let inputs = each.map(|each| layer_inputs(config, model, stream, each)).transpose()?;
    let mut earlier = Vec::new();
    let stream = model.layers(layers.len(), stream, |model, number, stream| {
        let layer = &layers[number];
        let input = Sandwich::MIXER.open(model, stream);
        let attended = layer.attend(model, input, &mut earlier);
        let stream = Sandwich::MIXER.close(model, attended, stream);
        let mut stream = layer.feed_forward(model, experts.as_ref(), stream);
        if let Some((inputs, count)) = inputs.zip(each) {
            let own = model
                .rearrange(inputs, Runs::Slice { run: inputs.width, first: number * count, count });
            stream = layer.add_own_input(model, own, stream);
        }
        let scale = model.vector(Role::LayerScale, "layer_scalar", 1);
        model.multiply(stream, scale)
    });
    let logits = blocks::norm_and_head(model, "norm", stream);
    Ok(model.soft_cap(logits, config.optional_number("final_logit_softcapping")?))
}

/// vLLM asks about all three of attention's projections, although a layer may store only one or two.
fn aliases(module: &str) -> Vec<String> {
    let siblings = |parent| ["k", "v"].map(|part| format!("{parent}.{part}_proj"));
    module.strip_suffix(".q_proj").into_iter().flat_map(siblings).collect()
}

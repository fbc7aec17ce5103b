//! BERT and RoBERTa: encoders with learned positions, and a LayerNorm after each block.

mod gguf;

use super::prelude::*;
use crate::engine::base::names::excerpt;
use crate::engine::math::{AttentionSettings, Qkv, ScoreTerms};
use crate::engine::spec::{Lookup, unsupported};

pub const ALL: [&Family; 3] = [&BERT, &ROBERTA, &XLM_ROBERTA];

pub const BERT: Family = Family {
    model_type: "bert",
    wrappers: &[],
    defaults,
    build: |config, model| build(config, model, &BERT_LAYOUT, 0),
    gguf: GgufPort { read: None, ..GgufPort::new(&["bert"], gguf::describe) },
    mlx: None,
    serving: ServingPort {
        adapters: AdapterPort { classifies_through_pooler: true, ..AdapterPort::USUAL },
        ..ServingPort::USUAL
    },
};

pub const ROBERTA: Family = Family {
    model_type: "roberta",
    defaults: || merged(defaults(), json!({"pad_token_id": 1})),
    build: build_roberta,
    serving: ServingPort::USUAL,
    ..BERT
};

pub const XLM_ROBERTA: Family = Family { model_type: "xlm-roberta", ..ROBERTA };

/// The names in which the two kinds of checkpoint differ.
struct Layout {
    /// A class with a head has the encoder under this prefix.
    stem: &'static str,
    /// This module turns the first token's state into the classifier's input, in a model with a head.
    pooler: &'static str,
    classifier: &'static str,
    /// The tensors of the heads for pretraining begin with this prefix.
    pretraining: &'static str,
}

const BERT_LAYOUT: Layout = Layout {
    stem: "bert.",
    pooler: "bert.pooler.dense",
    classifier: "classifier",
    pretraining: "cls.",
};

const ROBERTA_LAYOUT: Layout = Layout {
    stem: "roberta.",
    pooler: "classifier.dense",
    classifier: "classifier.out_proj",
    pretraining: "lm_head.",
};

fn defaults() -> serde_json::Value {
    json!({
        "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu",
    })
}

/// RoBERTa counts positions from the one after the padding token's id.
fn build_roberta(config: &Config, model: &mut Builder) -> Result<Value> {
    let padding = config.get("pad_token_id").as_u64().filter(|&id| id < u32::MAX.into());
    let padding = padding.ok_or_else(|| config.refuse("pad_token_id"))?;
    build(config, model, &ROBERTA_LAYOUT, padding as usize + 1)
}

fn build(
    config: &Config,
    model: &mut Builder,
    layout: &Layout,
    first_position: usize,
) -> Result<Value> {
    config.require("position_embedding_type", "absolute")?;
    config.require("is_decoder", false)?;
    config.require("add_cross_attention", false)?;
    // Some models keep the type and bring code that computes something else.
    if config.get("auto_map").get("AutoModel").is_some() {
        return Err(config.refuse("auto_map"));
    }
    model.norms.epsilon = config.number("layer_norm_eps")? as f32;
    model.begin_encoder(layout.stem, "encoder.layer");
    let stream = embed(config, model, first_position)?;
    let attention = attention(config, model.hidden())?;
    let (width, activation) = (config.size("intermediate_size")?, activation(config)?);
    let stream = model.layers(config.layer_count()?, stream, |model, _, stream| {
        let mixed = attend(model, attention, stream);
        let sum = model.add(mixed, stream);
        let stream = model.layer_norm(Role::MixerPostNorm, "attention.output.LayerNorm", sum);
        let inner = model.affine(Role::Up, "intermediate.dense", stream, width, true);
        let inner = model.map(inner, activation);
        let output = model.affine(Role::Down, "output.dense", inner, stream.width, true);
        let sum = model.add(output, stream);
        model.layer_norm(Role::FeedForwardPostNorm, "output.LayerNorm", sum)
    });
    // sentence-transformers never runs the pooler, and the two lists are constants.
    let unread =
        "pooler.dense.weight pooler.dense.bias embeddings.position_ids embeddings.token_type_ids";
    unread.split(' ').for_each(|name| model.ignore(name));
    model.end_encoder(stream);
    model.ignore_all(layout.pretraining);
    classify(config, model, layout, stream)
}

fn embed(config: &Config, model: &mut Builder, first_position: usize) -> Result<Value> {
    let positions = config.size("max_position_embeddings")?;
    if positions <= first_position {
        return Err(unsupported("`pad_token_id` leaves none of `max_position_embeddings`"));
    }
    model.limit_length(positions - first_position);
    let words = model.embed("embeddings.word_embeddings");
    let types = 0..config.size("type_vocab_size")?;
    let types = model.look_up(Lookup::TokenType, "embeddings.token_type_embeddings", types);
    let sum = model.add(words, types);
    let places = first_position..positions;
    let places = model.look_up(Lookup::Position, "embeddings.position_embeddings", places);
    let sum = model.add(sum, places);
    Ok(model.layer_norm(Role::EmbeddingNorm, "embeddings.LayerNorm", sum))
}

fn activation(config: &Config) -> Result<Unary> {
    let known = [
        ("gelu", Unary::ExactGelu),
        ("gelu_new", Unary::Gelu),
        ("gelu_pytorch_tanh", Unary::Gelu),
        ("relu", Unary::AtLeast(0.0)),
    ];
    config.choice("hidden_act", &known)
}

fn attention(config: &Config, hidden: usize) -> Result<AttentionSettings> {
    let head_dim = hidden / config.divisor_of("num_attention_heads", hidden)?;
    if !head_dim.is_multiple_of(2) {
        return Err(config.refuse("num_attention_heads"));
    }
    let scale = (head_dim as f32).sqrt().recip();
    Ok(AttentionSettings { head_dim, scale, sliding_window: None, weight_format: None })
}

fn attend(model: &mut Builder, attention: AttentionSettings, input: Value) -> Value {
    let parts = Qkv {
        queries: (Role::Query, "attention.self.query"),
        keys: (Role::Key, "attention.self.key"),
        values: (Role::Value, "attention.self.value"),
    };
    let inputs = parts.map(|(role, module)| model.affine(role, module, input, input.width, true));
    let mixed = model.attend(inputs, ScoreTerms::NONE, attention);
    model.affine(Role::AttentionOutput, "attention.output.dense", mixed, input.width, true)
}

/// Adds the head of a class for sequence classification. Any other model ends with its tokens' states.
fn classify(config: &Config, model: &mut Builder, layout: &Layout, states: Value) -> Result<Value> {
    let class = config.get("architectures")[0].as_str().unwrap_or_default();
    if ["ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"]
        .iter()
        .any(|task| class.ends_with(task))
    {
        return Err(unsupported(format!(
            "quantd runs and converts an encoder as an embedder or a reranker, and not as a {}; \
             use runtime=transformers, without evaluate",
            excerpt(class)
        )));
    }
    if !class.ends_with("ForSequenceClassification") {
        return Ok(states);
    }
    let stated = config.get("id2label").as_object().map(serde_json::Map::len);
    let labels =
        stated.map_or_else(|| config.with_default("num_labels", 2).size("num_labels"), Ok)?;
    let pooled = model.affine(Role::Pooler, layout.pooler, states, states.width, true);
    let pooled = model.map(pooled, Unary::Tanh);
    Ok(model.affine(Role::Classifier, layout.classifier, pooled, labels, true))
}

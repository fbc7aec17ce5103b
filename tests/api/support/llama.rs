//! A Llama that is wide enough for GGUF's block types.

use serde_json::{Value, json};

use super::files::Model;
use super::server::Server;

/// A one-layer Llama whose `ffn_down` has rows of 96, and the rest of 256.
pub struct Llama {
    pub config: Value,
    pub tokenizer: Value,
    pub tensors: Vec<(String, Vec<usize>)>,
}

impl Llama {
    pub fn new() -> Self {
        let layer = [
            ("input_layernorm", vec![256]),
            ("post_attention_layernorm", vec![256]),
            ("self_attn.q_proj", vec![256, 256]),
            ("self_attn.k_proj", vec![64, 256]),
            ("self_attn.v_proj", vec![64, 256]),
            ("self_attn.o_proj", vec![256, 256]),
            ("mlp.gate_proj", vec![96, 256]),
            ("mlp.up_proj", vec![96, 256]),
            ("mlp.down_proj", vec![256, 96]),
        ];
        let layer = layer.map(|(module, shape)| (format!("model.layers.0.{module}.weight"), shape));
        let outside = [
            ("model.embed_tokens.weight".into(), vec![8, 256]),
            ("model.norm.weight".into(), vec![256]),
        ];
        Self {
            config: json!({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 96,
                "num_attention_heads": 4, "num_key_value_heads": 1, "vocab_size": 8, "max_position_embeddings": 64,
                "tie_word_embeddings": true}),
            tokenizer: json!({"pre_tokenizer": {"type": "ByteLevel"},
                "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}}),
            tensors: layer.into_iter().chain(outside).collect(),
        }
    }

    pub fn send(
        &self,
        server: &Server,
        route: &str,
        extra: &[(&str, &[u8])],
        options: &Value,
    ) -> reqwest::blocking::Response {
        let weights = self
            .tensors
            .iter()
            .fold(Model::default(), |model, (name, shape)| model.random(name, shape))
            .file();
        let [config, tokenizer] = [&self.config, &self.tokenizer]
            .map(|json| format!("\u{feff}{json:#}").replace('\n', "\r\n"));
        let files = [
            ("model.safetensors", &weights[..]),
            ("config.json", config.as_bytes()),
            ("Tokenizer.json", tokenizer.as_bytes()),
        ];
        server.post_form(route, &[&files, extra].concat(), options)
    }
}

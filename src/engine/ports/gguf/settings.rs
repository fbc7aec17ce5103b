//! The `config.json` that a GGUF file's metadata stands for, with llama.cpp's defaults.

use serde_json::{Value, json};

use super::header::GgufHeader;

/// Each integer key of GGUF is paired with all the names that families have for it.
const SIZES: [(&str, &[&str]); 15] = [
    ("embedding_length", &["hidden_size"]),
    ("context_length", &["max_position_embeddings"]),
    ("feed_forward_length", &["intermediate_size"]),
    ("attention.head_count", &["num_attention_heads"]),
    ("attention.head_count_kv", &["num_key_value_heads"]),
    ("attention.sliding_window", &["sliding_window"]),
    ("expert_count", &["num_experts", "num_local_experts", "n_routed_experts"]),
    ("expert_used_count", &["num_experts_per_tok", "top_k_experts"]),
    ("expert_feed_forward_length", &["moe_intermediate_size"]),
    (
        "expert_shared_feed_forward_length",
        &["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"],
    ),
    ("expert_group_count", &["n_group"]),
    ("expert_group_used_count", &["topk_group"]),
    ("full_attention_interval", &["full_attention_interval"]),
    ("moe_latent_size", &["moe_latent_size"]),
    ("shortconv.l_cache", &["conv_L_cache"]),
];

pub fn merged(mut settings: Value, more: Value) -> Value {
    for (key, value) in more.as_object().into_iter().flatten() {
        settings[key] = value.clone();
    }
    settings
}

impl GgufHeader<'_> {
    /// Returns the settings that most families share.
    pub fn common_settings(&self, model_type: &str) -> Value {
        let Self { heads, head_dim, .. } = *self;
        let epsilon = self.number("attention.layer_norm_rms_epsilon");
        let dense_layers = self.size("leading_dense_block_count").unwrap_or(0);
        // Half a column is added below, so that rounding the product down gives this count back.
        let rotated = self.size("rope.dimension_count").filter(|&dims| dims != head_dim);
        let mut settings = json!({
            "model_type": model_type,
            "vocab_size": self.tensor("token_embd.weight").and_then(|table| table.shape.first()),
            "tie_word_embeddings": self.tensor("output.weight").is_none(),
            "bos_token_id": self.metadata.number("tokenizer.ggml.bos_token_id"),
            "num_hidden_layers": self.stated_layers(),
            "head_dim": head_dim,
            "sliding_window": null,
            "rms_norm_eps": epsilon, "norm_eps": epsilon, "layer_norm_epsilon": epsilon,
            "rope_parameters": self.rope(),
            "partial_rotary_factor": rotated.map_or(1.0, |dims| (dims as f64 + 0.5) / head_dim as f64),
            "first_k_dense_replace": dense_layers, "num_dense_layers": dense_layers,
            "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "num_key_value_heads": heads,
        });
        for (setting, names) in SIZES {
            if let Some(size) = self.size(setting).filter(|&size| size > 0) {
                names.iter().for_each(|&name| settings[name] = size.into());
            }
        }
        settings
    }

    pub fn rope_theta(&self) -> f64 {
        self.number("rope.freq_base").unwrap_or(1e4)
    }

    /// Returns the entry `rope_parameters`.
    pub fn rope(&self) -> Value {
        let factor = self.number("rope.scaling.factor").filter(|&factor| factor > 0.0);
        let kind = self.text("rope.scaling.type").unwrap_or("linear");
        let sections =
            self.numbers("rope.dimension_sections").into_iter().take(3).map(|pairs| pairs as u64);
        let mut rope = json!({
            "rope_type": if kind == "none" || factor.is_none() { "default" } else { kind },
            "rope_theta": self.rope_theta(),
            "factor": factor,
            "original_max_position_embeddings": self.size("rope.scaling.original_context_length"),
            "beta_fast": self.number("rope.scaling.yarn_beta_fast"),
            "beta_slow": self.number("rope.scaling.yarn_beta_slow"),
            "mrope_section": Some(Vec::from_iter(sections)).filter(|sections| !sections.is_empty()),
        });
        rope.as_object_mut().into_iter().for_each(|rope| rope.retain(|_, value| !value.is_null()));
        rope
    }

    pub fn rope_with(&self, more: Value) -> Value {
        merged(self.rope(), more)
    }

    /// Returns the entry `layer_types`: `with` where a layer's setting is above zero, else `without`.
    pub fn layer_types(&self, setting: &str, [with, without]: [&str; 2]) -> Value {
        self.by_layer(setting)
            .into_iter()
            .map(|number| if number > 0 { with } else { without })
            .collect()
    }

    pub fn sliding_layers(&self) -> Value {
        self.layer_types(
            "attention.sliding_window_pattern",
            ["sliding_attention", "full_attention"],
        )
    }
}

pub fn rope_by_layer_type(full: Value, sliding_theta: f64) -> Value {
    json!({"full_attention": full, "sliding_attention": {"rope_theta": sliding_theta}})
}

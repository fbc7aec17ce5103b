//! A model's `config.json`, as llama.cpp wants to be told of it.

use serde_json::Value;

use crate::engine::base::Warning;
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::containers::gguf::Metadata;
use crate::engine::model::{ARCHITECTURES, Settings, size, unsupported};

/// llama.cpp gives every sixth layer of Gemma 3 full attention, whatever the file says.
const GEMMA_PERIOD: usize = 6;
const GEMMA_27B_LAYERS: u64 = 62;

impl<'a> Settings<'a> {
    pub fn for_gguf(config: &'a Value) -> Result<Self> {
        let settings = Self::new(config)?.ok_or_else(|| {
            let known: Vec<_> = ARCHITECTURES.iter().flat_map(|known| known.model_types).copied().collect();
            unsupported(format!(
                "the model type is {}, and quantd converts {} to GGUF; convert it with llama.cpp, and send the float GGUF",
                excerpt(&config["model_type"].to_string()),
                known.join(", ")
            ))
        })?;
        match settings.misread_setting() {
            Some(key) => Err(unsupported(format!(
                "llama.cpp would ignore this model's `{key}`, and so compute something else"
            ))),
            None => Ok(settings),
        }
    }

    /// A setting that has to have its usual value, since GGUF cannot say otherwise.
    fn misread_setting(&self) -> Option<&'static str> {
        let Self { config, architecture, .. } = *self;
        let yarn = [
            ("attention_factor", Value::Null),
            ("beta_fast", 32.0.into()),
            ("beta_slow", 1.0.into()),
            ("mscale", Value::Null),
            ("truncate", true.into()),
        ]
        .map(|(key, usual)| {
            let found = &self.rope()[key];
            (key, found.is_null() || found.as_f64().map_or(*found == usual, |n| usual == n))
        });
        let common = [
            ("head_dim", architecture.name != "qwen2" || self.head_dim * self.heads == self.hidden),
            ("use_sliding_window", config["use_sliding_window"] != true),
            ("use_bidirectional_attention", config["use_bidirectional_attention"] != true),
        ];
        let is_full = |(layer, kind): (usize, &Value)| {
            (kind == "full_attention") == ((layer + 1) % GEMMA_PERIOD == 0)
        };
        let query_scalar =
            if self.layers == GEMMA_27B_LAYERS { self.hidden / self.heads } else { self.head_dim };
        let gemma = [
            (
                "layer_types",
                config["layer_types"]
                    .as_array()
                    .is_none_or(|kinds| kinds.iter().enumerate().all(is_full)),
            ),
            (
                "sliding_window_pattern",
                config["sliding_window_pattern"]
                    .as_u64()
                    .is_none_or(|period| period == GEMMA_PERIOD as u64),
            ),
            (
                "query_pre_attn_scalar",
                config["query_pre_attn_scalar"].as_f64().unwrap_or(256.0) == query_scalar as f64,
            ),
            ("attn_logit_softcapping", config["attn_logit_softcapping"].is_null()),
        ];
        let mut checks = common
            .into_iter()
            .chain(yarn)
            .chain(gemma.into_iter().filter(|_| architecture.is_gemma));
        self.unusual_setting().or(checks.find(|(_, is_usual)| !is_usual).map(|(key, _)| key))
    }

    /// llama.cpp's `llama` has no sliding window, which the first Mistral models use.
    pub fn window_warning(&self) -> Option<Warning> {
        let window = self.config["sliding_window"].as_u64()?;
        let context = self.config["max_position_embeddings"].as_u64()?;
        (self.config["model_type"] == "mistral" && window < context).then(|| {
            let message = format!(
                "llama.cpp has no sliding window for this model; keep its context to {window} tokens"
            );
            Warning::new("sliding_window_ignored", message, Vec::new())
        })
    }

    pub fn describe(&self, metadata: &mut Metadata) -> Result<()> {
        let Self { config, architecture, .. } = *self;
        let context = size(
            config,
            "max_position_embeddings",
            architecture.is_gemma.then_some(131_072),
            u32::MAX.into(),
        )?;
        let mut sizes = vec![
            ("block_count", self.layers),
            ("context_length", context),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.intermediate),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.key_heads),
            ("attention.key_length", self.head_dim),
            ("attention.value_length", self.head_dim),
        ];
        let mut floats = vec![
            ("rope.freq_base", Some(self.rope_theta())),
            ("attention.layer_norm_rms_epsilon", Some(self.epsilon())),
        ];
        if architecture.interleaves_rows {
            sizes
                .extend([("vocab_size", self.vocabulary), ("rope.dimension_count", self.head_dim)]);
        }
        if architecture.is_gemma {
            sizes.push((
                "attention.sliding_window",
                size(config, "sliding_window", Some(4096), u32::MAX.into())?,
            ));
            let local = self.all_rope()["sliding_attention"]["rope_theta"]
                .as_f64()
                .or(config["rope_local_base_freq"].as_f64());
            floats.extend([
                ("rope.freq_base_swa", local.or(Some(1e4))),
                ("final_logit_softcapping", config["final_logit_softcapping"].as_f64()),
            ]);
        }
        let key = |name: &str| format!("{}.{name}", architecture.name);
        match (self.rope_kind(), self.rope()["factor"].as_f64()) {
            // Within the trained context, dynamic scaling changes nothing.
            ("default" | "dynamic", _) => {}
            ("llama3", _) if architecture.interleaves_rows => {}
            (kind @ ("linear" | "yarn"), factor @ Some(_)) => {
                metadata.set(key("rope.scaling.type"), kind);
                floats.push(("rope.scaling.factor", factor));
            }
            (kind, _) => {
                return Err(unsupported(format!(
                    "the rope scaling `{}` cannot be converted",
                    excerpt(kind)
                )));
            }
        }
        if self.rope_kind() == "yarn" {
            let original = size(
                self.rope(),
                "original_max_position_embeddings",
                Some(context),
                u32::MAX.into(),
            )?;
            sizes.push(("rope.scaling.original_context_length", original));
            floats.extend(
                [
                    ("rope.scaling.yarn_beta_fast", "beta_fast"),
                    ("rope.scaling.yarn_beta_slow", "beta_slow"),
                ]
                .map(|(name, setting)| (name, self.rope()[setting].as_f64())),
            );
        }
        sizes.into_iter().for_each(|(name, size)| metadata.set(key(name), size as u32));
        floats.into_iter().for_each(|(name, value)| {
            value.into_iter().for_each(|value| metadata.set(key(name), value as f32))
        });
        metadata.set("general.architecture", architecture.name);
        metadata.set("general.type", "model");
        Ok(())
    }
}

//! A model's `config.json`, as llama.cpp wants to be told of it.

use std::f64::consts::TAU;

use serde_json::Value;

use super::Metadata;
use super::architectures::{ARCHITECTURES, Architecture};
use crate::engine::error::{Error, Fault, Result};
use crate::engine::names::excerpt;
use crate::engine::report::Warning;

const MAX_SIZE: u64 = 1 << 22;
const MAX_LAYERS: u64 = 512;
/// llama.cpp gives every sixth layer of Gemma 3 full attention, whatever the file says.
const GEMMA_PERIOD: usize = 6;
const GEMMA_27B_LAYERS: u64 = 62;
const NUMBERS: [&str; 9] = [
    "factor",
    "final_logit_softcapping",
    "high_freq_factor",
    "low_freq_factor",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rms_norm_eps",
    "rope_local_base_freq",
    "rope_theta",
];

pub struct Settings<'a> {
    pub architecture: &'static Architecture,
    config: &'a Value,
    pub layers: u64,
    pub hidden: u64,
    pub intermediate: u64,
    pub heads: u64,
    pub key_heads: u64,
    pub head_dim: u64,
    pub vocabulary: u64,
    pub ties_head: bool,
}

fn architecture_of(config: &Value) -> Option<&'static Architecture> {
    ARCHITECTURES
        .iter()
        .find(|known| known.model_types.iter().any(|kind| config["model_type"] == *kind))
}

fn unsupported(problem: impl std::fmt::Display) -> Error {
    Fault::UnsupportedArchitecture.because(format!("`config.json`: {problem}"))
}

fn size(config: &Value, key: &str, default: Option<u64>, limit: u64) -> Result<u64> {
    let found = if config[key].is_null() { default } else { config[key].as_u64() };
    found
        .filter(|size| (1..=limit).contains(size))
        .ok_or_else(|| unsupported(format!("`{key}` has to be a whole number from 1 to {limit}")))
}

impl<'a> Settings<'a> {
    pub fn new(config: &'a Value) -> Result<Self> {
        let architecture = architecture_of(config).ok_or_else(|| {
            let known: Vec<_> = ARCHITECTURES.iter().flat_map(|known| known.model_types).copied().collect();
            unsupported(format!(
                "the model type is {}, and quantd converts {} to GGUF; convert it with llama.cpp, and send the float GGUF",
                excerpt(&config["model_type"].to_string()),
                known.join(", ")
            ))
        })?;
        let required = |key| size(config, key, None, MAX_SIZE);
        let (hidden, heads) = (required("hidden_size")?, required("num_attention_heads")?);
        let settings = Self {
            architecture,
            config,
            layers: size(config, "num_hidden_layers", None, MAX_LAYERS)?,
            hidden,
            intermediate: required("intermediate_size")?,
            heads,
            key_heads: size(config, "num_key_value_heads", Some(heads), heads)?,
            head_dim: size(
                config,
                "head_dim",
                architecture.head_dim.or(Some(hidden / heads)),
                4096,
            )?,
            vocabulary: required("vocab_size")?,
            ties_head: config["tie_word_embeddings"].as_bool().unwrap_or(architecture.ties_head),
        };
        settings.check_numbers()?;
        match settings.misread_setting() {
            Some(key) => Err(unsupported(format!(
                "llama.cpp would ignore this model's `{key}`, and so compute something else"
            ))),
            None => Ok(settings),
        }
    }

    /// These have defaults, which must not stand in for a value that is there but unreadable.
    fn check_numbers(&self) -> Result<()> {
        let places = [self.config, self.rope(), &self.all_rope()["sliding_attention"]];
        let is_bad = |value: &Value| !value.is_null() && value.as_f64().is_none_or(|n| n <= 0.0);
        match NUMBERS.iter().find(|key| places.iter().any(|place| is_bad(&place[key]))) {
            Some(key) => Err(unsupported(format!("`{key}` has to be a positive number"))),
            None => Ok(()),
        }
    }

    /// A setting that has to have its usual value, since GGUF cannot say otherwise.
    fn misread_setting(&self) -> Option<&'static str> {
        let Self { config, architecture, .. } = *self;
        let activation = if architecture.is_gemma { "hidden_activation" } else { "hidden_act" };
        let is_whole = |share: &Value| share.as_f64().is_none_or(|share| share == 1.0);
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
            (
                activation,
                config[activation]
                    .as_str()
                    .is_none_or(|name| architecture.activation.contains(&name)),
            ),
            (
                "partial_rotary_factor",
                is_whole(&config["partial_rotary_factor"])
                    && is_whole(&self.rope()["partial_rotary_factor"]),
            ),
            (
                "head_dim",
                self.head_dim.is_multiple_of(2)
                    && (architecture.name != "qwen2" || self.head_dim * self.heads == self.hidden),
            ),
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
        checks.find(|(_, is_usual)| !is_usual).map(|(key, _)| key)
    }

    fn all_rope(&self) -> &Value {
        Some(&self.config["rope_parameters"])
            .filter(|rope| rope.is_object())
            .unwrap_or(&self.config["rope_scaling"])
    }

    /// Of the layers with full attention.
    fn rope(&self) -> &Value {
        self.all_rope().get("full_attention").unwrap_or(self.all_rope())
    }

    fn rope_kind(&self) -> &str {
        self.rope()["rope_type"].as_str().or(self.rope()["type"].as_str()).unwrap_or("default")
    }

    fn rope_theta(&self) -> f64 {
        self.rope()["rope_theta"]
            .as_f64()
            .or(self.config["rope_theta"].as_f64())
            .unwrap_or(self.architecture.rope_theta)
    }

    /// For Llama 3's scaling, what each frequency is divided by.
    pub fn rope_factors(&self) -> Option<Vec<f32>> {
        let setting = |key: &str, default| self.rope()[key].as_f64().unwrap_or(default);
        let (factor, context) =
            (setting("factor", 8.0), setting("original_max_position_embeddings", 8192.0));
        let (low, high) = (setting("low_freq_factor", 1.0), setting("high_freq_factor", 4.0));
        let divisor = |pair: u64| {
            let turns =
                context / (TAU * self.rope_theta().powf(2.0 * pair as f64 / self.head_dim as f64));
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 / ((1.0 - kept) / factor + kept)) as f32
        };
        (self.rope_kind() == "llama3").then(|| (0..self.head_dim / 2).map(divisor).collect())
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
        let epsilon = config["rms_norm_eps"].as_f64().unwrap_or(1e-6);
        let mut floats = vec![
            ("rope.freq_base", Some(self.rope_theta())),
            ("attention.layer_norm_rms_epsilon", Some(epsilon)),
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

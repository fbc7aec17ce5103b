//! A model's `config.json`, read as transformers reads it.

use serde_json::Value;

use super::architectures::{ARCHITECTURES, Architecture};
use crate::engine::base::error::{Error, Fault, Result};

const MAX_SIZE: u64 = 1 << 22;
const MAX_LAYERS: u64 = 512;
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
    pub config: &'a Value,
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

pub fn unsupported(problem: impl std::fmt::Display) -> Error {
    Fault::UnsupportedArchitecture.because(format!("`config.json`: {problem}"))
}

pub fn size(config: &Value, key: &str, default: Option<u64>, limit: u64) -> Result<u64> {
    let found = if config[key].is_null() { default } else { config[key].as_u64() };
    found
        .filter(|size| (1..=limit).contains(size))
        .ok_or_else(|| unsupported(format!("`{key}` has to be a whole number from 1 to {limit}")))
}

impl<'a> Settings<'a> {
    /// `None` if the architecture is not a known one.
    pub fn new(config: &'a Value) -> Result<Option<Self>> {
        let Some(architecture) = architecture_of(config) else { return Ok(None) };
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
        settings.check_numbers().map(|()| Some(settings))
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

    /// A setting with which the model is no longer of its architecture's usual kind.
    pub fn unusual_setting(&self) -> Option<&'static str> {
        let Self { config, architecture, .. } = *self;
        let activation = if architecture.is_gemma { "hidden_activation" } else { "hidden_act" };
        let is_known = |name| architecture.activation.contains(&name);
        let is_whole = |place: &Value| {
            place["partial_rotary_factor"].as_f64().is_none_or(|share| share == 1.0)
        };
        let checks = [
            (activation, config[activation].as_str().is_none_or(is_known)),
            ("partial_rotary_factor", is_whole(config) && is_whole(self.rope())),
            ("head_dim", self.head_dim.is_multiple_of(2) && self.heads * self.head_dim <= MAX_SIZE),
            ("num_key_value_heads", self.heads.is_multiple_of(self.key_heads)),
        ];
        checks.into_iter().find(|(_, is_usual)| !is_usual).map(|(key, _)| key)
    }

    pub fn epsilon(&self) -> f64 {
        self.config["rms_norm_eps"].as_f64().unwrap_or(1e-6)
    }
}

//! The result's `config.json`.
//!
//! mlx-lm has defaults and spellings of its own, and says nothing of a setting that it does not read.
//! So everything is stated as it reads it, and a model that it would compute wrongly is refused.

use serde_json::{Value, json};

use super::{Head, MlxPort, Windows};
use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Result};
use crate::engine::spec::{Config, Layer, ModelSpec, Op, Role, Rope, unsupported};

/// mlx-lm ignores this key, and mlx-vlm raises an error if it holds a string.
const MLX_VLM_GUARD: &str = "llm_config";

pub struct MlxConfig<'a> {
    pub file: Value,
    pub warnings: Vec<Warning>,
    pub port: &'a MlxPort,
    pub config: &'a Config,
    pub spec: &'a ModelSpec,
    /// Each numbered layer has an entry, which is `None` if the layer has no attention.
    pub layers: Vec<Option<LayerAttention<'a>>>,
}

#[derive(Clone, Copy)]
pub struct LayerAttention<'a> {
    pub head_dim: usize,
    pub key_heads: usize,
    pub window: Option<usize>,
    pub rope: Option<&'a Rope>,
}

impl<'a> LayerAttention<'a> {
    fn of(spec: &'a ModelSpec, layer: &Layer) -> Option<Self> {
        let rope = layer.steps.iter().find_map(|step| match step.op {
            Op::Rope { table, .. } => Some(&spec.ropes[table]),
            _ => None,
        });
        layer.steps.iter().find_map(|step| match &step.op {
            Op::Attend { inputs, attention, .. } => Some(Self {
                head_dim: attention.head_dim,
                key_heads: inputs.keys.width / attention.head_dim,
                window: attention.sliding_window,
                rope,
            }),
            _ => None,
        })
    }
}

impl<'a> MlxConfig<'a> {
    /// `outer` is all of `config.json`, and `config` the language model's part of it.
    pub fn new(
        port: &'a MlxPort,
        outer: &Value,
        config: &'a Config,
        spec: &'a ModelSpec,
        is_tied: bool,
    ) -> Result<Self> {
        let layers =
            spec.body[1..=spec.layer_count].iter().map(|layer| LayerAttention::of(spec, layer));
        let layers = layers.collect();
        let file = config.with_defaults();
        let mut this = Self { file, warnings: Vec::new(), port, config, spec, layers };
        this.flatten(outer);
        Self::ensure(!spec.is_bidirectional, "is_causal")?;
        Self::ensure(port.head != Head::Tied || is_tied, "tie_word_embeddings")?;
        this.file["tie_word_embeddings"] = json!(port.drops_head(is_tied));
        if port.head == Head::Copied && !is_tied {
            this.exclude_mlx_vlm("would use the embedding in place of this model's own head");
        }
        for &(key, activation) in port.activations {
            Self::ensure(
                config.is_usual(key, activation)
                    || (activation == "silu" && config.is_usual(key, "swish")),
                key,
            )?;
        }
        this.describe_attention()?;
        this.describe_windows()?;
        this.describe_rope()?;
        this.describe_experts();
        (port.describe)(&mut this)?;
        // Beside a `text_config`, mlx-vlm would pass over the guard.
        if port.is_wrapped && this.file[MLX_VLM_GUARD].is_null() {
            this.wrap();
        }
        Ok(this)
    }

    /// Drops a multimodal wrapper's settings, except those that apply to the language model.
    fn flatten(&mut self, outer: &Value) {
        if outer["model_type"] != self.port.model_type || outer["text_config"].is_object() {
            self.remove(&["architectures", "auto_map", "vision_config", "audio_config"]);
        }
        self.remove(&["quantization", "quantization_config", MLX_VLM_GUARD]);
        self.file["model_type"] = json!(self.port.model_type);
        for key in ["eos_token_id", "dtype", "torch_dtype"] {
            if !outer[key].is_null() {
                self.file[key] = outer[key].clone();
            }
        }
    }

    /// Moves the language model's settings to `text_config`. With no `vision_config` beside that,
    /// LM Studio still offers the model for text alone.
    fn wrap(&mut self) {
        let mut text = self.file.take();
        for key in ["model_type", "tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype"] {
            if !text[key].is_null() {
                self.file[key] = text[key].clone();
            }
        }
        text["model_type"] = self.config.get("model_type").clone();
        self.file["text_config"] = text;
    }

    fn describe_attention(&mut self) -> Result<()> {
        let Some(&first) = self.layers.iter().flatten().next() else { return Ok(()) };
        let context = self.spec.max_length;
        self.fill(json!({
            "num_key_value_heads": first.key_heads,
            "max_position_embeddings": context,
            "rms_norm_eps": 1e-6,
        }));
        let has_bias = self.has_bias(&[Role::Query, Role::QueryDown, Role::KeyValueDown]);
        Self::ensure(
            self.port.attention_bias.is_none_or(|assumed| assumed == has_bias),
            "attention_bias",
        )?;
        self.file["attention_bias"] = json!(has_bias);
        self.file["mlp_bias"] = json!(self.has_bias(&[Role::Down, Role::SharedDown]));
        if self.spec.weights.iter().any(|weight| weight.role == Role::KeyUp) {
            return Ok(());
        }
        self.fill(json!({"head_dim": first.head_dim}));
        let derived = self.spec.hidden / self.config.size("num_attention_heads")?;
        Self::ensure(self.port.reads_head_dim || first.head_dim == derived, "head_dim")
    }

    fn describe_windows(&mut self) -> Result<()> {
        let window = self.layers.iter().flatten().find_map(|layer| layer.window);
        let slides = self.by_layer(|layer| layer.is_some_and(|layer| layer.window.is_some()));
        if self.port.windows == Windows::Ignored {
            self.remove(&["layer_types"]);
            if let Some(window) = window.filter(|&window| (window as u64) < self.context()) {
                self.end_context(window as u64, "MLX has no sliding window for this family");
            }
            return Ok(());
        }
        let needs_window = self.port.windows == Windows::Alternating;
        Self::ensure(
            slides.contains(&false) && (window.is_some() || !needs_window),
            "layer_types",
        )?;
        let word = |&slides| if slides { "sliding_attention" } else { "full_attention" };
        self.file["layer_types"] = slides.iter().map(word).collect();
        if let Some(window) = window {
            self.file["sliding_window"] = json!(window);
        }
        Ok(())
    }

    fn describe_experts(&mut self) {
        let experts = self.spec.steps().find_map(|step| match &step.op {
            Op::Experts(experts) => Some(experts),
            _ => None,
        });
        if let Some(experts) = experts {
            self.file[self.port.expert_count] = json!(experts.experts.len());
            self.file["norm_topk_prob"] = json!(experts.routing.router.normalizes);
        }
    }

    /// Returns the RoPE and head size of the sliding-window layers, or else of the full ones.
    pub fn rope(&self, slides: bool) -> Option<(&'a Rope, usize)> {
        let mut layers =
            self.layers.iter().flatten().filter(|layer| layer.window.is_some() == slides);
        layers.find_map(|layer| Some((layer.rope?, layer.head_dim)))
    }

    pub fn by_layer<T>(&self, figure: impl Fn(Option<LayerAttention>) -> T) -> Vec<T> {
        self.layers.iter().copied().map(figure).collect()
    }

    pub fn has_bias(&self, roles: &[Role]) -> bool {
        self.spec.weights.iter().any(|weight| weight.is_bias && roles.contains(&weight.role))
    }

    /// Sets each key of `defaults` that the file leaves out, or sets to null.
    pub fn fill(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if self.file[key].is_null() {
                self.file[key] = value.clone();
            }
        }
    }

    pub fn remove(&mut self, keys: &[&str]) {
        if let Some(file) = self.file.as_object_mut() {
            file.retain(|key, _| !keys.contains(&key.as_str()));
        }
    }

    pub fn ignored(key: &str) -> Error {
        unsupported(format!(
            "mlx-lm would ignore this model's `{key}`, and so compute something else"
        ))
    }

    /// Refuses the setting unless what mlx-lm assumes of it holds.
    pub fn ensure(holds: bool, key: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(Self::ignored(key)) }
    }

    /// Refuses every value of a setting but the one that mlx-lm assumes.
    pub fn assume(&self, key: &str, assumed: impl Into<Value>) -> Result<()> {
        Self::ensure(self.config.is_usual(key, assumed), key)
    }

    /// Keeps mlx-vlm from loading a model that it would compute wrongly, and mlx-lm rightly.
    pub fn exclude_mlx_vlm(&mut self, fault: &str) {
        let message = format!(
            "mlx-vlm {fault}, so `{MLX_VLM_GUARD}` in `config.json` makes it raise an error; use mlx-lm, \
             as LM Studio does with one concurrent prediction"
        );
        self.file[MLX_VLM_GUARD] = json!(message);
        self.warn("needs_mlx_lm", message);
    }

    pub(super) fn context(&self) -> u64 {
        self.file["max_position_embeddings"].as_u64().unwrap_or(u64::MAX)
    }

    /// Ends the result's context at the last length at which it computes what the original does.
    pub(super) fn end_context(&mut self, length: u64, cause: &str) {
        self.file["max_position_embeddings"] = json!(length);
        self.warn(
            "context_shortened",
            format!("the result's context ends at {length} tokens, since {cause}"),
        );
    }

    /// Replaces any earlier warning with the same code.
    pub(super) fn warn(&mut self, code: &str, message: impl Into<String>) {
        self.warnings.retain(|known| known.code != code);
        self.warnings.push(Warning::new(code, message));
    }
}

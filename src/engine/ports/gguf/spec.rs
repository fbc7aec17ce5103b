//! What llama.cpp has to be told of a model, beyond what follows from the roles of its weights.

use std::sync::Arc;

use safetensors::Dtype;
use serde_json::Value;

use super::GgufPort;
use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::containers::gguf::{Encode, Metadata};
use crate::engine::io::Source;
use crate::engine::spec::{Config, ModelSpec, Role, Weight, WeightId, unsupported};
use crate::engine::tensor::{Tensor, Transform};

/// A family's `describe` fills this in, once the checkpoint's shapes have been checked.
pub struct GgufSpec<'a> {
    pub model: &'a ModelSpec,
    /// This is all of `config.json`, including a multimodal wrapper's own settings.
    pub file: &'a Value,
    pub metadata: Metadata,
    /// These steps bring each weight into llama.cpp's layout. Each step has an inverse.
    pub transforms: Vec<Vec<Transform>>,
    /// These names override llama.cpp's usual ones for their roles.
    pub names: Vec<(Role, &'static str)>,
    /// Whether each expert's gate and up projections are one matrix.
    pub joins_gate_and_up_of_experts: bool,
    /// These integer weights are stored as metadata under the given keys, and not as tensors.
    pub listed: Vec<(WeightId, &'static str)>,
    /// These tensors are computed from the settings, as RoPE's divisors are.
    pub tables: Vec<Tensor>,
    /// Whether llama.cpp wants a head even if that is a copy of the embedding.
    pub needs_head: bool,
    /// Whether llama.cpp must put no space before a text, whatever the tokenizer's files say.
    pub never_adds_space: bool,
    /// Whether llama.cpp joins SentencePiece's pieces by the list of merges, and not by scores.
    pub joins_pieces_by_merges: bool,
    /// llama.cpp has to print these special tokens, since its chat parser looks for them.
    pub printed_tokens: &'static [&'static str],
    /// The tokenizer may have this token although the embedding has no row for it.
    pub spare_token: Option<&'static str>,
    /// Under this `general.name`, llama.cpp lets special tokens strip the whitespace after them.
    pub name_for_stripping: Option<&'static str>,
    pub warnings: Vec<Warning>,
}

impl<'a> GgufSpec<'a> {
    pub fn new(
        port: &GgufPort,
        config: &Config,
        model: &'a ModelSpec,
        file: &'a Value,
    ) -> Result<Self> {
        let mut spec = Self {
            model,
            file,
            metadata: Metadata::default(),
            transforms: vec![Vec::new(); model.weights.len()],
            names: Vec::new(),
            joins_gate_and_up_of_experts: false,
            listed: Vec::new(),
            tables: Vec::new(),
            needs_head: false,
            joins_pieces_by_merges: false,
            printed_tokens: &[],
            never_adds_space: false,
            spare_token: None,
            name_for_stripping: None,
            warnings: Vec::new(),
        };
        let Some(architecture) = port.architectures.first() else {
            let family = config.get("model_type").as_str().unwrap_or_default();
            return Err(Fault::UnsupportedArchitecture.because(format!(
                "llama.cpp has no {family} model, so there is no GGUF layout for it; use format=compressed-tensors"
            )));
        };
        spec.restart_as(architecture);
        (port.describe)(config, &mut spec)?;
        Ok(spec)
    }

    /// The architecture's name prefixes every key, so this discards the settings written so far.
    pub fn restart_as(&mut self, architecture: &str) {
        self.metadata = Metadata::default();
        self.metadata.set("general.architecture", architecture);
        self.metadata.set("general.type", "model");
        self.size("block_count", self.model.layer_count);
        self.size("embedding_length", self.model.hidden);
        // llama.cpp has one epsilon for all norms.
        self.set("attention.layer_norm_rms_epsilon", self.model.epsilon());
    }

    pub fn set(&mut self, key: &str, value: impl Encode) {
        self.metadata.set(format!("{}.{key}", self.metadata.architecture()), value);
    }

    pub fn size(&mut self, key: &str, size: usize) {
        self.set(key, size as u32);
    }

    pub fn sizes(&mut self, key: &str, sizes: impl IntoIterator<Item = usize>) {
        self.set(key, Vec::from_iter(sizes.into_iter().map(|size| size as i32)));
    }

    /// Writes a size for each layer, or just one if they are all the same.
    pub fn layer_sizes(&mut self, key: &str, sizes: impl IntoIterator<Item = usize>) {
        let sizes = Vec::from_iter(sizes);
        if sizes.iter().all(|&size| size == sizes[0]) {
            self.size(key, sizes[0]);
        } else {
            self.sizes(key, sizes);
        }
    }

    pub fn number(&mut self, key: &str, number: f64) {
        self.set(key, number as f32);
    }

    /// Adds a step for each weight that has one of these roles, biases included.
    pub fn transform(&mut self, roles: &[Role], step: impl Fn(&Weight) -> Transform) {
        for (weight, steps) in self.model.weights.iter().zip(&mut self.transforms) {
            if roles.contains(&weight.role) {
                steps.push(step(weight));
            }
        }
    }

    pub fn table(&mut self, name: &str, values: &[f32]) {
        let bytes: Arc<dyn Source> = Arc::new(bytemuck::cast_slice(values).to_vec());
        let tensor = Tensor::plain(name.into(), vec![values.len() as u64], Dtype::F32, &bytes, 0);
        self.tables.push(Tensor { stored_bytes: 0, ..tensor });
    }

    pub fn warn(&mut self, code: &str, message: String) {
        self.warnings.push(Warning::new(code, message));
    }

    /// Warns of a setting in released models that llama.cpp only approximates.
    pub fn warn_of_difference(&mut self, message: &str) {
        self.warn("computed_differently", message.to_owned());
    }

    /// Returns the error for a setting that GGUF has no way to state.
    pub fn ignored(key: &str) -> Error {
        unsupported(format!(
            "llama.cpp would ignore this model's `{key}`, and so compute something else"
        ))
    }

    /// Refuses every value of such a setting but the one that llama.cpp assumes.
    pub fn assume(config: &Config, key: &str, assumed: impl Into<Value>) -> Result<()> {
        Self::ensure(config.is_usual(key, assumed), key)
    }

    /// Refuses the setting unless what llama.cpp assumes of it holds.
    pub fn ensure(holds: bool, key: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(Self::ignored(key)) }
    }
}

//! What llama.cpp has to be told of a model, beyond what follows from the roles of its weights.

use std::sync::Arc;

use safetensors::Dtype;
use serde_json::Value;

use super::{Config, ModelSpec, Role, Weight, unsupported};
use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Result};
use crate::engine::containers::gguf::{Encode, Metadata};
use crate::engine::io::Source;
use crate::engine::tensor::{Tensor, Transform};

/// A family fills it in once the checkpoint's shapes have been checked.
pub struct GgufSpec<'a> {
    pub model: &'a ModelSpec,
    pub metadata: Metadata,
    /// For each weight, what makes llama.cpp's form of it. Each step has an inverse.
    pub transforms: Vec<Vec<Transform>>,
    /// The roles that do not have their usual name.
    pub names: Vec<(Role, &'static str)>,
    /// Tensors that follow from the settings.
    pub tables: Vec<Tensor>,
    /// Whether a stored head is left out whenever the configuration ties it.
    pub always_ties_head: bool,
    /// Whether llama.cpp must put no space before a text, whatever the tokenizer's files say.
    pub never_adds_space: bool,
    /// A token that the tokenizer may have although the embedding has no row for it.
    pub spare_token: Option<&'static str>,
    pub warnings: Vec<Warning>,
}

impl<'a> GgufSpec<'a> {
    pub fn new(model: &'a ModelSpec) -> Self {
        Self {
            model,
            metadata: Metadata::default(),
            transforms: vec![Vec::new(); model.weights.len()],
            names: Vec::new(),
            tables: Vec::new(),
            always_ties_head: false,
            never_adds_space: false,
            spare_token: None,
            warnings: Vec::new(),
        }
    }

    /// Comes first, since llama.cpp's name for the architecture prefixes every setting.
    pub fn begin(&mut self, architecture: &str) {
        self.metadata.set("general.architecture", architecture);
        self.metadata.set("general.type", "model");
        self.size("block_count", self.model.layer_count);
        self.size("embedding_length", self.model.hidden);
    }

    pub fn set(&mut self, key: &str, value: impl Encode) {
        self.metadata.set(format!("{}.{key}", self.metadata.architecture()), value);
    }

    pub fn size(&mut self, key: &str, size: usize) {
        self.set(key, size as u32);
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
        self.warnings.push(Warning::new(code, message, Vec::new()));
    }

    /// For a setting that GGUF has no way to state.
    pub fn ignored(key: &str) -> Error {
        unsupported(format!(
            "llama.cpp would ignore this model's `{key}`, and so compute something else"
        ))
    }

    /// Refuses every value of such a setting but the one that llama.cpp assumes.
    pub fn assume(config: &Config, key: &str, assumed: impl Into<Value>) -> Result<()> {
        if config.is_usual(key, assumed) { Ok(()) } else { Err(Self::ignored(key)) }
    }
}

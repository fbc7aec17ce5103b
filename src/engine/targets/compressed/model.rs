//! What loaders will make of each tensor.

use serde_json::Value;

use super::experts;
use crate::engine::base::Reason;
use crate::engine::families::{Recognized, unknown};
use crate::engine::spec::{ModelSpec, Purpose};
use crate::engine::targets::Request;
use crate::engine::tensor::Tensor;

/// The values of `model_type` whose modules have the same names on disk as in both loaders.
const PLAIN_NAMES: [&str; 8] =
    ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"];
/// These store their matrices transposed, in modules that no loader gives scales to.
const CONV1D: [&str; 5] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"];
/// The families whose experts transformers cannot gather from one matrix each.
const ONLY_STACKED: [&str; 4] = ["qwen3_vl_moe_text", "gemma4_text", "granitemoehybrid", "gpt_oss"];
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Linear,
    /// A Linear layer that is kept unless a rule names it.
    Optional(Reason),
    /// Quantizing it would load wrong, so no rule does.
    Untouchable(Reason),
}

#[derive(Clone, Copy)]
pub struct Model<'a> {
    /// Null if there is no `config.json`.
    pub config: &'a Value,
    known: Option<&'a Recognized>,
}

impl<'a> Model<'a> {
    pub fn of(request: &'a Request) -> Self {
        Self {
            config: request.checkpoint.config.as_ref().unwrap_or(&Value::Null),
            known: request.recognized.as_deref().ok(),
        }
    }

    pub fn kind(&self) -> &str {
        self.config["model_type"].as_str().unwrap_or("unnamed")
    }

    /// `None` for a model of no known family.
    pub fn spec(&self) -> Option<&'a ModelSpec> {
        self.known.map(|known| &known.spec)
    }

    pub fn is_of(&self, family: &str) -> bool {
        self.known.is_some_and(|known| known.family.model_type == family)
    }

    pub fn has_plain_names(&self) -> bool {
        PLAIN_NAMES.contains(&self.kind())
    }

    pub fn is_tested(&self) -> bool {
        self.known.is_some() || self.has_plain_names()
    }

    pub fn transformers_needs_stacks(&self) -> bool {
        ONLY_STACKED
            .iter()
            .any(|&family| self.is_of(family) || self.setting("model_type") == family)
    }

    /// See [`experts::INTERLEAVED`].
    pub fn interleaves_experts(&self) -> bool {
        self.is_of("gpt_oss")
    }

    pub fn uses_conv1d(&self) -> bool {
        let nested = self.config.as_object().into_iter().flat_map(|config| config.values());
        let mut kinds = nested.chain([self.config]).filter_map(|part| part["model_type"].as_str());
        kinds.any(|kind| CONV1D.contains(&kind))
    }

    /// A setting of the language model, which a multimodal configuration nests.
    pub fn setting(&self, key: &str) -> &Value {
        self.config["text_config"].get(key).unwrap_or(&self.config[key])
    }

    /// Several architectures tie by default, and their configuration then says nothing.
    fn may_tie_head(&self) -> bool {
        const TIE: &str = "tie_word_embeddings";
        let is_stated = || self.setting(TIE) != false || self.config[TIE] == true;
        self.spec().map_or_else(is_stated, |spec| spec.ties_head)
    }

    /// `None` if nothing tells.
    pub fn purpose(&self, name: &str) -> Option<Purpose> {
        self.spec().and_then(|spec| spec.purpose(name)).or_else(|| unknown::purpose(name))
    }

    /// Whether it is one matrix of a routed expert, outside any draft layer.
    pub fn is_expert(&self, tensor: &Tensor) -> bool {
        tensor.name.contains(".experts.")
            && module(tensor).is_some()
            && self.purpose(&tensor.name) != Some(Purpose::Draft)
    }

    pub fn role(&self, tensor: &Tensor) -> Role {
        let is_matrix = module(tensor).is_some();
        let is_named_linear = || {
            use Purpose::{Linear, Tower};
            matches!(unknown::purpose(&tensor.name), None | Some(Linear | Tower))
        };
        let side_part = |reason| match is_matrix && is_named_linear() {
            true => Role::Optional(reason),
            false => Role::Untouchable(reason),
        };
        match self.purpose(&tensor.name) {
            Some(Purpose::Tower) => side_part(Reason::VisionTower),
            Some(Purpose::Draft) => side_part(Reason::DraftLayer),
            _ if !is_matrix => Role::Untouchable(Reason::NotLinear),
            // vLLM fuses an unused key or value projection with the query projection all the same.
            Some(Purpose::Linear | Purpose::Unused) => Role::Linear,
            Some(Purpose::Head) if self.may_tie_head() => Role::Untouchable(Reason::TiedHead),
            Some(Purpose::Head) => Role::Optional(Reason::OutputHead),
            Some(Purpose::Embedding) => Role::Untouchable(Reason::Embedding),
            Some(Purpose::Router) => Role::Untouchable(Reason::Router),
            Some(Purpose::Sensitive) => Role::Optional(Reason::Sensitive),
            Some(Purpose::NotLinear | Purpose::Derived) => Role::Untouchable(Reason::NotLinear),
            None => Role::Optional(Reason::NotLinear),
        }
    }
}

/// The module of which the tensor is the matrix, if it is one.
pub fn module(tensor: &Tensor) -> Option<&str> {
    let interleaved = || experts::is_interleaved(&tensor.name).then_some(tensor.name.as_str());
    tensor.name.strip_suffix(".weight").or_else(interleaved).filter(|_| tensor.shape.len() == 2)
}

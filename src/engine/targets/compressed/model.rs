//! What loaders will make of each tensor, told from its name and the model's configuration.

use serde_json::Value;

use crate::engine::base::Reason;
use crate::engine::base::error::Result;
use crate::engine::families::unknown;
use crate::engine::tensor::{Tensor, Transform};

/// The values of `model_type` that the tests load in transformers.
const TESTED: [&str; 8] =
    ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"];
/// These store their matrices transposed, in modules that no loader gives scales to.
const CONV1D: [&str; 5] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"];
/// Their fused experts are `[experts, outputs, inputs]`, with the gate's rows first.
const SPLITTABLE_EXPERTS: [&str; 2] = ["qwen2_moe", "qwen3_moe"];
const ROUTERS: [&str; 4] = ["gate", "router", "shared_expert_gate", "wg"];
const TOWERS: [&str; 9] = [
    "vision_tower",
    "vision_model",
    "visual",
    "vision_encoder",
    "vit",
    "audio_tower",
    "multi_modal_projector",
    "mm_projector",
    "connector",
];
/// Servers join each set into one layer, which then has one scheme and one global scale.
const FUSED: [&[&str]; 7] = [
    &["q_proj", "k_proj", "v_proj"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["wq", "wk", "wv"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["in_proj_qkv", "in_proj_z"],
    &["in_proj_b", "in_proj_a"],
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Linear,
    /// A Linear layer that is kept unless a rule names it.
    Optional(Reason),
    /// Quantizing it would load wrong, so no rule does.
    Untouchable(Reason),
}

#[derive(Clone, Copy)]
pub struct Model<'a>(pub &'a Value);

impl Model<'_> {
    pub fn kind(&self) -> &str {
        self.0["model_type"].as_str().unwrap_or("unnamed")
    }

    pub fn is_tested(&self) -> bool {
        TESTED.contains(&self.kind())
    }

    pub fn uses_conv1d(&self) -> bool {
        let parts =
            self.0.as_object().into_iter().flat_map(|config| config.values()).chain([self.0]);
        parts.filter_map(|part| part["model_type"].as_str()).any(|kind| CONV1D.contains(&kind))
    }

    /// A setting of the language model, which a multimodal configuration nests.
    pub fn setting(&self, key: &str) -> &Value {
        self.0["text_config"].get(key).unwrap_or(&self.0[key])
    }

    /// Several architectures tie by default, and their configuration then says nothing.
    pub fn may_tie_head(&self) -> bool {
        self.setting("tie_word_embeddings") != false || self.0["tie_word_embeddings"] == true
    }

    pub fn role(&self, tensor: &Tensor) -> Role {
        let Some(module) = tensor.name.strip_suffix(".weight").filter(|_| tensor.shape.len() == 2)
        else {
            return Role::Untouchable(Reason::NotLinear);
        };
        let parts: Vec<_> = module.split('.').collect();
        let last = parts[parts.len() - 1];
        match unknown::sensitive(&tensor.name) {
            Some(Reason::OutputHead) if self.may_tie_head() => Role::Untouchable(Reason::TiedHead),
            Some(Reason::OutputHead) => Role::Optional(Reason::OutputHead),
            Some(embedding) => Role::Untouchable(embedding),
            None if ROUTERS.contains(&last) || parts.contains(&"router") => {
                Role::Untouchable(Reason::Router)
            }
            None if last.contains("norm") => Role::Untouchable(Reason::NotLinear),
            None if tower(module).is_some() => Role::Optional(Reason::VisionTower),
            // Outside the stack of layers, a matrix is as likely an embedding of some other name.
            None if parts.iter().all(|part| part.parse::<u32>().is_err()) => {
                Role::Optional(Reason::NotLinear)
            }
            None => Role::Linear,
        }
    }

    /// One matrix for each expert and projection, which is how loaders read them. Any other tensor
    /// comes back as it is.
    pub fn split_experts(&self, tensor: Tensor) -> Result<Vec<Tensor>> {
        let (hidden, inner) =
            (self.setting("hidden_size").as_u64(), self.setting("moe_intermediate_size").as_u64());
        let fused = tensor
            .name
            .rsplit_once(".experts.")
            .filter(|_| SPLITTABLE_EXPERTS.contains(&self.kind()));
        let (Some((layer, part)), Some(_), &[experts, rows, cols]) =
            (fused, tensor.plain_view(), &tensor.shape[..])
        else {
            return Ok(vec![tensor]);
        };
        let projections: &[&str] = match part {
            _ if tensor.elements() == 0 || !tensor.is_float() || experts > 4096 => {
                return Ok(vec![tensor]);
            }
            "gate_up_proj" if (inner, hidden) == (Some(rows / 2), Some(cols)) && rows % 2 == 0 => {
                &["gate_proj", "up_proj"]
            }
            "down_proj" if (hidden, inner) == (Some(rows), Some(cols)) => &["down_proj"],
            _ => return Ok(vec![tensor]),
        };
        let height = rows / projections.len() as u64;
        let slice = |expert: u64, (position, projection): (u64, &&str)| {
            let range = position * height..(position + 1) * height;
            let steps = [Transform::Index(expert), Transform::Slice { axis: 0, range, step: 1 }];
            let name = format!("{layer}.experts.{expert}.{projection}.weight");
            Ok(Tensor { name, tied_to: None, ..tensor.transformed(&steps)? })
        };
        (0..experts)
            .flat_map(|expert| {
                (0..).zip(projections).map(move |projection| slice(expert, projection))
            })
            .collect()
    }
}

/// The part of a module's name that puts it in a vision or audio tower.
pub fn tower(module: &str) -> Option<&str> {
    module.split('.').find(|part| TOWERS.contains(part))
}

/// A key that the weights which are fused into one layer have in common.
pub fn sibling_key(name: &str) -> Option<(&str, usize)> {
    let (parent, last) = name.strip_suffix(".weight")?.rsplit_once('.')?;
    FUSED.iter().position(|set| set.contains(&last)).map(|set| (parent, set))
}

/// A key that the weights which need one scheme have in common: siblings, or a layer's experts.
pub fn fusion_key(name: &str) -> Option<(&str, usize)> {
    let experts = name.split_once(".experts.").filter(|_| name.ends_with(".weight"));
    experts.map(|(layer, _)| (layer, usize::MAX)).or(sibling_key(name))
}

//! The tensors that a model of a known architecture has.

use std::collections::BTreeSet;

use super::Settings;
use super::architectures::{LAYER, OUTSIDE_LAYERS};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::tensor::Tensor;

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

/// Whether a runtime computes this tensor by itself.
pub fn is_derived(name: &str) -> bool {
    name.ends_with("rotary_emb.inv_freq")
}

/// Whether the head is another name for some tensor. A fine-tune may have trained its head apart,
/// and still say that it is tied.
pub fn shares_head(tensors: &[Tensor]) -> bool {
    tensors.iter().any(|tensor| {
        tensor.tied_to.as_deref().is_some_and(|first| first == HEAD || tensor.name == HEAD)
    })
}

impl Settings<'_> {
    /// Refuses a tensor too many, too few, or of another shape than the settings imply.
    pub fn check_tensors(&self, tensors: &[Tensor]) -> Result<()> {
        let mut unknown = Vec::new();
        for tensor in tensors.iter().filter(|t| t.unwanted.is_none() && !is_derived(&t.name)) {
            let Tensor { name, shape: found, dtype, .. } = tensor;
            match self.place_of(name) {
                None => unknown.push(name),
                Some((_, shape)) if *found == shape && tensor.is_float() => {}
                Some((_, shape)) => {
                    return Err(Fault::ShapeMismatch.because(format!(
                        "`{name}` is {dtype} {found:?}, but `config.json` implies floats of the shape {shape:?}"
                    )));
                }
            }
        }
        let kind = self.architecture.name;
        if !unknown.is_empty() {
            let message = format!("a {kind} model has no place for {}", names::list(&unknown));
            return Err(Fault::UnsupportedArchitecture.because(message));
        }
        let wanted = tensors.iter().filter(|tensor| tensor.unwanted.is_none());
        let present: BTreeSet<_> = wanted.map(|tensor| &tensor.name).collect();
        let missing: Vec<_> = self.required().filter(|name| !present.contains(name)).collect();
        if !missing.is_empty() {
            let message =
                format!("a {kind} model with this `config.json` needs {}", names::list(&missing));
            return Err(Fault::MissingTensors.because(message));
        }
        Ok(())
    }

    fn required(&self) -> impl Iterator<Item = String> {
        let outside =
            OUTSIDE_LAYERS.iter().filter(|(module, _)| *module != "lm_head" || !self.ties_head);
        let layer = |layer| {
            let weights = LAYER
                .iter()
                .chain(self.architecture.norms)
                .map(|(module, _)| format!("{module}.weight"));
            let biased = ["q", "k", "v"]
                .into_iter()
                .filter(|_| self.architecture.attention_bias == Some(true));
            let biases = biased.map(|part| format!("self_attn.{part}_proj.bias"));
            weights.chain(biases).map(move |name| format!("model.layers.{layer}.{name}"))
        };
        outside
            .map(|(module, _)| format!("{module}.weight"))
            .chain((0..self.layers).flat_map(layer))
    }

    /// GGUF's name for a tensor, and the shape that it has to have.
    pub fn place_of(&self, name: &str) -> Option<(String, Vec<u64>)> {
        let Settings { architecture, hidden, intermediate, head_dim, .. } = *self;
        let (module, part) = name.rsplit_once('.')?;
        let (prefix, names, module) =
            match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
                Some((layer, module)) => {
                    let layer = layer
                        .parse::<u64>()
                        .ok()
                        .filter(|number| *number < self.layers && number.to_string() == layer)?;
                    (format!("blk.{layer}."), [LAYER, architecture.norms].concat(), module)
                }
                None => (String::new(), OUTSIDE_LAYERS.to_vec(), module),
            };
        let (_, renamed) = names.into_iter().find(|(known, _)| *known == module)?;
        let shape = match renamed {
            "token_embd" | "output" => vec![self.vocabulary, hidden],
            "attn_q" => vec![self.heads * head_dim, hidden],
            "attn_k" | "attn_v" => vec![self.key_heads * head_dim, hidden],
            "attn_output" => vec![hidden, self.heads * head_dim],
            "ffn_gate" | "ffn_up" => vec![intermediate, hidden],
            "ffn_down" => vec![hidden, intermediate],
            "attn_q_norm" | "attn_k_norm" => vec![head_dim],
            _ => vec![hidden],
        };
        let takes_bias = match architecture.attention_bias {
            None => !prefix.is_empty() && shape.len() == 2,
            Some(has_bias) => has_bias && ["attn_q", "attn_k", "attn_v"].contains(&renamed),
        };
        match part {
            "weight" => Some((format!("{prefix}{renamed}.weight"), shape)),
            "bias" if takes_bias => Some((format!("{prefix}{renamed}.bias"), shape[..1].to_vec())),
            _ => None,
        }
    }
}

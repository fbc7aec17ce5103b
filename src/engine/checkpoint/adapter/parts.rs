//! Sorts an adapter's tensors by what they do to which module.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;

use super::settings::AdapterSettings;
use super::unsupported;
use crate::engine::base::Reason;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::tensor::{Tensor, Transform};

/// A module, a kind of part, the adapter's name where a whole state dict has that, and a parameter.
static LOW_RANK: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.([^.]+))??(?:\.(weight|bias))?$";
    Regex::new(pattern).expect("it is valid")
});
const SAVED_COPY: &str = ".modules_to_save.";
const TOKEN_ROWS: &str = ".trainable_tokens_";
const TOKEN_WRAPPER: &str = ".token_adapter";
const WRAPPED: &str = ".base_layer";
const ORIGINAL: &str = ".original_module.";

/// PEFT shapes a module's `a` as `[rank, inputs]`, and its `b` as `[outputs, rank]`.
#[derive(Clone, Default)]
pub struct Factors {
    pub a: Option<Tensor>,
    pub b: Option<Tensor>,
    pub magnitudes: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub is_embedding: bool,
}

#[derive(Default)]
pub struct Parts {
    /// Each module's are listed from the innermost wrapper out. Only targeted parameters give it several.
    pub factors: BTreeMap<String, Vec<Factors>>,
    /// Tensors of the base model itself, by name, such as a resized embedding or a trained bias.
    pub saved: BTreeMap<String, Tensor>,
    /// Tensors of modules that were copied and then trained, by name. Nothing is tied to them.
    pub trained: BTreeMap<String, Tensor>,
    /// The rows of single tokens, by module.
    pub tokens: BTreeMap<String, Tensor>,
    /// The file of each saved tensor that is not from the adapter's own.
    pub files: BTreeMap<String, String>,
    /// This many tensors have joined the model as a task's head.
    pub added_head: usize,
}

/// Whether it comes from a module that has an adapter of any kind around it.
pub fn is_wrapped(tensor: &Tensor) -> bool {
    tensor.unwanted.is_none() && (tensor.name.contains(".base_layer.") || is_low_rank(tensor))
}

fn is_low_rank(tensor: &Tensor) -> bool {
    tensor.name.contains(".lora_") && LOW_RANK.is_match(&tensor.name)
}

fn name_in_base(name: &str) -> String {
    name.replace(TOKEN_WRAPPER, "").replace(WRAPPED, "").replace(ORIGINAL, ".")
}

/// Leaves the base model's tensors in the state dict of a PEFT model, and returns the adapter's.
pub fn split_state_dict(tensors: &mut [Tensor]) -> Vec<Tensor> {
    let (mut adapter, mut seen) = (Vec::new(), BTreeSet::new());
    for tensor in tensors.iter_mut().filter(|tensor| tensor.unwanted.is_none()) {
        let name = &tensor.name;
        if is_low_rank(tensor) || name.contains(SAVED_COPY) || name.contains(TOKEN_ROWS) {
            adapter.push(tensor.clone());
            tensor.unwanted = Some(Reason::Merged);
        } else if seen.insert(name_in_base(name)) {
            tensor.rename(name_in_base);
        } else {
            tensor.unwanted = Some(Reason::Merged);
        }
    }
    adapter
}

/// Names and shapes mlx-lm's tensor as PEFT would. Only its experts' factors are not transposed.
fn from_mlx(tensor: &Tensor) -> Result<Tensor> {
    let (module, part) = tensor.name.rsplit_once('.').unwrap_or_default();
    let name = match part {
        "lora_a" => format!("{module}.lora_A"),
        "lora_b" => format!("{module}.lora_B"),
        "m" => format!("{module}.lora_magnitude_vector"),
        _ => {
            return Err(Fault::UnsupportedAdapter.because(format!(
                "mlx-lm saved `{}` in this adapter, which is no part of a LoRA; make a model of it with `mlx_lm.fuse`, and send that",
                names::excerpt(&tensor.name)
            )));
        }
    };
    let is_matrix = tensor.shape.len() == 2 && tensor.is_float();
    Ok(Tensor {
        name,
        ..tensor.transformed(if is_matrix { &[Transform::Transpose] } else { &[] })?
    })
}

impl Parts {
    pub fn new(
        tensors: &[Tensor],
        extras: &[(String, Tensor)],
        settings: &AdapterSettings,
    ) -> Result<Self> {
        let (mut parts, mut adapters) = (Self::default(), BTreeSet::new());
        let mut wrappers = BTreeMap::<String, Factors>::new();
        for tensor in tensors {
            let tensor = if settings.is_mlx() { from_mlx(tensor)? } else { tensor.clone() };
            let name = tensor.name.clone();
            if let Some(found) = LOW_RANK.captures(&name) {
                adapters.extend(found.get(3).map(|adapter| adapter.as_str().to_owned()));
                let factors = wrappers.entry(found[1].to_owned()).or_default();
                factors.is_embedding |= found[2].starts_with("embedding");
                *match &found[2] {
                    _ if name.ends_with(".bias") => &mut factors.bias,
                    "A" | "embedding_A" => &mut factors.a,
                    "B" | "embedding_B" => &mut factors.b,
                    _ => &mut factors.magnitudes,
                } = Some(tensor);
            } else if let Some((module, rest)) = name.split_once(SAVED_COPY) {
                let (adapter, parameter) = rest.split_once('.').unwrap_or(("default", rest));
                adapters.insert(adapter.to_owned());
                parts.trained.insert(format!("{module}.{parameter}"), tensor);
            } else if let Some((module, kind)) = name.split_once(TOKEN_ROWS) {
                if kind.starts_with("delta") {
                    parts.tokens.insert(name_in_base(module), tensor);
                }
            } else if name.contains(".lora_") {
                let name = names::excerpt(&name);
                return Err(unsupported(format!("quantd does not know its `{name}`")));
            } else {
                let module = name.rsplit_once('.').map_or("", |(module, _)| module);
                match settings.trains_whole(module) {
                    true => parts.trained.entry(name_in_base(&name)).or_insert(tensor),
                    false => parts.saved.entry(name_in_base(&name)).or_insert(tensor),
                };
            }
        }
        if adapters.len() > 1 {
            let adapters = names::list(&Vec::from_iter(adapters));
            return Err(Fault::AmbiguousWeights.because(format!(
                "the weights hold several adapters, {adapters}; save one of them"
            )));
        }
        for (wrapper, factors) in wrappers.into_iter().rev() {
            parts.factors.entry(name_in_base(&wrapper)).or_default().push(factors);
        }
        parts.add_extras(extras);
        Ok(parts)
    }

    fn add_extras(&mut self, extras: &[(String, Tensor)]) {
        for (file, tensor) in extras.iter().filter(|(_, tensor)| !is_low_rank(tensor)) {
            let (tensors, name) = match tensor.name.split_once(SAVED_COPY) {
                Some((module, rest)) => {
                    (&mut self.trained, format!("{module}.{}", rest.trim_start_matches("default.")))
                }
                None => (&mut self.saved, name_in_base(&tensor.name)),
            };
            tensors.insert(name.clone(), tensor.clone());
            self.files.insert(name, file.clone());
        }
    }
}

//! Sorts an adapter's tensors by what they do to which module.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;

use super::{Settings, mismatch, unsupported};
use crate::engine::base::Reason;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::tensor::{LowRank, Magnitudes, Tensor, Transform};

/// A module, a kind of part, the adapter's name where a whole state dict has that, and a parameter.
static LOW_RANK: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.([^.]+))??(?:\.(weight|bias))?$";
    Regex::new(pattern).expect("it is valid")
});
const SAVED_COPY: &str = ".modules_to_save.";
/// What PEFT puts in the names of the base model's own tensors.
const OF_BASE: [&str; 2] = [".base_layer.", ".original_module."];

/// One module's.
#[derive(Default)]
pub struct Factors {
    a: Option<Tensor>,
    b: Option<Tensor>,
    magnitudes: Option<Tensor>,
    pub bias: Option<Tensor>,
    is_embedding: bool,
}

#[derive(Default)]
pub struct Parts {
    /// By module.
    pub factors: BTreeMap<String, Factors>,
    /// Tensors that replace the base's, by name.
    pub whole: BTreeMap<String, Tensor>,
}

/// Whether it comes from a module that has an adapter of any kind around it.
pub fn is_wrapped(tensor: &Tensor) -> bool {
    tensor.unwanted.is_none() && (tensor.name.contains(OF_BASE[0]) || is_low_rank(tensor))
}

fn is_low_rank(tensor: &Tensor) -> bool {
    tensor.name.contains(".lora_") && LOW_RANK.is_match(&tensor.name)
}

fn name_in_base(name: &str) -> String {
    OF_BASE.iter().fold(name.to_owned(), |name, wrapper| name.replace(wrapper, "."))
}

/// Leaves the base model's tensors in the state dict of a PEFT model, and returns the adapter's.
pub fn split_state_dict(tensors: &mut [Tensor]) -> Vec<Tensor> {
    let mut adapter = Vec::new();
    for tensor in tensors.iter_mut().filter(|tensor| tensor.unwanted.is_none()) {
        if is_low_rank(tensor) || tensor.name.contains(SAVED_COPY) {
            adapter.push(tensor.clone());
            tensor.unwanted = Some(Reason::Merged);
        } else {
            tensor.rename(name_in_base);
        }
    }
    adapter
}

impl Parts {
    pub fn sort(tensors: Vec<Tensor>) -> Result<Self> {
        let (mut parts, mut adapters) = (Self::default(), BTreeSet::new());
        for tensor in tensors.into_iter().filter(|tensor| tensor.unwanted.is_none()) {
            let name = tensor.name.clone();
            if let Some(found) = LOW_RANK.captures(&name) {
                adapters.extend(found.get(3).map(|adapter| adapter.as_str().to_owned()));
                let factors = parts.factors.entry(found[1].to_owned()).or_default();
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
                parts.whole.insert(format!("{module}.{parameter}"), tensor);
            } else if name.contains(".lora_") {
                return Err(unsupported(format!(
                    "quantd does not know its `{}`",
                    names::excerpt(&name)
                )));
            } else {
                parts.whole.entry(name_in_base(&name)).or_insert(tensor);
            }
        }
        if adapters.len() > 1 {
            let adapters = names::list(&Vec::from_iter(adapters));
            return Err(Fault::AmbiguousWeights.because(format!(
                "the weights hold several adapters, {adapters}; save one of them"
            )));
        }
        Ok(parts)
    }
}

fn as_matrix(tensor: &Tensor) -> Option<[u64; 2]> {
    let is_matrix = tensor.is_float() && tensor.shape.len() > 1 && tensor.elements() > 0;
    is_matrix.then(|| [tensor.shape[0], tensor.elements() / tensor.shape[0]])
}

impl Factors {
    /// The update of `base`, which is the weight of `module`.
    pub fn update(
        &self,
        module: &str,
        base: &Tensor,
        settings: &Settings,
        has_conv1d: bool,
    ) -> Result<LowRank> {
        let (a, b) = (self.a.as_ref().zip(self.b.as_ref()))
            .ok_or_else(|| mismatch(format!("`{module}` has only one of its two factors")))?;
        let misfit = || {
            mismatch(format!(
                "its factors of {:?} and {:?} do not fit `{}`, which is {} {:?}",
                b.shape, a.shape, base.name, base.dtype, base.shape
            ))
        };
        let [Some([rank, inputs]), Some([outputs, rank_of_b]), Some(shape)] =
            [a, b, base].map(as_matrix)
        else {
            return Err(misfit());
        };
        // An embedding has a row for each input, and so has GPT-2's Conv1D. PEFT saves
        // `fan_in_fan_out` as it was for the last module alone.
        let is_head = module.ends_with("lm_head");
        let may_be_conv1d = (has_conv1d || settings.fan_in_fan_out == Some(true)) && !is_head;
        let is_transposed = self.is_embedding || (may_be_conv1d && shape == [inputs, outputs]);
        let expected = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        if rank != rank_of_b || shape != expected {
            return Err(misfit());
        }
        let is_dora = settings.use_dora == Some(true);
        let magnitudes = match self.magnitudes.clone() {
            None if !is_dora => None,
            Some(lengths) if is_dora && lengths.is_float() && lengths.elements() == outputs => {
                Some(if is_transposed {
                    Magnitudes::OfColumns(lengths)
                } else {
                    Magnitudes::OfRows(lengths)
                })
            }
            _ => {
                return Err(mismatch(format!(
                    "the magnitudes of `{module}` do not suit `use_dora` and its shape"
                )));
            }
        };
        let transposed = |factor: &Tensor, shape: [u64; 2]| {
            factor.transformed(&[Transform::Reshape(shape.into()), Transform::Transpose])
        };
        let (left, right) = match is_transposed {
            true => (transposed(a, [rank, inputs])?, transposed(b, [outputs, rank])?),
            false => (b.clone(), a.clone()),
        };
        Ok(LowRank { left, right, scale: settings.scale(module, rank), magnitudes })
    }
}

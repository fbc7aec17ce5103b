//! Chooses what happens to each tensor of a GGUF result.

use super::fate::{Fate, match_rules, not_numbers};
use super::{Action, BlockRecipe, Plan, PlannedTensor};
use crate::engine::base::error::{Fault, Result, invalid};
use crate::engine::base::names::{self, Named};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::{Checkpoint, Imatrix, Quantization};
use crate::engine::containers::gguf::Metadata;
use crate::engine::options::{Effort, Options, Target};
use crate::engine::scheme::{BlockType, FloatType, Levels};
use crate::engine::targets::gguf::{self, Converted, Mixer};
use crate::engine::tensor::Tensor;

const QUANTIZATION_VERSION: u32 = 2;

/// Returns the result's metadata, unless the model cannot be converted.
pub fn decide_all(
    plan: &mut Plan,
    tensors: Vec<Tensor>,
    recognized: Result<std::sync::Arc<crate::engine::families::Recognized>>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<Option<(Metadata, Vec<crate::engine::spec::Place>)>> {
    let imatrix = checkpoint
        .imatrix
        .as_ref()
        .filter(|_| options.takes_imatrix())
        .map(Imatrix::read)
        .transpose();
    let both =
        as_gguf(tensors, recognized, checkpoint, options).and_then(|model| Ok((model, imatrix?)));
    let Some((converted, imatrix)) = plan.unless_blocked(both)? else { return Ok(None) };
    let Converted { mut tensors, mut metadata, warnings, places } = converted;
    plan.warnings.extend(warnings);
    tensors.sort_by_cached_key(|tensor| (gguf::layer_of(&tensor.name), tensor.name.clone()));
    let rules = match_rules(plan, &tensors, options)?;
    let mixer = Mixer::new(
        options.scheme,
        &metadata,
        &tensors,
        imatrix.is_some() || options.is_calibrated(),
    );
    let planner = Planner { checkpoint, options, mixer };
    for (tensor, rule) in tensors.iter().zip(rules) {
        let fate = planner.decide(tensor, rule);
        let is_open = options.target_bytes.is_some() && rule.is_none();
        let choices = if is_open { choices(tensor, &fate.0) } else { Vec::new() };
        plan.tensors.push(PlannedTensor::new(tensor.clone(), fate, choices, options.format));
    }
    let dropped = plan.names_where(|planned| {
        matches!(planned.action, Action::Drop) && planned.reason == Some(Reason::Rule)
    });
    if !dropped.is_empty() {
        plan.warnings.push(Warning::new(
            "dropped_weights",
            "llama.cpp will not load a model that lacks a tensor it needs",
            dropped,
        ));
    }
    metadata.0.retain(|key, _| !key.starts_with("split.") && !key.starts_with("quantize.imatrix."));
    metadata.set("general.file_type", gguf::file_type(options.scheme));
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    if let Some(imatrix) = imatrix {
        metadata.set("quantize.imatrix.entries_count", imatrix.0.len() as u32);
        weigh(plan, &imatrix);
    }
    Ok(Some((metadata, places)))
}

/// Every type whose blocks divide the tensor's rows, but for the ternary ones, which suit only
/// models that were trained for them.
fn choices(tensor: &Tensor, action: &Action) -> Vec<Action> {
    let Action::Blocks(recipe) = action else { return Vec::new() };
    let cols = tensor.shape[tensor.shape.len() - 1];
    let suits = |kind: &&BlockType| {
        cols.is_multiple_of(kind.weights()) && kind.shape().levels != Levels::Ternary
    };
    let kinds = BlockType::ALL.iter().filter(suits);
    kinds.map(|&kind| Action::Blocks(BlockRecipe { kind, ..recipe.clone() })).collect()
}

fn as_gguf(
    tensors: Vec<Tensor>,
    recognized: Result<std::sync::Arc<crate::engine::families::Recognized>>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<Converted> {
    match &checkpoint.gguf {
        None => gguf::convert(checkpoint, &recognized, &tensors, options.tokenizer_pre.as_deref()),
        Some(_) if options.tokenizer_pre.is_some() => {
            Err(invalid("tokenizer_pre", "a GGUF file keeps its own tokenizer"))
        }
        Some(metadata) => Ok(Converted {
            tensors,
            metadata: metadata.clone(),
            warnings: Vec::new(),
            places: Vec::new(),
        }),
    }
}

/// Gives each quantized tensor its entry. llama-imatrix makes none for the embeddings or the head.
fn weigh(plan: &mut Plan, imatrix: &Imatrix) {
    let (mut used, mut missing, mut misfits) = (0, Vec::new(), Vec::new());
    for PlannedTensor { tensor, action, .. } in &mut plan.tensors {
        let Action::Blocks(recipe) = action else { continue };
        let rows = tensor.shape[tensor.shape.len() - 2];
        match imatrix.0.get(&tensor.name) {
            Some(entry) if entry.values() == tensor.elements() / rows => {
                (recipe.importance, used) = (Some(entry.clone()), used + 1)
            }
            Some(_) => misfits.push(tensor.name.clone()),
            None => missing.extend(gguf::layer_of(&tensor.name).map(|_| tensor.name.clone())),
        }
    }
    if used == 0 || !misfits.is_empty() {
        let unserved = if misfits.is_empty() { missing } else { misfits };
        let message = format!(
            "the importance matrix is another model's: it does not fit {}",
            names::list(&unserved)
        );
        plan.block(Fault::InvalidImatrix, message, unserved);
    } else if !missing.is_empty() {
        let message = format!(
            "the importance matrix has no entry for {} tensors, which are searched without one",
            missing.len()
        );
        plan.warnings.push(Warning::new("imatrix_incomplete", message, missing));
    }
}

struct Planner<'a> {
    checkpoint: &'a Checkpoint,
    options: &'a Options,
    mixer: Mixer<'a>,
}

impl Planner<'_> {
    fn decide(&self, tensor: &Tensor, rule: Option<Target>) -> Fate {
        let by_rule = rule.map(|_| Reason::Rule);
        let scheme = match rule.unwrap_or(Target::Scheme(self.options.scheme)) {
            _ if tensor.unwanted.is_some() => return (Action::Drop, tensor.unwanted),
            Target::Drop => return (Action::Drop, by_rule),
            _ if not_numbers(tensor).is_some() => return (Action::Keep, not_numbers(tensor)),
            _ if !gguf::is_quantizable(tensor) => return self.in_floats(tensor),
            Target::Keep
                if tensor.is_quantized() && self.checkpoint.quantization == Quantization::Fp8 =>
            {
                return (Action::Convert(FloatType::Bf16), by_rule);
            }
            Target::Keep => return (Action::Keep, by_rule),
            Target::Scheme(scheme) => scheme,
        };
        let Some((base, _)) = scheme.gguf_mix() else {
            return cast(tensor, scheme.float().unwrap_or(FloatType::F32), by_rule);
        };
        let cols = tensor.shape[tensor.shape.len() - 1];
        let wanted =
            if rule.is_some() { base } else { self.mixer.wanted(base, &tensor.name, cols) };
        let Some(kind) = Mixer::fitting(wanted, cols) else {
            return cast(tensor, FloatType::F16, Some(Reason::ShapeMismatch));
        };
        let reason = if kind != wanted {
            Some(Reason::ShapeMismatch)
        } else {
            by_rule.or((kind != base).then_some(Reason::Mix))
        };
        (
            Action::Blocks(BlockRecipe {
                kind,
                search: self.options.effort != Effort::Fast,
                importance: None,
            }),
            reason,
        )
    }

    /// llama.cpp's norms and biases have to be F32. A GGUF file already has the types that it needs.
    fn in_floats(&self, tensor: &Tensor) -> Fate {
        let reason =
            Some(if tensor.shape.len() < 2 { Reason::OneDimensional } else { Reason::NeedsFloats });
        if self.checkpoint.gguf.is_some() && !tensor.is_quantized() {
            (Action::Keep, reason)
        } else {
            cast(tensor, FloatType::F32, reason)
        }
    }
}

fn cast(tensor: &Tensor, float: FloatType, reason: Option<Reason>) -> Fate {
    if tensor.dtype == float.dtype() && !tensor.is_quantized() {
        (Action::Keep, reason.or(Some(Reason::SameType)))
    } else {
        (Action::Convert(float), reason)
    }
}

//! A model's vision and audio towers as `mmproj.gguf`, which llama.cpp loads beside the language model.

use safetensors::Dtype;

use super::QUANTIZATION_VERSION;
use super::mixes::{MixRules, file_type, is_quantizable};
use crate::engine::base::error::{Error, Result};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{Wrapper, is_transposed_in_tower};
use crate::engine::model::Model;
use crate::engine::options::{Runtime, Scheme};
use crate::engine::ports::gguf::{Projector, Towers};
use crate::engine::recipe::{Action, Findings, PlannedTensor, dropped_by_rule};
use crate::engine::runtimes::tested;
use crate::engine::scheme::{BlockType, FloatType};
use crate::engine::spec::{ModelSpec, unsupported};
use crate::engine::tensor::Tensor;

pub const PATH: &str = "mmproj.gguf";

/// Takes the towers' tensors out of `left_out`. If they cannot be converted, they stay, and the
/// warning says why.
pub fn take(
    checkpoint: &Checkpoint,
    wrapper: &Wrapper,
    model: &Model,
    left_out: &mut Vec<Tensor>,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Projector>> {
    let is_tower = |tensor: &Tensor| tensor.unwanted == Some(Reason::VisionTower);
    let tensors = Vec::from_iter(left_out.iter().filter(|tensor| is_tower(tensor)).cloned());
    if tensors.is_empty() {
        return Ok(None);
    }
    match convert(checkpoint, wrapper, model, tensors, warnings) {
        Ok((projector, unused)) => {
            left_out.retain(|tensor| !is_tower(tensor));
            left_out.extend(unused);
            Ok(Some(projector))
        }
        Err(Error::Input { message, .. }) => {
            warnings.push(tower_left_out(&message));
            Ok(None)
        }
        Err(other) => Err(other),
    }
}

fn tower_left_out(cause: &str) -> Warning {
    let message = format!("the result has no `{PATH}`, and so takes only text: {cause}");
    Warning::new("tower_left_out", message)
}

fn convert(
    checkpoint: &Checkpoint,
    wrapper: &Wrapper,
    model: &Model,
    tensors: Vec<Tensor>,
    warnings: &mut Vec<Warning>,
) -> Result<(Projector, Vec<Tensor>)> {
    let Some(convert) = wrapper.towers else {
        let kind = wrapper.model_type;
        return Err(unsupported(format!("quantd does not convert the tower of a {kind} model")));
    };
    let embedding = &model.weights[ModelSpec::EMBEDDING];
    let mut towers = Towers::new(checkpoint, model.spec(), embedding, tensors)?;
    towers.metadata.set("general.architecture", "clip");
    towers.metadata.set("general.type", "mmproj");
    towers.metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    convert(&mut towers)?;
    let needs_newer_build = towers.needs_newer_build;
    let converted = towers.finish()?;
    if needs_newer_build {
        let message = format!(
            "`{PATH}` is as llama.cpp's converter writes it, but needs a newer build than {}, and \
             has not been run; the language model loads without it",
            tested::version(Runtime::LlamaCpp)
        );
        warnings.push(Warning::new("tower_needs_newer_build", message));
    }
    Ok(converted)
}

/// Whether a tensor of a converted model is in the projector's file.
pub fn holds(name: &str) -> bool {
    ["v.", "a.", "mm."].iter().any(|start| name.starts_with(start))
}

/// A tower is small and sensitive to rounding, so it keeps 16 bits unless a rule says otherwise.
pub fn float_type(metadata: &Metadata, tensor: &Tensor, wanted: Option<FloatType>) -> FloatType {
    match wanted {
        _ if needs_f32(tensor) => FloatType::F32,
        Some(FloatType::F32) => FloatType::F32,
        _ if is_transposed_in_tower(metadata, tensor) => FloatType::F16,
        Some(float @ (FloatType::F16 | FloatType::Bf16)) => float,
        _ if tensor.dtype == Dtype::F16 => FloatType::F16,
        _ => FloatType::Bf16,
    }
}

/// Returns the type that a rule's scheme gives the tensor, if it can be quantized at all.
pub fn block_type(metadata: &Metadata, tensor: &Tensor, scheme: Scheme) -> Option<BlockType> {
    let (base, _) = scheme.gguf_mix()?;
    let can_be = !needs_f32(tensor) && !is_transposed_in_tower(metadata, tensor);
    can_be.then(|| MixRules::fitting(base, tensor.shape[tensor.shape.len() - 1])).flatten()
}

fn needs_f32(tensor: &Tensor) -> bool {
    !is_quantizable(tensor) || tensor.name == "a.input_projection.weight"
}

/// llama.cpp loads all of the file or nothing, so a rule that drops a part of it drops the rest too.
pub fn drop_whole(tensors: &mut [PlannedTensor], findings: &mut Findings) {
    let Some(dropped) = dropped_by_rule(tensors).into_iter().next() else { return };
    findings.warnings.push(tower_left_out(&format!("a rule drops `{dropped}`")));
    for planned in tensors {
        (planned.action, planned.output_bytes) = (Action::Drop, 0);
        planned.reason = Some(Reason::VisionTower);
    }
}

/// Adds `general.file_type`, which is the type of the largest matrix in the vision layers. Without
/// layers, it is that of the projection into the language model.
pub fn describe(metadata: &Metadata, tensors: &[PlannedTensor]) -> Metadata {
    let layers = tensors.iter().filter(|planned| planned.tensor.name.starts_with("v.blk."));
    let projection =
        || tensors.iter().find(|planned| planned.tensor.name == "mm.input_projection.weight");
    let largest = layers.max_by_key(|planned| planned.tensor.elements()).or_else(projection);
    let of_dtype = |dtype| match dtype {
        Dtype::BF16 => file_type(Scheme::Bf16),
        Dtype::F16 => file_type(Scheme::F16),
        _ => file_type(Scheme::F32),
    };
    let id = largest.map_or(0, |planned| match &planned.action {
        Action::Blocks(recipe) => super::mixes::file_type_with(recipe.kind),
        Action::Convert(float) => of_dtype(float.dtype()),
        _ => of_dtype(planned.tensor.dtype),
    });
    let mut metadata = metadata.clone();
    metadata.set("general.file_type", id);
    metadata
}

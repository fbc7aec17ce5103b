//! Makes a Hugging Face model look like a float GGUF file. No weight is read: each one only gets
//! another name and, where llama.cpp wants that, another view.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::{names, pooling, vocabulary};
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{self, Recognized};
use crate::engine::model::{Model, shares_storage};
use crate::engine::spec::{GgufSpec, ModelSpec, Place, Purpose, WeightId};
use crate::engine::targets::Request;
use crate::engine::tensor::{Tensor, Transform};

pub struct Converted {
    pub tensors: Vec<Tensor>,
    pub metadata: Metadata,
    pub warnings: Vec<Warning>,
    /// Of each of the model's weights.
    pub places: Vec<Place>,
}

/// A GGUF file comes back as it is.
pub fn convert(Request { checkpoint, options, recognized }: &Request) -> Result<Converted> {
    let (tensors, tokenizer_pre) = (&checkpoint.tensors, options.tokenizer_pre.as_deref());
    if let Some(metadata) = checkpoint.gguf.clone() {
        if tokenizer_pre.is_some() {
            return Err(invalid("tokenizer_pre", "a GGUF file keeps its own tokenizer"));
        }
        return Ok(Converted {
            tensors: tensors.clone(),
            metadata,
            warnings: Vec::new(),
            places: Vec::new(),
        });
    }
    if checkpoint.config.is_none() {
        let message =
            "a GGUF model needs `config.json` and the tokenizer's files; send the whole folder";
        return Err(Fault::MissingConfig.because(message));
    }
    let recognized = recognized.as_ref().map_err(Error::repeat)?;
    let spec = describe(recognized, checkpoint)?;
    let model = Model::new(recognized.clone(), tensors)?;
    let (tensors, places) = convert_tensors(&spec, &model, tensors)?;
    let mut metadata = spec.metadata.clone();
    for &(weight, key) in &spec.listed {
        let key = format!("{}.{key}", metadata.architecture());
        metadata.set(key, integers(&model.weights[weight])?);
    }
    pooling::describe(&checkpoint.side_files, &mut metadata)?;
    let mut warnings = vocabulary::describe(
        &checkpoint.side_files,
        &recognized.config,
        &spec,
        tokenizer_pre,
        &mut metadata,
    )?;
    warnings.extend(spec.warnings);
    warnings.extend(warn_of_parts_left_out(&tensors));
    Ok(Converted { tensors, metadata, warnings, places })
}

/// A folder's tensors as a GGUF file would have them.
pub fn tensors_of(checkpoint: &Checkpoint) -> Result<Vec<Tensor>> {
    let mut checkpoint = checkpoint.clone();
    let recognized = Arc::new(families::settle(&mut checkpoint)?);
    let model = Model::new(recognized.clone(), &checkpoint.tensors)?;
    Ok(convert_tensors(&describe(&recognized, &checkpoint)?, &model, &checkpoint.tensors)?.0)
}

fn describe<'a>(recognized: &'a Recognized, checkpoint: &'a Checkpoint) -> Result<GgufSpec<'a>> {
    let mut spec =
        GgufSpec::new(&recognized.spec, checkpoint.config.as_ref().unwrap_or(&Value::Null));
    (recognized.family.gguf)(&recognized.config, &mut spec)?;
    Ok(spec)
}

/// A plan from headers alone gets zeros, which take as much room.
fn integers(list: &Tensor) -> Result<Vec<u64>> {
    let view = list.values()?.0;
    let count = list.elements() as usize;
    if view.source.readable() < view.source.size() {
        return Ok(vec![0; count]);
    }
    Ok(bytemuck::pod_collect_to_vec(&view.read_vec(0, count)?))
}

fn warn_of_parts_left_out(tensors: &[Tensor]) -> impl Iterator<Item = Warning> {
    let parts = [
        (
            Reason::VisionTower,
            "tower_left_out",
            "the file holds only the language model; for images or audio, llama.cpp needs the tower as a file of its own \
             (`mmproj`), which its converter makes",
        ),
        (
            Reason::DraftLayer,
            "draft_layers_left_out",
            "the layers for multi-token prediction are left out, which changes no output but rules out drafting with them",
        ),
    ];
    let found = parts
        .into_iter()
        .filter(|(reason, ..)| tensors.iter().any(|tensor| tensor.unwanted == Some(*reason)));
    found.map(|(_, code, message)| Warning::new(code, message, Vec::new()))
}

fn convert_tensors(
    spec: &GgufSpec,
    model: &Model,
    tensors: &[Tensor],
) -> Result<(Vec<Tensor>, Vec<Place>)> {
    let weights = &spec.model.weights;
    let head = &weights[spec.model.head_weight()];
    let is_copy = head.place.tensor != head.name || shares_storage(&head.name, tensors);
    let drops_head = spec.model.ties_head && !spec.needs_head && (is_copy || spec.always_ties_head);
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for (id, weight) in weights.iter().enumerate().take(weights.len() - usize::from(drops_head)) {
        if let Some(name) = names::name(weight, spec) {
            parts.entry(name).or_default().push(id);
        }
    }
    let mut converted = spec.tables.clone();
    let mut places = Vec::from_iter(weights.iter().map(|weight| weight.place.clone()));
    for (name, ids) in parts {
        let (mut tensor, ways_back) = join(spec, model, &ids)?;
        if ids == [spec.model.head_weight()] && head.place.tensor != head.name {
            tensor.stored_bytes = 0;
        }
        for (id, steps) in ids.into_iter().zip(ways_back) {
            places[id] = Place { tensor: name.clone(), steps };
        }
        converted.push(Tensor { name, tied_to: None, ..tensor });
    }
    if drops_head {
        places[spec.model.head_weight()] = places[ModelSpec::EMBEDDING].clone();
    }
    let is_listed = |name: &str| spec.listed.iter().any(|&(id, _)| weights[id].name == name);
    for tensor in tensors {
        let unwanted = match spec.model.purpose(&tensor.name) {
            _ if tensor.unwanted.is_some() => tensor.unwanted,
            Some(Purpose::Head) if drops_head => Some(Reason::TiedHead),
            Some(Purpose::Derived) => Some(Reason::Derived),
            Some(Purpose::Tower) => Some(Reason::VisionTower),
            Some(Purpose::Draft) => Some(Reason::DraftLayer),
            Some(Purpose::Unused) => Some(Reason::Unused),
            _ if is_listed(&tensor.name) => Some(Reason::InMetadata),
            _ => continue,
        };
        converted.push(Tensor { unwanted, ..tensor.clone() });
    }
    Ok((converted, places))
}

/// One tensor of these weights, and for each the steps that get it back. Experts are stacked.
fn join(spec: &GgufSpec, model: &Model, ids: &[WeightId]) -> Result<(Tensor, Vec<Vec<Transform>>)> {
    let expert = |id: &WeightId| spec.model.weights[*id].expert;
    if expert(&ids[0]).is_none() {
        return join_rows(spec, model, ids);
    }
    let mut stack = Vec::new();
    let mut ways_back = Vec::new();
    for (slot, ids) in (0..).zip(ids.chunk_by(|a, b| expert(a) == expert(b))) {
        let (part, within) = join_rows(spec, model, ids)?;
        stack.push(part.transformed(&[Transform::Reshape([&[1], &part.shape[..]].concat())])?);
        ways_back
            .extend(within.into_iter().map(|steps| [vec![Transform::Index(slot)], steps].concat()));
    }
    Ok((Tensor::concatenate(&stack, 0)?, ways_back))
}

/// The same, for weights that follow each other along their first axis.
fn join_rows(
    spec: &GgufSpec,
    model: &Model,
    ids: &[WeightId],
) -> Result<(Tensor, Vec<Vec<Transform>>)> {
    let mut parts = Vec::new();
    let mut ways_back = Vec::new();
    let mut first = 0;
    for &id in ids {
        let mut part = model.weights[id].clone();
        let mut back = Vec::new();
        for step in &spec.transforms[id] {
            back.extend(step.inverse(&part.shape));
            part = part.transformed(std::slice::from_ref(step))?;
        }
        if ids.len() > 1 {
            back.push(Transform::Slice { axis: 0, range: first..first + part.shape[0], step: 1 });
        }
        first += part.shape[0];
        back.reverse();
        ways_back.push(back);
        parts.push(part);
    }
    Ok((Tensor::concatenate(&parts, 0)?, ways_back))
}

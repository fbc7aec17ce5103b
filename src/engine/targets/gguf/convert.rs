//! Makes a Hugging Face model look like a float GGUF file. No weight is read: each one only gets
//! another name and, where llama.cpp wants that, another view.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{names, vocabulary};
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{self, Recognized};
use crate::engine::model::{Model, shares_storage};
use crate::engine::spec::{GgufSpec, ModelSpec, Place, Purpose, WeightId, unsupported};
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
    let spec = describe(recognized)?;
    let (tensors, places) =
        convert_tensors(&spec, &Model::new(recognized.clone(), tensors)?, tensors)?;
    let mut metadata = spec.metadata.clone();
    let mut warnings = vocabulary::describe(
        &checkpoint.side_files,
        &recognized.config,
        &spec,
        tokenizer_pre,
        &mut metadata,
    )?;
    warnings.extend(spec.warnings);
    Ok(Converted { tensors, metadata, warnings, places })
}

/// A folder's tensors as a GGUF file would have them.
pub fn tensors_of(checkpoint: &Checkpoint) -> Result<Vec<Tensor>> {
    let recognized = Arc::new(families::recognize(checkpoint)?);
    let model = Model::new(recognized.clone(), &checkpoint.tensors)?;
    Ok(convert_tensors(&describe(&recognized)?, &model, &checkpoint.tensors)?.0)
}

fn describe(Recognized { family, config, spec: model }: &Recognized) -> Result<GgufSpec<'_>> {
    let describe = family.gguf.ok_or_else(|| {
        unsupported(format!(
            "quantd does not convert {} models to GGUF; convert it with llama.cpp, and send the float GGUF",
            family.model_type
        ))
    })?;
    let mut spec = GgufSpec::new(model);
    describe(config, &mut spec)?;
    Ok(spec)
}

fn convert_tensors(
    spec: &GgufSpec,
    model: &Model,
    tensors: &[Tensor],
) -> Result<(Vec<Tensor>, Vec<Place>)> {
    let weights = &spec.model.weights;
    let head = &weights[spec.model.head_weight()];
    let drops_head = spec.model.ties_head
        && (head.place.tensor != head.name
            || spec.always_ties_head
            || shares_storage(&head.name, tensors));
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for (id, weight) in weights.iter().enumerate().take(weights.len() - usize::from(drops_head)) {
        parts.entry(names::name(weight, spec)).or_default().push(id);
    }
    let mut converted = spec.tables.clone();
    let mut places = BTreeMap::new();
    for (name, ids) in parts {
        let (tensor, steps) = join(spec, model, &ids)?;
        let place = |steps| Place { tensor: name.clone(), steps };
        places.extend(ids.into_iter().zip(steps.into_iter().map(place)));
        converted.push(Tensor { name, tied_to: None, ..tensor });
    }
    let mut places: Vec<_> = places.into_values().collect();
    places.extend(drops_head.then(|| places[ModelSpec::EMBEDDING].clone()));
    for tensor in tensors {
        let unwanted = match spec.model.purpose(&tensor.name) {
            _ if tensor.unwanted.is_some() => tensor.unwanted,
            Some(Purpose::Head) if drops_head => Some(Reason::TiedHead),
            Some(Purpose::Derived) => Some(Reason::Derived),
            Some(Purpose::Tower) => Some(Reason::VisionTower),
            Some(Purpose::Draft) => Some(Reason::DraftLayer),
            Some(Purpose::Unused) => Some(Reason::Unused),
            _ => continue,
        };
        converted.push(Tensor { unwanted, ..tensor.clone() });
    }
    Ok((converted, places))
}

/// One tensor of these weights, and for each the steps that get it back. Experts are stacked, and
/// other weights follow each other along their first axis.
fn join(spec: &GgufSpec, model: &Model, ids: &[WeightId]) -> Result<(Tensor, Vec<Vec<Transform>>)> {
    let (mut parts, mut ways_back) = (Vec::new(), Vec::new());
    let mut first = 0;
    for &id in ids {
        let mut part = model.weights[id].clone();
        let mut back = Vec::new();
        for step in &spec.transforms[id] {
            back.extend(step.inverse(&part.shape));
            part = part.transformed(std::slice::from_ref(step))?;
        }
        if spec.model.weights[id].expert.is_some() {
            part = part.transformed(&[Transform::Reshape([&[1], &part.shape[..]].concat())])?;
            back.push(Transform::Index(first));
        } else if ids.len() > 1 {
            back.push(Transform::Slice { axis: 0, range: first..first + part.shape[0], step: 1 });
        }
        first += part.shape[0];
        back.reverse();
        ways_back.push(back);
        parts.push(part);
    }
    Ok((Tensor::concatenate(&parts, 0)?, ways_back))
}

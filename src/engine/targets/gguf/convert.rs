//! Makes a Hugging Face model look like a float GGUF file. No weight is read: each one only gets
//! another name and, where llama.cpp wants that, another view.

use std::sync::Arc;

use serde_json::Value;

use super::draft::{self, GgufDraft};
use super::{names, pooling, projector, token_types, vocabulary};
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{Recognized, reranker};
use crate::engine::io::SourceExt;
use crate::engine::model::Model;
use crate::engine::options::Runtime;
use crate::engine::ports::gguf::{GgufSpec, Projector};
use crate::engine::runtimes::sampling;
use crate::engine::spec::{Op, Place, Step};
use crate::engine::targets::conversion::Conversion;
use crate::engine::targets::{Request, mlx};
use crate::engine::tensor::{Tensor, Transform};

pub struct Converted {
    pub tensors: Vec<Tensor>,
    pub metadata: Metadata,
    pub warnings: Vec<Warning>,
    /// Each of the model's weights has an entry, at its `WeightId`.
    pub places: Vec<Place>,
    pub projector: Option<Projector>,
    pub draft: Option<GgufDraft>,
}

/// A GGUF file comes back as it is.
pub fn convert(Request { checkpoint, options, recognized, .. }: &Request) -> Result<Converted> {
    let (tensors, tokenizer_pre) = (&checkpoint.tensors, options.tokenizer_pre.as_deref());
    if let Some(metadata) = checkpoint.gguf.clone() {
        if tokenizer_pre.is_some() {
            return Err(invalid("tokenizer_pre", "a GGUF file keeps its own tokenizer"));
        }
        let weights = recognized.iter().flat_map(|known| &known.spec.weights);
        return Ok(Converted {
            draft: recognized
                .as_ref()
                .ok()
                .and_then(|main| draft::of_file(main, &metadata, tensors)),
            tensors: tensors.clone(),
            metadata,
            warnings: Vec::new(),
            places: weights.map(|weight| weight.place.clone()).collect(),
            projector: None,
        });
    }
    if checkpoint.config.is_none() {
        let message =
            "a GGUF model needs `config.json` and the tokenizer's files; send the whole folder";
        return Err(Fault::MissingConfig.because(message));
    }
    let recognized = recognized.as_ref().map_err(Error::repeat)?;
    let spec = describe(recognized, checkpoint)?;
    let (model, of_token_types) = as_served(recognized, checkpoint)?;
    if of_token_types.is_some() && !options.evaluate {
        return Err(Fault::UnsupportedArchitecture.because(
            "this reranker needs token types, which llama.cpp lacks, so it would rank otherwise at any \
             precision; use runtime=transformers, or add evaluate=true for an approximation and its error",
        ));
    }
    let (mut tensors, places) = convert_tensors(&spec, &model, tensors)?;
    let mut metadata = spec.metadata.clone();
    for &(weight, key) in &spec.listed {
        let key = format!("{}.{key}", metadata.architecture());
        metadata.set(key, integers(&model.weights[weight])?);
    }
    let (files, is_encoder) = (&checkpoint.side_files, recognized.family.is_encoder());
    pooling::describe(files, recognized, &mut metadata)?;
    let mut warnings = match is_encoder {
        true => vocabulary::describe_for_encoder(files, &spec, tokenizer_pre, &mut metadata)?,
        false => {
            vocabulary::describe(files, &recognized.config, &spec, tokenizer_pre, &mut metadata)?
        }
    };
    warnings.extend(spec.warnings.into_iter().chain(of_token_types));
    sampling::describe(&checkpoint.side_files, &mut metadata)?;
    // Ollama does not rank, and would take a model with pooling for an embedder.
    if options.runtime != Some(Runtime::Ollama) && !is_encoder {
        let head = &model.weights[model.spec().head_weight()];
        let port = &recognized.family.gguf;
        tensors.extend(reranker::describe(checkpoint, port, head, &mut metadata, &mut warnings)?);
    }
    let projector = match recognized.wrapper {
        Some(wrapper) => projector::take(checkpoint, wrapper, &model, &mut tensors, &mut warnings)?,
        None => None,
    };
    let draft = draft::take(checkpoint, recognized, options.runtime, &mut tensors, &mut warnings)?;
    Ok(Converted { tensors, metadata, warnings, places, projector, draft })
}

/// Returns a folder's tensors as a GGUF file would have them.
pub fn tensors_of(checkpoint: &Checkpoint) -> Result<Vec<Tensor>> {
    let mut checkpoint = checkpoint.clone();
    let recognized = Arc::new(mlx::restore_and_recognize(&mut checkpoint, true)?);
    let (model, _) = as_served(&recognized, &checkpoint)?;
    let spec = describe(&recognized, &checkpoint)?;
    let (mut tensors, _) = convert_tensors(&spec, &model, &checkpoint.tensors)?;
    draft::take(&checkpoint, &recognized, None, &mut tensors, &mut Vec::new())?;
    Ok(tensors)
}

/// Returns a folder's model with the weights of a GGUF `file`, which has to have all of them.
pub fn model_of(folder: &Checkpoint, file: &Checkpoint) -> Result<Model> {
    let recognized = Arc::new(mlx::restore_and_recognize(&mut folder.clone(), true)?);
    let model = Model::new(recognized.clone(), &folder.tensors)?;
    let (expected, mut places) = convert_tensors(&describe(&recognized, folder)?, &model, &[])?;
    for tensor in expected {
        let fits = |it: &Tensor| it.name == tensor.name && it.elements() == tensor.elements();
        if !file.tensors.iter().any(fits) {
            let message = format!("the GGUF file has no `{}` of the original's size", tensor.name);
            return Err(Fault::MissingTensors.because(message));
        }
        // llama.cpp's tools drop leading dimensions of 1.
        for place in places.iter_mut().filter(|place| place.tensor == tensor.name) {
            place.steps.insert(0, Transform::Reshape(tensor.shape.clone()));
        }
    }
    model.with_weights(places.iter(), &file.tensors)
}

/// Returns the model with the weights that llama.cpp is to get, and a warning if they are not the original's.
fn as_served(
    recognized: &Arc<Recognized>,
    checkpoint: &Checkpoint,
) -> Result<(Model, Option<Warning>)> {
    let mut model = Model::new(recognized.clone(), &checkpoint.tensors)?;
    let has_types =
        recognized.spec.classifies() && vocabulary::has_token_types(&checkpoint.side_files)?;
    let warning = if has_types { token_types::fold_into_positions(&mut model)? } else { None };
    Ok((model, warning))
}

fn describe<'a>(recognized: &'a Recognized, checkpoint: &'a Checkpoint) -> Result<GgufSpec<'a>> {
    let file = checkpoint.config.as_ref().unwrap_or(&Value::Null);
    let mut spec =
        GgufSpec::new(&recognized.family.gguf, &recognized.config, &recognized.spec, file)?;
    if recognized.spec.is_bidirectional {
        // llama.cpp's sliding window only looks back.
        let has_window = |step: &Step| matches!(&step.op, Op::Attend { attention, .. } if attention.sliding_window.is_some());
        GgufSpec::ensure(!recognized.spec.steps().any(has_window), "is_causal")?;
        spec.set("attention.causal", false);
    }
    Ok(spec)
}

/// A plan from headers alone gets zeros, which take as much room.
fn integers(list: &Tensor) -> Result<Vec<u64>> {
    let view = list.values()?.0;
    let count = list.elements() as usize;
    if !view.source.is_fully_readable() {
        return Ok(vec![0; count]);
    }
    Ok(bytemuck::pod_collect_to_vec(&view.read_vec(0, count)?))
}

pub(super) fn convert_tensors(
    spec: &GgufSpec,
    model: &Model,
    tensors: &[Tensor],
) -> Result<(Vec<Tensor>, Vec<Place>)> {
    let weights = &spec.model.weights;
    let drops_head = spec.model.ties_head && !spec.needs_head && model.is_tied;
    let names = weights.iter().map(|weight| names::name(weight, spec)).collect();
    let conversion = Conversion { model, names, transforms: &spec.transforms, drops_head };
    let (converted, places) = conversion.convert(tensors)?;
    let is_listed =
        |tensor: &&Tensor| spec.listed.iter().any(|&(id, _)| weights[id].name == tensor.name);
    let listed = tensors.iter().filter(is_listed);
    let listed =
        listed.map(|tensor| Tensor { unwanted: Some(Reason::InMetadata), ..tensor.clone() });
    Ok((spec.tables.iter().cloned().chain(converted).chain(listed).collect(), places))
}

//! Makes a Hugging Face model look like a float GGUF file. No weight is read: each tensor only gets
//! another name and, where llama.cpp wants that, another view.

use std::sync::Arc;

use safetensors::Dtype;

use super::vocabulary;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::io::Source;
use crate::engine::model::{HEAD, Settings, is_derived, shares_head};
use crate::engine::tensor::{Function, Tensor, Transform};

pub struct Converted {
    pub tensors: Vec<Tensor>,
    pub metadata: Metadata,
    pub warnings: Vec<Warning>,
}

pub fn convert(
    checkpoint: &Checkpoint,
    tensors: &[Tensor],
    tokenizer_pre: Option<&str>,
) -> Result<Converted> {
    let config = checkpoint.config.as_ref().ok_or_else(|| {
        Fault::MissingConfig.because(
            "a GGUF model needs `config.json` and the tokenizer's files; send the whole folder",
        )
    })?;
    let (settings, mut metadata) = (Settings::for_gguf(config)?, Metadata::default());
    settings.describe(&mut metadata)?;
    // The shapes come first, since they bound the vocabulary's size by that of the upload.
    let tensors = convert_tensors(&settings, tensors)?;
    let mut warnings = vocabulary::describe(
        &checkpoint.side_files,
        config,
        &settings,
        tokenizer_pre,
        &mut metadata,
    )?;
    warnings.extend(settings.window_warning());
    Ok(Converted { tensors, metadata, warnings })
}

pub fn convert_tensors(settings: &Settings, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    settings.check_tensors(tensors)?;
    let drops_head = settings.ties_head && (shares_head(tensors) || settings.architecture.is_gemma);
    let mut converted = Vec::new();
    for tensor in tensors {
        let unwanted = match tensor.name.as_str() {
            HEAD if drops_head => Some(Reason::TiedHead),
            name if is_derived(name) => Some(Reason::Derived),
            _ => tensor.unwanted,
        };
        converted.push(match settings.place_of(&tensor.name).filter(|_| unwanted.is_none()) {
            Some((name, _)) => adapt(settings, tensor, name)?,
            None => Tensor { unwanted, ..tensor.clone() },
        });
    }
    converted.extend(settings.rope_factors().map(|factors| {
        let bytes: Arc<dyn Source> = Arc::new(bytemuck::cast_slice(&factors).to_vec());
        Tensor {
            stored_bytes: 0,
            ..Tensor::plain(
                "rope_freqs.weight".into(),
                vec![factors.len() as u64],
                Dtype::F32,
                &bytes,
                0,
            )
        }
    }));
    Ok(converted)
}

/// A tensor of a GGUF file, with its rows in the order that they had before the conversion.
pub fn restore_rows(settings: &Settings, tensor: &Tensor) -> Result<Tensor> {
    if !is_interleaved(settings, &tensor.name) {
        return Ok(tensor.clone());
    }
    let heads = tensor.shape[0] / settings.head_dim;
    tensor.transformed(&[Transform::transpose_positions(0, [heads, settings.head_dim / 2, 2])])
}

fn is_interleaved(settings: &Settings, name: &str) -> bool {
    settings.architecture.interleaves_rows
        && (name.contains(".attn_q.") || name.contains(".attn_k."))
}

fn adapt(settings: &Settings, tensor: &Tensor, name: String) -> Result<Tensor> {
    let step = if settings.architecture.is_gemma && name.ends_with("norm.weight") {
        Some(Transform::Map(Function::Add(1.0)))
    } else {
        let table = [tensor.shape[0] / settings.head_dim, 2, settings.head_dim / 2];
        is_interleaved(settings, &name).then(|| Transform::transpose_positions(0, table))
    };
    Ok(Tensor { name, tied_to: None, ..tensor.transformed(step.as_slice())? })
}

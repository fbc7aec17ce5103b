//! Makes a Hugging Face model look like a float GGUF file. No weight is read: each tensor only gets
//! another name and, where llama.cpp wants that, another view.

use std::io;
use std::sync::Arc;

use safetensors::Dtype;

use super::vocabulary;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::io::{Axis, Source, View};
use crate::engine::model::{HEAD, Settings, is_derived, shares_head};
use crate::engine::tensor::{FloatReader, Storage, Tensor};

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
    let (view, dtype) = transpose_heads(tensor, [settings.head_dim / 2, 2])?;
    Ok(Tensor { dtype, storage: Storage::Plain(view), ..tensor.clone() })
}

fn is_interleaved(settings: &Settings, name: &str) -> bool {
    settings.architecture.interleaves_rows
        && (name.contains(".attn_q.") || name.contains(".attn_k."))
}

/// Takes the rows of each head for a table of this shape, and reads that by columns.
fn transpose_heads(tensor: &Tensor, [down, across]: [u64; 2]) -> Result<(View, Dtype)> {
    let (view, dtype) = tensor.values()?;
    let (row, head) = (view.axes[0].stride, down * across);
    let rows = [(tensor.shape[0] / head, head * row), (across, row), (down, across * row)];
    let axes = rows.into_iter().map(|(len, stride)| Axis { len, stride });
    Ok((view.with_axes(axes.chain(view.axes[1..].iter().copied()).collect()), dtype))
}

fn adapt(settings: &Settings, tensor: &Tensor, name: String) -> Result<Tensor> {
    let (architecture, shape) = (settings.architecture, &tensor.shape);
    let (view, dtype) = if architecture.is_gemma && name.ends_with("norm.weight") {
        (View::contiguous(Arc::new(PlusOne(FloatReader::new(tensor)?)), 0, 32, shape), Dtype::F32)
    } else if is_interleaved(settings, &name) {
        transpose_heads(tensor, [2, settings.head_dim / 2])?
    } else {
        return Ok(Tensor { name, tied_to: None, ..tensor.clone() });
    };
    Ok(Tensor { name, dtype, storage: Storage::Plain(view), tied_to: None, ..tensor.clone() })
}

/// A tensor's values plus one, as F32.
struct PlusOne(FloatReader);

impl Source for PlusOne {
    fn size(&self) -> u64 {
        4 * self.0.view.elements()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut buffers = Default::default();
        let values = self.0.read_f32(offset / 4..(offset + buffer.len() as u64) / 4, &mut buffers);
        let slots = buffer.as_chunks_mut().0.iter_mut();
        slots
            .zip(values.map_err(io::Error::other)?)
            .for_each(|(slot, value)| *slot = (value + 1.0).to_le_bytes());
        Ok(())
    }
}

//! Makes a Hugging Face model look like a float GGUF file. No weight is read: each tensor only gets
//! another name and, where llama.cpp wants that, another view.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use safetensors::Dtype;
use serde_json::Value;

use super::architectures::{LAYER, OUTSIDE_LAYERS};
use super::settings::Settings;
use super::{Metadata, vocabulary};
use crate::engine::checkpoint::{Checkpoint, Storage, Tensor};
use crate::engine::error::{Fault, Result};
use crate::engine::io::{Axis, Source, View};
use crate::engine::names;
use crate::engine::plan::Reason;
use crate::engine::report::Warning;
use crate::engine::run::FloatReader;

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
    let (settings, mut metadata) = (Settings::new(config)?, Metadata::default());
    settings.describe(&mut metadata)?;
    // The shapes come first, since they bound the vocabulary's size by that of the upload.
    let tensors = convert_tensors(config, tensors)?;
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

pub fn convert_tensors(config: &Value, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let (settings, mut converted, mut unknown) = (Settings::new(config)?, Vec::new(), Vec::new());
    // A fine-tune may have trained its head apart, and still say that it is tied.
    let is_head = |name: &str| name == "lm_head.weight";
    let is_alias = tensors.iter().any(|tensor| {
        tensor.tied_to.as_deref().is_some_and(|first| is_head(first) || is_head(&tensor.name))
    });
    let drops_head = settings.ties_head && (is_alias || settings.architecture.is_gemma);
    for tensor in tensors {
        let unwanted = match tensor.name.as_str() {
            name if is_head(name) && drops_head => Some(Reason::TiedHead),
            name if name.ends_with("rotary_emb.inv_freq") => Some(Reason::Derived),
            _ => tensor.unwanted,
        };
        match rename(&settings, &tensor.name) {
            _ if unwanted.is_some() => converted.push(Tensor { unwanted, ..tensor.clone() }),
            Some((name, shape)) => converted.push(adapt(&settings, tensor, name, &shape)?),
            None => unknown.push(&tensor.name),
        }
    }
    let kind = settings.architecture.name;
    if !unknown.is_empty() {
        let message = format!("llama.cpp's {kind} has no place for {}", names::list(&unknown));
        return Err(Fault::UnsupportedArchitecture.because(message));
    }
    let present: BTreeSet<_> = tensors.iter().map(|tensor| &tensor.name).collect();
    let missing: Vec<_> = required(&settings).filter(|name| !present.contains(name)).collect();
    if !missing.is_empty() {
        let message =
            format!("a {kind} model with this `config.json` needs {}", names::list(&missing));
        return Err(Fault::MissingTensors.because(message));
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

fn required(settings: &Settings) -> impl Iterator<Item = String> {
    let outside =
        OUTSIDE_LAYERS.iter().filter(|(module, _)| *module != "lm_head" || !settings.ties_head);
    let layer = |layer| {
        let weights = LAYER
            .iter()
            .chain(settings.architecture.norms)
            .map(|(module, _)| format!("{module}.weight"));
        let biased = ["q", "k", "v"]
            .into_iter()
            .filter(|_| settings.architecture.attention_bias == Some(true));
        let biases = biased.map(|part| format!("self_attn.{part}_proj.bias"));
        weights.chain(biases).map(move |name| format!("model.layers.{layer}.{name}"))
    };
    outside
        .map(|(module, _)| format!("{module}.weight"))
        .chain((0..settings.layers).flat_map(layer))
}

/// GGUF's name for a tensor, and the shape that it has to have.
fn rename(settings: &Settings, name: &str) -> Option<(String, Vec<u64>)> {
    let Settings { architecture, hidden, intermediate, head_dim, .. } = *settings;
    let (module, part) = name.rsplit_once('.')?;
    let (prefix, names, module) =
        match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
            Some((layer, module)) => {
                let layer = layer
                    .parse::<u64>()
                    .ok()
                    .filter(|number| *number < settings.layers && number.to_string() == layer)?;
                (format!("blk.{layer}."), [LAYER, architecture.norms].concat(), module)
            }
            None => (String::new(), OUTSIDE_LAYERS.to_vec(), module),
        };
    let (_, renamed) = names.into_iter().find(|(known, _)| *known == module)?;
    let shape = match renamed {
        "token_embd" | "output" => vec![settings.vocabulary, hidden],
        "attn_q" => vec![settings.heads * head_dim, hidden],
        "attn_k" | "attn_v" => vec![settings.key_heads * head_dim, hidden],
        "attn_output" => vec![hidden, settings.heads * head_dim],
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

fn adapt(settings: &Settings, tensor: &Tensor, name: String, shape: &[u64]) -> Result<Tensor> {
    if tensor.shape != shape || !tensor.is_float() {
        let Tensor { name, shape: found, dtype, .. } = tensor;
        let message = format!(
            "`{name}` is {dtype} {found:?}, but `config.json` implies floats of the shape {shape:?}"
        );
        return Err(Fault::ShapeMismatch.because(message));
    }
    let architecture = settings.architecture;
    let (view, dtype) = if architecture.is_gemma && name.ends_with("norm.weight") {
        (View::contiguous(Arc::new(PlusOne(FloatReader::new(tensor)?)), 0, 32, shape), Dtype::F32)
    } else if architecture.interleaves_rows
        && (name.contains(".attn_q.") || name.contains(".attn_k."))
    {
        let (view, dtype) = tensor.values()?;
        let (row, half) = (view.axes[0].stride, settings.head_dim / 2);
        let rows = [(shape[0] / settings.head_dim, 2 * half * row), (half, row), (2, half * row)];
        let axes = rows
            .into_iter()
            .map(|(len, stride)| Axis { len, stride })
            .chain(view.axes[1..].iter().copied());
        (view.with_axes(axes.collect()), dtype)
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

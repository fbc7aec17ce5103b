//! Reads a folder that mlx-lm wrote, by inverting its conversion.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::json;

use super::convert;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{Reason, Warning, names};
use crate::engine::checkpoint::{Checkpoint, Quantization};
use crate::engine::families::{self, Recognized};
use crate::engine::model::Model;
use crate::engine::spec::{Place, Weight};
use crate::engine::tensor::{Tensor, Transform};

/// mlx-lm keeps the language model of a multimodal one under this name, or by itself.
const WRAPPER: &str = "language_model.";

/// Whether MLX wrote the checkpoint, and its tensors have not been restored since.
pub fn is_in_layout(checkpoint: &Checkpoint) -> bool {
    let mut formats = checkpoint.weight_files.iter().filter_map(|it| it.metadata.get("format"));
    let is_quantized = checkpoint.quantization == Quantization::MLX;
    checkpoint.is_for_transformers() && formats.next().map_or(is_quantized, |it| it == "mlx")
}

/// Recognizes the model, after restoring a tied embedding and undoing any conversion by mlx-lm.
/// Towers in mlx-vlm's layout cannot be restored, and are left out if `drops_towers` allows that.
pub fn restore_and_recognize(
    checkpoint: &mut Checkpoint,
    drops_towers: bool,
) -> Result<Recognized> {
    let is_marked = is_in_layout(checkpoint);
    families::restore_tied_embedding(checkpoint);
    let plain = families::recognize(checkpoint);
    let kind = checkpoint.config.as_ref().and_then(|config| config["model_type"].as_str());
    if !is_marked && (plain.is_ok() || !kind.is_some_and(families::is_known)) {
        return plain;
    }
    let is_multimodal =
        checkpoint.config.as_ref().is_some_and(|it| it["vision_config"].is_object());
    let drops_towers = drops_towers && is_marked && is_multimodal;
    let mut restored = checkpoint.clone();
    let outcome =
        restore(&mut restored, drops_towers).and_then(|()| families::recognize(&restored));
    let recognized = match (outcome, plain) {
        (Ok(recognized), _) => {
            *checkpoint = restored;
            recognized
        }
        (_, Ok(recognized)) => recognized,
        (Err(Error::Input { fault, message }), _) if is_marked => {
            return Err(fault.because(format!(
                "this folder is in MLX's layout, and quantd cannot bring it back to transformers': {message}. \
                 Start from the model that it was converted from"
            )));
        }
        (_, Err(error)) => return Err(error),
    };
    for file in &mut checkpoint.weight_files {
        file.metadata.insert("format".into(), "pt".into());
    }
    Ok(recognized)
}

/// Returns a folder's tensors as an MLX model would have them.
pub fn tensors_of(checkpoint: &Checkpoint) -> Result<Vec<Tensor>> {
    let mut checkpoint = checkpoint.clone();
    let recognized = Arc::new(restore_and_recognize(&mut checkpoint, true)?);
    let model = Model::new(recognized, &checkpoint.tensors)?;
    Ok(convert::convert(&model, &checkpoint.tensors)?.0)
}

/// Builds the model that the settings describe, under the names that transformers saves it with.
fn expected_model(checkpoint: &mut Checkpoint) -> Result<Recognized> {
    let stated = checkpoint.config.as_ref().unwrap_or_default();
    let family = families::from_config_only(stated, &[])?.family;
    // A folder may have only the language model's settings, under its wrapper's type.
    let is_flat = stated.get("text_config").is_none() && stated.get("architectures").is_none();
    if is_flat && stated["model_type"] != family.model_type {
        checkpoint.change_config(|config| {
            let wrapper = std::mem::replace(&mut config["model_type"], family.model_type.into());
            let mut outer = json!({"model_type": wrapper, "tie_word_embeddings": config["tie_word_embeddings"]});
            for key in ["quantization", "quantization_config"] {
                if let Some(settings) = config.as_object_mut().and_then(|it| it.remove(key)) {
                    outer[key] = settings;
                }
            }
            outer["text_config"] = config.take();
            *config = outer;
        });
    }
    let config = checkpoint.config.as_ref().unwrap_or_default();
    let port = family.mlx_port()?;
    let own_stem = port.stem.trim_start_matches(WRAPPER);
    let stem = if config["text_config"].is_object() { port.released_stem } else { own_stem };
    let outer = if stem.starts_with(WRAPPER) { WRAPPER } else { "" };
    // Some tensors show what no setting does: the stem, a head despite tied settings, and biases.
    let is_layer_bias = |name: &str| {
        name.ends_with("_proj.bias") && name.contains(".layers.") && !name.contains("experts")
    };
    let named = |tensor: &Tensor| {
        let name = match tensor.name.trim_start_matches(WRAPPER) {
            head @ "lm_head.weight" => format!("{outer}{head}"),
            name if is_layer_bias(name)
                || name.ends_with(".norm.weight")
                || name.ends_with(".norm_f.weight") =>
            {
                format!("{stem}{}", name.strip_prefix(own_stem)?)
            }
            _ => return None,
        };
        Some(Tensor { name, ..tensor.clone() })
    };
    let optional = Vec::from_iter(checkpoint.tensors.iter().filter_map(named));
    families::from_config_as_saved(config, &optional)
}

fn restore(checkpoint: &mut Checkpoint, drops_towers: bool) -> Result<()> {
    let recognized = Arc::new(expected_model(checkpoint)?);
    let spec = &recognized.spec;
    let stem = recognized.family.mlx_port()?.stem.trim_start_matches(WRAPPER);
    let (mut unwanted, wanted): (Vec<_>, Vec<_>) =
        checkpoint.tensors.iter().cloned().partition(|tensor| tensor.unwanted.is_some());
    let bare = |name: &str| name.trim_start_matches(WRAPPER).to_owned();
    let mut stored: HashMap<_, _> = wanted.into_iter().map(|it| (bare(&it.name), it)).collect();
    let mut model = Model::of_shapes(recognized.clone());
    model.is_tied &= !stored.contains_key("lm_head.weight");
    let (expected, mut places) = convert::convert(&model, &[])?;
    let expected: HashMap<_, _> = expected.iter().map(|it| (bare(&it.name), &it.shape)).collect();
    places.iter_mut().for_each(|place| place.tensor = bare(&place.tensor));

    let mut by_tensor = BTreeMap::<&str, Vec<(&Weight, &Place)>>::new();
    let count = spec.weights.len() - usize::from(model.is_tied);
    for (weight, place) in spec.weights.iter().zip(&places).take(count) {
        by_tensor.entry(&weight.place.tensor).or_default().push((weight, place));
    }
    let mut tensors = Vec::new();
    for (name, weights) in by_tensor {
        let find = |place: &Place| {
            let fits = |it: &&Tensor| {
                expected.get(&place.tensor).is_none_or(|shape| **shape == it.shape && it.is_float())
            };
            stored.get(&place.tensor).filter(fits).ok_or_else(|| {
                Fault::MissingTensors.because(format!(
                    "it lacks `{}` in the shape that `config.json` implies",
                    place.tensor
                ))
            })
        };
        let (first, place) = weights[0];
        let mut tensor = find(place)?.clone();
        if expected.contains_key(&place.tensor) {
            let part = |&(weight, place): &(&'_ Weight, &Place)| {
                Ok((weight.place.steps.clone(), find(place)?.transformed(&place.steps)?))
            };
            tensor =
                assemble(weights.iter().map(part).collect::<Result<_>>()?, &first.stored_shape)?;
        }
        tensor.rename(|_| name.to_owned());
        tensors.push(Tensor { tied_to: None, ..tensor });
    }
    places.iter().for_each(|place| drop(stored.remove(&place.tensor)));
    unwanted.extend(leave_out(stored, stem, drops_towers, checkpoint)?);
    checkpoint.tensors = [tensors, unwanted].concat();
    checkpoint.sort_renamed();
    Ok(())
}

/// Marks the tensors outside the language model as unused. Only those of towers are allowed.
fn leave_out(
    others: HashMap<String, Tensor>,
    stem: &str,
    drops_towers: bool,
    checkpoint: &mut Checkpoint,
) -> Result<Vec<Tensor>> {
    let mut unknown =
        Vec::from_iter(others.keys().filter(|it| it.starts_with(stem) || !drops_towers));
    unknown.sort_unstable();
    if !unknown.is_empty() {
        let message = format!("mlx-lm's language model has no place for {}", names::list(&unknown));
        return Err(Fault::UnsupportedArchitecture.because(message));
    }
    if !others.is_empty() {
        let message =
            "the towers are in mlx-vlm's layout, so the result holds only the language model";
        checkpoint.warnings.push(Warning::new("tower_left_out", message));
    }
    Ok(others.into_values().map(|it| Tensor { unwanted: Some(Reason::Unused), ..it }).collect())
}

/// Rebuilds the tensor of this shape from which each part's steps extract it. The parts fill it.
fn assemble(parts: Vec<(Vec<Transform>, Tensor)>, shape: &[u64]) -> Result<Tensor> {
    let Some(first) = parts[0].0.first().cloned() else { return Ok(parts[0].1.clone()) };
    let mut pieces = Vec::new();
    for alike in parts.chunk_by(|a, b| a.0.first() == b.0.first()) {
        let step = alike[0].0[0].clone();
        let rest = alike.iter().map(|(steps, part)| (steps[1..].to_vec(), part.clone()));
        pieces.push((assemble(rest.collect(), &step.shape_after(shape))?, step));
    }
    pieces.sort_by_key(|(_, step)| match step {
        Transform::Index(entry) => *entry,
        Transform::Slice { range, .. } => range.start,
        _ => 0,
    });
    let pieces = Vec::from_iter(pieces.into_iter().map(|(piece, _)| piece));
    match first {
        Transform::Index(_) => Tensor::stack(&pieces),
        Transform::Slice { axis, step: 1, .. } => Tensor::concatenate(&pieces, axis),
        Transform::Slice { axis, step, .. } => {
            let in_turns = Transform::transpose_positions(axis, [1, step, shape[axis] / step]);
            Tensor::concatenate(&pieces, axis)?.transformed(&[in_turns])
        }
        step => pieces[0].transformed(&Vec::from_iter(step.inverse(shape))),
    }
}

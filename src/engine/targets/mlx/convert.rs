//! Gives a model's weights the names and shapes of mlx-lm's modules.

use std::collections::HashMap;

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::model::Model;
use crate::engine::ports::mlx::MlxPort;
use crate::engine::spec::{ModelSpec, Op, Place, Role, Weight};
use crate::engine::targets::conversion::Conversion;
use crate::engine::tensor::{Function, Tensor, Transform};

/// Returns `model`, which is that of `original`, with the weights of the MLX checkpoint `converted`.
pub fn model_of(original: &Checkpoint, model: &Model, converted: &Checkpoint) -> Result<Model> {
    if original.gguf.is_some() {
        let message = "an MLX model can be run only beside the folder that it was made from";
        return Err(Fault::UnsupportedArchitecture.because(message));
    }
    let (expected, places) = convert(model, &original.tensors)?;
    let found: HashMap<_, _> = converted.tensors.iter().map(|it| (&it.name, &it.shape)).collect();
    let is_lacking = |tensor: &&Tensor| {
        found.get(&tensor.name) != Some(&&tensor.shape)
            && places.iter().any(|place| place.tensor == tensor.name)
    };
    let lacking = Vec::from_iter(expected.iter().filter(is_lacking).map(|tensor| &tensor.name));
    if !lacking.is_empty() {
        let message = format!("it lacks {} in the original's shapes", names::list(&lacking));
        return Err(Fault::MissingTensors.because(message));
    }
    model.with_weights(places.iter(), &converted.tensors)
}

/// Returns the tensors in the order of their files, and the place of each weight.
pub fn convert(model: &Model, stored: &[Tensor]) -> Result<(Vec<Tensor>, Vec<Place>)> {
    let port = model.family().mlx_port()?;
    let spec = model.spec();
    let forms = Vec::from_iter(spec.weights.iter().map(|weight| own_form(port, spec, weight)));
    let (names, transforms): (Vec<_>, Vec<_>) = forms.iter().cloned().map(Option::unzip).unzip();
    let transforms = Vec::from_iter(transforms.into_iter().map(Option::unwrap_or_default));
    let drops_head = port.drops_head(model.is_tied);
    let (mut tensors, mut places) =
        Conversion { model, names, transforms: &transforms, drops_head }.convert(stored)?;
    let mut waiting: HashMap<_, _> = stored.iter().map(|tensor| (&tensor.name, tensor)).collect();
    let as_stored = places.iter_mut().zip(&forms).filter(|(_, form)| form.is_none());
    for (place, _) in as_stored {
        let name = renamed(port, spec, &place.tensor);
        if let Some(tensor) = waiting.remove(&place.tensor) {
            let stored_name = Some(tensor.name_in_file().into());
            let name = name.clone();
            tensors.push(Tensor { name, stored_name, tied_to: None, ..tensor.clone() });
        }
        place.tensor = name;
    }
    if drops_head {
        places[spec.head_weight()] = places[ModelSpec::EMBEDDING].clone();
    }
    tensors.sort_by(|a, b| (a.file, &a.name).cmp(&(b.file, &b.name)));
    Ok((tensors, places))
}

/// Replaces the checkpoint's stem, which is all before the embedding's module, with mlx-lm's.
fn renamed(port: &MlxPort, spec: &ModelSpec, name: &str) -> String {
    let module = spec.weights[ModelSpec::EMBEDDING].name.trim_end_matches(".weight");
    let stem = &module[..module.rfind('.').map_or(0, |dot| dot + 1)];
    format!("{}{}", port.stem, name.strip_prefix(stem).unwrap_or(name))
}

/// Returns a weight's name in mlx-lm, and the steps that give it its shape there. Returns `None` if
/// mlx-lm takes the tensor as it is stored.
fn own_form(port: &MlxPort, spec: &ModelSpec, weight: &Weight) -> Option<(String, Vec<Transform>)> {
    let name = renamed(port, spec, &weight.name);
    let kind = if weight.is_bias { "bias" } else { "weight" };
    let layer = || format!("{}layers.{}.", port.stem, weight.layer.unwrap_or_default());
    let projection = |[gate, up, down]: [&'static str; 3]| match weight.role {
        Role::Gate => gate,
        Role::Up => up,
        _ => down,
    };
    let by_head = || {
        let heads = heads(spec);
        Transform::Reshape(vec![heads, weight.shape[0] / heads, weight.shape[1]])
    };
    Some(match weight.role {
        _ if weight.expert.is_some() => {
            let (module, _) = name.rsplit_once("experts.")?;
            (format!("{module}{}.{}.{kind}", port.stack, projection(port.projections)), Vec::new())
        }
        Role::Head => (port.head_name(), Vec::new()),
        Role::Gate | Role::Up | Role::Down => {
            let (module, projection) = (port.dense_module?, projection(port.projections));
            (format!("{}{module}.{projection}.{kind}", layer()), Vec::new())
        }
        Role::KeyUp => {
            (layer() + "self_attn.embed_q.weight", vec![by_head(), Transform::Transpose])
        }
        Role::ValueUp => (layer() + "self_attn.unembed_out.weight", vec![by_head()]),
        Role::Convolution if !weight.is_bias => {
            (name, vec![Transform::Reshape([&weight.shape[..], &[1]].concat())])
        }
        _ if port.has_whole_gains && weight.place.steps == [Transform::Map(Function::Add(1.0))] => {
            (name, Vec::new())
        }
        _ => return None,
    })
}

/// Returns the number of heads in latent attention, which is the same in every layer.
fn heads(spec: &ModelSpec) -> u64 {
    let count = spec.steps().find_map(|step| match &step.op {
        Op::Attend { inputs, attention, .. } => Some(inputs.queries.width / attention.head_dim),
        _ => None,
    });
    count.unwrap_or(1) as u64
}

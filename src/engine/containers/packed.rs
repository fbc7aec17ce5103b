//! quantd's own layout inside a safetensors file. `docs/formats.md` is its specification.
//!
//! A quantized tensor `NAME` is stored as `NAME:codes` and `NAME:scales`, and where it has them
//! `NAME:zero_points` and `NAME:global_scale`. Nothing is stored under `NAME` itself, so a loader
//! that does not know the layout misses the tensor instead of reading codes as weights.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::Weights;
use super::safetensors::Array;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::json::Entries;
use crate::engine::base::names::excerpt;
use crate::engine::io::{Content, Part, View};
use crate::engine::scheme::{FloatType, GlobalScale, Layout};
use crate::engine::tensor::{Quantized, Storage, Tensor, check_name_and_shape};

const VERSION_KEY: &str = "quantd.version";
const LAYOUTS_KEY: &str = "quantd.layouts";
const TIES_KEY: &str = "quantd.ties";
const VERSION: &str = "1";

/// Tensors of one scheme and shape share this description.
#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    scheme: String,
    dtype: Dtype,
    shape: Vec<u64>,
    layout: Layout,
}

#[derive(Serialize, Deserialize)]
struct Group {
    #[serde(flatten)]
    kind: Kind,
    tensors: Vec<String>,
}

fn parts(layout: &Layout) -> Vec<(Part, Dtype, Vec<u64>)> {
    let signed_bytes = layout.packing.bits == 8 && layout.value.minifloat().is_none();
    let grid = layout.swapped(layout.grid());
    let mut parts = vec![
        (Part::Data, if signed_bytes { Dtype::I8 } else { Dtype::U8 }, layout.stored_shape()),
        (Part::Scales, layout.scale.dtype(), grid.clone()),
    ];
    if layout.zero_point {
        parts.push((Part::ZeroPoints, Dtype::I8, grid));
    }
    if layout.global != GlobalScale::None {
        parts.push((Part::GlobalScale, Dtype::F32, vec![1]));
    }
    parts
}

pub fn part_name(tensor: &str, part: Part) -> String {
    let suffix = match part {
        Part::Data => "codes",
        Part::Scales => "scales",
        Part::ZeroPoints => "zero_points",
        Part::GlobalScale => "global_scale",
        Part::Minimums => "minimums",
    };
    format!("{tensor}:{suffix}")
}

/// The names under which a shard's index lists a tensor.
pub fn stored_names(tensor: &Tensor) -> Vec<String> {
    let name_of = |(part, _, _)| part_name(&tensor.name, part);
    match tensor.quantized() {
        Some(_) if tensor.tied_to.is_some() => Vec::new(),
        Some(quantized) => parts(&quantized.layout).into_iter().map(name_of).collect(),
        None => vec![tensor.name.clone()],
    }
}

pub fn stored_bytes(layout: &Layout) -> u64 {
    let bytes = |(_, dtype, shape): (Part, Dtype, Vec<u64>)| {
        shape.iter().product::<u64>() * dtype.bitsize() as u64 / 8
    };
    parts(layout).into_iter().map(bytes).sum()
}

pub fn arrays(index: usize, Tensor { name, .. }: &Tensor, layout: &Layout) -> Vec<Array> {
    let array = |(part, dtype, shape)| Array {
        name: part_name(name, part),
        dtype,
        shape,
        content: Content::Tensor(index, part),
    };
    parts(layout).into_iter().map(array).collect()
}

/// The header metadata that describes a file's quantized tensors, each with its scheme's name and
/// its layout, and the tensors that are tied to them.
pub fn metadata<'a>(
    quantized: impl Iterator<Item = (&'a Tensor, String, &'a Layout)>,
    tied: impl Iterator<Item = &'a Tensor>,
) -> Result<BTreeMap<String, String>> {
    let mut kinds = BTreeMap::<Kind, Vec<String>>::new();
    for (tensor, scheme, layout) in quantized {
        let shape = tensor.shape.clone();
        let kind = Kind { scheme, dtype: tensor.dtype, shape, layout: layout.clone() };
        kinds.entry(kind).or_default().push(tensor.name.clone());
    }
    if kinds.is_empty() {
        return Ok(BTreeMap::new());
    }
    let groups: Vec<_> = kinds.into_iter().map(|(kind, tensors)| Group { kind, tensors }).collect();
    let layouts = serde_json::to_string(&groups).map_err(std::io::Error::from)?;
    let mut metadata =
        BTreeMap::from([(VERSION_KEY.into(), VERSION.into()), (LAYOUTS_KEY.into(), layouts)]);
    let ties: BTreeMap<_, _> = tied.map(|tensor| (&tensor.name, &tensor.tied_to)).collect();
    if !ties.is_empty() {
        metadata
            .insert(TIES_KEY.into(), serde_json::to_string(&ties).map_err(std::io::Error::from)?);
    }
    Ok(metadata)
}

fn corrupt(problem: impl std::fmt::Display) -> Error {
    Fault::InvalidHeader.because(format!("the quantd layout in this file is damaged: {problem}"))
}

/// Joins the arrays of each quantized tensor. A file without the layout's metadata is unchanged.
pub fn unpack(mut weights: Weights) -> Result<Weights> {
    let Some(version) = weights.metadata.remove(VERSION_KEY) else { return Ok(weights) };
    if version != VERSION {
        return Err(Fault::UnsupportedLayout.because(format!(
            "the file has version {} of quantd's layout, and this quantd reads version {VERSION}",
            excerpt(&version)
        )));
    }
    let layouts = weights.metadata.remove(LAYOUTS_KEY).unwrap_or_default();
    let groups: Vec<Group> = serde_json::from_str(&layouts).map_err(corrupt)?;
    let mut arrays: HashMap<_, _> =
        weights.tensors.drain(..).map(|t| (t.name.clone(), t)).collect();
    for Group { kind, tensors } in groups {
        for name in tensors {
            weights.tensors.push(join(name, &kind, &mut arrays)?);
        }
    }
    let ties = weights.metadata.remove(TIES_KEY).unwrap_or("{}".into());
    let Entries::<String>(ties) = serde_json::from_str(&ties).map_err(corrupt)?;
    let by_name: HashMap<_, _> =
        weights.tensors.iter().map(|tensor| (&tensor.name, tensor)).collect();
    let tie = |(name, first): (String, String)| {
        check_name_and_shape(&name, &[])?;
        let tensor =
            by_name.get(&first).ok_or_else(|| corrupt(format!("`{name}` is tied to nothing")))?;
        Ok(Tensor { name, tied_to: Some(first), stored_bytes: 0, ..(*tensor).clone() })
    };
    let tied = ties.into_iter().map(tie).collect::<Result<Vec<_>>>()?;
    weights.tensors.extend(tied.into_iter().chain(arrays.into_values()));
    Ok(weights)
}

fn join(name: String, kind: &Kind, arrays: &mut HashMap<String, Tensor>) -> Result<Tensor> {
    let Kind { scheme, dtype, shape, layout } = kind;
    if check_name_and_shape(&name, shape)? != check_name_and_shape(&name, &layout.shape)?
        || FloatType::for_reading(*dtype).is_none()
    {
        return Err(corrupt(format!("the layout of `{name}` does not suit {dtype} {shape:?}")));
    }
    layout.check().map_err(|problem| corrupt(format!("`{name}`: {problem}")))?;
    let mut views = HashMap::<Part, View>::new();
    for (part, dtype, shape) in parts(layout) {
        let stored_name = part_name(&name, part);
        let array = arrays.remove(&stored_name).filter(|it| it.dtype == dtype && it.shape == shape);
        let missing = || corrupt(format!("expected `{stored_name}` as {dtype} {shape:?}"));
        views
            .insert(part, array.as_ref().and_then(Tensor::plain_view).ok_or_else(missing)?.clone());
    }
    let by_line = |view: &View| view.with_axes(layout.scale_axes_by_line());
    let quantized = Quantized {
        layout: layout.clone(),
        scheme: excerpt(scheme),
        codes: views[&Part::Data].clone(),
        scales: by_line(&views[&Part::Scales]),
        zero_points: views.get(&Part::ZeroPoints).map(by_line),
        minimums: None,
        global: views.remove(&Part::GlobalScale),
    };
    let storage = Storage::Quantized(Arc::new(quantized));
    Ok(Tensor::new(name, shape.clone(), *dtype, storage, stored_bytes(layout)))
}

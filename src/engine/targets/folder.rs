//! Lays out a folder of safetensors files, with the files that travel with them.

use std::collections::BTreeMap;
use std::ops::Range;

use ::safetensors::Dtype;
use serde_json::json;

use super::{Request, shards};
use crate::engine::base::error::Result;
use crate::engine::base::json;
use crate::engine::checkpoint::{CONFIG, Checkpoint, InputFile, Quantization};
use crate::engine::containers::safetensors::{self, Array};
use crate::engine::io::{Content, Part, Piece};
use crate::engine::recipe::{Action, OutputFile, PlannedTensor, Served};
use crate::engine::scheme::Layout;
use crate::engine::tensor::Tensor;

/// Returns the arrays that store a quantized tensor, given its position in the plan.
pub type PackedArrays = fn(usize, &Tensor, &Layout) -> Vec<Array>;

pub fn tensor_bytes(tensor: &Tensor, action: &Action, packing: PackedArrays) -> u64 {
    arrays(0, tensor, action, packing).iter().map(Array::bytes).sum()
}

fn arrays(index: usize, tensor: &Tensor, action: &Action, packing: PackedArrays) -> Vec<Array> {
    let dtype = match action {
        Action::Drop | Action::Tie | Action::Blocks(_) => return Vec::new(),
        Action::Quantize(recipe) => return packing(index, tensor, &recipe.layout),
        Action::Keep => tensor.dtype,
        Action::Convert(float) => float.dtype(),
    };
    let content = Content::Tensor(index, Part::Data);
    vec![Array { name: tensor.name.clone(), dtype, shape: tensor.shape.clone(), content }]
}

fn scale_arrays(served: &[Served], tensors: &Range<usize>) -> impl Iterator<Item = Array> {
    served.iter().enumerate().flat_map(move |(index, served)| {
        served.scales.iter().filter(|scale| tensors.contains(&scale.beside)).map(move |scale| {
            Array {
                name: scale.name.clone(),
                dtype: Dtype::F32,
                shape: vec![1],
                content: Content::ActivationScale(index),
            }
        })
    })
}

/// Copies the input's side files, with `config`, if given, in place of `config.json`.
pub fn side_files(
    checkpoint: &Checkpoint,
    config: Option<Vec<u8>>,
) -> impl Iterator<Item = OutputFile> {
    checkpoint.side_files.iter().map(move |InputFile { path, source }| {
        let piece = match &config {
            Some(config) if path == CONFIG => Piece::literal(config.clone()),
            _ => Piece::copy_of(source.clone()),
        };
        OutputFile::side_file(path, piece)
    })
}

/// Returns `None` if the configuration mentions no quantization.
pub fn config_without_quantization(checkpoint: &Checkpoint) -> Option<Vec<u8>> {
    let mut config = checkpoint.config.clone()?;
    let settings = config.as_object_mut()?;
    let is_mlx = checkpoint.quantization == Quantization::MLX;
    let own = is_mlx.then(|| settings.remove("quantization")).flatten();
    settings.remove("quantization_config").or(own).map(|_| json::to_pretty_bytes(&config))
}

/// Lays out the weight files, and an index if there are several. `describe` gives a file's
/// metadata. The scales of `served` activations go into the same file as their layers.
pub fn shards(
    tensors: &[PlannedTensor],
    Request { checkpoint, options, .. }: &Request,
    packing: PackedArrays,
    served: &[Served],
    describe: fn(&[PlannedTensor]) -> Result<BTreeMap<String, String>>,
) -> Result<Vec<OutputFile>> {
    let ranges = shards::ranges(tensors.chunk_by(|a, b| a.tensor.file == b.tensor.file), options)?;
    let count = ranges.len();
    let mut files = Vec::new();
    let mut weight_map = BTreeMap::new();
    let mut total_size = 0;
    for (number, range) in (1..).zip(ranges) {
        let path = shards::path(number, count, "safetensors");
        let arrays: Vec<_> = (range.clone())
            .flat_map(|index| {
                arrays(index, &tensors[index].tensor, &tensors[index].action, packing)
            })
            .chain(scale_arrays(served, &range))
            .collect();
        total_size += arrays.iter().map(Array::bytes).sum::<u64>();
        weight_map.extend(arrays.iter().map(|array| (array.name.clone(), path.clone())));
        let mut metadata =
            checkpoint.weight_files[tensors[range.start].tensor.file].metadata.clone();
        metadata.extend(describe(&tensors[range.clone()])?);
        files.push(OutputFile {
            path,
            pieces: safetensors::assemble(arrays, &metadata)?,
            tensors: range,
        });
    }
    if count > 1 {
        let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
        files.push(OutputFile::side_file(
            "model.safetensors.index.json",
            Piece::literal(json::to_pretty_bytes(&index)),
        ));
    }
    Ok(files)
}

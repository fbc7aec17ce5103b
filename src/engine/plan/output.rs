//! Lays out the files of the result.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};

use super::{Action, OutputFile, PlannedTensor};
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::json;
use crate::engine::checkpoint::{CONFIG, Checkpoint};
use crate::engine::containers::packed;
use crate::engine::containers::safetensors::{self, Array};
use crate::engine::io::{Content, Part, Piece};
use crate::engine::options::{Format, Options};
use crate::engine::targets::{burnpack, compressed, gguf};
use crate::engine::tensor::Tensor;

const MAX_SHARDS: usize = 1000;

pub fn tensor_bytes(tensor: &Tensor, action: &Action, format: Format) -> u64 {
    match action {
        Action::Blocks(recipe) => recipe.kind.bytes_for(tensor.elements()),
        _ => arrays(0, tensor, action, format).iter().map(Array::bytes).sum(),
    }
}

fn arrays(index: usize, tensor: &Tensor, action: &Action, format: Format) -> Vec<Array> {
    let dtype = match action {
        Action::Drop | Action::Tie | Action::Blocks(_) => return Vec::new(),
        Action::Quantize(recipe) if format == Format::CompressedTensors => {
            return compressed::arrays(index, &tensor.name, &recipe.layout);
        }
        Action::Quantize(recipe) => return packed::arrays(index, &tensor.name, &recipe.layout),
        Action::Keep => tensor.dtype,
        Action::Convert(float) => float.dtype(),
    };
    let content = Content::Tensor(index, Part::Data);
    vec![Array { name: tensor.name.clone(), dtype, shape: tensor.shape.clone(), content }]
}

pub fn lay_out(
    tensors: &[PlannedTensor],
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<Vec<OutputFile>> {
    let mut files = match options.format {
        Format::Gguf => return gguf_files(tensors, checkpoint),
        Format::Burnpack => {
            let pieces = burnpack::assemble(tensors, &checkpoint.weight_files)?;
            vec![OutputFile { path: "model.bpk".into(), pieces, tensors: 0..tensors.len() }]
        }
        Format::Safetensors | Format::CompressedTensors => shards(tensors, checkpoint, options)?,
    };
    for file in &checkpoint.side_files {
        let piece = match &checkpoint.config {
            Some(config) if file.path == CONFIG && options.format == Format::CompressedTensors => {
                Piece::literal(json::to_pretty_bytes(&compressed::config_file(
                    config, tensors, options,
                )))
            }
            Some(config) if file.path == CONFIG && config.get("quantization_config").is_some() => {
                Piece::literal(json::to_pretty_bytes(&without_quantization(config)))
            }
            _ => Piece::copy_of(file.source.clone()),
        };
        files.push(side_file(&file.path, piece));
    }
    Ok(files)
}

/// The file holds what the other side files said, except the licence.
fn gguf_files(tensors: &[PlannedTensor], checkpoint: &Checkpoint) -> Result<Vec<OutputFile>> {
    const PATH: &str = "model.gguf";
    let Some(metadata) = &checkpoint.gguf else { return Ok(Vec::new()) };
    let weights = OutputFile {
        path: PATH.into(),
        pieces: gguf::assemble(tensors, metadata)?,
        tensors: 0..tensors.len(),
    };
    let modelfile =
        side_file("Modelfile", Piece::literal(gguf::modelfile(PATH, metadata).into_bytes()));
    let is_legal = |path: &str| {
        ["licen", "notice", "use_policy"].iter().any(|start| path.to_lowercase().starts_with(start))
    };
    let legal = checkpoint.side_files.iter().filter(|file| is_legal(&file.path));
    Ok([weights, modelfile]
        .into_iter()
        .chain(legal.map(|file| side_file(&file.path, Piece::copy_of(file.source.clone()))))
        .collect())
}

fn side_file(path: &str, piece: Piece) -> OutputFile {
    OutputFile { path: path.to_owned(), pieces: vec![piece], tensors: 0..0 }
}

fn without_quantization(config: &Value) -> Value {
    let mut config = config.clone();
    config.as_object_mut().map(|config| config.remove("quantization_config"));
    config
}

/// The tensors of each input file, in runs of at most `limit` bytes or of one tensor. A file with
/// ties stays whole, since a tie names a tensor of its own file.
fn shard_ranges(tensors: &[PlannedTensor], limit: u64) -> Vec<Range<usize>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    for file in tensors.chunk_by(|a, b| a.tensor.file == b.tensor.file) {
        let has_ties = file.iter().any(|planned| matches!(planned.action, Action::Tie));
        let (mut start, mut bytes) = (end, 0);
        for size in file.iter().map(|planned| planned.output_bytes) {
            if !has_ties && bytes > 0 && size > 0 && bytes + size > limit {
                ranges.push(start..end);
                (start, bytes) = (end, 0);
            }
            (end, bytes) = (end + 1, bytes + size);
        }
        if file.iter().any(|planned| !matches!(planned.action, Action::Drop)) {
            ranges.push(start..end);
        }
    }
    ranges
}

/// The weight files, and an index if there are several.
fn shards(
    tensors: &[PlannedTensor],
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<Vec<OutputFile>> {
    let ranges = shard_ranges(tensors, options.max_shard_bytes.unwrap_or(u64::MAX));
    if options.max_shard_bytes.is_some() && ranges.len() > MAX_SHARDS {
        let problem = format!("it makes {} files; the limit is {MAX_SHARDS}", ranges.len());
        return Err(invalid("max_shard_bytes", problem));
    }
    let (count, mut files, mut weight_map) = (ranges.len(), Vec::new(), BTreeMap::new());
    for (number, range) in (1..).zip(ranges) {
        let path = match count {
            1 => "model.safetensors".to_owned(),
            _ => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        let arrays: Vec<_> = (range.clone())
            .flat_map(|index| {
                arrays(index, &tensors[index].tensor, &tensors[index].action, options.format)
            })
            .collect();
        weight_map.extend(arrays.iter().map(|array| (array.name.clone(), path.clone())));
        let mut metadata =
            checkpoint.weight_files[tensors[range.start].tensor.file].metadata.clone();
        match options.format {
            Format::CompressedTensors => metadata.extend([("format".into(), "pt".into())]),
            _ => metadata.extend(layout_metadata(&tensors[range.clone()])?),
        }
        files.push(OutputFile {
            path,
            pieces: safetensors::assemble(arrays, &metadata)?,
            tensors: range,
        });
    }
    if count > 1 {
        let total_size: u64 = tensors.iter().map(|planned| planned.output_bytes).sum();
        let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
        files.push(side_file(
            "model.safetensors.index.json",
            Piece::literal(json::to_pretty_bytes(&index)),
        ));
    }
    Ok(files)
}

fn layout_metadata(tensors: &[PlannedTensor]) -> Result<BTreeMap<String, String>> {
    let quantized = tensors.iter().filter_map(|planned| {
        let recipe = planned.recipe()?;
        Some((&planned.tensor, recipe.scheme.to_string(), &recipe.layout))
    });
    let tied = tensors.iter().filter(|planned| matches!(planned.action, Action::Tie));
    packed::metadata(quantized, tied.map(|planned| &planned.tensor))
}

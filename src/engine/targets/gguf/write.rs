//! Lays out a GGUF file. Every size follows from the plan, so the header can go first.

use std::ops::Range;

use safetensors::Dtype;

use crate::engine::base::error::{Fault, Result};
use crate::engine::containers::gguf::{
    Encode, MAGIC, MAX_NAME_BYTES, MAX_RANK, Metadata, Stored, TYPE_IDS, VERSION, nvfp4,
};
use crate::engine::io::{Content, Part, Piece};
use crate::engine::recipe::{Action, OutputFile, PlannedTensor};
use crate::engine::scheme::BlockType;
use crate::engine::targets::shards;
use crate::engine::tensor::Tensor;

/// Returns the size of the global scales that follow a tensor, as a tensor of their own.
pub fn scale_bytes(tensor: &Tensor, action: &Action) -> u64 {
    let has_any = matches!(action, Action::Blocks(recipe) if recipe.kind == BlockType::Nvfp4);
    if has_any { 4 * nvfp4::scale_count(&tensor.shape) } else { 0 }
}

pub fn is_nvfp4(planned: &PlannedTensor) -> bool {
    scale_bytes(&planned.tensor, &planned.action) > 0
}

/// On Blackwell, llama.cpp would otherwise round the inputs of NVFP4 matrices to 4 bits.
pub fn describe_activations(metadata: &mut Metadata, tensors: &[PlannedTensor]) {
    let names = tensors.iter().filter(|it| is_nvfp4(it)).map(|it| it.tensor.name.as_str());
    let names = Vec::from_iter(names);
    if !names.is_empty() {
        metadata.set("general.tensor_extra.prec_a4", vec![false; names.len()]);
        metadata.set("general.tensor_extra.name", names);
    }
}

/// Lays out one file for each range. The first has the model's metadata, as in llama.cpp's splits.
pub fn files(
    tensors: &[PlannedTensor],
    ranges: Vec<Range<usize>>,
    metadata: &Metadata,
) -> Result<Vec<OutputFile>> {
    let count = ranges.len();
    let written = tensors.iter().filter(|planned| planned.is_written());
    let written: usize = written.map(|planned| 1 + usize::from(is_nvfp4(planned))).sum();
    let file = |(number, range): (usize, Range<usize>)| {
        let pairs = metadata.0.iter().filter(|(key, _)| number == 0 || *key == "general.alignment");
        let mut metadata =
            Metadata(pairs.map(|(key, value)| (key.clone(), value.clone())).collect());
        if count > 1 {
            metadata.set("split.no", number as u16);
            metadata.set("split.count", count as u16);
            metadata.set("split.tensors.count", written as i32);
        }
        let pieces = assemble(tensors, range.clone(), &metadata)?;
        Ok(OutputFile { path: shards::path(number + 1, count, "gguf"), pieces, tensors: range })
    };
    ranges.into_iter().enumerate().map(file).collect()
}

pub fn assemble(
    tensors: &[PlannedTensor],
    range: Range<usize>,
    metadata: &Metadata,
) -> Result<Vec<Piece>> {
    let alignment = metadata.alignment();
    let mut descriptions = Vec::new();
    let mut data = Vec::new();
    let padding =
        |bytes: u64| Piece::literal(vec![0; (bytes.next_multiple_of(alignment) - bytes) as usize]);
    let mut offset = 0u64;
    for (index, PlannedTensor { tensor, action, output_bytes, .. }) in
        range.clone().zip(&tensors[range])
    {
        let stored = match action {
            Action::Drop | Action::Tie => continue,
            Action::Blocks(recipe) => Stored::Blocks(recipe.kind),
            Action::Convert(float) => Stored::Plain(float.dtype()),
            Action::Keep | Action::Quantize(_) => Stored::Plain(tensor.dtype),
        };
        let mut add = |name: &str, shape: &[u64], stored, bytes, part| {
            let fits = name.len() <= MAX_NAME_BYTES && shape.len() <= MAX_RANK;
            let Some((type_id, _)) = TYPE_IDS.iter().find(|(_, known)| fits && *known == stored)
            else {
                return Err(Fault::UnsupportedTensor.because(format!(
                    "GGUF cannot hold `{name}` ({}): it takes floats and signed integers, {MAX_RANK} dimensions and names of {MAX_NAME_BYTES} bytes",
                    tensor.dtype
                )));
            };
            name.encode(&mut descriptions);
            (shape.len() as u32).encode(&mut descriptions);
            shape.iter().rev().for_each(|extent| extent.encode(&mut descriptions));
            type_id.encode(&mut descriptions);
            offset.encode(&mut descriptions);
            data.extend([Piece { bytes, content: Content::Tensor(index, part) }, padding(bytes)]);
            offset += bytes.next_multiple_of(alignment);
            Ok(())
        };
        let scales = scale_bytes(tensor, action);
        add(&tensor.name, &tensor.shape, stored, output_bytes - scales, Part::Data)?;
        if scales > 0 {
            let name = nvfp4::scale_name(&tensor.name);
            add(&name, &[scales / 4], Stored::Plain(Dtype::F32), scales, Part::GlobalScale)?;
        }
    }
    let mut header = MAGIC.to_vec();
    VERSION.encode(&mut header);
    (data.len() as u64 / 2).encode(&mut header);
    (metadata.0.len() as u64).encode(&mut header);
    // Tools that read only the start of a file look for the architecture there.
    let mut pairs: Vec<_> = metadata.0.iter().collect();
    pairs.sort_by_key(|(key, _)| !key.starts_with("general."));
    for (key, value) in pairs {
        key.as_str().encode(&mut header);
        header.extend(value);
    }
    header.extend(descriptions);
    let padded = padding(header.len() as u64);
    Ok([Piece::literal(header), padded].into_iter().chain(data).collect())
}

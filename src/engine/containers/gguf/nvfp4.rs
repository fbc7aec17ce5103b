//! Reads NVFP4, whose global scales are a tensor of their own.
//!
//! A block has 64 weights in four groups: a UE4M3 scale for each, and then 8 bytes for each. Byte `j`
//! of a group has the codes `j` and `j + 8`.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use safetensors::Dtype;

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::io::{Axis, Source, View};
use crate::engine::scheme::{
    BlockShape, BlockType, GlobalScale, Layout, Packing, ScaleType, ValueType,
};
use crate::engine::tensor::{Quantized, Storage, Tensor};

const SHAPE: BlockShape = BlockType::Nvfp4.shape();
const CODE_BYTES: usize = SHAPE.weights / 2;

/// Returns the name of the tensor that holds a weight's global scales.
pub fn scale_name(weight: &str) -> String {
    format!("{}.scale", weight.trim_end_matches(".weight"))
}

/// A matrix has one global scale, and a stack has one for each expert.
pub fn scale_count(shape: &[u64]) -> u64 {
    shape.iter().rev().skip(2).product()
}

/// Moves each NVFP4 tensor's global scales into it, and drops those that are for its activations.
pub fn join_scales(tensors: &mut Vec<Tensor>) -> Result<()> {
    let is_nvfp4 =
        |tensor: &&Tensor| matches!(tensor.storage, Storage::Blocks(BlockType::Nvfp4, _));
    let names = tensors.iter().filter(is_nvfp4).map(|tensor| scale_name(&tensor.name));
    let names = names.flat_map(|name| [name.replace(".scale", ".input_scale"), name]);
    let mut scales: HashMap<_, _> = names.map(|name| (name, None)).collect();
    for tensor in std::mem::take(tensors) {
        match scales.get_mut(&tensor.name) {
            Some(slot) => *slot = Some(tensor),
            None => tensors.push(tensor),
        }
    }
    for tensor in tensors.iter_mut().filter(|tensor| tensor.elements() > 0) {
        let Storage::Blocks(BlockType::Nvfp4, bytes) = &tensor.storage else { continue };
        let scale = scales.remove(&scale_name(&tensor.name)).flatten();
        let global = scale.as_ref().map(|scale| view_of(scale, tensor)).transpose()?;
        tensor.storage = Storage::Quantized(Arc::new(quantized(bytes, &tensor.shape, global)));
        tensor.stored_bytes += scale.map_or(0, |scale| scale.stored_bytes);
    }
    Ok(())
}

fn view_of(scale: &Tensor, weight: &Tensor) -> Result<View> {
    let count = scale_count(&weight.shape);
    let fits = scale.dtype == Dtype::F32 && scale.elements() == count && weight.shape.len() <= 3;
    scale.plain_view().filter(|_| fits).cloned().ok_or_else(|| {
        let name = excerpt(&scale.name);
        Fault::UnsupportedTensor.because(format!("`{name}` has to hold {count} scales in F32"))
    })
}

fn quantized(bytes: &View, shape: &[u64], global: Option<View>) -> Quantized {
    let mut block = vec![1; shape.len()];
    block[shape.len() - 1] = SHAPE.group as u64;
    let layout = Layout {
        value: ValueType::E2M1,
        shape: shape.to_vec(),
        block,
        scale: ScaleType::Ue4m3,
        global: if global.is_some() { GlobalScale::Multiply } else { GlobalScale::None },
        zero_point: false,
        minimum: false,
        packing: Packing::dense(4, 1),
    };
    let blocks = Axis { len: bytes.elements() / SHAPE.bytes as u64, stride: SHAPE.bytes as u64 };
    let codes = Arc::new(CodesInOrder(bytes.clone()));
    Quantized {
        scheme: BlockType::Nvfp4.to_string(),
        codes: View::contiguous(codes, 0, 8, &[layout.code_bytes()]),
        scales: bytes.with_axes(vec![blocks, Axis { len: SHAPE.groups() as u64, stride: 1 }]),
        zero_points: None,
        minimums: None,
        global,
        layout,
    }
}

/// The blocks' codes, with neighbours in one byte.
struct CodesInOrder(View);

impl Source for CodesInOrder {
    fn size(&self) -> u64 {
        self.0.elements() / SHAPE.bytes as u64 * CODE_BYTES as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (first, skipped) = (offset / CODE_BYTES as u64, offset as usize % CODE_BYTES);
        let count = (skipped + buffer.len()).div_ceil(CODE_BYTES);
        let bytes = self.0.read_vec(first * SHAPE.bytes as u64, count * SHAPE.bytes)?;
        let groups = (bytes.chunks(SHAPE.bytes))
            .flat_map(|block| block[SHAPE.groups()..].chunks(SHAPE.group / 2));
        let pairs = groups.flat_map(|group| {
            let half = |shift: u8| {
                group.chunks(2).map(move |two| two[0] >> shift & 15 | two[1] >> shift << 4)
            };
            half(0).chain(half(4))
        });
        buffer.iter_mut().zip(pairs.skip(skipped)).for_each(|(byte, pair)| *byte = pair);
        Ok(())
    }
}

//! Lays out a Burnpack file.

use std::collections::BTreeMap;

use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::WeightFile;
use crate::engine::containers::burnpack::types::{
    BlockScale, BlockSize, DataType, Descriptor, Header, QuantMode, QuantScheme, QuantStore, Upper,
};
use crate::engine::containers::burnpack::{
    ALIGNMENT, MAGIC, MAX_BLOCK_EXTENT, MAX_BLOCK_RANK, MAX_CBOR_BYTES, PREFIX_BYTES, VERSION,
};
use crate::engine::io::{Content, Part, Piece};
use crate::engine::recipe::{Action, PlannedTensor, Recipe};
use crate::engine::scheme::{GlobalScale, Packing, ScaleType};
use crate::engine::tensor::burn::PlainType;

/// Burn's reader has these limits by default.
const MAX_TENSORS: usize = 100_000;
const MAX_TENSOR_BYTES: u64 = 10 << 30;

fn significant(block: &[u64]) -> &[u64] {
    &block[block.iter().take_while(|&&extent| extent == 1).count()..]
}

pub fn can_hold_block(block: &[u64]) -> bool {
    significant(block).len() <= MAX_BLOCK_RANK
        && block.iter().all(|&extent| extent <= MAX_BLOCK_EXTENT)
}

/// Lays out one file for all of `tensors`, with the metadata of all of `inputs`.
pub fn assemble(tensors: &[PlannedTensor], inputs: &[WeightFile]) -> Result<Vec<Piece>> {
    let mut header = Header {
        tensors: BTreeMap::new(),
        metadata: inputs.iter().flat_map(|file| file.metadata.clone()).collect(),
        scalars: inputs.iter().flat_map(|file| file.burn_scalars.clone()).collect(),
    };
    let (mut pieces, mut end) = (Vec::new(), 0u64);
    for (index, planned) in tensors.iter().enumerate() {
        let Some((dtype, parts)) = stored_form(planned)? else { continue };
        let start = end.next_multiple_of(ALIGNMENT);
        pieces.push(Piece::literal(vec![0; (start - end) as usize]));
        end = start + planned.output_bytes;
        let piece = |(part, bytes)| Piece { bytes, content: Content::Tensor(index, part) };
        pieces.extend(parts.into_iter().map(piece));
        let tensor = &planned.tensor;
        let descriptor = Descriptor {
            dtype,
            shape: tensor.shape.clone(),
            data_offsets: (start, end),
            param_id: tensor.burn.param_id,
            unknown: BTreeMap::new(),
        };
        header.tensors.insert(&tensor.name, descriptor);
    }
    let mut cbor = Vec::new();
    ciborium::into_writer(&header, &mut cbor).map_err(std::io::Error::other)?;
    if header.tensors.len() > MAX_TENSORS || cbor.len() as u64 > MAX_CBOR_BYTES {
        return Err(Fault::LimitExceeded.because(format!(
            "Burnpack holds up to {MAX_TENSORS} tensors and {MAX_CBOR_BYTES} bytes of header; use format=safetensors"
        )));
    }
    let mut start =
        [MAGIC, &VERSION.to_le_bytes(), &(cbor.len() as u32).to_le_bytes(), &cbor].concat();
    start.resize((PREFIX_BYTES + cbor.len() as u64).next_multiple_of(ALIGNMENT) as usize, 0);
    pieces.insert(0, Piece::literal(start));
    Ok(pieces)
}

type StoredForm = (DataType, Vec<(Part, u64)>);

fn stored_form(planned: &PlannedTensor) -> Result<Option<StoredForm>> {
    let PlannedTensor { tensor, action, output_bytes, .. } = planned;
    let refuse = |what: &str| {
        let name = &tensor.name;
        Fault::UnsupportedTensor
            .because(format!("Burnpack cannot hold `{name}`: {what}; use format=safetensors"))
    };
    if *output_bytes > MAX_TENSOR_BYTES {
        return Err(refuse("it is over 10 GiB"));
    }
    let plain = match action {
        Action::Drop | Action::Tie | Action::Blocks(_) => return Ok(None),
        Action::Quantize(recipe) => {
            let layout = &recipe.layout;
            let mut parts =
                vec![(Part::Data, layout.code_bytes()), (Part::Scales, layout.scale_bytes())];
            parts.extend((layout.global != GlobalScale::None).then_some((Part::GlobalScale, 4)));
            return Ok(Some((DataType::QFloat(scheme_of(recipe)), parts)));
        }
        Action::Convert(float) => PlainType::of(float.dtype()),
        Action::Keep => tensor.burn.dtype.or(PlainType::of(tensor.dtype)),
    };
    let plain = plain.ok_or_else(|| refuse(&format!("it has no {} type", tensor.dtype)))?;
    Ok(Some((DataType::Plain(plain), vec![(Part::Data, *output_bytes)])))
}

fn scheme_of(recipe: &Recipe) -> QuantScheme {
    let layout = &recipe.layout;
    let store = match layout.packing {
        Packing { word_bytes: 4, axis, .. } => QuantStore::PackedU32(axis),
        Packing::BYTES => QuantStore::Native,
        Packing { axis, .. } => QuantStore::PackedNative(axis),
    };
    let (tensor, block) = if recipe.per_tensor {
        (Some(Upper(layout.scale)), None)
    } else {
        let extents = significant(&layout.block);
        let storage =
            std::array::from_fn(|axis| extents.get(axis).map_or(1, |&extent| extent as u8));
        let size = BlockSize { storage, len: extents.len() as u8 };
        let global = (layout.global != GlobalScale::None).then_some(Upper(ScaleType::F32));
        (global, Some(BlockScale { size, dtype: Upper(layout.scale) }))
    };
    QuantScheme { value: Upper(layout.value), store, mode: QuantMode::Symmetric, tensor, block }
}

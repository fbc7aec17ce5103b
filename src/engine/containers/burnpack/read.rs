//! Reads a Burnpack file's header.

use std::sync::Arc;

use ciborium::Value;
use safetensors::Dtype;

use super::types::{Descriptor, Header, QuantMode, QuantScheme, QuantStore};
use super::{ALIGNMENT, PREFIX_BYTES, VERSION};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::json::Entries;
use crate::engine::base::names::{self, excerpt};
use crate::engine::containers::{Weights, header_too_large, truncated};
use crate::engine::io::{Source, SourceExt, View};
use crate::engine::scheme::{GlobalScale, Layout, Packing, ScaleType, ValueType};
use crate::engine::tensor::burn::{Identity, PlainType};
use crate::engine::tensor::{Quantized, Storage, Tensor, check_name_and_shape};

/// A byte of CBOR can become 32 in memory. This is room for Burn's limit of 100,000 tensors.
pub const MAX_CBOR_BYTES: u64 = 32 << 20;

fn invalid(problem: impl std::fmt::Display) -> Error {
    Fault::InvalidHeader
        .because(format!("the Burnpack header is not valid: {}", excerpt(&problem.to_string())))
}

pub fn read(source: &Arc<dyn Source>) -> Result<Weights> {
    let size = source.size();
    let [_, _, _, _, v0, v1, l0, l1, l2, l3] = source.read_up_to(0, PREFIX_BYTES)?[..] else {
        return Err(truncated(size, PREFIX_BYTES));
    };
    let version = u16::from_le_bytes([v0, v1]);
    let length = u32::from_le_bytes([l0, l1, l2, l3]).into();
    if version != VERSION {
        let message =
            format!("the file is Burnpack version {version}; quantd reads version {VERSION}");
        return Err(Fault::UnsupportedLayout.because(message));
    }
    if length > MAX_CBOR_BYTES {
        return Err(header_too_large(length, MAX_CBOR_BYTES));
    }
    if PREFIX_BYTES + length > size {
        return Err(truncated(size, PREFIX_BYTES + length));
    }
    let cbor = source.read_up_to(PREFIX_BYTES, length)?;
    let header: Header<Entries<Descriptor<Value>>> =
        ciborium::from_reader(&cbor[..]).map_err(invalid)?;
    let data_start = (PREFIX_BYTES + length).next_multiple_of(ALIGNMENT);

    let mut descriptors = header.tensors.0;
    descriptors.sort_by_key(|(_, descriptor)| descriptor.data_offsets);
    let (mut tensors, mut covered) = (Vec::<Tensor>::new(), 0);
    for (name, descriptor) in descriptors {
        let (start, end) = descriptor.data_offsets;
        if data_start.saturating_add(end.max(start)) > size {
            return Err(truncated(size, data_start.saturating_add(end.max(start))));
        }
        let tensor = read_tensor(name, descriptor, source, data_start + start)?;
        if start < covered || end.checked_sub(start) != Some(tensor.stored_bytes) {
            return Err(Fault::InvalidOffsets.because(format!(
                "tensor `{}` takes {} bytes, but its offsets {start} to {end} differ or overlap another's",
                tensor.name, tensor.stored_bytes
            )));
        }
        covered = end;
        tensors.push(tensor);
    }
    let Header { metadata, scalars: burn_scalars, .. } = header;
    Ok(Weights { tensors, metadata, burn_scalars, ..Weights::default() })
}

fn read_tensor(
    name: String,
    descriptor: Descriptor<Value>,
    source: &Arc<dyn Source>,
    offset: u64,
) -> Result<Tensor> {
    let Descriptor { dtype, shape, param_id, unknown, .. } = descriptor;
    check_name_and_shape(&name, &shape)?;
    let unsupported =
        |problem: String| Fault::UnsupportedLayout.because(format!("tensor `{name}` {problem}"));
    if !unknown.is_empty() {
        let fields = names::list(&unknown.into_keys().collect::<Vec<_>>());
        return Err(unsupported(format!(
            "has {fields}: storage-tiled and other extended layouts are not supported"
        )));
    }
    let Some([(_, scheme)]) = dtype.as_map().map(Vec::as_slice).filter(|map| is_quantized(map))
    else {
        let plain: PlainType = dtype
            .deserialized()
            .map_err(|error| unsupported(format!("has an unknown type: {error}")))?;
        let tensor = Tensor::plain(name, shape, plain.dtype(), source, offset);
        return Ok(Tensor { burn: Identity { param_id, dtype: Some(plain) }, ..tensor });
    };
    let scheme = scheme.deserialized().map_err(|error| {
        let error = excerpt(&error.to_string());
        unsupported(format!(
            "has a QFloat scheme that is storage-tiled or not Burn 0.23's: {error}"
        ))
    })?;
    let layout = layout_of(scheme, &shape).map_err(unsupported)?;
    let (code_bytes, scale_bytes) = (layout.code_bytes(), layout.scale_bytes());
    let view = |start, bits, len| View::contiguous(source.clone(), offset + start, bits, &[len]);
    let global =
        (layout.global != GlobalScale::None).then(|| view(code_bytes + scale_bytes, 32, 1));
    let stored_bytes = code_bytes + scale_bytes + if global.is_some() { 4 } else { 0 };
    let quantized = Quantized {
        scheme: layout.value.to_string(),
        codes: view(0, 8, code_bytes),
        scales: view(code_bytes, layout.scale.bits(), 0).with_axes(layout.scale_axes_by_line()),
        zero_points: None,
        minimums: None,
        global,
        layout,
    };
    let tensor =
        Tensor::new(name, shape, Dtype::F32, Storage::Quantized(Arc::new(quantized)), stored_bytes);
    Ok(Tensor { burn: Identity { param_id, dtype: None }, ..tensor })
}

fn is_quantized(variant: &[(Value, Value)]) -> bool {
    matches!(variant, [(Value::Text(tag), _)] if tag == "QFloat")
}

fn layout_of(scheme: QuantScheme, shape: &[u64]) -> Result<Layout, String> {
    if scheme.mode == QuantMode::Lookup {
        return Err("uses lookup quantization, whose table Burnpack does not store".into());
    }
    let shape = if shape.is_empty() { vec![1] } else { shape.to_vec() };
    let value = scheme.value.0;
    let packing = match scheme.store {
        QuantStore::Native => Packing::BYTES,
        QuantStore::PackedNative(axis) if value == ValueType::E2M1 => {
            Packing { axis, ..Packing::dense(4, 1) }
        }
        QuantStore::PackedNative(axis) => Packing { axis, ..Packing::BYTES },
        QuantStore::PackedU32(axis) => Packing { axis, ..Packing::dense(value.bits(), 4) },
    };
    let tensor_scale = scheme.tensor.map(|scale| scale.0);
    let (block, scale, global) = match (scheme.block, tensor_scale) {
        (None, scale) => (shape.clone(), scale.unwrap_or(ScaleType::F32), GlobalScale::None),
        (Some(block), None | Some(ScaleType::F32)) => {
            let extents =
                block.size.storage.get(..block.size.len.into()).filter(|e| e.len() <= shape.len());
            let extents = extents.ok_or("has a block with more axes than the tensor")?;
            let padded =
                std::iter::repeat_n(1, shape.len() - extents.len()).chain(extents.iter().copied());
            let within = padded.zip(&shape).map(|(extent, &len)| len.min(extent.into())).collect();
            let global = tensor_scale.map_or(GlobalScale::None, |_| GlobalScale::Multiply);
            (within, block.dtype.0, global)
        }
        (Some(_), Some(other)) => {
            return Err(format!("has a global scale in {other}; Burn stores only F32"));
        }
    };
    let layout =
        Layout { value, shape, block, scale, global, zero_point: false, minimum: false, packing };
    layout.check().map_err(|problem| format!("cannot be decoded: {problem}"))?;
    Ok(layout)
}

//! Makes a view of a storage from the arguments that PyTorch saved for a tensor.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::pickle::{Id, Pickle, Value, invalid};
use super::walk::PickledTensor;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::io::{Axis, Source, View};
use crate::engine::tensor::{Storage, Tensor, check_name_and_shape};

/// Maps each storage's key to the range of its bytes.
pub type Storages = HashMap<String, Range<u64>>;

/// The element type that a storage class or a `torch.dtype` names.
fn dtype_named(name: &str) -> Result<Dtype> {
    Ok(match name.rsplit('.').next().unwrap_or(name) {
        "DoubleStorage" | "float64" => Dtype::F64,
        "FloatStorage" | "float32" => Dtype::F32,
        "HalfStorage" | "float16" => Dtype::F16,
        "BFloat16Storage" | "bfloat16" => Dtype::BF16,
        "LongStorage" | "int64" => Dtype::I64,
        "IntStorage" | "int32" => Dtype::I32,
        "ShortStorage" | "int16" => Dtype::I16,
        "CharStorage" | "int8" => Dtype::I8,
        "ByteStorage" | "UntypedStorage" | "uint8" => Dtype::U8,
        "BoolStorage" | "bool" => Dtype::BOOL,
        "ComplexFloatStorage" | "complex64" => Dtype::C64,
        "uint16" => Dtype::U16,
        "uint32" => Dtype::U32,
        "uint64" => Dtype::U64,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        "float8_e5m2" => Dtype::F8_E5M2,
        "float8_e8m0fnu" => Dtype::F8_E8M0,
        _ => {
            return Err(Fault::UnsupportedTensor
                .because(format!("the type `{}` has no safetensors equivalent", excerpt(name))));
        }
    })
}

/// The key and element type in a storage's persistent id: ("storage", class, key, device, size).
pub fn storage_id(pickle: &Pickle, id: Id) -> Option<(&str, Result<Dtype>)> {
    match *pickle.list(id)? {
        [_, class, key, _, _] => Some((pickle.text(key)?, dtype_named(pickle.text(class)?))),
        // The oldest files could make one storage a view of another, which is not supported.
        [_, class, key, _, _, view] if pickle.list(view).is_none() => {
            Some((pickle.text(key)?, dtype_named(pickle.text(class)?)))
        }
        _ => None,
    }
}

pub fn rebuild(
    pickle: &Pickle,
    found: &PickledTensor,
    storages: &Storages,
    source: &Arc<dyn Source>,
) -> Result<Tensor> {
    let corrupt = |problem: &str| invalid(format!("tensor `{}` {problem}", found.path));
    let Some(&[storage, offset, shape, strides, ref rest @ ..]) = pickle.list(found.arguments)
    else {
        return Err(corrupt("has too few arguments"));
    };
    let Value::Persistent(id) = pickle.get(storage) else { return Err(corrupt("has no storage")) };
    let (key, mut dtype) =
        storage_id(pickle, *id).ok_or_else(|| corrupt("has a storage of an unknown kind"))?;
    // After `requires_grad` and the hooks may come a type, and flags such as "negated".
    for &extra in rest.iter().skip(2).take(2) {
        match pickle.get(extra) {
            Value::Global(name) => dtype = dtype_named(name),
            Value::Dict(flags) if !flags.is_empty() => {
                return Err(corrupt("is a lazily negated or conjugated view"));
            }
            _ => {}
        }
    }
    let dtype = dtype.map_err(|error| error.in_file(&found.path))?;
    let counts =
        |id| pickle.list(id)?.iter().map(|&item| pickle.count(item)).collect::<Option<Vec<u64>>>();
    let (Some(offset), Some(shape), Some(strides)) =
        (pickle.count(offset), counts(shape), counts(strides))
    else {
        return Err(corrupt("has a negative or missing offset, shape or stride"));
    };
    let elements = check_name_and_shape(&found.path, &shape)?;
    let bytes =
        storages.get(key).ok_or_else(|| corrupt("has a storage that is not in the file"))?;
    if elements == 0 {
        return Ok(Tensor::plain(found.path.clone(), shape, dtype, source, 0));
    }
    let size = dtype.bitsize() as u64 / 8;
    let axes: Vec<_> = (shape.iter().zip(&strides))
        .map(|(&len, &stride)| Axis { len, stride: if len == 1 { 0 } else { stride } })
        .collect();
    let last = axes
        .iter()
        .try_fold(offset, |last, axis| last.checked_add((axis.len - 1).checked_mul(axis.stride)?));
    if strides.len() != shape.len()
        || last.is_none_or(|last| last >= (bytes.end - bytes.start) / size)
    {
        return Err(corrupt("reaches beyond its storage"));
    }
    let offset = bytes.start + offset * size;
    let view = View { source: source.clone(), offset, bits: dtype.bitsize() as u32, axes };
    Ok(Tensor::new(found.path.clone(), shape, dtype, Storage::Plain(view), elements * size))
}

//! Loads a result into candle.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;

use crate::engine::checkpoint::{InputFile, Quantization};
use crate::engine::families::open_checkpoint;
use crate::engine::io::open_file;
use crate::engine::tensor;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why [`load`] failed. Its message names the file and the cause.
#[derive(Debug)]
pub struct LoadError(String);

impl fmt::Display for LoadError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for LoadError {}

/// Reads a result file, or a folder of them, into tensors with their original names and shapes.
///
/// Quantized tensors are decoded to F32. The others keep their type, except where candle lacks it:
/// booleans become `U8`, `I8` becomes `I16`, and `U16` becomes `U32`.
///
/// ```no_run
/// let tensors = quantd::load("model.safetensors", &candle_core::Device::Cpu)?;
/// println!("{:?}", tensors["wte.weight"].shape());
/// # Ok::<(), quantd::LoadError>(())
/// ```
///
/// # Errors
///
/// Fails if the path cannot be read, is no checkpoint, or is in a layout that quantd cannot decode.
pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<HashMap<String, Tensor>, LoadError> {
    let path = path.as_ref();
    load_all(path, device)
        .map_err(|cause| LoadError(format!("cannot load {}: {cause}", path.display())))
}

fn load_all(path: &Path, device: &Device) -> Result<HashMap<String, Tensor>, Cause> {
    let mut paths = vec![path.to_owned()];
    if path.is_dir() {
        let entries = path.read_dir()?.map(|entry| entry.map(|entry| entry.path()));
        paths = entries.collect::<Result<_, _>>()?;
        paths.retain(|path| path.is_file());
    }
    let open = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        open_file(path).map(|source| InputFile { path: name, source })
    };
    let checkpoint =
        open_checkpoint(paths.iter().map(|path| open(path)).collect::<Result<_, _>>()?, None)?;
    if let Quantization::Foreign(tool) = checkpoint.quantization {
        return Err(format!("it was quantized by another tool ({tool})").into());
    }
    let wanted = checkpoint.tensors.iter().filter(|tensor| tensor.unwanted.is_none());
    wanted
        .map(|tensor| Ok((tensor.name_in_file().to_owned(), to_candle(tensor, device)?)))
        .collect()
}

fn to_candle(tensor: &tensor::Tensor, device: &Device) -> Result<Tensor, Cause> {
    let (view, dtype) = tensor.values()?;
    let bytes = view.read_vec(0, view.elements() as usize)?;
    let widen_i8 = |&byte: &u8| i16::from(byte as i8).to_le_bytes();
    let widen_u16 = |&[low, high]: &[u8; 2]| [low, high, 0, 0];
    let unsupported = |_| format!("candle has no {dtype} type for `{}`", tensor.name);
    let (dtype, bytes) = match dtype {
        Dtype::BOOL => (DType::U8, bytes),
        Dtype::I8 => (DType::I16, bytes.iter().flat_map(widen_i8).collect()),
        Dtype::U16 => (DType::U32, bytes.as_chunks().0.iter().flat_map(widen_u16).collect()),
        other => (other.try_into().map_err(unsupported)?, bytes),
    };
    let shape: Vec<usize> = tensor.shape.iter().map(|&len| len as usize).collect();
    if bytes.is_empty() {
        return Ok(Tensor::zeros(shape, dtype, device)?);
    }
    Ok(Tensor::from_raw_buffer(&bytes, dtype, &shape, device)?)
}

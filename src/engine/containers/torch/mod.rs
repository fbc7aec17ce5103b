//! Files from `torch.save`: a pickle that describes tensors as strided views of raw storages.
//!
//! Since PyTorch 1.6 the file is a zip of `NAME/data.pkl` and `NAME/data/KEY`. Before that it was
//! five pickles (a magic number, a version, facts about the machine, the data and the storages'
//! keys), and then each storage after an i64 count of its elements.

mod pickle;
mod select;
mod tensors;
mod walk;

use std::collections::HashMap;
use std::sync::Arc;

use pickle::{Pickle, Value, invalid};
use tensors::Storages;

use super::{Weights, truncated};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Warning, names};
use crate::engine::io::archive::zip::Zip;
use crate::engine::io::{Source, SourceExt};
use crate::engine::tensor::Tensor;

const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// Views can repeat a storage without end. Tied layers do so a few dozen times.
const MAX_EXPANSION: u64 = 64;
const FREE_EXPANSION_BYTES: u64 = 64 << 20;

pub fn is_legacy(start: &[u8]) -> bool {
    // Protocol 4 and later put a frame of 9 bytes before the magic number.
    let has_magic = |at: usize| start.get(at..).is_some_and(|rest| rest.starts_with(LEGACY_MAGIC));
    start.first() == Some(&0x80) && (has_magic(2) || has_magic(11))
}

pub fn read(source: &Arc<dyn Source>, state_key: Option<&str>) -> Result<Weights> {
    let (pickle, storages) =
        if is_legacy(&source.first_bytes()?) { open_legacy(source) } else { open_zip(source) }?;
    let contents = walk::contents(&pickle)?;
    let rebuild = |found| tensors::rebuild(&pickle, found, &storages, source);
    let mut tensors = contents.tensors.iter().map(rebuild).collect::<Result<Vec<_>>>()?;
    let expanded = tensors.iter().fold(0u64, |sum, tensor| sum.saturating_add(tensor.stored_bytes));
    if expanded.saturating_sub(FREE_EXPANSION_BYTES) / MAX_EXPANSION > source.size() {
        return Err(Fault::LimitExceeded.because(format!(
            "its tensors repeat their storage to {expanded} bytes, more than {MAX_EXPANSION} times the file"
        )));
    }
    let mut weights = Weights {
        metadata: [("format".into(), "pt".into())].into(),
        is_pickle: true,
        ..Weights::default()
    };
    select::select(&contents.tensors, &mut tensors, state_key, &mut weights)?;
    if !contents.classes.is_empty() {
        let classes = names::list(&contents.classes.into_iter().collect::<Vec<_>>());
        let message = format!(
            "objects that are not tensors are left out, and none of their code was run: {classes}"
        );
        weights.warnings.push(Warning::new("ignored_objects", message));
    }
    find_ties(&mut tensors);
    Ok(Weights { tensors, ..weights })
}

/// Marks each tensor that is the very same view as an earlier one. Wanted ones go first, so that
/// bytes which an optimizer also refers to are not counted as dropped.
fn find_ties(tensors: &mut [Tensor]) {
    tensors.sort_by_key(|tensor| tensor.unwanted.is_some());
    let mut seen = HashMap::new();
    for tensor in tensors.iter_mut().filter(|tensor| tensor.elements() > 0) {
        let Some(view) = tensor.plain_view() else { continue };
        let axes: Vec<_> = view.axes.iter().map(|axis| (axis.len, axis.stride)).collect();
        let first = seen
            .entry((view.offset, tensor.dtype.to_string(), axes))
            .or_insert(tensor.name.clone());
        if *first != tensor.name {
            (tensor.tied_to, tensor.stored_bytes) = (Some(first.clone()), 0);
        }
    }
}

fn open_zip(source: &Arc<dyn Source>) -> Result<(Pickle, Storages)> {
    let zip = Zip::open(source)?;
    let not_torch = || {
        Fault::UnknownFormat.because("this is a zip archive; send it by itself to have it unpacked")
    };
    let prefix = zip.torch_prefix().ok_or_else(not_torch)?;
    let unsupported = |what: &str| Err(Fault::UnsupportedLayout.because(what));
    let (mut data, mut storages) = (0..0, Storages::new());
    for entry in &zip.entries {
        match entry.name.strip_prefix(prefix).unwrap_or_default() {
            b"data.pkl" => data = zip.stored_range(entry)?,
            b"constants.pkl" => {
                return unsupported(
                    "this is a TorchScript archive; save torch.jit.load(file).state_dict() instead",
                );
            }
            b"byteorder" if source.read_up_to(zip.stored_range(entry)?.start, 3)? == b"big" => {
                return unsupported("the file was saved on a big-endian machine");
            }
            name => {
                if let Some(key) = name.strip_prefix(b"data/") {
                    let key = String::from_utf8_lossy(key).into_owned();
                    storages.insert(key, zip.stored_range(entry)?);
                }
            }
        }
    }
    Ok((Pickle::read(source, data)?, storages))
}

fn open_legacy(source: &Arc<dyn Source>) -> Result<(Pickle, Storages)> {
    let size = source.size();
    let start = (0..3)
        .try_fold(0, |start, _| Pickle::read(source, start..size).map(|pickle| pickle.end))?;
    let data = Pickle::read(source, start..size)?;
    let keys = Pickle::read(source, data.end..size)?;
    let mut element_bytes = HashMap::new();
    for value in data.all() {
        if let Value::Persistent(id) = value
            && let Some((key, dtype)) = tensors::storage_id(&data, *id)
        {
            // The types without a name here are PyTorch's quantized ones, which the walk refuses.
            element_bytes.insert(key, dtype.map_or(1, |dtype| dtype.bitsize() as u64 / 8));
        }
    }
    let (mut storages, mut position) = (Storages::new(), keys.end);
    for &key in keys.list(keys.root).ok_or_else(|| invalid("its list of storages is missing"))? {
        let entry = keys.text(key).and_then(|key| element_bytes.get_key_value(key));
        let (&key, &element_bytes) =
            entry.ok_or_else(|| invalid("it lists a storage that no tensor uses"))?;
        let count = source.read_up_to(position, 8)?.try_into().map_or(0, u64::from_le_bytes);
        let start = position + 8;
        let end = start.saturating_add(count.saturating_mul(element_bytes));
        if end > size {
            return Err(truncated(size, end));
        }
        storages.insert(key.to_owned(), start..end);
        position = end;
    }
    Ok((data, storages))
}

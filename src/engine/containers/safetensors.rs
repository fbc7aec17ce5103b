//! The safetensors container: a u64 length, a JSON header of that length, then the tensors.
//!
//! The `safetensors` crate wants a whole file in memory and lets a repeated name pass, so only its
//! types are used here.

use std::collections::BTreeMap;
use std::sync::Arc;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Weights, header_too_large, truncated};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::json::Entries;
use crate::engine::base::names::excerpt;
use crate::engine::io::{Content, Piece, Source, SourceExt};
use crate::engine::tensor::{Tensor, check_name_and_shape};

const METADATA_KEY: &str = "__metadata__";
/// The safetensors library has the same limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;
/// Keeps one entry's shape from taking more memory than the whole header.
const MAX_ENTRY_BYTES: usize = 8192;

#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: Dtype,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

fn invalid(problem: impl std::fmt::Display) -> Error {
    Fault::InvalidHeader.because(format!("the safetensors header is not valid: {problem}"))
}

pub fn read(source: &Arc<dyn Source>) -> Result<Weights> {
    let size = source.size();
    let prefix = source.read_up_to(0, LENGTH_BYTES)?.try_into();
    let length = u64::from_le_bytes(prefix.map_err(|_| truncated(size, LENGTH_BYTES))?);
    if length > MAX_HEADER_BYTES {
        return Err(header_too_large(length, MAX_HEADER_BYTES));
    }
    let data_start = LENGTH_BYTES + length;
    if data_start > size {
        return Err(truncated(size, data_start));
    }
    let header = source.read_up_to(LENGTH_BYTES, length)?;
    let Entries::<&RawValue>(raw_entries) = serde_json::from_slice(&header).map_err(invalid)?;

    let mut weights = Weights::default();
    let mut entries = Vec::with_capacity(raw_entries.len());
    for (name, raw) in raw_entries {
        if name == METADATA_KEY {
            let metadata: Option<Entries<String>> =
                serde_json::from_str(raw.get()).map_err(|error| {
                    invalid(format!("`{METADATA_KEY}` must map text to text: {error}"))
                })?;
            weights.metadata.extend(metadata.into_iter().flat_map(|entries| entries.0));
        } else {
            entries.push((parse_entry(&name, raw)?, name));
        }
    }
    check_unique(&mut entries)?;
    check_offsets(&mut entries, data_start, size)?;
    weights.tensors = (entries.into_iter())
        .map(|(e, name)| {
            Tensor::plain(name, e.shape, e.dtype, source, data_start + e.data_offsets.0)
        })
        .collect();
    Ok(weights)
}

fn parse_entry(name: &str, raw: &RawValue) -> Result<Entry> {
    let shown = excerpt(name);
    if raw.get().len() > MAX_ENTRY_BYTES {
        return Err(invalid(format!("the entry of `{shown}` is over {MAX_ENTRY_BYTES} bytes")));
    }
    let entry: Entry = serde_json::from_str(raw.get())
        .map_err(|error| invalid(format!("tensor `{shown}`: {error}")))?;
    let Entry { dtype, shape, data_offsets: (start, end) } = &entry;
    let bits = check_name_and_shape(name, shape)? * dtype.bitsize() as u64;
    if !bits.is_multiple_of(8) || end.checked_sub(*start) != Some(bits / 8) {
        return Err(Fault::InvalidOffsets.because(format!(
            "tensor `{name}` has the offsets {start} to {end}, but {dtype} {shape:?} takes {} bytes",
            bits as f64 / 8.0
        )));
    }
    Ok(entry)
}

/// This runs before the offsets are checked, since a repeated entry would overlap itself.
fn check_unique(entries: &mut [(Entry, String)]) -> Result<()> {
    entries.sort_by(|a, b| a.1.cmp(&b.1));
    match entries.windows(2).find(|pair| pair[0].1 == pair[1].1) {
        Some(pair) => Err(Fault::DuplicateTensor.because(format!(
            "the tensor name `{}` is a duplicate; names must be unique",
            pair[0].1
        ))),
        None => Ok(()),
    }
}

/// The tensors have to tile the rest of the file exactly.
fn check_offsets(entries: &mut [(Entry, String)], data_start: u64, size: u64) -> Result<()> {
    entries.sort_by_key(|(entry, _)| entry.data_offsets);
    let (mut covered, mut previous) = (0, "");
    for (Entry { data_offsets: (start, end), .. }, name) in &*entries {
        if *start != covered {
            return Err(Fault::InvalidOffsets.because(if *start < covered {
                format!("tensors `{previous}` and `{name}` have overlapping offsets")
            } else {
                let gap = start - covered;
                format!("the offsets leave a gap of {gap} bytes before tensor `{name}`")
            }));
        }
        (covered, previous) = (*end, name);
    }
    let expected = data_start.saturating_add(covered);
    match size.checked_sub(expected) {
        None => Err(truncated(size, expected)),
        Some(0) => Ok(()),
        Some(extra) => Err(Fault::InvalidOffsets
            .because(format!("{extra} bytes follow the last tensor; the file is damaged"))),
    }
}

/// An array is one entry of a file that is to be written.
pub struct Array {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    pub content: Content,
}

impl Array {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.bitsize() as u64 / 8
    }
}

/// Lays out a file. The format allows no padding, so to keep every array aligned, those whose size
/// is no multiple of 8 go last.
pub fn assemble(mut arrays: Vec<Array>, metadata: &BTreeMap<String, String>) -> Result<Vec<Piece>> {
    #[derive(Serialize)]
    struct Header<'a> {
        #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
        metadata: &'a BTreeMap<String, String>,
        #[serde(flatten)]
        entries: BTreeMap<String, Entry>,
    }

    arrays.sort_by_key(|array| std::cmp::Reverse(array.bytes().trailing_zeros().min(3)));
    let mut header = Header { metadata, entries: BTreeMap::new() };
    let (mut pieces, mut offset) = (Vec::with_capacity(arrays.len() + 1), 0);
    for array in arrays {
        let bytes = array.bytes();
        if array.name == METADATA_KEY || header.entries.contains_key(&array.name) {
            let message =
                format!("the result would use the name `{}` twice; rename that tensor", array.name);
            return Err(Fault::UnsupportedTensor.because(message));
        }
        let data_offsets = (offset, offset + bytes);
        let entry = Entry { dtype: array.dtype, shape: array.shape, data_offsets };
        header.entries.insert(array.name, entry);
        pieces.push(Piece { bytes, content: array.content });
        offset += bytes;
    }
    let mut json = serde_json::to_vec(&header).map_err(std::io::Error::from)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER_BYTES {
        return Err(Fault::LimitExceeded.because(format!(
            "the result's header would pass the {MAX_HEADER_BYTES} bytes that safetensors allows; \
             split the checkpoint into shards"
        )));
    }
    pieces.insert(0, Piece::literal([&(json.len() as u64).to_le_bytes()[..], &json].concat()));
    Ok(pieces)
}

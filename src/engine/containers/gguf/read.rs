//! Reads a GGUF file's header.

use std::sync::Arc;

use safetensors::Dtype;

use super::metadata::{ARRAY, STRING, fixed_bytes};
use super::{MAX_RANK, Metadata, Stored, TYPE_IDS};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::containers::{Weights, header_too_large, little_endian, truncated};
use crate::engine::io::{Source, SourceExt, View};
use crate::engine::tensor::{MAX_TENSORS, Storage, Tensor, check_name_and_shape};

const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_KEYS: u64 = 65_536;
const MAX_ALIGNMENT: u64 = 65_536;
const READ_BYTES: u64 = 1 << 20;

fn invalid(problem: impl std::fmt::Display) -> Error {
    Fault::InvalidHeader.because(format!("the GGUF header is not valid: {problem}"))
}

/// The header has no length of its own, so it is fetched as it is read.
struct Header<'a> {
    source: &'a Arc<dyn Source>,
    bytes: Vec<u8>,
    at: usize,
}

impl Header<'_> {
    fn take(&mut self, count: u64) -> Result<&[u8]> {
        let start = self.at;
        let end = count.saturating_add(start as u64);
        let held = self.bytes.len() as u64;
        if end > MAX_HEADER_BYTES {
            return Err(header_too_large(end, MAX_HEADER_BYTES));
        } else if end > self.source.size() {
            return Err(truncated(self.source.size(), end));
        } else if end > held {
            let until = (held + READ_BYTES).min(self.source.readable()).max(end);
            self.bytes.extend(self.source.read_up_to(held, until - held)?);
        }
        self.at = end as usize;
        Ok(&self.bytes[start..self.at])
    }

    fn number(&mut self, bytes: u64) -> Result<u64> {
        self.take(bytes).map(little_endian)
    }

    fn name(&mut self) -> Result<String> {
        let length = self.number(8)?;
        String::from_utf8(self.take(length)?.to_vec()).map_err(|_| invalid("a name is not UTF-8"))
    }

    /// Returns a value's stored bytes, which begin with its type.
    fn value(&mut self, key: &str) -> Result<Vec<u8>> {
        let start = self.at;
        let (kind, count) = match self.number(4)? as u32 {
            ARRAY => (self.number(4)? as u32, self.number(8)?),
            kind => (kind, 1),
        };
        if kind == STRING {
            for _ in 0..count {
                let length = self.number(8)?;
                self.take(length)?;
            }
        } else {
            let size = fixed_bytes(kind)
                .ok_or_else(|| invalid(format!("`{}` has values of type {kind}", excerpt(key))))?;
            self.take(size.saturating_mul(count))?;
        }
        Ok(self.bytes[start..self.at].to_vec())
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, rank) = (self.name()?, self.number(4)?);
        if rank > MAX_RANK as u64 {
            return Err(invalid(format!("tensor `{}` has {rank} dimensions", excerpt(&name))));
        }
        let mut shape = (0..rank).map(|_| self.number(8)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        check_name_and_shape(&name, &shape)?;
        Ok(Entry { name, shape, type_id: self.number(4)? as u32, offset: self.number(8)? })
    }
}

struct Entry {
    name: String,
    shape: Vec<u64>,
    type_id: u32,
    offset: u64,
}

pub fn read(source: &Arc<dyn Source>) -> Result<Weights> {
    let mut header = Header { source, bytes: Vec::new(), at: 0 };
    match header.number(8)? >> 32 {
        2 | 3 => {}
        version if version & 0xffff == 0 && version > 0 => return Err(invalid("it is big-endian")),
        version => {
            return Err(invalid(format!("its version is {version}, and quantd reads 2 and 3")));
        }
    }
    let (tensor_count, key_count) = (header.number(8)?, header.number(8)?);
    if tensor_count > MAX_TENSORS as u64 || key_count > MAX_KEYS {
        let message = format!(
            "the file has {tensor_count} tensors and {key_count} keys; the limits are {MAX_TENSORS} and {MAX_KEYS}"
        );
        return Err(Fault::LimitExceeded.because(message));
    }
    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let key = header.name()?;
        if metadata.0.insert(key.clone(), header.value(&key)?).is_some() {
            return Err(invalid(format!("the key `{}` is a duplicate", excerpt(&key))));
        }
    }
    let mut entries = (0..tensor_count).map(|_| header.entry()).collect::<Result<Vec<_>>>()?;
    let alignment = metadata.alignment();
    if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
        return Err(invalid(format!("its alignment is {alignment}")));
    }
    let data = (header.at as u64).next_multiple_of(alignment);
    entries.sort_by_key(|entry| (entry.offset, !entry.shape.contains(&0)));
    let ends = entries.iter().skip(1).map(|next| Some(next.offset)).chain([None]);
    let tensors = entries.iter().zip(ends).map(|(entry, end)| entry.tensor(source, data, end));
    let unknown = entries.iter().find(|entry| entry.stored().is_none());
    Ok(Weights {
        tensors: tensors.collect::<Result<_>>()?,
        undecodable: unknown
            .map(|entry| format!("GGUF type {}, as in `{}`", entry.type_id, excerpt(&entry.name))),
        gguf: Some(metadata),
        ..Weights::default()
    })
}

impl Entry {
    fn stored(&self) -> Option<Stored> {
        TYPE_IDS.iter().find(|(id, _)| *id == self.type_id).map(|&(_, stored)| stored)
    }

    /// `next` is the next tensor's offset. A tensor of an unknown type becomes the bytes up to there.
    fn tensor(&self, source: &Arc<dyn Source>, data: u64, next: Option<u64>) -> Result<Tensor> {
        let (name, shape, start) =
            (self.name.clone(), self.shape.clone(), data.saturating_add(self.offset));
        let room = next.map_or(source.size().saturating_sub(start), |next| next - self.offset);
        let tensor = match self.stored() {
            Some(Stored::Plain(dtype)) => Tensor::plain(name, shape, dtype, source, start),
            Some(Stored::Blocks(kind))
                if shape.last().is_some_and(|cols| cols.is_multiple_of(kind.weights())) =>
            {
                let bytes = kind.bytes_for(shape.iter().product());
                let storage =
                    Storage::Blocks(kind, View::contiguous(source.clone(), start, 8, &[bytes]));
                Tensor::new(name, shape, Dtype::F32, storage, bytes)
            }
            Some(Stored::Blocks(kind)) => {
                let name = excerpt(&name);
                return Err(invalid(format!(
                    "the rows of `{name}` are not whole blocks of {kind}"
                )));
            }
            None => Tensor::plain(name, vec![room.min(source.size())], Dtype::U8, source, start),
        };
        let end = start.saturating_add(tensor.stored_bytes);
        if end > source.size() {
            Err(truncated(source.size(), end))
        } else if tensor.stored_bytes > room {
            Err(Fault::InvalidOffsets
                .because(format!("tensor `{}` overlaps the next", excerpt(&self.name))))
        } else {
            Ok(tensor)
        }
    }
}

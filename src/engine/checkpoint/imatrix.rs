//! llama.cpp's importance matrix: for each weight matrix, the summed squares of each of its inputs.

use std::collections::HashMap;
use std::sync::Arc;

use safetensors::Dtype;

use super::InputFile;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::containers::gguf::{MAGIC, read};
use crate::engine::io::{Source, SourceExt, View};
use crate::engine::tensor::MAX_TENSORS;

const MAX_NAME_BYTES: u32 = 1024;
/// An input that was never active still counts a little, in case other text wakes it.
const LEAST_IMPORTANCE: f32 = 1e-4;

pub struct Imatrix(pub HashMap<String, Importance>);

/// The values are F32, with a row for each expert.
#[derive(Clone)]
pub struct Importance(View);

/// An importance matrix is told by its name. In GGUF that is not enough, since models are often
/// named after theirs, so the first key decides.
pub fn is_imatrix(file: &InputFile) -> Result<bool> {
    let path = file.path.to_lowercase();
    if !path.contains("imatrix") {
        return Ok(false);
    }
    let start = file.source.first_bytes()?;
    let has = |text: &[u8]| start.windows(text.len()).any(|window| window == text);
    let is_named_so = ["imatrix", ".dat"].iter().any(|ending| path.ends_with(ending));
    Ok(is_named_so
        || (start.starts_with(MAGIC) && has(b"general.type\x08\0\0\0\x07\0\0\0\0\0\0\0imatrix")))
}

fn invalid(problem: &str) -> Error {
    Fault::InvalidImatrix.because(format!("the importance matrix {problem}"))
}

impl Imatrix {
    pub fn read(file: &InputFile) -> Result<Self> {
        let is_gguf = file.source.first_bytes()?.starts_with(MAGIC);
        let entries = if is_gguf { from_gguf(&file.source) } else { from_legacy(&file.source) };
        let entries = entries.and_then(|entries| {
            if entries.is_empty() { Err(invalid("has no entries")) } else { Ok(entries) }
        });
        entries.map(Self).map_err(|error| error.in_file(&file.path))
    }
}

/// Only ratios within a row matter, so the counts by which llama.cpp divides are not read.
fn from_gguf(source: &Arc<dyn Source>) -> Result<HashMap<String, Importance>> {
    let tensors = read(source)?.tensors.into_iter().filter(|tensor| tensor.dtype == Dtype::F32);
    Ok(tensors
        .filter_map(|t| {
            Some((t.name.strip_suffix(".in_sum2")?.to_owned(), Importance(t.plain_view()?.clone())))
        })
        .collect())
}

/// The file has a count of entries. Each has a sized name, a count of calls, and sized values.
fn from_legacy(source: &Arc<dyn Source>) -> Result<HashMap<String, Importance>> {
    let corrupt = || invalid("is damaged, or is not one that llama-imatrix wrote");
    let number = |at| {
        Ok::<_, Error>(u32::from_le_bytes(
            source.read_up_to(at, 4)?.try_into().map_err(|_| corrupt())?,
        ))
    };
    let up_to = |at, max: u32| Some(number(at)?).filter(|&it| it <= max).ok_or_else(corrupt);
    let mut entries = HashMap::new();
    let mut at = 4;
    for _ in 0..up_to(0, MAX_TENSORS as u32)? {
        let length = u64::from(up_to(at, MAX_NAME_BYTES)?);
        let name = String::from_utf8(source.read_up_to(at + 4, length)?).map_err(|_| corrupt())?;
        let (count, start) = (u64::from(number(at + length + 8)?), at + length + 12);
        entries.insert(name, Importance(View::contiguous(source.clone(), start, 32, &[count])));
        at = start + 4 * count;
    }
    if at > source.size() { Err(corrupt()) } else { Ok(entries) }
}

impl Importance {
    pub fn values(&self) -> u64 {
        self.0.elements()
    }

    /// Returns one expert's row, scaled to a mean of one.
    pub fn row(&self, expert: u64, cols: u64) -> Result<Vec<f32>> {
        let sums: Vec<f32> =
            bytemuck::pod_collect_to_vec(&self.0.read_vec(expert * cols, cols as usize)?);
        if !sums.iter().all(|sum| (0.0..=f32::MAX).contains(sum)) {
            return Err(invalid("has values that are negative or not finite"));
        }
        let mean = sums.iter().copied().map(f64::from).sum::<f64>() / cols as f64;
        // With a mean of zero every ratio is NaN, and so all inputs count alike.
        let ratio = |sum| ((f64::from(sum) / mean) as f32).max(LEAST_IMPORTANCE);
        Ok(sums.into_iter().map(ratio).collect())
    }
}

//! Reads a GGUF file's settings, and notes which ones, so that none is passed over in silence.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::containers::gguf::Metadata;
use crate::engine::io::SourceExt;
use crate::engine::spec::MAX_LAYERS;
use crate::engine::tensor::{FloatReader, Tensor};

/// These change nothing that is computed from text, or only repeat what the shapes say.
const IGNORED_KEYS: [&str; 14] = [
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "attention.value_length",
    "embedding_length_out",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "n_deepstack_layers",
    "pooling_type",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_truncate",
    "attention.rope_pattern",
    "vocab_size",
];
/// A table that follows from the settings, such as RoPE's divisors, has at most this many values.
const MAX_TABLE_VALUES: u64 = 4096;

pub struct GgufHeader<'a> {
    pub metadata: &'a Metadata,
    pub tensors: &'a [Tensor],
    /// The number of layers, without the draft layers.
    pub layers: usize,
    pub hidden: u64,
    pub heads: u64,
    pub head_dim: u64,
    by_name: HashMap<&'a str, &'a Tensor>,
    read: RefCell<HashSet<String>>,
}

fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-5 * a.abs()
}

impl<'a> GgufHeader<'a> {
    pub fn new(metadata: &'a Metadata, tensors: &'a [Tensor]) -> Self {
        let by_name = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        let read = RefCell::default();
        let mut header =
            Self { metadata, tensors, layers: 0, hidden: 0, heads: 0, head_dim: 0, by_name, read };
        header.layers = (header.stated_layers() as usize).clamp(1, MAX_LAYERS);
        header.hidden = header.size("embedding_length").unwrap_or(0);
        header.heads = header.size("attention.head_count").unwrap_or(0).max(1);
        header.head_dim =
            header.size("attention.key_length").unwrap_or(header.hidden / header.heads);
        header
    }

    /// Settings are named without the architecture's prefix.
    fn key(&self, setting: &str) -> String {
        self.read.borrow_mut().insert(setting.to_owned());
        format!("{}.{setting}", self.metadata.architecture())
    }

    /// Returns an empty list if the file lacks the setting.
    pub fn numbers(&self, setting: &str) -> Vec<f64> {
        self.metadata.numbers(&self.key(setting)).unwrap_or_default()
    }

    /// Returns the largest number if the setting has one for each layer.
    pub fn number(&self, setting: &str) -> Option<f64> {
        self.numbers(setting).into_iter().reduce(f64::max)
    }

    pub fn size(&self, setting: &str) -> Option<u64> {
        self.number(setting).map(|size| u64::from(size as u32))
    }

    /// Returns a size for each layer, although the file may have one for all.
    pub fn by_layer(&self, setting: &str) -> Vec<u64> {
        let sizes =
            self.numbers(setting).into_iter().chain([0.0]).map(|size| u64::from(size as u32));
        let sizes = Vec::from_iter(sizes);
        (0..self.layers)
            .map(|layer| if sizes.len() > self.layers { sizes[layer] } else { sizes[0] })
            .collect()
    }

    pub fn text(&self, setting: &str) -> Option<&'a str> {
        self.metadata.text(&self.key(setting))
    }

    pub fn draft_layers(&self) -> u64 {
        self.size("nextn_predict_layers").unwrap_or(0)
    }

    pub(super) fn stated_layers(&self) -> u64 {
        self.size("block_count").unwrap_or(0).saturating_sub(self.draft_layers())
    }

    pub fn expert_count(&self) -> u64 {
        self.size("expert_count").unwrap_or(0)
    }

    pub fn tensor(&self, name: &str) -> Option<&'a Tensor> {
        self.by_name.get(name).copied()
    }

    pub fn has_ending(&self, ending: &str) -> bool {
        self.tensors.iter().any(|tensor| tensor.name.ends_with(ending))
    }

    pub fn has_module(&self, module: &str) -> bool {
        self.has_ending(&format!(".{module}.weight"))
    }

    /// Reads a small table. A plan from headers alone gets ones, which take as much room.
    pub fn floats(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let is_table = |tensor: &&Tensor| {
            tensor.is_float() && (1..=MAX_TABLE_VALUES).contains(&tensor.elements())
        };
        let Some(table) = self.tensor(name).filter(is_table) else { return Ok(None) };
        Ok(Some(values(table)?.unwrap_or_else(|| vec![1.0; table.elements() as usize])))
    }

    /// Compares a stored table's values with `expected`. The caller has checked the shape.
    pub fn check_table(&self, expected: &Tensor) -> Result<()> {
        let found = self.tensor(&expected.name).map(values).transpose()?.flatten();
        let mut pairs = found.into_iter().flatten().zip(values(expected)?.unwrap_or_default());
        if pairs.all(|(found, expected)| is_close(found.into(), expected.into())) {
            return Ok(());
        }
        Err(Fault::UnsupportedArchitecture
            .because(format!("`{}` differs from what its metadata implies", expected.name)))
    }

    /// Refuses a setting that was never read, unless `own`, quantd's conversion of the model, agrees.
    pub fn check_unread(&self, own: &Metadata) -> Result<()> {
        let prefix = format!("{}.", self.metadata.architecture());
        for key in self.metadata.0.keys() {
            let Some(setting) = key.strip_prefix(&prefix) else { continue };
            let own_key = format!("{}.{setting}", own.architecture());
            let agrees = match (self.metadata.numbers(key), own.numbers(&own_key)) {
                (Some(found), Some(own)) => {
                    // A list with an entry for each layer ends with the draft's, which is not run.
                    let is_by_layer = self.size("block_count") == Some(found.len() as u64);
                    let found =
                        found.iter().take(if is_by_layer { self.layers } else { usize::MAX });
                    found.zip(own.iter().cycle()).all(|(&a, &b)| is_close(a, b))
                }
                _ => self.metadata.0.get(key) == own.0.get(&own_key),
            };
            if !agrees && !IGNORED_KEYS.contains(&setting) && !self.read.borrow().contains(setting)
            {
                let message =
                    format!("quantd does not know what its `{}` would change", excerpt(key));
                return Err(Fault::UnsupportedArchitecture.because(message));
            }
        }
        Ok(())
    }
}

/// Returns `None` if only the file's header is available.
fn values(table: &Tensor) -> Result<Option<Vec<f32>>> {
    let reader = FloatReader::new(table)?;
    if !reader.view.source.is_fully_readable() {
        return Ok(None);
    }
    Ok(Some(reader.read_f32(0..table.elements(), &mut Default::default())?.to_vec()))
}

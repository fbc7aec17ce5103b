//! A set of files understood as a model. Opening one reads headers and small files only.

mod decoded;
mod folder;
mod foreign;
mod side_files;
mod sniff;
mod tensor;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

pub use decoded::Decoder;
pub use side_files::CONFIG;
pub use tensor::{Quantized, Storage, Tensor, check_name_and_shape};

use super::error::{Fault, Result};
use super::formats::burnpack;
use super::io::Source;
use super::names;

pub const MAX_TENSORS: usize = 500_000;

#[derive(Clone)]
pub struct InputFile {
    pub path: String,
    pub source: Arc<dyn Source>,
}

/// What a reader finds in one weight file.
#[derive(Default)]
pub struct Weights {
    pub tensors: Vec<Tensor>,
    pub metadata: BTreeMap<String, String>,
    pub burn_scalars: BTreeMap<String, burnpack::Scalar>,
}

pub struct WeightFile {
    pub path: String,
    pub bytes: u64,
    pub metadata: BTreeMap<String, String>,
    pub burn_scalars: BTreeMap<String, burnpack::Scalar>,
}

/// Whether the weights are quantized already, and what can then be done with them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Quantization {
    None,
    /// FP8 with scales. Models are released that way, so it may be quantized again.
    Fp8,
    /// A layout that is decoded exactly.
    Known(&'static str),
    /// Another tool's layout. A comparison tries to decode it; a job does not risk that.
    Foreign(String),
}

pub struct Checkpoint {
    pub weight_files: Vec<WeightFile>,
    /// In order of weight file, then of name.
    pub tensors: Vec<Tensor>,
    /// Files that travel with the weights, such as the tokenizer.
    pub side_files: Vec<InputFile>,
    /// Other copies of the weights, and litter.
    pub ignored_files: Vec<String>,
    pub config: Option<Value>,
    pub quantization: Quantization,
}

impl Checkpoint {
    pub fn open(files: Vec<InputFile>) -> Result<Self> {
        let folder = folder::Folder::sort(files)?;
        let (mut weight_files, mut tensors) = (Vec::new(), Vec::new());
        for (index, file) in folder.weights.iter().enumerate() {
            let mut weights =
                sniff::read(&file.source).map_err(|error| error.in_file(&file.path))?;
            weights.tensors.sort_by(|a, b| a.name.cmp(&b.name));
            tensors
                .extend(weights.tensors.into_iter().map(|tensor| Tensor { file: index, ..tensor }));
            if tensors.len() > MAX_TENSORS {
                let message = format!("the checkpoint has more than {MAX_TENSORS} tensors");
                return Err(Fault::LimitExceeded.because(message));
            }
            let Weights { metadata, burn_scalars, .. } = weights;
            let (path, bytes) = (file.path.clone(), file.source.size());
            weight_files.push(WeightFile { path, bytes, metadata, burn_scalars });
        }
        check_names(&tensors, &weight_files)?;
        folder.check_index(&tensors)?;
        let side_files = side_files::clean(folder.side_files)?;
        let config = side_files::config(&side_files)?;
        let quantization = foreign::recognize(&mut tensors, config.as_ref())?;
        let ignored_files = folder.ignored;
        Ok(Self { weight_files, tensors, side_files, ignored_files, config, quantization })
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weight_files.iter().map(|file| file.bytes).sum()
    }

    /// The weight files, less what is no part of the weights.
    pub fn wanted_bytes(&self) -> u64 {
        let unwanted = self.tensors.iter().filter(|tensor| tensor.unwanted.is_some());
        self.weight_bytes().saturating_sub(unwanted.map(|tensor| tensor.stored_bytes).sum())
    }
}

fn check_names(tensors: &[Tensor], files: &[WeightFile]) -> Result<()> {
    if tensors.is_empty() {
        let paths: Vec<_> = files.iter().map(|file| &file.path).collect();
        return Err(Fault::NoWeights.because(format!("{} holds no tensors", names::list(&paths))));
    }
    let mut seen = BTreeMap::new();
    for tensor in tensors {
        let Some(earlier) = seen.insert(&tensor.name, tensor.file) else { continue };
        let (name, first, second) = (&tensor.name, &files[earlier].path, &files[tensor.file].path);
        return Err(Fault::DuplicateTensor.because(if earlier == tensor.file {
            format!("`{first}`: the tensor name `{name}` is a duplicate; names must be unique")
        } else {
            format!(
                "tensor `{name}` is in both `{first}` and `{second}`; send one copy of the weights"
            )
        }));
    }
    Ok(())
}

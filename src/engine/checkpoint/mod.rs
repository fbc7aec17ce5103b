//! A set of files understood as a model. Opening one reads headers and small files only.

mod adapter;
mod bundled;
mod byte_level;
pub mod config;
mod folder;
mod foreign;
mod graph_files;
pub mod guard;
mod imatrix;
mod kinds;
mod model_files;
mod root;
pub mod side_files;
mod sniff;
mod tekken;
pub mod tiktoken;
pub mod tokenizer;
mod wrappers;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

pub use adapter::{AdapterPort, MergedAdapter, base_of_lone_adapter, differ_anywhere, uses_conv1d};
pub use folder::{ADAPTER_FOLDER, Folder};
pub use foreign::has_only_floats;
pub use graph_files::SAMPLES;
pub use imatrix::{Imatrix, Importance};
pub use kinds::{is_graph, is_projector, is_safetensors, is_weights_or_index};
pub use model_files::is_read_by_loaders;
pub use side_files::{ADAPTER_CONFIG, CONFIG};
pub use sniff::graph_data_paths;

use super::base::error::{Error, Fault, Result, invalid};
use super::base::{Warning, json, names, supervisor};
use super::containers::{burnpack, gguf, onnx};
use super::io::Source;
use super::scheme::BlockType;
use super::tensor::{MAX_TENSORS, Tensor};

/// A tensor takes this much memory in a plan and in its summary.
const PLANNED_TENSOR_BYTES: u64 = 1536;
/// The name under which an importance matrix joins a checkpoint that it is sent with.
pub const IMATRIX: &str = "model.imatrix";

#[derive(Clone)]
pub struct InputFile {
    pub path: String,
    pub source: Arc<dyn Source>,
}

impl InputFile {
    /// Moves an adapter's file to where it joins those of the base model.
    pub fn of_adapter(self) -> Self {
        self.under(ADAPTER_FOLDER)
    }

    fn under(self, folder: &str) -> Self {
        Self { path: format!("{folder}{}", self.path), ..self }
    }
}

#[derive(Clone, Default)]
pub struct WeightFile {
    pub path: String,
    pub bytes: u64,
    pub metadata: BTreeMap<String, String>,
    pub burn_scalars: BTreeMap<String, burnpack::Scalar>,
}

/// Whether the weights are quantized already, and what can then be done with them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Quantization {
    #[default]
    None,
    /// Models are released in this layout, so it may be quantized again.
    Release(&'static str),
    /// quantd decodes this layout exactly.
    Known(&'static str),
    /// The layout is another tool's. A comparison tries to decode it, and a job refuses it.
    Foreign(String),
}

impl Quantization {
    pub const MLX: Self = Self::Known("MLX");

    pub fn is_release(&self) -> bool {
        matches!(self, Self::Release(_))
    }

    pub fn tool(&self) -> Option<&str> {
        match self {
            Self::None => None,
            Self::Release(tool) | Self::Known(tool) => Some(tool),
            Self::Foreign(tool) => Some(tool),
        }
    }
}

#[derive(Clone, Default)]
pub struct Checkpoint {
    pub weight_files: Vec<WeightFile>,
    /// They are in order of weight file, then of name.
    pub tensors: Vec<Tensor>,
    /// Files that travel with the weights, such as the tokenizer.
    pub side_files: Vec<InputFile>,
    /// Other copies of the weights, and junk such as `.DS_Store`.
    pub ignored_files: Vec<String>,
    /// The size of the ignored files that hold an optimizer's state.
    pub optimizer_file_bytes: u64,
    pub config: Option<Value>,
    /// The metadata of all the parts of a split GGUF file is joined.
    pub gguf: Option<gguf::Metadata>,
    pub imatrix: Option<InputFile>,
    /// This is an ONNX model's graph. For a result of quantd's, it is the float graph that this was made of.
    pub onnx: Option<Arc<onnx::Model>>,
    pub samples: Option<InputFile>,
    /// True if the files are an adapter without its base model.
    pub is_adapter: bool,
    /// Says why its adapter cannot be merged. The checkpoint can still be stored and inspected.
    pub unmergeable: Option<(Fault, String)>,
    /// The user has yet to choose among these state dicts of a PyTorch file.
    pub state_keys: Vec<String>,
    pub merged_adapter: Option<MergedAdapter>,
    pub warnings: Vec<Warning>,
    pub quantization: Quantization,
}

impl Checkpoint {
    /// `state_key` chooses among the dicts of a PyTorch file. `port_for` takes the model's type.
    pub fn read(
        files: Vec<InputFile>,
        state_key: Option<&str>,
        port_for: fn(&str) -> AdapterPort,
    ) -> Result<Self> {
        let mut folder = Folder::classify(files)?;
        let weight_bytes =
            folder.weights.iter().chain(&folder.external_data).map(|file| file.source.size()).sum();
        folder.ignored.extend(side_files::take_stray_files(&mut folder.side_files, weight_bytes)?);
        let side_files = side_files::clean(std::mem::take(&mut folder.side_files))?;
        let is_optimizer = |file: &&InputFile| file.path.to_lowercase().contains("optim");
        let optimizer_files = folder.ignored.iter().filter(is_optimizer);
        let mut checkpoint = Self {
            config: side_files::config(&side_files)?,
            imatrix: folder.imatrix.take(),
            samples: folder.samples.take(),
            side_files,
            ignored_files: folder.ignored.iter().map(|file| file.path.clone()).collect(),
            optimizer_file_bytes: optimizer_files.map(|file| file.source.size()).sum(),
            ..Self::default()
        };
        for file in &folder.weights {
            checkpoint
                .add_weights(file, &folder.external_data, state_key)
                .map_err(|error| error.in_file(&file.path))?;
        }
        supervisor::claim(checkpoint.tensors.len() as u64 * PLANNED_TENSOR_BYTES)?;
        check_names(&checkpoint.tensors, &checkpoint.weight_files)?;
        if checkpoint.onnx.is_some() {
            return Ok(checkpoint.of_graph(&folder));
        }
        folder.check_index(&checkpoint.tensors, checkpoint.config.as_ref())?;
        guard::remove(&mut checkpoint)?;
        checkpoint.forget_leftover_quantization();
        checkpoint.decode()?;
        checkpoint.is_adapter = foreign::is_adapter(&checkpoint);
        let has_own_code = checkpoint.has_own_code();
        let warning = match checkpoint.is_for_transformers() {
            true => wrappers::take_off(&mut checkpoint.tensors, has_own_code),
            false => wrappers::warn_of(&checkpoint.tensors),
        };
        checkpoint.warnings.extend(warning);
        check_names(&checkpoint.tensors, &checkpoint.weight_files)?;
        let model_type = checkpoint.config.as_ref().unwrap_or_default()["model_type"].as_str();
        let port = port_for(model_type.unwrap_or_default());
        match adapter::merge(&mut checkpoint, &folder, port) {
            Err(Error::Input { fault, message }) => checkpoint.unmergeable = Some((fault, message)),
            merged => merged?,
        }
        checkpoint.sort_renamed();
        Ok(checkpoint)
    }

    /// Nothing that the folder says of a transformers model applies to an ONNX one.
    fn of_graph(mut self, folder: &Folder) -> Self {
        let data = |file: &InputFile| WeightFile {
            path: file.path.clone(),
            bytes: file.source.size(),
            ..WeightFile::default()
        };
        self.weight_files.extend(folder.external_data.iter().map(data));
        if self.quantization == Quantization::None && self.tensors.iter().any(Tensor::is_quantized)
        {
            self.quantization = Quantization::Known("quantd");
        }
        if !folder.attached_adapter.is_empty() {
            let message =
                "an adapter cannot be merged into an ONNX model; merge it before the export";
            self.unmergeable = Some((Fault::UnsupportedAdapter, message.into()));
        }
        self
    }

    pub fn is_for_transformers(&self) -> bool {
        self.has_setting("model_type") || self.has_setting("architectures")
    }

    /// Whether it is a release with codes of under 8 bits, which a job keeps by default.
    pub fn is_narrow_release(&self) -> bool {
        self.quantization.is_release() && self.tensors.iter().any(Tensor::has_narrow_codes)
    }

    pub fn has_own_code(&self) -> bool {
        self.has_setting("auto_map")
    }

    pub fn has_setting(&self, key: &str) -> bool {
        self.config.as_ref().is_some_and(|config| config.get(key).is_some())
    }

    /// Restores the tensors' order, if names have changed.
    pub fn sort_renamed(&mut self) {
        if self.tensors.iter().any(|tensor| tensor.stored_name.is_some()) {
            self.tensors.sort_by(|a, b| (a.file, &a.name).cmp(&(b.file, &b.name)));
        }
    }

    /// Changes the configuration, and the file that holds it.
    pub fn change_config(&mut self, change: impl FnOnce(&mut Value)) {
        let Some(config) = &mut self.config else { return };
        change(config);
        for file in self.side_files.iter_mut().filter(|file| file.path == CONFIG) {
            file.source = Arc::new(json::to_pretty_bytes(config));
        }
    }

    fn forget_leftover_quantization(&mut self) {
        let Some(method) = foreign::leftover_method(self) else { return };
        foreign::move_settings_to_top(self);
        self.change_config(|config| {
            config.as_object_mut().and_then(|config| config.remove("quantization_config"));
        });
        let message = format!(
            "`config.json` speaks of {method}, but all the weights are floats, so its `quantization_config` is left out"
        );
        self.warnings.push(Warning::new("leftover_quantization_config", message));
    }

    /// Finds out whether the weights are quantized, and joins any codes with their scales.
    fn decode(&mut self) -> Result<()> {
        let Some(metadata) = &self.gguf else { return foreign::decode(self) };
        check_split(metadata, &self.tensors, &self.weight_files)?;
        let Self { tensors, quantization, .. } = self;
        gguf::nvfp4::join_scales(tensors)?;
        if *quantization == Quantization::None && tensors.iter().any(Tensor::is_quantized) {
            let mut types = tensors.iter().filter_map(Tensor::scheme);
            *quantization = match types.all(|name| name == BlockType::Mxfp4.to_string()) {
                true => Quantization::Release("MXFP4"),
                false => Quantization::Known("GGUF"),
            };
        }
        Ok(())
    }

    fn add_weights(
        &mut self,
        file: &InputFile,
        external_data: &[InputFile],
        state_key: Option<&str>,
    ) -> Result<()> {
        // In a Stable-Baselines3 save, the key that people know the weights by is the file's name.
        let key_within = state_key
            .filter(|&key| !(file.path == "policy.pth" && ["policy", "policy.pth"].contains(&key)));
        let mut read = match self.weight_files.is_empty() && sniff::is_graph(file)? {
            true => {
                sniff::read_graph(&file.source, &mut graph_files::resolver(file, external_data))?
            }
            false => sniff::read(&file.source, key_within)?,
        };
        self.onnx = read.onnx.take();
        if state_key.is_some() && !read.is_pickle {
            let problem = "applies to PyTorch files; use `rules` to drop tensors of this one";
            return Err(invalid("state_key", problem));
        }
        if self.tensors.len() + read.tensors.len() > MAX_TENSORS {
            return Err(Fault::LimitExceeded
                .because(format!("the checkpoint has more than {MAX_TENSORS} tensors")));
        }
        read.tensors.sort_by(|a, b| a.name.cmp(&b.name));
        let index = self.weight_files.len();
        self.tensors.extend(read.tensors.into_iter().map(|it| Tensor { file: index, ..it }));
        self.weight_files.push(WeightFile {
            path: file.path.clone(),
            bytes: file.source.size(),
            metadata: read.metadata,
            burn_scalars: read.burn_scalars,
        });
        if let Some(part) = read.gguf {
            self.gguf.get_or_insert_default().0.extend(part.0);
        }
        if let Some(tool) = read.undecodable {
            self.quantization = Quantization::Foreign(tool);
        }
        self.state_keys.extend(read.state_keys);
        self.warnings.extend(read.warnings);
        Ok(())
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weight_files.iter().map(|file| file.bytes).sum()
    }

    /// Returns the size of the weight files without the tensors that are no part of the model.
    pub fn wanted_bytes(&self) -> u64 {
        let unwanted = self.tensors.iter().filter(|tensor| tensor.unwanted.is_some());
        self.weight_bytes().saturating_sub(unwanted.map(|tensor| tensor.stored_bytes).sum())
    }
}

/// Several GGUF files are one model only if they say so, and then all of them are needed.
fn check_split(metadata: &gguf::Metadata, tensors: &[Tensor], files: &[WeightFile]) -> Result<()> {
    let paths = names::list(&files.iter().map(|file| &file.path).collect::<Vec<_>>());
    let (found, expected) = (tensors.len() as u64, metadata.number("split.tensors.count"));
    match expected {
        Some(expected) if found < expected => Err(Fault::MissingShards.because(format!(
            "{paths}: this is {found} of a split model's {expected} tensors; send every part"
        ))),
        _ if files.len() > 1 && expected != Some(found) => Err(Fault::AmbiguousWeights
            .because(format!("{paths} are not the parts of one model; send one of them"))),
        _ => Ok(()),
    }
}

fn check_names(tensors: &[Tensor], files: &[WeightFile]) -> Result<()> {
    if tensors.is_empty() {
        let paths: Vec<_> = files.iter().map(|file| &file.path).collect();
        return Err(Fault::NoWeights.because(format!("{} holds no tensors", names::list(&paths))));
    }
    let mut seen = BTreeMap::new();
    for tensor in tensors.iter().filter(|tensor| tensor.unwanted.is_none()) {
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

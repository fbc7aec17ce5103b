//! Moves the towers' tensors to llama.cpp's names, and refuses one too many or too few.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{Reason, names};
use crate::engine::checkpoint::side_files::read_or_default;
use crate::engine::checkpoint::{Checkpoint, InputFile};
use crate::engine::containers::gguf::{Encode, Metadata};
use crate::engine::spec::{Config, MAX_LAYERS, ModelSpec, unsupported};
use crate::engine::tensor::{Tensor, Transform};

/// Each module is listed by its name in transformers, and then in llama.cpp.
pub type Modules = [(&'static str, &'static str)];

/// A clipped linear layer clamps its inputs and outputs to these tensors.
const BOUNDS: [&str; 4] = ["input_min", "input_max", "output_min", "output_max"];

/// The contents of `mmproj.gguf`.
pub struct Projector {
    pub tensors: Vec<Tensor>,
    pub metadata: Metadata,
}

pub struct Towers<'a> {
    /// This is all of `config.json`.
    pub file: Config,
    /// These are the image processor's settings.
    pub preprocessor: Config,
    pub language: &'a ModelSpec,
    pub embedding: &'a Tensor,
    pub side_files: &'a [InputFile],
    pub metadata: Metadata,
    /// Whether the build of llama.cpp that the tests run lacks this kind of tower.
    pub needs_newer_build: bool,
    /// Holds the tensors that are not converted yet, by their names within the wrapper.
    stored: BTreeMap<String, Tensor>,
    converted: Vec<Tensor>,
    unused: Vec<Tensor>,
}

/// The sizes that llama.cpp asks of every vision tower.
pub struct Vision {
    pub image_size: usize,
    pub patch_size: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub epsilon: f64,
}

impl Vision {
    pub fn read(config: &Config, epsilon: f64) -> Result<Self> {
        let hidden = config.size("hidden_size")?;
        Ok(Self {
            image_size: config.size("image_size")?,
            patch_size: config.size("patch_size")?,
            hidden,
            intermediate: config.size("intermediate_size")?,
            layers: config
                .size_up_to(config.spelling(&["depth", "num_hidden_layers"]), MAX_LAYERS)?,
            heads: config
                .divisor_of(config.spelling(&["num_heads", "num_attention_heads"]), hidden)?,
            epsilon,
        })
    }
}

/// transformers 5 saves the image processor's settings within the processor's.
fn preprocessor(files: &[InputFile]) -> Result<Config> {
    let mut settings: Map<_, _> = read_or_default(files, "preprocessor_config.json")?;
    let processor: Map<_, _> = read_or_default(files, "processor_config.json")?;
    let within = processor.get("image_processor").and_then(Value::as_object).cloned();
    settings.extend(processor.into_iter().chain(within.unwrap_or_default()));
    Ok(Config::new(settings.into(), Value::Null))
}

impl<'a> Towers<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        language: &'a ModelSpec,
        embedding: &'a Tensor,
        tensors: Vec<Tensor>,
    ) -> Result<Self> {
        let named = |tensor: Tensor| {
            let name = tensor.name.strip_prefix("model.").unwrap_or(&tensor.name);
            (name.replacen(".vision_model.", ".", 1), Tensor { unwanted: None, ..tensor })
        };
        Ok(Self {
            file: Config::new(checkpoint.config.clone().unwrap_or_default(), Value::Null),
            preprocessor: preprocessor(&checkpoint.side_files)?,
            language,
            embedding,
            side_files: &checkpoint.side_files,
            metadata: Metadata::default(),
            needs_newer_build: false,
            stored: tensors.into_iter().map(named).collect(),
            converted: Vec::new(),
            unused: Vec::new(),
        })
    }

    /// Returns one tower's part of `config.json`, with transformers' `defaults`.
    pub fn config(&self, key: &str, defaults: Value) -> Config {
        Config::new(self.file.get(key).clone(), defaults)
    }

    pub fn set(&mut self, key: &str, value: impl Encode) {
        self.metadata.set(format!("clip.{key}"), value);
    }

    pub fn size(&mut self, key: &str, size: usize) {
        self.set(key, size as u32);
    }

    pub fn describe_vision(&mut self, vision: &Vision) -> Result<()> {
        self.set("has_vision_encoder", true);
        self.size("vision.projection_dim", self.language.hidden);
        self.size("vision.image_size", vision.image_size);
        self.size("vision.patch_size", vision.patch_size);
        self.size("vision.embedding_length", vision.hidden);
        self.size("vision.feed_forward_length", vision.intermediate);
        self.size("vision.block_count", vision.layers);
        self.size("vision.attention.head_count", vision.heads);
        self.set("vision.attention.layer_norm_epsilon", vision.epsilon as f32);
        for key in ["image_mean", "image_std"] {
            let channels = self.preprocessor.list(key, |number| Some(number.as_f64()? as f32));
            let channels = channels.ok().flatten().filter(|channels| channels.len() == 3);
            let message = format!(
                "`preprocessor_config.json` has to be there, and to give three numbers as `{key}`"
            );
            self.set(
                &format!("vision.{key}"),
                channels.ok_or(Fault::MissingConfig.because(message))?,
            );
        }
        Ok(())
    }

    pub fn has(&self, start: &str) -> bool {
        self.stored.keys().any(|name| name.starts_with(start))
    }

    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        let found = self.stored.remove(name).filter(Tensor::is_float);
        found.ok_or_else(|| {
            Fault::MissingTensors.because(format!("the tower needs floats as `{name}`"))
        })
    }

    /// Takes a tensor that is about to be rearranged.
    pub fn take_shaped(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.take(name)?;
        let fits = tensor.shape.iter().map(|&extent| extent as usize).eq(shape.iter().copied());
        if fits { Ok(tensor) } else { Err(shape_mismatch(&tensor, shape)) }
    }

    /// Adds a tensor to the result. A rule may still match it by its name in the checkpoint.
    pub fn put(&mut self, name: &str, mut tensor: Tensor) {
        tensor.rename(|_| name.to_owned());
        self.converted.push(Tensor { tied_to: None, ..tensor });
    }

    pub fn carry(&mut self, from: &str, to: &str) -> Result<()> {
        self.take(from).map(|tensor| self.put(to, tensor))
    }

    /// Converts a module's weight, and its bias and clipping bounds if it has any.
    pub fn module(&mut self, from: &str, to: &str) -> Result<()> {
        let wrapped = format!("{from}.linear.weight");
        let weight =
            if self.stored.contains_key(&wrapped) { wrapped } else { format!("{from}.weight") };
        self.carry(&weight, &format!("{to}.weight"))?;
        for part in ["bias"].into_iter().chain(BOUNDS) {
            if self.stored.contains_key(&format!("{from}.{part}")) {
                let tensor = self.take(&format!("{from}.{part}"))?;
                let vector = Transform::Reshape(vec![tensor.elements()]);
                self.put(&format!("{to}.{part}"), tensor.transformed(&[vector])?);
            }
        }
        Ok(())
    }

    /// `from` and `to` are the prefixes of the old and the new names.
    pub fn modules(&mut self, from: &str, to: &str, modules: &Modules) -> Result<()> {
        let mut modules = modules.iter();
        modules
            .try_for_each(|(own, new)| self.module(&format!("{from}{own}"), &format!("{to}{new}")))
    }

    pub fn layers(&mut self, from: &str, to: &str, count: usize, modules: &Modules) -> Result<()> {
        let within = self.stored.keys().filter_map(|name| name.strip_prefix(from));
        let stored = BTreeSet::from_iter(within.filter_map(|name| name.split('.').nth(1))).len();
        if stored != count {
            return Err(unsupported(format!(
                "it gives `{from}` {count} layers, and {stored} are stored"
            )));
        }
        (0..count).try_for_each(|layer| {
            self.modules(&format!("{from}.{layer}."), &format!("{to}.blk.{layer}."), modules)
        })
    }

    /// Rearranges a tensor that has its new name already.
    pub fn transform(&mut self, name: &str, shape: &[usize], steps: &[Transform]) -> Result<()> {
        for tensor in self.converted.iter_mut().filter(|tensor| tensor.name == name) {
            if !tensor.shape.iter().map(|&extent| extent as usize).eq(shape.iter().copied()) {
                return Err(shape_mismatch(tensor, shape));
            }
            *tensor = tensor.transformed(steps)?;
        }
        Ok(())
    }

    /// Leaves out a part that the multimodal model never runs.
    pub fn ignore(&mut self, start: &str) {
        let ignored = self.stored.extract_if(.., |name, _| name.starts_with(start));
        let unwanted = Some(Reason::Unused);
        self.unused.extend(ignored.map(|(_, tensor)| Tensor { unwanted, ..tensor }));
    }

    /// Returns the projector, and the tensors that it has no use for.
    pub fn finish(mut self) -> Result<(Projector, Vec<Tensor>)> {
        if !self.stored.is_empty() {
            let unknown = names::list(&Vec::from_iter(self.stored.keys()));
            return Err(Fault::UnsupportedArchitecture
                .because(format!("llama.cpp has no place for {unknown}")));
        }
        let size = |key| self.metadata.number(key).unwrap_or(0) as usize;
        let hidden = size("clip.vision.embedding_length");
        let intermediate = size("clip.vision.feed_forward_length");
        self.transform("v.blk.0.ffn_up.weight", &[intermediate, hidden], &[])?;
        Ok((Projector { tensors: self.converted, metadata: self.metadata }, self.unused))
    }
}

fn shape_mismatch(tensor: &Tensor, shape: &[usize]) -> Error {
    let (name, found) = (tensor.name_in_file(), &tensor.shape);
    Fault::ShapeMismatch
        .because(format!("`{name}` has the shape {found:?}, but `config.json` implies {shape:?}"))
}

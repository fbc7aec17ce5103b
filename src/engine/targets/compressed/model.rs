//! Predicts what vLLM and transformers will make of a model, and of each of its tensors.

use serde_json::Value;

use crate::engine::base::Reason;
use crate::engine::base::error::Error;
use crate::engine::checkpoint::config::TIE;
use crate::engine::checkpoint::side_files;
use crate::engine::families::{self, Recognized, fusion, unknown};
use crate::engine::options::{Options, Runtime};
use crate::engine::ports::serving::{ExpertLayout, ServingPort};
use crate::engine::recipe::PlannedTensor;
use crate::engine::runtimes::tested::{self, TestedRow};
use crate::engine::spec::{ModelSpec, Purpose, lacks_tensors};
use crate::engine::targets::{Request, mlx};
use crate::engine::tensor::Tensor;

/// Says when a tensor is quantized.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Eligibility {
    Always,
    /// The tensor is a Linear layer's, but is kept unless a rule names it.
    ByRule(Reason),
    /// The tensor would load wrong if it were quantized, so not even a rule does that.
    Never(Reason),
}

#[derive(Clone, Copy)]
pub struct LoaderView<'a> {
    /// This is null if there is no `config.json`.
    pub config: &'a Value,
    pub options: &'a Options,
    /// Whether the folder is one of sentence-transformers.
    pub has_modules: bool,
    known: Option<&'a Recognized>,
    /// Says why the model was not recognized as one of a known family.
    refusal: Option<&'a str>,
    /// Whether the refusal is for weights that a loader would not find either.
    lacks_weights: bool,
}

/// An embedder or a classifier lacks a head, and a model's own code may want other tensors.
fn lacks_weights(Request { checkpoint, recognized, .. }: &Request) -> bool {
    let Err(error) = recognized else { return false };
    let class = checkpoint.config.as_ref().and_then(|config| config["architectures"][0].as_str());
    let writes = class.is_some_and(|it| it.ends_with("CausalLM") || it.ends_with("Generation"))
        && side_files::find(&checkpoint.side_files, "modules.json").is_none();
    mlx::is_in_layout(checkpoint) || (lacks_tensors(error) && writes && !checkpoint.has_own_code())
}

impl<'a> LoaderView<'a> {
    pub fn of(request: &'a Request) -> Self {
        Self {
            config: request.checkpoint.config.as_ref().unwrap_or(&Value::Null),
            options: &request.options,
            has_modules: side_files::find(&request.checkpoint.side_files, "modules.json").is_some(),
            known: request.language_model(),
            refusal: match &request.recognized {
                Err(Error::Input { message, .. }) => Some(message),
                _ => None,
            },
            lacks_weights: lacks_weights(request),
        }
    }

    pub fn model_type(&self) -> &str {
        self.config["model_type"].as_str().unwrap_or("unnamed")
    }

    /// Returns the type of the language model, if that is of a known family, or else the model's.
    pub fn language_type(&self) -> &str {
        self.known.map_or(self.model_type(), |known| known.family.model_type)
    }

    /// Returns `None` for a model of no known family.
    pub fn spec(&self) -> Option<&'a ModelSpec> {
        self.known.map(|known| &known.spec)
    }

    /// Returns the family's port, or the usual one for a model that was not recognized.
    pub fn port(&self) -> &'a ServingPort {
        self.known.map_or(&ServingPort::USUAL, |known| &known.family.serving)
    }

    pub fn respelled_setting(&self) -> Option<(&'static str, Value)> {
        (self.port().respelled_setting)(&self.known?.config)
    }

    /// Returns the port of the family that the configuration names, even if the tensors differ.
    pub fn stated_port(&self) -> &'a ServingPort {
        let stated = self.setting("model_type").as_str().and_then(families::find);
        stated.map_or(self.port(), |family| &family.serving)
    }

    /// Returns `None` if no test has tried such a model in the runtime.
    pub fn tested_in(&self, runtime: Runtime) -> Option<&'static TestedRow> {
        match self.known {
            Some(known) => tested::row(runtime, known.family.model_type),
            None if runtime == Runtime::Transformers && families::is_known(self.model_type()) => {
                tested::row(runtime, self.model_type()).filter(|row| row.other_heads)
            }
            None => tested::row(runtime, self.model_type()),
        }
    }

    /// Whether both loaders have been tried with such a model.
    pub fn is_tested(&self) -> bool {
        self.tested_in(Runtime::Vllm).and(self.tested_in(Runtime::Transformers)).is_some()
    }

    /// Returns the refusal of a model that has a known family's type but was not recognized.
    pub fn why_incomplete(&self) -> Option<&'a str> {
        self.refusal.filter(|_| families::is_known(self.model_type()))
    }

    /// Returns the refusal of a model in which every loader would leave weights random.
    pub fn why_unloadable(&self) -> Option<&'a str> {
        self.refusal.filter(|_| self.lacks_weights)
    }

    /// Returns a pattern of module names for each tower that the class has and the result lacks.
    pub fn absent_towers(&self, tensors: &[PlannedTensor]) -> Vec<&'static str> {
        let is_wrapped =
            self.known.is_some_and(|known| known.family.model_type != self.model_type());
        let towers = [
            ("vision|visual|multi_modal_projector", is_wrapped),
            ("audio", is_wrapped && self.config["audio_config"].is_object()),
        ];
        let is_stored = |words: &str| {
            let mut written = tensors.iter().filter(|planned| planned.is_written());
            written.any(|it| words.split('|').any(|word| it.tensor.name.contains(word)))
        };
        towers.into_iter().filter(|&(words, has)| has && !is_stored(words)).map(|it| it.0).collect()
    }

    pub fn transformers_needs_stacks(&self) -> bool {
        self.stated_port().experts != ExpertLayout::Split
    }

    pub fn interleaves_experts(&self) -> bool {
        self.port().experts == ExpertLayout::Interleaved
    }

    /// Reads a setting of the language model, which a multimodal configuration nests.
    pub fn setting(&self, key: &str) -> &Value {
        self.config["text_config"].get(key).unwrap_or(&self.config[key])
    }

    /// Several architectures tie by default, and their configuration then says nothing.
    fn may_tie_head(&self) -> bool {
        let is_stated = || self.setting(TIE) != false || self.config[TIE] == true;
        self.spec().map_or_else(is_stated, |spec| spec.ties_head)
    }

    pub fn purpose(&self, name: &str) -> Option<Purpose> {
        let by_name = || unknown::purpose_in(self.model_type(), name);
        self.spec().and_then(|spec| spec.purpose(name)).or_else(by_name)
    }

    /// Whether the tensor is one matrix of a routed expert, outside any draft layer.
    pub fn is_expert(&self, tensor: &Tensor) -> bool {
        tensor.name.contains(".experts.")
            && module(tensor).is_some()
            && self.purpose(&tensor.name) != Some(Purpose::Draft)
    }

    fn is_fused_with_sensitive(&self, tensor: &Tensor) -> bool {
        let set = self.port().fused_with_sensitive;
        let parts = module(tensor).and_then(|module| module.rsplit_once('.'));
        parts.zip(set.last()).is_some_and(|((parent, own), sensitive)| {
            set.contains(&own)
                && self.purpose(&format!("{parent}.{sensitive}.weight")) == Some(Purpose::Sensitive)
        })
    }

    pub fn eligibility(&self, tensor: &Tensor) -> Eligibility {
        let is_matrix = module(tensor).is_some();
        let is_named_linear = || {
            use Purpose::{Linear, Tower};
            matches!(unknown::purpose(&tensor.name), None | Some(Linear | Tower))
        };
        let side_part = |reason| match is_matrix && is_named_linear() {
            true => Eligibility::ByRule(reason),
            false => Eligibility::Never(reason),
        };
        match self.purpose(&tensor.name) {
            Some(Purpose::Tower) => side_part(Reason::VisionTower),
            Some(Purpose::Draft) => side_part(Reason::DraftLayer),
            _ if !is_matrix => Eligibility::Never(Reason::NotLinear),
            _ if self.is_fused_with_sensitive(tensor) => Eligibility::Never(Reason::Sensitive),
            // vLLM fuses an unused key or value projection with the query projection all the same.
            Some(Purpose::Linear | Purpose::Unused) => Eligibility::Always,
            Some(Purpose::Head) if self.may_tie_head() => Eligibility::Never(Reason::TiedHead),
            Some(Purpose::Head) => Eligibility::ByRule(Reason::OutputHead),
            Some(Purpose::Embedding) => Eligibility::Never(Reason::Embedding),
            Some(Purpose::Router) => Eligibility::Never(Reason::Router),
            Some(Purpose::Sensitive) => Eligibility::ByRule(Reason::Sensitive),
            Some(Purpose::NotLinear | Purpose::Derived) => Eligibility::Never(Reason::NotLinear),
            None => Eligibility::ByRule(Reason::NotLinear),
        }
    }
}

/// Returns the module's name if the tensor is a module's matrix.
pub fn module(tensor: &Tensor) -> Option<&str> {
    let interleaved = || fusion::is_interleaved(&tensor.name).then_some(tensor.name.as_str());
    tensor.name.strip_suffix(".weight").or_else(interleaved).filter(|_| tensor.shape.len() == 2)
}

//! Builds a [`ModelSpec`]. A family calls it as it would run the model, and it records the calls.

use std::collections::HashMap;

use safetensors::Dtype;

use super::graph::mark_last_uses;
use super::{
    Config, Expert, Experts, Layer, LinearInput, ModelSpec, Op, Place, Purpose, RepeatedLayers,
    Role, Routing, Step, Value, Weight, WeightId,
};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names;
use crate::engine::math::{MAX_POSITIONS, Runs};
use crate::engine::tensor::{Tensor, Transform};

const MAX_MISSING: usize = 1000;
const NEEDS: &str = "with this `config.json` needs";

/// Whether a model was refused for a missing or misshapen tensor. If it has unknown tensors too,
/// the fault is `UnsupportedArchitecture`, and only the message tells.
pub fn lacks_tensors(error: &Error) -> bool {
    matches!(error, Error::Input { fault, message } if *fault == Fault::ShapeMismatch || message.contains(NEEDS))
}

/// Where a checkpoint keeps its language model.
pub struct CheckpointLayout {
    /// The names of all the language model's tensors but the head begin with this prefix.
    pub stem: String,
    pub head: String,
    pub ties_head: bool,
    /// Whether the language model is one part of a multimodal one.
    pub is_wrapped: bool,
}

/// The family's RMSNorms use these settings, unless [`Builder::with_norms`] overrides them.
#[derive(Clone, Copy, Default)]
pub struct Norms {
    pub epsilon: f32,
    /// Whether each gain is one more than its stored weight.
    pub adds_one: bool,
}

/// Methods take tensor names relative to the current layer, or outside the layers to the stem.
pub struct Builder<'a> {
    pub norms: Norms,
    pub(super) spec: ModelSpec,
    pub(super) tensors: HashMap<&'a str, &'a Tensor>,
    pub(super) layout: CheckpointLayout,
    pub(super) prefix: String,
    /// The numbered layers are in this module.
    pub(super) layers_module: &'static str,
    layer: Option<usize>,
    expert: Option<usize>,
    /// The current layer has recorded these steps so far.
    steps: Vec<Step>,
    values: usize,
    /// The embedding and the head have so many rows.
    table_rows: usize,
    /// These are the weights that repeated layers have declared, by the names of their tensors.
    shared: HashMap<String, Vec<WeightId>>,
    /// Maps a value's id to its position in `spec.inputs`, once a calibrated matrix reads it.
    inputs: HashMap<usize, usize>,
    /// How many numbered layers after the last are for multi-token prediction.
    pub draft_layers: usize,
    /// Whether the model is built from its configuration alone, so that no tensor counts as missing.
    pub is_config_only: bool,
    /// Whether a model that is built that way has its experts stacked in 3D tensors.
    pub stacks_experts: bool,
    missing: Vec<String>,
    /// Describes the first tensor that has the wrong shape or type.
    mismatch: Option<String>,
}

impl<'a> Builder<'a> {
    pub fn new(config: &Config, tensors: &'a [Tensor], layout: CheckpointLayout) -> Result<Self> {
        let vocabulary = config.size("vocab_size")?;
        let first_token = config.get("bos_token_id").as_u64().filter(|&id| id < vocabulary as u64);
        let context = config.positions("max_position_embeddings")?;
        let spec = ModelSpec {
            hidden: config.size("hidden_size")?,
            vocabulary,
            max_length: context.unwrap_or(MAX_POSITIONS).min(MAX_POSITIONS),
            first_token: first_token.map(|id| id as u32),
            ties_head: layout.ties_head,
            is_bidirectional: *config.get("is_causal") == false
                || (*config.get("use_bidirectional_attention") == true
                    && !config.get("auto_map").is_null()),
            ..ModelSpec::default()
        };
        let wanted = tensors.iter().filter(|tensor| tensor.unwanted.is_none());
        Ok(Self {
            norms: Norms::default(),
            spec,
            tensors: wanted.map(|tensor| (tensor.name.as_str(), tensor)).collect(),
            prefix: layout.stem.clone(),
            layout,
            layers_module: "layers",
            layer: None,
            expert: None,
            steps: Vec::new(),
            values: 0,
            table_rows: vocabulary,
            shared: HashMap::new(),
            inputs: HashMap::new(),
            draft_layers: 0,
            is_config_only: false,
            stacks_experts: false,
            missing: Vec::new(),
            mismatch: None,
        })
    }

    pub fn hidden(&self) -> usize {
        self.spec.hidden
    }

    pub fn stored_shape(&self, name: &str) -> Option<&'a [u64]> {
        self.tensors.get(format!("{}{name}", self.prefix).as_str()).map(|tensor| &tensor.shape[..])
    }

    pub fn stem(&self) -> String {
        self.layout.stem.clone()
    }

    /// Builds a part whose names are relative to this prefix instead.
    pub fn under<T>(&mut self, prefix: &str, part: impl FnOnce(&mut Self) -> T) -> T {
        let usual = std::mem::replace(&mut self.prefix, prefix.to_owned());
        let output = part(self);
        self.prefix = usual;
        output
    }

    /// Says that only the first rows of the embedding and of the head belong to tokens.
    pub fn limit_vocabulary(&mut self, tokens: usize) {
        self.spec.vocabulary = tokens;
        self.spec.first_token.take_if(|token| *token as usize >= tokens);
    }

    /// Declares a weight, which results from applying `steps` to the tensor of this name and shape.
    /// A repeated layer gets the weight that an earlier pass declared.
    pub fn weight(
        &mut self,
        role: Role,
        name: &str,
        shape: &[usize],
        steps: Vec<Transform>,
    ) -> WeightId {
        let name = format!("{}{name}", self.prefix);
        if self.layer.is_some_and(|layer| self.spec.repeated.numbers.contains(&layer)) {
            let known = self.shared.entry(name.clone()).or_default();
            if let Some(&id) = known.iter().find(|&&id| self.spec.weights[id].place.steps == steps)
            {
                return id;
            }
            known.push(self.spec.weights.len());
        }
        let stored: Vec<_> = shape.iter().map(|&extent| extent as u64).collect();
        let is_integer = role == Role::NgramHash;
        let has_type = |tensor: &Tensor| {
            if is_integer { tensor.dtype == Dtype::I64 } else { tensor.is_float() }
        };
        let kind = if is_integer { "I64" } else { "floats" };
        match self.tensors.get(name.as_str()) {
            _ if shape.contains(&0) => {
                self.mismatch.get_or_insert_with(|| format!("`config.json` leaves `{name}` empty"));
            }
            Some(tensor) if tensor.shape == stored && has_type(tensor) => {}
            Some(Tensor { dtype, shape, .. }) => {
                self.mismatch.get_or_insert_with(|| format!(
                    "`{name}` is {dtype} {shape:?}, but `config.json` implies {kind} of the shape {stored:?}"
                ));
            }
            None if self.is_config_only => {}
            None => self.missing.push(name.clone()),
        }
        self.spec.weights.push(Weight {
            role,
            is_bias: false,
            layer: self.layer,
            expert: self.expert,
            shape: steps.iter().fold(stored.clone(), |shape, step| step.shape_after(&shape)),
            stored_shape: stored,
            place: Place { tensor: name.clone(), steps },
            input: None,
            name,
        });
        self.spec.weights.len() - 1
    }

    /// Gives a part of a stack the name that it would have by itself.
    pub fn rename(&mut self, weight: WeightId, name: &str) {
        self.spec.weights[weight].name = format!("{}{name}", self.prefix);
    }

    /// Allows a tensor that the model never reads.
    pub fn ignore(&mut self, name: &str) {
        self.spec.purposes.insert(format!("{}{name}", self.prefix), Purpose::Unused);
    }

    /// Lowers `max_length`, for a model that quantd computes correctly only up to this length.
    pub fn limit_length(&mut self, length: usize) {
        self.spec.max_length = self.spec.max_length.min(length);
    }

    /// Builds a part whose norms are not the family's usual ones.
    pub fn with_norms(&mut self, norms: Norms, part: impl FnOnce(&mut Self) -> Value) -> Value {
        let usual = std::mem::replace(&mut self.norms, norms);
        let output = part(self);
        self.norms = usual;
        output
    }

    /// Adds a mixture of experts, and calls `expert` to build one for each of the router's logits.
    pub fn experts(
        &mut self,
        routing: Routing,
        input: Value,
        mut expert: impl FnMut(&mut Self, usize, Value) -> Value,
    ) -> Value {
        let outer = std::mem::take(&mut self.steps);
        let mut experts = Vec::new();
        for number in 0..routing.logits.width {
            self.expert = Some(number);
            let rows = self.value(input.width);
            let output = expert(self, number, rows);
            let mut steps = std::mem::take(&mut self.steps);
            mark_last_uses(steps.iter_mut());
            experts.push(Expert { input: rows, layer: Layer { steps }, output });
            // A small file may claim very many experts. It will be refused, so the rest are skipped.
            if self.mismatch.is_some() || self.missing.len() > MAX_MISSING {
                break;
            }
        }
        self.expert = None;
        self.steps = outer;
        self.push(Op::Experts(Box::new(Experts { input, routing, experts })), input.width)
    }

    fn value(&mut self, width: usize) -> Value {
        self.values += 1;
        Value { id: self.values, width }
    }

    pub(super) fn push(&mut self, op: Op, width: usize) -> Value {
        let output = self.value(width);
        self.steps.push(Step { op, output, last_uses: Vec::new() });
        output
    }

    /// Multiplies by a declared matrix. Matrices that share an input in one pass have to do so in all.
    pub fn apply(&mut self, weight: WeightId, input: Value) -> Value {
        let declared = &self.spec.weights[weight];
        if declared.input.is_none() && matches!(declared.purpose(), Purpose::Linear | Purpose::Head)
        {
            let number = *self.inputs.entry(input.id).or_insert_with(|| {
                self.spec.inputs.push(LinearInput { width: input.width, weights: Vec::new() });
                self.spec.inputs.len() - 1
            });
            self.spec.inputs[number].weights.push(weight);
            self.spec.weights[weight].input = Some(number);
        }
        self.push(Op::Linear { input, weight }, self.spec.weights[weight].shape[0] as usize)
    }

    /// Adds the token embedding, which has to be the model's first step.
    pub fn embed(&mut self, module: &str) -> Value {
        let shape = [self.table_rows, self.spec.hidden];
        let weight = self.weight(Role::Embedding, &format!("{module}.weight"), &shape, Vec::new());
        self.push(Op::Embed(weight), self.spec.hidden)
    }

    fn end_layer(&mut self) {
        self.spec.body.push(Layer { steps: std::mem::take(&mut self.steps) });
    }

    /// Takes the residual stream through the numbered layers, each of which `layer` builds.
    pub fn layers<S>(
        &mut self,
        count: usize,
        stream: S,
        mut layer: impl FnMut(&mut Self, usize, S) -> S,
    ) -> S {
        let once = RepeatedLayers::default();
        self.layers_in_passes(count, once, stream, |model, number, _, it| layer(model, number, it))
    }

    /// Works like [`Self::layers`], but `layer` is given a layer's number and its pass.
    pub fn layers_in_passes<S>(
        &mut self,
        count: usize,
        repeated: RepeatedLayers,
        mut stream: S,
        mut layer: impl FnMut(&mut Self, usize, usize, S) -> S,
    ) -> S {
        self.spec.repeated = repeated;
        for (number, pass) in self.spec.repeated.order(count) {
            self.end_layer();
            self.prefix = format!("{}{}.{number}.", self.layout.stem, self.layers_module);
            self.layer = Some(number);
            stream = layer(self, number, pass, stream);
        }
        self.end_layer();
        self.prefix = self.layout.stem.clone();
        self.layer = None;
        self.spec.layer_count = count;
        stream
    }

    /// Adds the head, which comes last. A stored head is used even if the configuration ties it.
    pub fn head(&mut self, input: Value) -> Value {
        self.end_layer();
        self.prefix.clear();
        let name = format!("{}.weight", self.layout.head);
        let is_absent = self.layout.ties_head && self.stored_shape(&name).is_none();
        let tensor = if is_absent { &self.spec.weights[ModelSpec::EMBEDDING].name } else { &name };
        let shape = [self.table_rows, input.width];
        let weight = self.weight(Role::Head, &tensor.clone(), &shape, Vec::new());
        self.spec.weights[weight].name = name;
        self.logits(weight, input)
    }

    /// Says that the draft layer reads this value, and not the head's input.
    pub fn feed_draft(&mut self, states: Value) {
        self.spec.draft_input = Some(states);
    }

    /// Begins a draft, which has one layer of this number, with names that begin with `prefix`. Returns
    /// the tokens' embeddings, and for each the main model's state at the token before.
    pub fn begin_draft(
        &mut self,
        number: usize,
        prefix: &str,
        embedding: &str,
        width: usize,
    ) -> [Value; 2] {
        if self.tensors.contains_key(format!("{prefix}{embedding}.weight").as_str()) {
            (self.prefix, self.layer) = (prefix.to_owned(), Some(number));
        }
        let embedded = self.embed(embedding);
        self.end_layer();
        (self.prefix, self.layer) = (prefix.to_owned(), Some(number));
        self.spec.layer_count = number;
        let states = self.value(width);
        self.spec.given = Some(states);
        [embedded, self.delay(states, 1)]
    }

    /// Ends a draft with its own head, if that is stored, or else with the main model's.
    pub fn draft_head(&mut self, module: &str, input: Value) -> Value {
        let name = format!("{module}.weight");
        if self.stored_shape(&name).is_none() {
            self.layer = None;
            return self.head(input);
        }
        self.end_layer();
        let weight = self.weight(Role::Head, &name, &[self.table_rows, input.width], Vec::new());
        self.logits(weight, input)
    }

    fn logits(&mut self, head: WeightId, input: Value) -> Value {
        self.spec.head_input = input;
        let all = self.apply(head, input);
        let tokens = Runs::Slice { run: all.width, first: 0, count: self.spec.vocabulary };
        if all.width == self.spec.vocabulary { all } else { self.rearrange(all, tokens) }
    }

    /// Refuses a checkpoint with a missing, unknown or misshapen tensor.
    pub fn finish(mut self, family: &str, logits: Value) -> Result<ModelSpec> {
        if let Some(message) = self.mismatch.take() {
            return Err(Fault::ShapeMismatch.because(message));
        }
        // The order is reversed so that a tied embedding counts as an embedding, not as a head.
        for weight in self.spec.weights.iter().rev() {
            for name in [&weight.name, &weight.place.tensor] {
                self.spec.purposes.insert(name.clone(), weight.purpose());
            }
        }
        let mut unknown = Vec::new();
        for &name in self.tensors.keys() {
            if self.spec.purpose(name).is_none() {
                match self.purpose_of_other(name) {
                    Some(purpose) => drop(self.spec.purposes.insert(name.to_owned(), purpose)),
                    None => unknown.push(name),
                }
            }
        }
        unknown.sort_unstable();
        let has_no_place = format!("has no place for {}", names::list(&unknown));
        if !self.missing.is_empty() {
            let is_complete = self.missing.len() <= MAX_MISSING;
            self.missing.dedup();
            let needs = format!("a {family} model {NEEDS} {}", names::list(&self.missing));
            return Err(match is_complete && !unknown.is_empty() {
                true => {
                    Fault::UnsupportedArchitecture.because(format!("{needs}, and {has_no_place}"))
                }
                false => Fault::MissingTensors.because(needs),
            });
        }
        if !unknown.is_empty() {
            return Err(
                Fault::UnsupportedArchitecture.because(format!("a {family} model {has_no_place}"))
            );
        }
        let mut spec = ModelSpec { head: Layer { steps: self.steps }, logits, ..self.spec };
        let layers = spec.body.iter_mut().chain([&mut spec.head]);
        mark_last_uses(layers.flat_map(|layer| &mut layer.steps));
        Ok(spec)
    }

    /// Classifies a tensor that the forward pass does not read.
    fn purpose_of_other(&self, name: &str) -> Option<Purpose> {
        let is_outside =
            !name.starts_with(&self.layout.stem) && !name.starts_with(&self.layout.head);
        let numbered =
            name.strip_prefix(&self.layout.stem).and_then(|name| name.strip_prefix("layers."));
        let layer = numbered.and_then(|name| name.split('.').next()?.parse().ok());
        let drafts = self.spec.layer_count..self.spec.layer_count + self.draft_layers;
        if name.ends_with("rotary_emb.inv_freq") {
            Some(Purpose::Derived)
        } else if name.split('.').any(|part| part == "mtp")
            || layer.is_some_and(|layer| drafts.contains(&layer))
        {
            Some(Purpose::Draft)
        } else {
            (self.layout.is_wrapped && is_outside).then_some(Purpose::Tower)
        }
    }
}

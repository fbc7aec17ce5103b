//! A model as data: its weights, and the steps that compute its logits from them.
//!
//! Everything else follows from this: the shapes that the files must have, which matrices read the
//! same input, the memory that a run needs, and each format's names.

mod builder;
mod config;
mod encoder;
mod graph;
mod operations;
mod repeated;
mod rope;
mod weight;

use std::collections::HashMap;

pub use builder::{Builder, CheckpointLayout, Norms, lacks_tensors};
pub use config::{Config, MAX_LAYERS, unsupported};
pub use graph::{
    Activation, Expert, Experts, Layer, LinearInput, Lookup, Ngrams, Op, Router, Routing, Scoring,
    Step, Value,
};
pub use repeated::RepeatedLayers;
pub use rope::{Growth, Rope, Scaling};
pub use weight::{MessagePart, Operand, Place, Purpose, Role, Site, StreamsPart, Weight, WeightId};

#[derive(Default)]
pub struct ModelSpec {
    pub hidden: usize,
    /// The embedding and the head may have more rows than this, as padding.
    pub vocabulary: usize,
    pub layer_count: usize,
    pub repeated: RepeatedLayers,
    /// The longest sequence that can be run.
    pub max_length: usize,
    pub first_token: Option<u32>,
    /// Whether the configuration says that the embedding serves as the head too.
    pub ties_head: bool,
    /// Whether each token attends to later ones too, as in an encoder. Such a model predicts nothing.
    pub is_bidirectional: bool,
    /// The weights are in the order in which the forward pass uses them.
    pub weights: Vec<Weight>,
    pub inputs: Vec<LinearInput>,
    pub ropes: Vec<Rope>,
    /// The embedding, each pass of each numbered layer, and the final norm.
    pub body: Vec<Layer>,
    pub head: Layer,
    /// The body produces this value, and the head reads it.
    pub head_input: Value,
    pub logits: Value,
    /// A draft layer reads this value, if it does not read the head's input.
    pub draft_input: Option<Value>,
    /// No step of a draft makes this value. It has to be given the main model's states.
    pub given: Option<Value>,
    /// Maps the name of each weight, and of each of the checkpoint's tensors, to its purpose.
    purposes: HashMap<String, Purpose>,
}

impl ModelSpec {
    pub fn purpose(&self, name: &str) -> Option<Purpose> {
        self.purposes.get(name).copied()
    }

    /// Moves the weights to `places`, for a checkpoint that has names of its own, as GGUF does.
    pub fn relocate(&mut self, places: Vec<Place>) {
        self.purposes.clear();
        let head = self.head_weight();
        if places[head].tensor != places[Self::EMBEDDING].tensor {
            self.weights[head].name.clone_from(&places[head].tensor);
        }
        // The order is reversed so that a tied embedding counts as an embedding, not as a head.
        for (weight, place) in self.weights.iter_mut().zip(places).rev() {
            self.purposes.insert(place.tensor.clone(), weight.purpose());
            weight.place = place;
        }
    }

    /// The token embedding, which every model reads first.
    pub const EMBEDDING: WeightId = 0;

    /// An encoder has no head for tokens, and this is merely its last weight.
    pub fn head_weight(&self) -> WeightId {
        self.weights.len() - 1
    }

    /// Returns the position of the head's input in `inputs`.
    pub fn last_input(&self) -> usize {
        self.inputs.len() - 1
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.body.iter().chain([&self.head]).flat_map(|layer| &layer.steps)
    }

    /// Returns the first norm's epsilon, which is the configuration's.
    pub fn epsilon(&self) -> f32 {
        let epsilon = self.steps().find_map(|step| match step.op {
            Op::RmsNorm { epsilon, .. } => Some(epsilon),
            _ => None,
        });
        epsilon.unwrap_or_default()
    }

    /// Returns the widest sliding window, or `None` if some layer sees the whole context.
    pub fn widest_window(&self) -> Option<usize> {
        let windows = self.steps().filter_map(|step| match step.op {
            Op::Attend { attention, .. } => Some(attention.sliding_window),
            Op::Scan { .. } => Some(None),
            _ => None,
        });
        windows.collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}

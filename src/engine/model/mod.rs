//! Runs a language model, one layer at a time.

mod activations;
mod backward;
mod batch;
pub mod embeddings;
mod evaluate;
mod experts;
mod forward;
mod loaded;
mod loading;
mod memory;
mod passages;
mod random;
mod routing;
mod sample;
mod tables;
mod text;
pub mod tokenize;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;

pub use activations::{Peaks, activation_peaks};
pub use backward::{Backward, ValueGradients, Visited, approximated};
pub use batch::{Batch, DecodeCache};
pub use embeddings::Task;
pub use evaluate::{Evaluation, HiddenStates, evaluate, evaluation_work};
pub use forward::Runner;
pub use loaded::Loaded;
pub use memory::{
    FIRST_TOKENS_AT_ONCE, FISHER_BLOCK, HELD_OUT_ROWS, SENSITIVITY_LENGTH, SENSITIVITY_SEQUENCES,
    SLAB_ROWS, SLAB_WEIGHTS, backward_tokens, batch_tokens, first_token_count,
};
pub use passages::{PASSAGE_TOKENS, builtin_calibration, builtin_evaluation, builtin_openings};
pub use random::Random;
pub use routing::{Route, route};
pub use sample::{Sampling, sample};
pub use text::{Sequences, Tokenizer};
pub use turns::Turns;

use super::base::error::Result;
use super::checkpoint::Checkpoint;
use super::families::{Family, Recognized};
use super::spec::{Layer, ModelSpec, Op, Place, Step, Weight, WeightId, unsupported};
use super::tensor::Tensor;

/// A spec with the values of its weights, which are read only as they are loaded.
#[derive(Clone)]
pub struct Model {
    recognized: Arc<Recognized>,
    /// Each of the spec's weights has a tensor here.
    pub weights: Vec<Tensor>,
    pub parameters: u64,
    /// Whether the embedding serves as the head too.
    pub is_tied: bool,
}

impl Model {
    pub fn new(recognized: Arc<Recognized>, tensors: &[Tensor]) -> Result<Self> {
        let spec = &recognized.spec;
        let weights = gather(spec, spec.weights.iter().map(|weight| &weight.place), tensors)?;
        let head = &spec.weights[spec.head_weight()];
        let is_tied = head.place.tensor != head.name || shares_storage(&head.name, tensors);
        let all: u64 = spec.weights.iter().map(Weight::elements).sum();
        let parameters = all - if is_tied { head.elements() } else { 0 };
        Ok(Self { recognized, weights, parameters, is_tied })
    }

    /// Makes a model without values. It can be converted, to see where its weights would go, but
    /// not read.
    pub fn of_shapes(recognized: Arc<Recognized>) -> Self {
        let spec = &recognized.spec;
        let empty = |weight: &Weight| Tensor::of_floats(weight.shape.clone(), Vec::new());
        let (weights, is_tied) = (spec.weights.iter().map(empty).collect(), spec.ties_head);
        Self { recognized, weights, parameters: 0, is_tied }
    }

    /// Calibration and the KL divergence both go by predictions of the next token.
    pub fn check_predicts(&self) -> Result<()> {
        match self.spec().is_bidirectional {
            true => Err(unsupported(
                "quantd cannot run a model whose `is_causal` is false, or that attends in both directions, \
                 unless it is an embedder with plain attention",
            )),
            false => Ok(()),
        }
    }

    pub fn task(&self, checkpoint: &Checkpoint) -> Option<Task> {
        Task::of(Some(&self.recognized), checkpoint)
    }

    pub fn family(&self) -> &'static Family {
        self.recognized.family
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.recognized.spec
    }

    /// Names the first weight that multiplies one of the spec's inputs.
    pub fn first_weight_name(&self, input: usize) -> &str {
        &self.spec().weights[self.spec().inputs[input].weights[0]].name
    }

    /// Gives the model other values, which are in these places among `tensors`.
    pub fn with_weights<'a>(
        &self,
        places: impl Iterator<Item = &'a Place>,
        tensors: &[Tensor],
    ) -> Result<Self> {
        Ok(Self { weights: gather(self.spec(), places, tensors)?, ..self.clone() })
    }

    /// How many of a layer's weights each token is multiplied by.
    pub fn layer_work(&self, layer: &Layer) -> u64 {
        let of_step = |step: &Step| match &step.op {
            Op::Linear { weight, .. } => self.spec().weights[*weight].elements(),
            Op::Experts(mixture) => {
                mixture.routing.router.top_k as u64 * self.layer_work(&mixture.experts[0].layer)
            }
            _ => 0,
        };
        layer.steps.iter().map(of_step).sum()
    }

    /// How many weights each token is multiplied by before the head.
    pub fn active_weights(&self) -> u64 {
        self.spec().body.iter().map(|layer| self.layer_work(layer)).sum()
    }

    /// Whether the backward pass measures a weight's own rows. Errors in a head that is also the
    /// embedding must not be passed from row to row, since each row is read alone too.
    pub fn has_own_fisher(&self, id: WeightId) -> bool {
        let weight = &self.spec().weights[id];
        let is_tied_head = self.is_tied && id == self.spec().head_weight();
        weight.input.is_some() && weight.expert.is_none() && !is_tied_head
    }

    /// What taking `tokens` through the body adds to the progress.
    pub fn work(&self, tokens: usize) -> u64 {
        self.active_weights().saturating_mul(tokens as u64)
    }
}

/// Whether a tensor is another name for some other. A fine-tune may have trained its head apart,
/// and still say that it is tied.
pub fn shares_storage(name: &str, tensors: &[Tensor]) -> bool {
    tensors.iter().any(|tensor| {
        tensor.tied_to.as_deref().is_some_and(|first| first == name || tensor.name == name)
    })
}

fn gather<'a>(
    spec: &ModelSpec,
    places: impl Iterator<Item = &'a Place>,
    tensors: &[Tensor],
) -> Result<Vec<Tensor>> {
    let wanted = tensors.iter().filter(|tensor| tensor.unwanted.is_none());
    let by_name: HashMap<_, _> = wanted.map(|tensor| (&tensor.name, tensor)).collect();
    let find = |(weight, place): (&Weight, &Place)| {
        let found = by_name.get(&place.tensor).map(|tensor| tensor.transformed(&place.steps));
        let found = found.transpose()?.filter(|tensor| tensor.shape == weight.shape);
        let Weight { name, shape, .. } = weight;
        let missing = || format!("no tensor holds the weight `{name}` with the shape {shape:?}");
        Ok(found.ok_or_else(|| std::io::Error::other(missing()))?)
    };
    spec.weights.iter().zip(places).map(find).collect()
}

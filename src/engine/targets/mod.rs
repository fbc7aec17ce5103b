//! One folder for each output format, behind one trait.

mod any_model;
mod burnpack;
mod carrying;
mod compressed;
mod conversion;
mod folder;
pub mod gguf;
pub mod mlx;
pub mod onnx;
mod safetensors;
mod shards;

use std::collections::HashMap;
use std::sync::Arc;

pub use any_model::why_not_floats;

use super::base::error::{Result, invalid};
use super::checkpoint::{Checkpoint, tokenizer};
use super::families::{self, Recognized, fusion, reranker};
use super::model::Model;
use super::options::{Format, Options, Runtime, Scheme, Treatment};
use super::recipe::{Action, Decision, Findings, OutputFile, PlannedTensor, Served};
use super::rotation::{self, Folded, Folding};
use super::spec::{ModelSpec, Place, Purpose, Weight, WeightId};
use super::tensor::Tensor;

/// What a job asks for.
pub struct Request {
    pub checkpoint: Checkpoint,
    pub options: Options,
    /// The error says why the model is of no known family. Only some jobs fail on that.
    pub recognized: Result<Arc<Recognized>>,
    /// This is present if the job asks for `rotate`. The error says why the model does not allow that.
    pub folded: Option<Result<Folded>>,
    /// Whether a target may look at weights. If not, it assumes the usual case.
    reads_weights: bool,
    /// Whether a target may copy a release's codes.
    may_carry: bool,
    /// Maps a module's prefix to the shape of its `bias`, if that has several axes.
    bias_shapes: HashMap<String, Vec<u64>>,
}

/// A model's layer for multi-token prediction, as a model of its own.
#[derive(Clone)]
pub struct Draft {
    pub model: Model,
    /// The result has each weight here, unless the draft shares it with the main model.
    pub places: Vec<Option<Place>>,
}

impl Draft {
    pub fn own_weights(&self) -> impl Iterator<Item = (&Weight, &Place)> {
        let weights = self.model.spec().weights.iter().zip(&self.places);
        weights.filter_map(|(weight, place)| Some((weight, place.as_ref()?)))
    }
}

/// A format, for one request. The planner calls the methods in this order.
pub trait Target: Send + Sync {
    /// Only this format holds a graph, which a job can run on samples.
    fn as_onnx(&self) -> Option<&onnx::Onnx> {
        None
    }

    /// Whether the tensor is exempt from rules that also match ordinary tensors, such as `*=int4`.
    fn needs_explicit_rule(&self, _tensor: &Tensor) -> bool {
        false
    }

    /// Whether the exemption also covers rules that cast to a float type.
    fn cast_needs_explicit_rule(&self) -> bool {
        true
    }

    /// Sees every tensor with its rule, to make choices that concern them all, such as a group size.
    fn prepare(&mut self, _tensors: &[Tensor], _rules: &[Option<Treatment>]) {}

    /// Decides on a tensor of floats that is neither dropped nor kept by a rule.
    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision;

    /// Decides on a tensor that a rule keeps.
    fn keep(&self, tensor: &Tensor) -> Decision;

    /// Returns what `target_bytes` may choose among, for a tensor that would otherwise get `action`.
    fn choices(&self, tensor: &Tensor, action: &Action) -> Vec<Action>;

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64;

    /// Records what tensors share, such as their codes or a global scale.
    fn link(&mut self, _tensors: &mut [PlannedTensor], _findings: &mut Findings) {}

    /// A budget has to give one scheme to all tensors that have the same key.
    fn budget_unit<'t>(&self, planned: &'t PlannedTensor) -> Option<(&'t str, usize)> {
        fusion::fusion_key(&planned.tensor.name).filter(|_| !planned.choices.is_empty())
    }

    /// Returns where the result has one of the model's weights.
    fn place(&self, spec: &ModelSpec, weight: WeightId) -> Place {
        spec.weights[weight].place.clone()
    }

    /// Returns the draft layer, if the result holds one that can be calibrated.
    fn draft(&self) -> Option<&Draft> {
        None
    }

    /// Whether the tensor at this position belongs to a tower or a draft layer, under a name that the
    /// format has given it.
    fn is_converted_attachment(&self, _position: usize, _tensor: &Tensor) -> bool {
        false
    }

    /// Returns the activations that the result tells a server to round.
    fn served(&self, _tensors: &[PlannedTensor]) -> Vec<Served> {
        Vec::new()
    }

    /// Finds what would keep the result from loading, or make it load wrong.
    fn check(&self, _tensors: &[PlannedTensor], _findings: &mut Findings) {}

    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>>;
}

/// A GGUF input's architecture is only read if the job runs the model.
fn recognize(checkpoint: &mut Checkpoint, options: &Options) -> Result<Recognized> {
    let runs_gguf = options.runs_model() && options.writes_gguf();
    if let Some(metadata) = checkpoint.gguf.clone().filter(|_| runs_gguf) {
        return gguf::recognize(checkpoint, &metadata);
    }
    if options.writes_gguf() && options.runtime != Some(Runtime::Ollama) {
        reranker::set_classifier_aside(checkpoint)?;
    }
    mlx::restore_and_recognize(checkpoint, matches!(options.format, Format::Gguf | Format::Mlx))
}

/// Returns the request's format, and the tensors in the form in which that stores them.
pub fn open(
    request: &Arc<Request>,
    findings: &mut Findings,
) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    let request = request.clone();
    match request.options.format {
        Format::Onnx => onnx::open(request),
        _ if request.checkpoint.onnx.is_some() => {
            Err(invalid("format", "an ONNX model stays one; use runtime=onnxruntime"))
        }
        _ if request.checkpoint.samples.is_some() => {
            Err(invalid("samples", "apply to an ONNX model; a language model takes `calibration`"))
        }
        Format::Safetensors => safetensors::open(request, findings),
        Format::CompressedTensors => compressed::open(request, findings),
        Format::Burnpack => burnpack::open(request, findings),
        Format::Gguf => gguf::open(request, findings),
        Format::Mlx => mlx::open(request, findings),
    }
}

impl Request {
    pub fn new(mut checkpoint: Checkpoint, options: &Options, reads_weights: bool) -> Self {
        let mut recognized = recognize(&mut checkpoint, options).and_then(|recognized| {
            if options.format == Format::Mlx {
                mlx::tie_copied_head(&mut checkpoint, &recognized, reads_weights)?;
            }
            Ok(Arc::new(recognized))
        });
        let fold = |folding| rotation::fold(&mut checkpoint, &recognized, options, folding);
        let folded = Folding::of(options).map(fold);
        if let Some(Ok(_)) = folded {
            recognized = families::recognize(&checkpoint).map(Arc::new);
        }
        let bias = |tensor: &Tensor| {
            let module = tensor.name.strip_suffix("bias").filter(|_| tensor.shape.len() > 1)?;
            Some((module.to_owned(), tensor.shape.clone()))
        };
        let bias_shapes = checkpoint.tensors.iter().filter_map(bias).collect();
        let options = options.clone();
        Self {
            checkpoint,
            options,
            recognized,
            folded,
            reads_weights,
            may_carry: true,
            bias_shapes,
        }
    }

    /// Has every tensor of a release rounded anew.
    pub fn without_carrying(self) -> Self {
        Self { may_carry: false, ..self }
    }

    /// An encoder's spec lacks the heads for most tasks, and the formats that keep its tensors' names
    /// have to treat it alike under any head. So for them it is a model of no known family.
    pub fn language_model(&self) -> Option<&Recognized> {
        self.recognized.as_deref().ok().filter(|known| !known.family.is_encoder())
    }

    /// Returns `None` for a model of no known family.
    pub fn purpose(&self, tensor: &Tensor) -> Option<Purpose> {
        self.language_model()?.spec.purpose(&tensor.name)
    }

    /// Checks the tokenizer against the embeddings, for a result that copies the tokenizer's files.
    fn check_tokenizer(&self, findings: &mut Findings) -> Result<()> {
        let Some(known) = self.language_model() else { return Ok(()) };
        let fit = tokenizer::check_fit(&self.checkpoint.side_files, known.spec.vocabulary as u64);
        findings.unless_blocked(fit).map(drop)
    }

    fn warn_of_gguf_metadata(&self, findings: &mut Findings) {
        if self.checkpoint.gguf.is_some() {
            let message = "only format=gguf keeps a GGUF file's settings and vocabulary";
            findings.warn("metadata_left_out", message);
        }
    }

    fn warn_of_burn_scalars(&self, findings: &mut Findings) {
        let files = self.checkpoint.weight_files.iter();
        let scalars: Vec<_> = files.flat_map(|file| file.burn_scalars.keys()).collect();
        if !scalars.is_empty() {
            let scalars = super::base::names::list(&scalars);
            findings.warn(
                "scalars_left_out",
                format!("only format=burnpack keeps the scalars {scalars}"),
            );
        }
    }
}

//! Folds a rotation of the residual stream into a checkpoint's weights, as QuaRot and SpinQuant do.
//!
//! An RMSNorm without gains commutes with an orthogonal `R`. So the gains `g` move into the matrices
//! that read the stream, which become `W·diag(g)·R`. Those that write it become `Rᵀ·W`, and the
//! embedding `E·R`. The model computes what it did, but its outliers are spread over all channels.
//!
//! No folded rotation reaches the input of a down projection. So a job that rounds activations, and that
//! runs a text, also folds in scales that even out such an input's channels.

mod axes;
mod inner;
mod smoothing;
mod stream;
mod tensors;

use std::fmt::Display;
use std::sync::Arc;

use serde::Serialize;

use self::inner::InnerValues;
pub use self::smoothing::Smoothing;
use self::stream::{Change, Graph};
use super::base::Warning;
use super::base::error::{Error, Fault, Result, invalid};
use super::checkpoint::Checkpoint;
use super::checkpoint::config::TIE;
use super::families::{Recognized, reranker};
use super::model::{Model, Task};
use super::options::{Options, Scheme};
use super::ports::mlx::Head;
use super::spec::ModelSpec;
use super::tensor::{Tensor, can_rotate};

pub fn refusal(cause: impl Display) -> Error {
    Fault::UnsupportedArchitecture.because(format!("`rotate` does not suit this model: {cause}"))
}

/// What `rotate` folds into the weights.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Folding {
    Rotation,
    RotationAndScales,
    /// NVFP4's groups of 16 confine an outlier, and a rotation would raise the step of every group.
    /// That makes such activations lose far more, so only scales are folded in.
    Scales,
}

impl Folding {
    pub fn of(options: &Options) -> Option<Self> {
        let measures =
            options.quantizes_activations(options.scheme) && options.needs_calibration_text();
        options.rotate.then_some(match options.scheme {
            Scheme::Int8 if measures => Self::RotationAndScales,
            Scheme::Nvfp4 if measures => Self::Scales,
            _ => Self::Rotation,
        })
    }

    fn changes(self, spec: &ModelSpec) -> Result<Vec<Change>> {
        let graph = Graph::new(spec);
        let inner = InnerValues::new(&graph);
        let mut bases = graph.stream_bases()?;
        match self {
            Self::Scales => bases = graph.scale_norms(bases),
            _ => inner.rotate_heads(&mut bases),
        }
        if self != Self::Rotation {
            inner.scale_neurons(&mut bases);
        }
        graph.changes(&bases)
    }

    /// A quarter would make a channel as large in the weights as in the inputs. In `int8`, one large
    /// column raises the step of every weight, so less is moved there.
    fn smoothing_exponent(self) -> f64 {
        if self == Self::Scales { 0.25 } else { 0.18 }
    }

    fn warning(self) -> Warning {
        let done = match self {
            Self::Rotation => "the weights are rotated",
            Self::RotationAndScales => "the weights are rotated and their channels scaled",
            Self::Scales => {
                "a rotation would harm NVFP4's activations, and the weights' channels are scaled instead"
            }
        };
        let message = format!(
            "{done}, so adapters, drafters and importance matrices that were made for the original do not fit the result"
        );
        Warning::new("rotated", message)
    }
}

pub struct Folded {
    /// This is the model as it was sent.
    pub original: Model,
    /// If this is present, no tensor can be read until it has been measured.
    pub smoothing: Option<Arc<Smoothing>>,
}

/// Replaces the checkpoint's tensors with lazy ones. The checkpoint has to be recognized again, since
/// its head may be new.
pub fn fold(
    checkpoint: &mut Checkpoint,
    recognized: &Result<Arc<Recognized>>,
    options: &Options,
    folding: Folding,
) -> Result<Folded> {
    check_input(checkpoint, options)?;
    let recognized = recognized.as_ref().map_err(|error| match error {
        Error::Input { fault, message } => {
            let cause = message.split(". ").next().unwrap_or_default();
            fault.because(format!("`rotate` needs a model of a known family, and {cause}"))
        }
        other => other.repeat(),
    })?;
    check_outputs(checkpoint, recognized)?;
    let spec = &recognized.spec;
    if !can_rotate(spec.hidden) {
        return Err(refusal(format!("its width of {} has too large an odd factor", spec.hidden)));
    }
    let changes = folding.changes(spec)?;
    let original = Model::new(recognized.clone(), &checkpoint.tensors)?;

    let mut folded = checkpoint.clone();
    folded.warnings.push(folding.warning());
    if folding != Folding::Scales {
        let warning = untie(&mut folded, recognized, &original)?;
        folded.warnings.extend(warning);
    }
    // A cast is to round the rotated values only once, and to measure that.
    let cast = options.scheme.float().filter(|_| !options.needs_calibration_text());
    let sites = tensors::rewrite(&mut folded.tensors, &original, &changes, cast)?;
    *checkpoint = folded;
    let (model, exponent) = (original.clone(), folding.smoothing_exponent());
    let smoothing = (!sites.is_empty()).then(|| Arc::new(Smoothing { model, sites, exponent }));
    Ok(Folded { original, smoothing })
}

fn check_input(checkpoint: &Checkpoint, options: &Options) -> Result<()> {
    let problem = if checkpoint.onnx.is_some() {
        "applies to a language model's folder, and this is an ONNX model"
    } else if checkpoint.gguf.is_some() {
        "applies to a language model's folder, and this is a GGUF file; send the folder that it was made from"
    } else if checkpoint.is_narrow_release() && options.carries_over() {
        "changes every weight, so the release's codes cannot be carried over; to round them again, name a scheme and leave `carry_over` off"
    } else if checkpoint.imatrix.is_some() && options.takes_imatrix() {
        "changes the inputs that the importance matrix describes; leave that out, and use effort=calibrated"
    } else {
        return Ok(());
    };
    Err(invalid("rotate", problem))
}

/// Only the logits stay as they were, so nothing else may be the model's output.
fn check_outputs(checkpoint: &Checkpoint, recognized: &Recognized) -> Result<()> {
    let class = checkpoint.config.as_ref().and_then(|config| config["architectures"][0].as_str());
    let is_headless = class.is_some_and(|it| it.ends_with("Model") && !it.ends_with("HeadModel"));
    let cause = if recognized.family.is_encoder() || recognized.spec.is_bidirectional {
        "it is an encoder"
    } else if is_headless || Task::of(Some(recognized), checkpoint) == Some(Task::Embedding) {
        "its output is its last hidden state, which the rotation would change"
    } else if reranker::has_own_classifier(checkpoint) {
        "its classifier reads the residual stream, and is not rotated"
    } else {
        return Ok(());
    };
    Err(refusal(cause))
}

/// Only the head takes over the last norm's gains, so it cannot be the embedding any more. Returns a
/// warning if it was.
fn untie(
    checkpoint: &mut Checkpoint,
    Recognized { family, spec, .. }: &Recognized,
    original: &Model,
) -> Result<Option<Warning>> {
    if !spec.ties_head && !original.is_tied {
        return Ok(None);
    }
    if family.mlx.as_ref().is_some_and(|port| port.head == Head::Tied) {
        return Err(refusal(
            "its head would have to be untied, and some runtimes always use this family's embedding as its head",
        ));
    }
    let head = &spec.weights[spec.head_weight()];
    if head.place.tensor != head.name {
        let embedding = original.weights[ModelSpec::EMBEDDING].clone();
        let (name, burn) = (head.name.clone(), Default::default());
        let copy = Tensor { name, stored_name: None, stored_bytes: 0, burn, ..embedding };
        checkpoint.tensors.push(copy);
        checkpoint.tensors.sort_by(|a, b| (a.file, &a.name).cmp(&(b.file, &b.name)));
    }
    checkpoint.change_config(|config| {
        config[TIE] = false.into();
        if config["text_config"].is_object() {
            config["text_config"][TIE] = false.into();
        }
        if let Some(older) = config.get_mut("tie_embedding") {
            *older = false.into();
        }
    });
    let message = format!(
        "the rotation unties the head from the embedding, so the result is larger by a matrix of {} weights",
        head.elements()
    );
    Ok(Some(Warning::about("head_untied", message, vec![head.name.clone()])))
}

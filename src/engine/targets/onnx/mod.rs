//! ONNX, which ONNX Runtime runs. The result is the input's own graph, with other weights.

mod convolutions;
mod forms;
mod network;
mod rewrite;
mod stored;

use std::sync::Arc;

pub use convolutions::Ranges;
pub use forms::Form;
pub use network::{Network, Use, Weight};

use self::forms::Forms;
use super::{Request, Target, folder};
use crate::engine::base::Reason;
use crate::engine::base::error::{Fault, Result, invalid};
use crate::engine::checkpoint::Quantization;
use crate::engine::containers::onnx::{self, EXTERNAL_BYTES, MAX_FILE_BYTES};
use crate::engine::io::{Content, Piece};
use crate::engine::options::Scheme;
use crate::engine::recipe::{Action, Decision, Findings, OutputFile, PlannedTensor};
use crate::engine::scheme::FloatType;
use crate::engine::tensor::Tensor;

pub const MODEL: &str = "model.onnx";
pub const EXTERNAL_DATA: &str = "model.onnx.data";
/// ONNX Runtime reads no older operators, and those do not broadcast by themselves.
const MIN_OPSET: u64 = 7;

#[derive(Clone)]
pub struct Onnx {
    request: Arc<Request>,
    forms: Arc<Forms>,
}

pub fn open(request: Arc<Request>) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    let (checkpoint, options) = (&request.checkpoint, &request.options);
    let Some(model) = checkpoint.onnx.clone() else {
        let problem = "onnx needs an `.onnx` file as its input, since other checkpoints have no graph; export \
                       the model first, and if its folder has other weights too, send the `.onnx` file alone";
        return Err(invalid("format", problem));
    };
    if model.opset() < MIN_OPSET {
        return Err(Fault::UnsupportedLayout.because(format!(
            "the model has version {} of ONNX's operators; export it with version {MIN_OPSET} or later",
            model.opset()
        )));
    }
    if options.scheme.float().is_some() && checkpoint.quantization == Quantization::None {
        let problem =
            "in onnx, a float type only dequantizes: a cast would change the graph's types";
        return Err(invalid("scheme", problem));
    }
    let mut tensors = checkpoint.tensors.clone();
    // A file holds a range of the plan's tensors, and the small ones stay with the graph.
    tensors.sort_by_key(|tensor| !is_small(tensor));
    let forms = Forms::new(Network::new(model, tensors), options, checkpoint.samples.is_some());
    let tensors = forms.network.weights.iter().map(named_for_people).collect();
    Ok((Box::new(Onnx { request, forms: Arc::new(forms) }), tensors))
}

fn is_small(tensor: &Tensor) -> bool {
    tensor.plain_bytes() < EXTERNAL_BYTES
}

/// PyTorch's exporter gives a transposed weight a number for a name, but names its node for the module.
fn named_for_people(Weight { tensor, sites, .. }: &Weight) -> Tensor {
    let mut tensor = tensor.clone();
    if let Some(site) =
        sites.first().filter(|it| !it.node.name.is_empty() && it.node.name.len() <= 256)
        && tensor.name.starts_with("onnx::")
    {
        tensor.rename(|_| site.node.name.clone());
    }
    tensor
}

impl Onnx {
    pub fn network(&self) -> &Network {
        &self.forms.network
    }

    /// Returns the next action with less error, for the plan's tensor of this index.
    pub fn wider(&self, index: usize, action: &Action) -> Option<Action> {
        self.forms.wider(index, action)
    }

    fn weight(&self, tensor: &Tensor) -> &Weight {
        &self.network().weights[self.network().by_label[tensor.name_in_file()]]
    }

    /// The result is one file if that can hold it.
    pub fn files(&self, tensors: &[PlannedTensor], ranges: &Ranges) -> Result<Vec<OutputFile>> {
        let actions = Vec::from_iter(tensors.iter().map(|planned| planned.action.clone()));
        let model = self.network().rewrite(&actions, ranges)?;
        let file = |path: &str, pieces, tensors| OutputFile { path: path.into(), pieces, tensors };
        let mut files = vec![file(MODEL, onnx::assemble(&model, None).model, 0..tensors.len())];
        if files[0].bytes() > MAX_FILE_BYTES {
            let small = tensors.partition_point(|planned| is_small(&planned.tensor));
            let is_external = |piece: &Piece| match piece.content {
                Content::Tensor(index, _) => index >= small,
                _ => piece.bytes >= EXTERNAL_BYTES,
            };
            let both = onnx::assemble(&model, Some((EXTERNAL_DATA, &is_external)));
            files = vec![
                file(MODEL, both.model, 0..small),
                file(EXTERNAL_DATA, both.data, small..tensors.len()),
            ];
        }
        files.extend(folder::side_files(&self.request.checkpoint, None));
        Ok(files)
    }
}

impl Target for Onnx {
    fn as_onnx(&self) -> Option<&Onnx> {
        Some(self)
    }

    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        match (scheme.float(), FloatType::for_reading(tensor.dtype)) {
            // The nodes around a weight need the type that it had.
            (Some(_), Some(own)) if tensor.is_quantized() => (Action::Convert(own), None),
            (Some(_), _) => (Action::Keep, Some(Reason::NotQuantized)),
            (None, _) => self.forms.decide(self.weight(tensor), scheme, is_by_rule),
        }
    }

    fn keep(&self, _: &Tensor) -> Decision {
        (Action::Keep, Some(Reason::Rule))
    }

    /// Only the outputs' error can show that a weight is worth its floats.
    fn choices(&self, tensor: &Tensor, _: &Action) -> Vec<Action> {
        let mut choices = self.forms.choices(self.weight(tensor));
        if !choices.is_empty() && self.request.checkpoint.samples.is_some() {
            choices.push(Action::Keep);
        }
        choices
    }

    fn budget_unit<'t>(&self, _: &'t PlannedTensor) -> Option<(&'t str, usize)> {
        None
    }

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64 {
        match action {
            Action::Quantize(recipe) => recipe.layout.code_bytes() + recipe.layout.scale_bytes(),
            _ => tensor.plain_bytes(),
        }
    }

    fn check(&self, tensors: &[PlannedTensor], findings: &mut Findings) {
        if self.request.checkpoint.samples.is_some()
            || !tensors.iter().any(PlannedTensor::is_quantized)
        {
            return;
        }
        let convolutions = match self.network().weights.iter().any(|it| it.has(Use::Convolution)) {
            true => ", and convolutions compute in floats",
            false => "",
        };
        let message = format!(
            "without `samples`, the outputs are not measured, the weights are rounded plainly{convolutions}"
        );
        findings.warn("not_evaluated", message);
    }

    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>> {
        self.files(tensors, &Ranges::new())
    }
}

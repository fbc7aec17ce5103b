//! Decides, from headers alone, what happens to each tensor and where every output byte goes.

mod fate;
mod order;
mod output;
mod presets;
mod roles;
mod summary;

use std::ops::Range;
use std::sync::Arc;

pub use order::{Order, Tiles};
pub use summary::{Blocker, PlanSummary, TensorFate};

use super::checkpoint::{Checkpoint, Quantization, Tensor};
use super::error::{Error, Fault, Result};
use super::io::Piece;
use super::names::{self, named_enum};
use super::options::{Limits, Options, Scheme};
use super::report::Warning;
use super::scheme::{FloatType, Layout, Method};

named_enum! {
    /// Why a tensor does not simply take the job's scheme.
    pub enum Reason {
        Integer = "integer",
        Boolean = "boolean",
        UnsupportedType = "unsupported_dtype",
        Empty = "empty",
        Scalar = "scalar",
        OneDimensional = "one_dimensional",
        WouldGrow = "would_grow",
        ShapeMismatch = "shape_mismatch",
        BlockAdjusted = "block_adjusted",
        Embedding = "embedding",
        OutputHead = "output_head",
        Rule = "rule",
        NotQuantized = "not_quantized",
        SameType = "same_dtype",
        ActivationScale = "activation_scale",
    }
}

impl Reason {
    /// Whether a matrix was denied the scheme asked for it, which `strict` refuses.
    fn is_fallback(self) -> bool {
        matches!(self, Self::WouldGrow | Self::ShapeMismatch | Self::BlockAdjusted)
    }
}

/// How to quantize one tensor.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub scheme: Scheme,
    pub layout: Layout,
    pub method: Method,
    /// Burn tells one scale for the tensor from one block that happens to cover it.
    pub per_tensor: bool,
}

#[derive(Clone, Debug)]
pub enum Action {
    Keep,
    Drop,
    Quantize(Arc<Recipe>),
    /// Dequantize or cast.
    Convert(FloatType),
}

pub struct PlannedTensor {
    pub tensor: Tensor,
    pub action: Action,
    pub reason: Option<Reason>,
    pub output_bytes: u64,
}

impl PlannedTensor {
    pub fn action_name(&self) -> &'static str {
        match self.action {
            Action::Keep => "kept",
            Action::Drop => "dropped",
            Action::Quantize(_) => "quantized",
            Action::Convert(_) if self.tensor.quantized().is_some() => "dequantized",
            Action::Convert(_) => "cast",
        }
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        match &self.action {
            Action::Quantize(recipe) => Some(recipe),
            _ => None,
        }
    }

    pub fn scheme_name(&self) -> Option<String> {
        match &self.action {
            Action::Keep | Action::Drop => None,
            Action::Quantize(recipe) => Some(recipe.scheme.to_string()),
            Action::Convert(float) => Some(float.dtype().to_string().to_lowercase()),
        }
    }
}

pub struct OutputFile {
    pub path: String,
    pub pieces: Vec<Piece>,
    /// The plan's tensors that it holds. Empty for a side file.
    pub tensors: Range<usize>,
}

impl OutputFile {
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.bytes).sum()
    }
}

pub struct Plan {
    pub tensors: Vec<PlannedTensor>,
    pub files: Vec<OutputFile>,
    /// The path of each input weight file, for messages.
    pub input_paths: Vec<String>,
    /// The input's weight files, less `dropped_bytes`.
    pub original_bytes: u64,
    pub dropped_bytes: u64,
    pub limits: Limits,
    pub warnings: Vec<Warning>,
    /// Everything that stands in the job's way.
    pub blockers: Vec<Blocker>,
}

impl Plan {
    pub fn new(mut checkpoint: Checkpoint, options: &Options) -> Result<Self> {
        let mut plan = Self {
            tensors: Vec::new(),
            files: Vec::new(),
            input_paths: checkpoint.weight_files.iter().map(|file| file.path.clone()).collect(),
            original_bytes: checkpoint.weight_bytes(),
            dropped_bytes: 0,
            limits: options.limits.clone(),
            warnings: Vec::new(),
            blockers: Vec::new(),
        };
        let tensors = std::mem::take(&mut checkpoint.tensors);
        fate::decide_all(&mut plan, tensors, &checkpoint, options)?;
        let dropped = plan.tensors.iter().filter(|planned| matches!(planned.action, Action::Drop));
        plan.dropped_bytes = dropped.map(|planned| planned.tensor.stored_bytes).sum();
        plan.original_bytes = plan.original_bytes.saturating_sub(plan.dropped_bytes);
        plan.check_input(&checkpoint, options);
        plan.check_fates(options);
        match output::lay_out(&plan.tensors, &checkpoint, options) {
            Ok(files) => plan.files = files,
            Err(Error::Input { fault, message }) => plan.block(fault, message, Vec::new()),
            Err(other) => return Err(other),
        }
        plan.warn_of_size(options);
        Ok(plan)
    }

    /// The plan, or all of its blockers as one error.
    pub fn runnable(self) -> Result<Self> {
        let Some(first) = self.blockers.first() else { return Ok(self) };
        let messages: Vec<_> =
            self.blockers.iter().map(|blocker| blocker.message.as_str()).collect();
        Err(first.code.because(messages.join(". Also, ")))
    }

    /// The size of the result's weight files.
    pub fn output_bytes(&self) -> u64 {
        self.files.iter().filter(|file| !file.tensors.is_empty()).map(OutputFile::bytes).sum()
    }

    fn block(&mut self, code: Fault, message: String, tensors: Vec<String>) {
        self.blockers.push(Blocker { code, message, tensors });
    }

    fn names_where(&self, wanted: impl Fn(&PlannedTensor) -> bool) -> Vec<String> {
        self.tensors
            .iter()
            .filter(|planned| wanted(planned))
            .map(|p| p.tensor.name.clone())
            .collect()
    }

    fn check_input(&mut self, checkpoint: &Checkpoint, options: &Options) {
        let stuck = self.names_where(|planned| {
            planned.tensor.quantized().is_some()
                && matches!(planned.action, Action::Keep | Action::Quantize(_))
        });
        match &checkpoint.quantization {
            Quantization::Foreign(tool) => {
                let message = format!(
                    "the checkpoint is already quantized ({tool}); start from the original weights"
                );
                self.block(Fault::AlreadyQuantized, message, Vec::new());
            }
            Quantization::Known(tool) if !stuck.is_empty() => {
                let message = format!(
                    "the checkpoint is already quantized (by {tool}), so its quantized tensors can only be \
                     dropped or dequantized with scheme f32, f16 or bf16; to quantize, start from the original weights"
                );
                self.block(Fault::AlreadyQuantized, message, stuck);
            }
            _ => {}
        }
        if !checkpoint.ignored_files.is_empty() {
            let files = names::list(&checkpoint.ignored_files);
            let message = format!("these files are neither read nor copied: {files}");
            self.warnings.push(Warning::new("ignored_files", message, Vec::new()));
        }
        let scalars: Vec<_> =
            checkpoint.weight_files.iter().flat_map(|file| file.burn_scalars.keys()).collect();
        if !scalars.is_empty() && options.format != super::options::Format::Burnpack {
            let message =
                format!("only format=burnpack keeps the scalars {}", names::list(&scalars));
            self.warnings.push(Warning::new("scalars_left_out", message, Vec::new()));
        }
    }

    fn check_fates(&mut self, options: &Options) {
        if self.tensors.iter().all(|planned| matches!(planned.action, Action::Drop)) {
            self.block(Fault::NoWeights, "every tensor would be dropped".into(), Vec::new());
        }
        let fallbacks = self.names_where(|planned| planned.reason.is_some_and(Reason::is_fallback));
        if fallbacks.is_empty() {
            return;
        }
        let message = format!(
            "{} tensors cannot take the scheme as asked, because it does not fit their shape or would \
             make them larger: {}",
            fallbacks.len(),
            names::list(&fallbacks)
        );
        if options.strict {
            let advice = "`strict` refuses that, so give them a rule or change the scheme";
            self.block(Fault::StrictFallback, format!("{message}; {advice}"), fallbacks);
        } else {
            self.warnings.push(Warning::new("fallback", message, fallbacks));
        }
    }

    fn warn_of_size(&mut self, options: &Options) {
        if options.scheme.float().is_some() || !self.blockers.is_empty() {
            return;
        }
        if self.tensors.iter().all(|planned| planned.recipe().is_none()) {
            let message = "no tensor is quantized; each one's reason says why";
            self.warnings.push(Warning::new("nothing_quantized", message, Vec::new()));
        } else if self.output_bytes() >= self.original_bytes {
            let message = "the result is no smaller than the original, because its header outweighs the saving";
            self.warnings.push(Warning::new("not_smaller", message, Vec::new()));
        }
    }
}

//! Decides, from headers alone, what happens to each tensor and where every output byte goes.

mod checks;
mod fate;
mod gguf;
mod order;
mod output;
mod presets;
pub mod roles;
mod summary;

use std::ops::Range;
use std::sync::Arc;

pub use order::{Order, Tiles};
pub use presets::DEFAULT_GROUPS;
pub use summary::{Blocker, PlanSummary, TensorFate};

use super::checkpoint::{Checkpoint, Tensor};
use super::error::{Error, Fault, Result};
use super::formats::gguf::Importance;
use super::io::Piece;
use super::names::named_enum;
use super::options::{Format, Limits, Options, Scheme};
use super::report::Warning;
use super::scheme::{BlockType, FloatType, Layout, Method};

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
        OptimizerState = "optimizer_state",
        OutsideStateDict = "outside_state_dict",
        Tied = "tied",
        TiedHead = "tied_head",
        Router = "router",
        VisionTower = "vision_tower",
        NotLinear = "not_linear",
        /// The GGUF mix gives it another type than most.
        Mix = "mix",
        /// llama.cpp keeps tensors of this kind in floats.
        NeedsFloats = "needs_floats",
        /// The runtime computes it by itself.
        Derived = "derived",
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

/// How to quantize one tensor into GGUF's blocks.
#[derive(Clone)]
pub struct BlockRecipe {
    pub kind: BlockType,
    pub search: bool,
    pub importance: Option<Importance>,
}

#[derive(Clone)]
pub enum Action {
    Keep,
    Drop,
    /// Stored once, under the name of the tensor whose storage it shares.
    Tie,
    Quantize(Arc<Recipe>),
    Blocks(BlockRecipe),
    /// Dequantize or cast.
    Convert(FloatType),
}

pub struct PlannedTensor {
    pub tensor: Tensor,
    pub action: Action,
    pub reason: Option<Reason>,
    pub output_bytes: u64,
    /// The plan's tensors that share its global scale, itself included. Empty if none does.
    pub siblings: Vec<usize>,
}

impl PlannedTensor {
    pub fn action_name(&self) -> &'static str {
        match self.action {
            Action::Keep => "kept",
            Action::Drop => "dropped",
            Action::Tie => "tied",
            Action::Quantize(_) | Action::Blocks(_) => "quantized",
            Action::Convert(_) if self.tensor.is_quantized() => "dequantized",
            Action::Convert(_) => "cast",
        }
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self.action, Action::Quantize(_) | Action::Blocks(_))
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        match &self.action {
            Action::Quantize(recipe) => Some(recipe),
            _ => None,
        }
    }

    pub fn scheme_name(&self) -> Option<String> {
        match &self.action {
            Action::Keep | Action::Drop | Action::Tie => None,
            Action::Quantize(recipe) => Some(recipe.scheme.to_string()),
            Action::Blocks(recipe) => Some(recipe.kind.to_string()),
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
    /// For compressed-tensors, the numbers of GPUs that the result can be split among.
    pub tensor_parallel_sizes: Option<Vec<u64>>,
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
            tensor_parallel_sizes: None,
            warnings: std::mem::take(&mut checkpoint.warnings),
            blockers: Vec::new(),
        };
        let tensors = std::mem::take(&mut checkpoint.tensors);
        if options.format == Format::Gguf {
            checkpoint.gguf = gguf::decide_all(&mut plan, tensors, &checkpoint, options)?;
        } else {
            fate::decide_all(&mut plan, tensors, &checkpoint, options)?;
        }
        let dropped = plan.tensors.iter().filter(|planned| matches!(planned.action, Action::Drop));
        plan.dropped_bytes = dropped.map(|planned| planned.tensor.stored_bytes).sum();
        plan.original_bytes = plan.original_bytes.saturating_sub(plan.dropped_bytes);
        plan.dropped_bytes += checkpoint.optimizer_file_bytes;
        plan.check_input(&checkpoint, options);
        plan.check_format(checkpoint.config.as_ref(), options);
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

    /// The size of all the result's files.
    pub fn file_bytes(&self) -> u64 {
        self.files.iter().map(OutputFile::bytes).sum()
    }

    pub fn warn(&mut self, code: &str, message: impl Into<String>) {
        self.warnings.push(Warning::new(code, message, Vec::new()));
    }

    pub fn block(&mut self, code: Fault, message: String, tensors: Vec<String>) {
        self.blockers.push(Blocker { code, message, tensors });
    }

    pub fn names_where(&self, wanted: impl Fn(&PlannedTensor) -> bool) -> Vec<String> {
        self.tensors
            .iter()
            .filter(|planned| wanted(planned))
            .map(|p| p.tensor.name.clone())
            .collect()
    }
}

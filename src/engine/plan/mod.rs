//! Decides, from headers alone, what happens to each tensor and where every output byte goes.

mod budget;
mod checks;
mod fate;
mod gguf;
mod model;
mod order;
mod output;
mod presets;
mod reader;
mod summary;

use std::ops::Range;
use std::sync::Arc;

pub use budget::Budget;
pub use model::{Calibrating, PlannedModel};
pub use order::{Order, Tiles};
pub use presets::DEFAULT_GROUPS;
pub use reader::{Columns, Reader};
pub use summary::{Blocker, PlanSummary, TensorFate};

use fate::Fate;

use super::base::error::{Error, Fault, Result};
use super::base::{Reason, Warning};
use super::checkpoint::{Checkpoint, Importance};
use super::families;
use super::io::Piece;
use super::model::Model;
use super::options::{Format, Limits, Options, Scheme};
use super::scheme::{BlockType, FloatType, Layout, Method};
use super::tensor::Tensor;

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

#[derive(Clone)]
pub struct PlannedTensor {
    pub tensor: Tensor,
    pub action: Action,
    pub reason: Option<Reason>,
    pub output_bytes: u64,
    /// The plan's tensors that share its global scale, itself included. Empty if none does.
    pub siblings: Vec<usize>,
    /// The actions that `target_bytes` chooses among. Empty if there is no choice.
    pub choices: Vec<Action>,
}

impl Action {
    pub fn scheme_name(&self) -> Option<String> {
        match self {
            Self::Keep | Self::Drop | Self::Tie => None,
            Self::Quantize(recipe) => Some(recipe.scheme.to_string()),
            Self::Blocks(recipe) => Some(recipe.kind.to_string()),
            Self::Convert(float) => Some(float.dtype().to_string().to_lowercase()),
        }
    }
}

impl PlannedTensor {
    fn new(tensor: Tensor, (action, reason): Fate, choices: Vec<Action>, format: Format) -> Self {
        let output_bytes = output::tensor_bytes(&tensor, &action, format);
        Self { tensor, action, reason, output_bytes, siblings: Vec::new(), choices }
    }

    pub fn is_written(&self) -> bool {
        !matches!(self.action, Action::Drop | Action::Tie)
    }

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
}

#[derive(Clone)]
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

#[derive(Clone)]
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
    /// Present if the job runs the model.
    pub model: Option<Arc<PlannedModel>>,
    /// Present until a run has chosen the types. Till then, each tensor is planned at its largest.
    pub budget: Option<Arc<Budget>>,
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
            model: None,
            budget: None,
        };
        let recognize = || families::recognize(&checkpoint).map(Arc::new);
        let model = options.runs_model().then(|| Model::new(recognize()?, &checkpoint.tensors));
        let (recognized, mut places) = (recognize(), None);
        let tensors = std::mem::take(&mut checkpoint.tensors);
        if options.format == Format::Gguf {
            let converted = gguf::decide_all(&mut plan, tensors, recognized, &checkpoint, options)?;
            (checkpoint.gguf, places) = converted.unzip();
        } else {
            fate::decide_all(&mut plan, tensors, &checkpoint, options)?;
        }
        let dropped = plan.tensors.iter().filter(|planned| matches!(planned.action, Action::Drop));
        plan.dropped_bytes = dropped.map(|planned| planned.tensor.stored_bytes).sum();
        plan.original_bytes = plan.original_bytes.saturating_sub(plan.dropped_bytes);
        plan.dropped_bytes += checkpoint.optimizer_file_bytes;
        plan.check_input(&checkpoint, options);
        if let Some(model) = model {
            let planned = model.and_then(|model| {
                PlannedModel::new(model, places, &mut plan, &checkpoint, options)
            });
            plan.model = plan.unless_blocked(planned)?.map(Arc::new);
        }
        match options.target_bytes {
            Some(target) if plan.blockers.is_empty() => {
                Budget::plan(plan, checkpoint, options, target)
            }
            _ => plan.settled(&checkpoint, options),
        }
    }

    /// Checks the tensors' fates as a whole, and lays out the files.
    fn settled(mut self, checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        self.check_format(checkpoint.config.as_ref(), options);
        self.check_fates(options);
        let files = output::lay_out(&self.tensors, checkpoint, options);
        self.files = self.unless_blocked(files)?.unwrap_or_default();
        self.warn_of_size(options);
        Ok(self)
    }

    /// Turns a fault of the user's into a blocker.
    fn unless_blocked<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        let Err(Error::Input { fault, message }) = result else { return result.map(Some) };
        if self.blockers.iter().all(|known| known.message != message) {
            self.block(fault, message, Vec::new());
        }
        Ok(None)
    }

    /// The plan, or all of its blockers as one error.
    pub fn runnable(self) -> Result<Self> {
        let Some(first) = self.blockers.first() else { return Ok(self) };
        let messages: Vec<_> =
            self.blockers.iter().map(|blocker| blocker.message.as_str()).collect();
        Err(first.code.because(messages.join(". Also, ")))
    }

    /// A size, or the budget if that is less.
    pub fn bounded(&self, bytes: u64) -> u64 {
        self.budget.as_ref().map_or(bytes, |budget| bytes.min(budget.target))
    }

    /// The size of the result's weight files.
    pub fn output_bytes(&self) -> u64 {
        let weights = self.files.iter().filter(|file| !file.tensors.is_empty());
        self.bounded(weights.map(OutputFile::bytes).sum())
    }

    /// The room that all the result's files take.
    pub fn file_bytes(&self) -> u64 {
        let others = self.files.iter().filter(|file| file.tensors.is_empty());
        self.output_bytes() + others.map(OutputFile::bytes).sum::<u64>()
    }

    /// The room that a run needs besides: calibrated tensors wait on disk for their turn.
    pub fn scratch_bytes(&self) -> u64 {
        self.calibrating().map_or(0, |_| self.output_bytes())
    }

    pub fn calibrating(&self) -> Option<&Calibrating> {
        self.model.as_ref()?.calibration.as_ref()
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

//! A plan as the API shows it.

use serde::Serialize;
use utoipa::ToSchema;

use super::{Plan, RuntimeFit, Sizes};
use crate::engine::base::names::Named;
use crate::engine::base::{Reason, Warning};
use crate::engine::options::Effort;
use crate::engine::recipe::{Action, Blocker, PlannedTensor};

/// What a job with these options would do.
#[derive(Serialize, ToSchema)]
#[schema(as = Plan)]
pub struct PlanSummary {
    /// Whether there are no blockers.
    pub runnable: bool,
    #[serde(flatten)]
    pub sizes: Sizes,
    /// True with `target_bytes`, since the types are chosen as the job runs.
    pub sizes_are_upper_bounds: bool,
    pub dropped_bytes: u64,
    /// What `auto` comes to for this model, or else the job's own.
    pub effort: Effort,
    /// What the job would calibrate on: `sampled`, `builtin` or `own`.
    pub calibration: Option<String>,
    /// How many tokens of that.
    pub calibration_tokens: Option<u64>,
    /// About how long the job would run, once it has its input and a worker.
    pub estimated_seconds: f64,
    /// The device that the tokens and the time are for, such as `16 CPU threads`.
    pub estimated_for: String,
    /// Present if an adapter would be merged in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
    /// The free memory that running the model needs, on the GPU or else on the host. Null for a
    /// job that does not run it, whose memory does not grow with the model.
    pub memory_bytes: Option<u64>,
    /// For compressed-tensors, the numbers of GPUs that the result can be split among.
    pub tensor_parallel_sizes: Option<Vec<u64>>,
    /// For compressed-tensors, the entry of that name in the result's `config.json`. With
    /// `target_bytes`, it is that of the largest mix.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub quantization_config: Option<serde_json::Value>,
    /// For each runtime, whether it loads the result.
    pub runtimes: Vec<RuntimeFit>,
    pub files: Vec<PlannedFile>,
    pub tensors: Vec<TensorDecision>,
    pub warnings: Vec<Warning>,
    pub blockers: Vec<Blocker>,
}

/// One file of the result.
#[derive(Serialize, ToSchema)]
pub struct PlannedFile {
    pub path: String,
    pub bytes: u64,
}

/// What happens to one tensor.
#[derive(Clone, Debug, Serialize, serde::Deserialize, ToSchema)]
#[schema(as = TensorFate)]
pub struct TensorDecision {
    pub name: String,
    pub shape: Vec<u64>,
    /// The type that it has in the input, or had before it was quantized.
    pub dtype: String,
    /// `quantized`, `kept`, `dropped`, `tied`, `dequantized` or `cast`.
    pub action: String,
    /// Why it does not simply take the job's scheme.
    pub reason: Option<String>,
    pub scheme: Option<String>,
    /// The extents of the weights that share a scale.
    pub block: Option<Vec<u64>>,
    #[serde(flatten)]
    pub sizes: Sizes,
}

impl TensorDecision {
    pub fn is_carried_over(&self) -> bool {
        self.reason.as_deref() == Some(Reason::CarriedOver.name())
    }

    /// Returns the scheme or else the action, with any reason, as in `kept (one_dimensional)`.
    pub fn outcome(&self) -> String {
        let what = self.scheme.as_ref().unwrap_or(&self.action);
        self.reason.as_ref().map_or_else(|| what.clone(), |reason| format!("{what} ({reason})"))
    }
}

impl From<&PlannedTensor> for TensorDecision {
    fn from(planned: &PlannedTensor) -> Self {
        let tensor = &planned.tensor;
        let sizes = match planned.action {
            Action::Drop | Action::Tie => Sizes::dropped(tensor.stored_bytes),
            _ => Sizes::new(tensor.stored_bytes, planned.output_bytes, tensor.elements()),
        };
        Self {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            dtype: tensor.dtype.to_string(),
            action: planned.action_name().to_owned(),
            reason: planned.reason.map(|reason| reason.to_string()),
            scheme: planned.action.scheme_name(),
            block: match &planned.action {
                Action::Blocks(recipe) => Some(vec![1, recipe.kind.shape().group as u64]),
                _ => planned.recipe().map(|recipe| recipe.layout.block.clone()),
            },
            sizes,
        }
    }
}

impl Plan {
    pub fn sizes(&self) -> Sizes {
        let written = self.tensors.iter().filter(|planned| planned.is_written());
        let weights = written.map(|planned| planned.tensor.elements()).sum();
        Sizes::new(self.original_bytes, self.output_bytes(), weights)
    }

    pub fn summary(self) -> PlanSummary {
        PlanSummary {
            runnable: self.findings.blockers.is_empty(),
            sizes: self.sizes(),
            sizes_are_upper_bounds: self.budget.is_some(),
            dropped_bytes: self.dropped_bytes,
            calibration: self.calibrating().map(|calibrating| calibrating.source.name().to_owned()),
            effort: self.effort,
            calibration_tokens: self.calibrating().map(|calibrating| calibrating.tokens as u64),
            estimated_seconds: self.estimated_seconds().ceil(),
            estimated_for: self.processor.describe(),
            adapter: self.adapter.as_ref().map(|it| it.summary.clone()),
            memory_bytes: (self.model.as_ref().map(|model| model.memory_bytes))
                .or(self.graph.as_ref().map(|graph| graph.memory_bytes)),
            runtimes: self.runtimes(),
            files: self
                .files
                .iter()
                .map(|file| PlannedFile {
                    path: file.path.clone(),
                    bytes: self.bounded(file.bytes()),
                })
                .collect(),
            tensors: self.tensors.iter().map(TensorDecision::from).collect(),
            tensor_parallel_sizes: self.findings.tensor_parallel_sizes,
            quantization_config: self.findings.quantization_config,
            warnings: self.findings.warnings,
            blockers: self.findings.blockers,
        }
    }
}

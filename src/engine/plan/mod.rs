//! Decides, from headers, what happens to each tensor and where every output byte goes.

mod auto;
mod budget;
mod checks;
mod decide;
mod embeddings;
mod estimate;
mod graph;
mod hardware;
mod matrix;
mod model;
mod runtimes;
mod serving;
mod sizes;
mod summary;
mod texts;

use std::sync::Arc;

pub use budget::{Budget, Mixes};
pub use embeddings::EmbeddingPlan;
pub use graph::{MAX_CALIBRATED_INPUTS, PlannedGraph};
pub use hardware::{Hardware, Processor};
pub use matrix::{CalibratedMatrix, Columns};
pub use model::PlannedModel;
pub use runtimes::RuntimeFit;
pub use sizes::{Sizes, finite};
pub use summary::{PlanSummary, TensorDecision};
pub use texts::{CalibrationPlan, EvaluationPlan, Safeguards, Texts};

use super::base::error::{Error, Result};
use super::checkpoint::{Checkpoint, MergedAdapter};
use super::model::{Model, Task};
use super::options::{Effort, Limits, Options, Runtime, Treatment};
use super::recipe::{Action, Findings, OutputFile, PlannedTensor, Served, names_where, presets};
use super::rotation::Smoothing;
use super::spec::ModelSpec;
use super::targets::{self, Request, Target};

#[derive(Clone)]
pub struct Plan {
    pub tensors: Vec<PlannedTensor>,
    pub files: Vec<OutputFile>,
    pub served: Vec<Served>,
    /// The path of each input weight file, for messages.
    pub input_paths: Vec<String>,
    /// A `keep` rule with a tensor's whole name lets it hold NaN, unless quantd knows that the model
    /// computes with it. This is `None` where it knows that of every tensor.
    pub kept_by_name: Option<Vec<String>>,
    /// This is the size of the input's weight files, less `dropped_bytes`.
    pub original_bytes: u64,
    pub dropped_bytes: u64,
    pub limits: Limits,
    /// This is the job's effort, with `auto` resolved.
    pub effort: Effort,
    pub runtime: Option<Runtime>,
    /// This is present for an embedder or a reranker.
    pub task: Option<Task>,
    pub processor: Processor,
    /// Whether an earlier result will already have evaluated the original. Only estimates use this.
    pub shares_evaluation: bool,
    pub adapter: Option<MergedAdapter>,
    /// If the job rotates the model, its result is held against this, so that the rotation's own error counts.
    pub unrotated: Option<Model>,
    /// If this is present, the job has to measure it before it reads a tensor.
    pub smoothing: Option<Arc<Smoothing>>,
    pub findings: Findings,
    /// This is present if the job runs the model.
    pub model: Option<Arc<PlannedModel>>,
    /// This is present if the job runs an ONNX graph on samples.
    pub graph: Option<Arc<PlannedGraph>>,
    /// This is present until a run has chosen the types. Till then, each tensor has its largest type.
    pub budget: Option<Arc<Budget>>,
}

impl Plan {
    pub fn new(checkpoint: Checkpoint, options: &Options, hardware: Hardware) -> Result<Self> {
        match options.effort {
            Effort::Auto => auto::plan(checkpoint, options, hardware),
            _ => Self::as_asked(checkpoint, options, hardware),
        }
    }

    /// Plans with the effort as given, and treats `effort=auto` as `calibrated`.
    fn as_asked(checkpoint: Checkpoint, options: &Options, hardware: Hardware) -> Result<Self> {
        let spare = checkpoint.quantization.is_release().then(|| checkpoint.clone());
        let request = |checkpoint| Request::new(checkpoint, options, hardware.reads_weights);
        let plan = Self::of_request(request(checkpoint), hardware)?;
        let is_carried = |planned: &PlannedTensor| planned.action.is_carried();
        let (Some(checkpoint), Some(blocker)) = (spare, plan.findings.blockers.first()) else {
            return Ok(plan);
        };
        let carried = names_where(&plan.tensors, is_carried);
        if carried.is_empty() || options.strict {
            return Ok(plan);
        }
        // The runtime may not load the release's own type, though it loads the job's scheme.
        let mut rounded = Self::of_request(request(checkpoint).without_carrying(), hardware)?;
        let message = format!("the release's codes are not kept, since {}", blocker.message);
        rounded.findings.warn_of("not_carried_over", message, carried);
        Ok(if rounded.findings.is_blocked() { plan } else { rounded })
    }

    fn of_request(request: Request, hardware: Hardware) -> Result<Self> {
        let request = Arc::new(request);
        let options = &request.options;
        let checkpoint = &request.checkpoint;
        let mut findings =
            Findings { warnings: checkpoint.warnings.clone(), ..Findings::default() };
        let folded = request.folded.as_ref().map(Result::as_ref).transpose();
        let verdict = checks::check_is_model(checkpoint)
            .and_then(|()| folded.map(drop).map_err(Error::repeat));
        let is_model = verdict.is_ok();
        let opened = verdict.and_then(|()| targets::open(&request, &mut findings));
        let (mut target, mut tensors) = (None, Vec::new());
        if let Some((mut opened, adapted)) = findings.unless_blocked(opened)? {
            tensors = decide::decide_all(&mut *opened, adapted, options, &mut findings)?;
            target = Some(opened);
        }
        let dropped = tensors.iter().filter(|planned| matches!(planned.action, Action::Drop));
        let dropped_bytes: u64 = dropped.map(|planned| planned.tensor.stored_bytes).sum();
        let is_unknown = request.language_model().is_none() && checkpoint.gguf.is_none();
        let keeping = options.rules.iter().filter(|rule| rule.scheme == Treatment::Keep);
        let mut plan = Self {
            tensors,
            files: Vec::new(),
            served: Vec::new(),
            input_paths: checkpoint.weight_files.iter().map(|file| file.path.clone()).collect(),
            kept_by_name: is_unknown.then(|| keeping.map(|rule| rule.pattern.clone()).collect()),
            original_bytes: checkpoint.weight_bytes().saturating_sub(dropped_bytes),
            dropped_bytes: dropped_bytes + checkpoint.optimizer_file_bytes,
            limits: options.limits.clone(),
            effort: match options.effort {
                Effort::Auto => Effort::Calibrated,
                effort => effort,
            },
            runtime: options.runtime,
            task: Task::of(request.recognized.as_deref().ok(), checkpoint),
            processor: hardware.processor,
            shares_evaluation: false,
            adapter: checkpoint.merged_adapter.clone(),
            unrotated: folded.ok().flatten().map(|it| it.original.clone()),
            smoothing: folded.ok().flatten().and_then(|it| it.smoothing.clone()),
            findings,
            model: None,
            graph: None,
            budget: None,
        };
        plan.check_input(checkpoint, options);
        if let Some(target) = target.as_deref().filter(|_| options.rotate) {
            plan.check_attachments(&request, target);
        }
        if let Some(onnx) = target.as_ref().and_then(|target| target.as_onnx()) {
            let planned = PlannedGraph::new(&request, onnx, &plan.tensors, &mut plan.findings);
            plan.graph = plan.findings.unless_blocked(planned)?.flatten().map(Arc::new);
        } else if options.runs_model()
            && is_model
            && checkpoint.onnx.is_none()
            && !options.format.holds_graph()
        {
            let planned = PlannedModel::new(&request, target.as_deref(), hardware, &mut plan);
            plan.model = plan.findings.unless_blocked(planned)?.map(Arc::new);
        }
        match (target, options.budget()) {
            (None, _) => Ok(plan),
            (Some(target), Some(limit)) if !plan.findings.is_blocked() => {
                Budget::plan(plan, target, options, limit)
            }
            (Some(target), _) => plan.finish(&*target, options),
        }
    }

    /// Checks the tensors' actions as a whole, and lays out the files.
    fn finish(mut self, target: &dyn Target, options: &Options) -> Result<Self> {
        self.check_format(options);
        target.check(&self.tensors, &mut self.findings);
        self.check_runtime(options);
        self.check_actions(options);
        self.warn_of_second_rounding();
        self.served = target.served(&self.tensors);
        self.files =
            self.findings.unless_blocked(target.lay_out(&self.tensors))?.unwrap_or_default();
        self.warn_of_size(options);
        Ok(self)
    }

    /// Returns the plan, or all of its blockers as one error.
    pub fn runnable(self) -> Result<Self> {
        let Some(first) = self.findings.blockers.first() else { return Ok(self) };
        let messages: Vec<_> =
            self.findings.blockers.iter().map(|blocker| blocker.message.as_str()).collect();
        Err(first.code.because(messages.join(". Also, ")))
    }

    /// Caps a size at the budget, if there is one.
    pub fn bounded(&self, bytes: u64) -> u64 {
        self.budget.as_ref().map_or(bytes, |budget| bytes.min(budget.limit))
    }

    /// Returns the size of the result's weight files.
    pub fn output_bytes(&self) -> u64 {
        let weights = self.files.iter().filter(|file| !file.tensors.is_empty());
        self.bounded(weights.map(OutputFile::bytes).sum())
    }

    /// Returns the size of all the result's files.
    pub fn file_bytes(&self) -> u64 {
        let others = self.files.iter().filter(|file| file.tensors.is_empty());
        self.output_bytes() + others.map(OutputFile::bytes).sum::<u64>()
    }

    /// Returns the scratch space that a run needs. Calibrated tensors wait there for their writer,
    /// and the plainly rounded baseline reuses it. The trials of `smallest` use the result's own
    /// space.
    pub fn scratch_bytes(&self) -> u64 {
        match &self.graph {
            Some(graph) => self.output_bytes() + graph.samples.bytes,
            None => {
                self.calibrating().filter(|it| it.rounds_weights).map_or(0, |_| self.output_bytes())
            }
        }
    }

    pub fn actions(&self) -> Vec<Action> {
        self.tensors.iter().map(|planned| planned.action.clone()).collect()
    }

    /// Whether the job is to search for the smallest mix that holds its limits.
    pub fn is_search(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| budget.searches())
    }

    /// Returns the KL divergence that the smallest mix has to hold, if the job is to search for that.
    pub fn searched_limit(&self) -> Option<f64> {
        self.limits.max_kl_divergence.filter(|_| self.is_search())
    }

    /// Returns a plan with the same types, as a job without calibration would round them.
    pub fn rounded_plainly(&self) -> Self {
        let mut plain = self.clone();
        let tables = self.model.iter().flat_map(|model| {
            [ModelSpec::EMBEDDING, model.original.spec().head_weight()]
                .map(|id| model.stored[id].index)
        });
        for index in tables {
            if let Action::Quantize(recipe) = &mut plain.tensors[index].action
                && recipe.layout.minimum
            {
                presets::adapt_to_logits(Arc::make_mut(recipe), false);
            }
        }
        plain
    }

    /// Returns what a calibrated result depends on besides its input and options. `device` is a kind.
    pub fn calibration_key(&self, device: &str) -> Option<String> {
        if self.graph.is_some() {
            return Some(format!("samples on {device}"));
        }
        let planned = self.calibrating()?;
        Some(format!("{}, distilling: {}", planned.key(device), planned.distillation.is_some()))
    }

    /// Whether the result's bytes depend on the kind of device that makes them.
    pub fn depends_on_device(&self) -> bool {
        self.graph.is_some() || self.calibrating().is_some()
    }

    pub fn calibrating(&self) -> Option<&CalibrationPlan> {
        self.model.as_ref()?.calibration.as_ref()
    }
}

//! What a job did to the weights, in figures.

mod checks;
mod command;
mod embeddings;
mod grade;
mod metrics;
mod outputs;
mod quality;
mod warnings;

use std::io::{self, BufReader};
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use checks::Check;
pub use command::Location;
pub use embeddings::{EmbeddingQuality, PairQuality};
pub use grade::Grade;
pub use metrics::{Errors, four_digits};
pub use outputs::{MixTried, OutputQuality};
pub use quality::{CalibrationUsed, ExpertTokens, Judged, ModelQuality, SizeTried};

use super::base::{Stage, Warning};
use super::io::{Source, SourceReader};
use super::kernels::{ErrorSums, Measured};
use super::model::Task;
use super::options::{Effort, Runtime};
pub use super::plan::Sizes;
use super::plan::{Plan, RuntimeFit, TensorDecision, finite};
use super::recipe::{Action, PlannedTensor};

/// A finished job's figures. What has no finite value is null.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Report {
    pub summary: Summary,
    /// Present if the job evaluated the model.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_quality: Option<ModelQuality>,
    /// Present if the job ran an ONNX model on `samples`.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_quality: Option<OutputQuality>,
    /// Present if the job evaluated an embedder or a reranker.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding_quality: Option<EmbeddingQuality>,
    /// Present for an embedder or a reranker of a known family.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// The KL divergence of each of the evaluation's sequences.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sequence_kl_divergences: Vec<f64>,
    /// Present if a runtime loads the result: what runs it there, from the result's folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// How the result was rounded, which is never `auto`. Reports of older releases have none.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effort: Option<Effort>,
    /// Present if an adapter was merged in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
    /// Present if the job was calibrated.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationUsed>,
    /// Present if the job searched for the `smallest` mix. From the smallest up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sizes_tried: Vec<SizeTried>,
    /// How long each stage took, in order. Reports of older releases have none.
    #[serde(default)]
    pub stages: Vec<StageTime>,
    /// For each runtime, whether it loads the result. Reports of older releases have none.
    #[serde(default)]
    pub runtimes: Vec<RuntimeFit>,
    pub warnings: Vec<Warning>,
    /// One for each of the job's `limits`. A broken result has a failed one named `grade`, unless a limit
    /// on KL divergence or on the outputs judges it.
    pub checks: Vec<Check>,
    /// In order of file, then of name.
    pub tensors: Vec<TensorReport>,
}

/// What a job saw as it ran its result.
pub enum Observed {
    /// An encoder has only embeddings, and most language models have only predictions.
    Model(Option<Judged>, Option<EmbeddingQuality>),
    Outputs(OutputQuality),
}

/// The time that one stage of a job took.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StageTime {
    pub stage: Stage,
    pub seconds: f64,
}

/// Sizes are of whole weight files, less what was dropped. Errors are over the tensors that
/// changed: one that is reproduced exactly, such as a mask, would flatter them.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    #[serde(flatten)]
    pub sizes: Sizes,
    pub dropped_bytes: u64,
    #[serde(flatten)]
    pub errors: Errors,
    pub tensor_count: u64,
    pub quantized_count: u64,
    /// For compressed-tensors, the numbers of GPUs that the result can be split among.
    pub tensor_parallel_sizes: Option<Vec<u64>>,
}

/// One tensor's figures. Shares are of the decoded weights; scales are magnitudes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TensorReport {
    #[serde(flatten)]
    pub decision: TensorDecision,
    #[serde(flatten)]
    pub errors: Errors,
    pub zero_ratio: Option<f64>,
    pub positive_ratio: Option<f64>,
    pub negative_ratio: Option<f64>,
    pub scale_min: Option<f64>,
    pub scale_mean: Option<f64>,
    pub scale_max: Option<f64>,
}

impl Report {
    /// Reads a stored report in memory that does not grow with its tensors.
    pub fn read_without_tensors(json: &Arc<dyn Source>) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Stored {
            #[serde(rename = "tensors")]
            _tensors: IgnoredAny,
            #[serde(flatten)]
            rest: Map<String, Value>,
        }
        let reader = BufReader::with_capacity(1 << 20, SourceReader::new(json));
        let Stored { mut rest, .. } = serde_json::from_reader(reader)?;
        rest.insert("tensors".into(), Value::Array(Vec::new()));
        Ok(serde_json::from_value(rest.into())?)
    }

    /// Returns the command that runs the result once its files, the `paths`, are at `location`.
    pub fn command_at(
        &self,
        asked: Option<Runtime>,
        paths: &[&str],
        location: &Location,
    ) -> Option<String> {
        command::command(asked, &self.runtimes, self.task, paths, location)
    }

    pub fn new(plan: &Plan, measured: &[Measured], observed: Observed) -> Self {
        let (judged, embedding_quality, output_quality) = match observed {
            Observed::Model(judged, embeddings) => (judged, embeddings, None),
            Observed::Outputs(quality) => (None, None, Some(quality)),
        };
        let tensors: Vec<_> = plan.tensors.iter().zip(measured).map(TensorReport::new).collect();
        let summary = Summary {
            sizes: plan.sizes(),
            dropped_bytes: plan.dropped_bytes,
            errors: Errors::over(measured.iter().map(|measured| &measured.errors)),
            tensor_parallel_sizes: plan.findings.tensor_parallel_sizes.clone(),
            tensor_count: tensors.len() as u64,
            quantized_count: plan.tensors.iter().filter(|planned| planned.is_quantized()).count()
                as u64,
        };
        let text = plan.model.as_ref().and_then(|model| model.evaluation.as_ref());
        let model_quality = judged.as_ref().zip(text).map(|(it, text)| it.quality(text));
        let is_unknown = model_quality.is_none()
            && output_quality.is_none()
            && embedding_quality.is_none()
            && !summary.errors.is_exact();
        let leading = [
            (model_quality.as_ref().and_then(ModelQuality::warning))
                .or_else(|| embedding_quality.as_ref()?.warning()),
            output_quality.as_ref().and_then(OutputQuality::warning),
            judged.as_ref().and_then(Judged::warning),
            // An evaluation says more than the weights' error can, which calibration raises on purpose.
            warnings::high_error(&tensors).filter(|_| is_unknown),
        ];
        let unchecked = warnings::not_evaluated(&plan.tensors).filter(|own| {
            is_unknown && plan.findings.warnings.iter().all(|it| it.code != own.code)
        });
        let runtimes = plan.runtimes();
        let paths = Vec::from_iter(plan.files.iter().map(|it| &it.path[..]));
        Self {
            warnings: [
                leading.into_iter().flatten().collect(),
                warnings::about(&tensors, measured),
                plan.findings.warnings.clone(),
                Vec::from_iter(unchecked),
            ]
            .concat(),
            command: command::command(
                plan.runtime,
                &runtimes,
                plan.task,
                &paths,
                &Location::here(),
            ),
            effort: Some(match judged {
                Some(Judged::Discarded { .. }) => Effort::Search,
                _ => plan.effort,
            }),
            adapter: plan.adapter.as_ref().map(|it| it.summary.clone()),
            sequence_kl_divergences: judged
                .map(|it| it.result().sequences.clone())
                .unwrap_or_default(),
            checks: checks::against(&plan.limits, &summary, &tensors, model_quality.as_ref())
                .into_iter()
                .chain(checks::of_outputs(&plan.limits, output_quality.as_ref()))
                .chain(
                    embedding_quality
                        .as_ref()
                        .filter(|_| model_quality.is_none())
                        .and_then(checks::of_embeddings),
                )
                .collect(),
            model_quality,
            output_quality,
            embedding_quality,
            task: plan.task,
            calibration: None,
            sizes_tried: Vec::new(),
            stages: Vec::new(),
            runtimes,
            summary,
            tensors,
        }
    }
}

impl TensorReport {
    fn new((planned, Measured { errors, scales, .. }): (&PlannedTensor, &Measured)) -> Self {
        let ErrorSums { count, positive, negative, non_finite, .. } = *errors;
        let share = |part: u64| finite(part as f64 / count as f64);
        let scale = |value: f64| (scales.count > 0).then_some(value);
        Self {
            decision: planned.into(),
            errors: match planned.action {
                Action::Drop | Action::Tie => Errors::default(),
                Action::Keep => Errors::UNCHANGED,
                _ => Errors::of(errors),
            },
            zero_ratio: share(count - positive - negative - non_finite),
            positive_ratio: share(positive),
            negative_ratio: share(negative),
            scale_min: scale(scales.min.into()),
            scale_mean: scale(scales.sum / scales.count as f64),
            scale_max: scale(scales.max.into()),
        }
    }
}

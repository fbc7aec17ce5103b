//! Sets quantized checkpoints beside their originals: sizes, error, and a size target for each.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::base::error::{Error, Result};
use super::base::{Progress, Warning, names};
use super::checkpoint::{Checkpoint, Quantization};
use super::families;
use super::io::Span;
use super::job::Pair;
use super::kernels::ErrorSums;
use super::kernels::cpu::CpuKernels;
use super::options::Options;
use super::report::{
    Check, EmbeddingQuality, Errors, Grade, ModelQuality, OutputQuality, PairQuality, Sizes,
    Summary,
};
use super::targets::{gguf, mlx};
use super::tensor::{FloatReader, Tensor};

const CHUNK: u64 = 1 << 19;
/// What measuring one row adds to the progress.
pub const ROW_PROGRESS: u64 = 1000;

/// One model of a comparison. What could not be found or measured is null.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = ComparisonRow)]
pub struct Row {
    pub name: String,
    pub job_id: Option<String>,
    /// The job's scheme.
    pub scheme: Option<String>,
    pub original_id: Option<String>,
    pub quantized_id: Option<String>,
    pub original_bytes: Option<u64>,
    pub quantized_bytes: Option<u64>,
    pub compression_ratio: Option<f64>,
    pub reduction_percent: Option<f64>,
    #[serde(flatten)]
    pub errors: Errors,
    /// Present if the comparison, or the row's job, evaluated the model.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_quality: Option<ModelQuality>,
    /// Present if the row's job ran an ONNX model on samples.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_quality: Option<OutputQuality>,
    /// Present if the comparison, or the row's job, evaluated an embedder or a reranker.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding_quality: Option<EmbeddingQuality>,
    pub max_bytes: Option<u64>,
    /// Whether the size target holds and, for a job, its verdict too. Null if there is nothing to
    /// judge. A target with no quantized side is missed.
    pub passed: Option<bool>,
    /// Why a figure is missing or the row fails.
    pub note: Option<String>,
    /// The warnings of the row's job, without their lists of tensors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
    /// Tells the originals apart where they have no ids.
    #[serde(skip)]
    pub original_path: Option<String>,
}

impl Row {
    /// Derives the ratios from the sizes, and holds the quantized size against the target.
    pub fn judged(mut self) -> Self {
        let both = self.original_bytes.zip(self.quantized_bytes);
        let sizes = both.map(|(before, after)| Sizes::new(before, after, 0));
        self.compression_ratio = sizes.and_then(|sizes| sizes.compression_ratio);
        self.reduction_percent = sizes.and_then(|sizes| sizes.reduction_percent);
        let fits =
            self.max_bytes.map(|limit| self.quantized_bytes.is_some_and(|bytes| bytes <= limit));
        self.passed = fits.into_iter().chain(self.passed).min();
        self
    }

    /// Takes over what a job has found.
    pub fn of_result(
        self,
        summary: &Summary,
        model_quality: Option<ModelQuality>,
        checks: &[Check],
        warnings: &[Warning],
    ) -> Self {
        let missed: Vec<_> =
            checks.iter().filter(|check| !check.passed).map(Check::describe).collect();
        let without_tensors = |it: &Warning| Warning::new(&it.code, &it.message);
        Self {
            original_bytes: Some(summary.sizes.original_bytes),
            quantized_bytes: Some(summary.sizes.output_bytes),
            errors: summary.errors,
            model_quality,
            passed: checks.iter().map(|check| check.passed).min(),
            note: (!missed.is_empty()).then(|| missed.join("; ")),
            warnings: warnings.iter().map(without_tensors).collect(),
            ..self
        }
    }

    /// Fills in the sizes and, if it can be told, the error.
    pub fn measured(
        mut self,
        original: Option<&Checkpoint>,
        quantized: Option<&Checkpoint>,
        progress: &Progress,
    ) -> Result<Self> {
        self.original_bytes = original.map(Checkpoint::wanted_bytes);
        self.quantized_bytes = quantized.map(Checkpoint::weight_bytes);
        let errors = match (original, quantized) {
            (Some(original), Some(quantized)) => measure(original, quantized, progress)?,
            (_, None) => Err("no quantized checkpoint".into()),
            (None, _) => Err("no original checkpoint".into()),
        };
        Ok(match errors {
            Ok(errors) => Self { errors, ..self },
            Err(why) => Self { note: Some(why), ..self },
        })
    }

    /// Runs both models on the text that `options` name. A pair that cannot be run gets a note.
    pub fn evaluated(
        mut self,
        [original, quantized]: [&Checkpoint; 2],
        options: &Options,
        evaluate: impl FnOnce(&Pair) -> Result<PairQuality>,
    ) -> Result<Self> {
        if original.onnx.is_some() || quantized.onnx.is_some() {
            let note = "not evaluated: only a job with `samples` measures an ONNX model's outputs";
            return Ok(self.noting(note.into()));
        }
        let pair = Pair::new(original, quantized, options);
        match pair.and_then(|pair| Ok((evaluate(&pair)?, pair.warnings()))) {
            Ok((quality, warnings)) => {
                self.model_quality = quality.predictions;
                self.embedding_quality = quality.embeddings;
                self = warnings.into_iter().fold(self, |row, warning| row.noting(warning.message));
            }
            Err(Error::Input { message, .. }) => {
                return Ok(self.noting(format!("not evaluated: {message}")));
            }
            Err(error) => return Err(error),
        }
        let caveat = "evaluated without the rounding of activations and the cache";
        Ok(if rounds_activations(quantized) { self.noting(caveat.into()) } else { self })
    }

    pub fn noting(self, note: String) -> Self {
        let note = self.note.map_or(note.clone(), |earlier| format!("{earlier}; {note}"));
        Self { note: Some(note), ..self }
    }

    pub fn grade(&self) -> Option<Grade> {
        let of_outputs = self.output_quality.as_ref().map(|quality| quality.grade);
        let of_embeddings = self.embedding_quality.as_ref().map(|quality| quality.grade);
        of_outputs.or(of_embeddings).or_else(|| self.model_quality.as_ref()?.grade)
    }

    /// The sizes of the rows that have both sides, and whether every judged row passed.
    pub fn total(rows: &[Self]) -> Self {
        let complete = || rows.iter().filter_map(|row| row.original_bytes.zip(row.quantized_bytes));
        let total = complete().reduce(|sum, row| (sum.0 + row.0, sum.1 + row.1));
        let left_out = rows.len() - complete().count();
        Self {
            name: "Total".into(),
            original_bytes: total.map(|total| total.0),
            quantized_bytes: total.map(|total| total.1),
            passed: rows.iter().filter_map(|row| row.passed).min(),
            note: (left_out > 0)
                .then(|| format!("leaves out the rows with a missing side ({left_out})")),
            ..Self::default()
        }
        .judged()
    }
}

/// Whether a compressed-tensors model has its server quantize more than the weights.
fn rounds_activations(checkpoint: &Checkpoint) -> bool {
    let Some(config) = &checkpoint.config else { return false };
    let config = &config["quantization_config"];
    let mut groups =
        config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    config["kv_cache_scheme"].is_object()
        || groups.any(|group| group["input_activations"].is_object())
}

/// The error of `quantized` against `original`, or why it cannot be told. An error over only some
/// of the weights would mislead, so every float tensor has to be matched.
fn measure(
    original: &Checkpoint,
    quantized: &Checkpoint,
    progress: &Progress,
) -> Result<Result<Errors, String>> {
    let not_measured = |why: String| Ok(Err(format!("error not measured: {why}")));
    let mut by_name: HashMap<_, _> =
        quantized.tensors.iter().map(|tensor| (&tensor.name, tensor)).collect();
    // A result stores a tied pair as the embedding, where its original may have only the head.
    let embedding = families::embedding_stored_as_head(original);
    if let Some((head, name)) = embedding
        && let Some(&tensor) = by_name.get(&name)
    {
        by_name.insert(&original.tensors[head].name, tensor);
    }
    // A folder is held against a GGUF or MLX model under that one's names, and in its shapes.
    let converted = match quantized {
        _ if quantized.gguf.is_some() && original.gguf.is_none() => gguf::tensors_of(original).ok(),
        _ if quantized.quantization == Quantization::MLX => mlx::tensors_of(original).ok(),
        _ if mlx::is_in_layout(original) && !mlx::is_in_layout(quantized) => {
            let mut restored = original.clone();
            mlx::restore_and_recognize(&mut restored, true).ok().map(|_| restored.tensors)
        }
        _ => None,
    };
    let weights = converted.as_ref().unwrap_or(&original.tensors).iter().filter(|tensor| {
        tensor.is_float() && tensor.unwanted.is_none() && tensor.tied_to.is_none()
    });
    let (mut pairs, mut unmatched) = (Vec::new(), Vec::new());
    for tensor in weights {
        let other = by_name.get(&tensor.name);
        match other.filter(|other| other.is_float() && other.shape == tensor.shape) {
            Some(other) => pairs.push((tensor, *other)),
            None => unmatched.push(&tensor.name),
        }
    }
    if !unmatched.is_empty() || pairs.is_empty() {
        return not_measured(match &quantized.quantization {
            Quantization::Foreign(tool) => format!("the layout ({tool}) cannot be decoded"),
            _ if unmatched.is_empty() => "the original has no float tensors".to_owned(),
            _ => format!(
                "no float tensor of the same name and shape for {}",
                names::list(&unmatched)
            ),
        });
    }
    let mut sums = Vec::with_capacity(pairs.len());
    let count = pairs.len() as u64;
    for (done, (before, after)) in (0..).zip(pairs) {
        let tensor_sums = measure_tensor(before, after, progress)?;
        progress.advance((done + 1) * ROW_PROGRESS / count - done * ROW_PROGRESS / count);
        if tensor_sums.overflowed > 0 {
            return not_measured(format!("`{}` decodes to NaN or infinity", after.name));
        }
        sums.push(tensor_sums);
    }
    Ok(Ok(Errors::over(sums.iter())))
}

fn measure_tensor(original: &Tensor, quantized: &Tensor, progress: &Progress) -> Result<ErrorSums> {
    let (before, after) = (FloatReader::new(original)?, FloatReader::new(quantized)?);
    let (kernels, mut sums) = (CpuKernels::default(), ErrorSums::default());
    let (mut before_buffers, mut after_buffers) = Default::default();
    for span in Span::flat(original.elements(), CHUNK) {
        progress.check()?;
        let range = span.col..span.col + span.cols;
        let original = before.read_f32(range.clone(), &mut before_buffers)?;
        sums.merge(&kernels.measure(original, after.read_f32(range, &mut after_buffers)?));
    }
    Ok(sums)
}

//! Holds a result against the job's limits.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    EmbeddingQuality, Errors, Grade, ModelQuality, OutputQuality, Summary, TensorReport, warnings,
};
use crate::engine::base::{MAX_NAMED_TENSORS, names};
use crate::engine::options::Limits;

const GRADE: &str = "grade";

/// One limit, and how the result stands against it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Check {
    /// The limit's key in `limits`, or `grade`.
    pub name: String,
    pub limit: f64,
    /// Null if it has no finite value, as for the noise ratio of an exact result.
    pub measured: Option<f64>,
    pub passed: bool,
    /// Up to 100 of the tensors that miss it, worst first.
    pub tensors: Vec<String>,
}

impl Check {
    fn new(name: &str, limit: f64, measured: Option<f64>, passed: bool) -> Self {
        Self { name: name.to_owned(), limit, measured, passed, tensors: Vec::new() }
    }

    fn of_error(name: &str, limit: f64, errors: &Errors) -> Self {
        let passed = errors.is_exact() || errors.sqnr_db.is_some_and(|decibels| decibels >= limit);
        Self::new(name, limit, errors.sqnr_db, passed)
    }

    /// Returns whether the job asked for this check, unlike the one that a broken result fails.
    pub fn is_of_a_limit(&self) -> bool {
        self.name != GRADE
    }

    pub fn describe(&self) -> String {
        if self.name == GRADE && self.limit == Grade::OUTPUTS_BROKEN_ABOVE {
            return "the result is graded broken, since its outputs are far from the original's; use more bits, \
                    or for ONNX allow that much with the limit max_output_error".to_owned();
        }
        if let (GRADE, Some(measured)) = (self.name.as_str(), self.measured) {
            return format!(
                "the result is graded broken, since its KL divergence of {measured:.4} is above {}; use \
                 more bits, or allow that much with the limit max_kl_divergence",
                self.limit
            );
        }
        let measured = match self.measured {
            Some(value) if value.fract() == 0.0 => format!("the result has {value}"),
            Some(value) => format!("the result has {value:.4}"),
            None if self.passed => "the result is exact".to_owned(),
            None => "it could not be measured".to_owned(),
        };
        let culprits = if self.tensors.is_empty() {
            String::new()
        } else {
            format!(" ({})", names::list(&self.tensors))
        };
        format!("{} is {}, and {measured}{culprits}", self.name, self.limit)
    }
}

pub fn against(
    limits: &Limits,
    summary: &Summary,
    tensors: &[TensorReport],
    quality: Option<&ModelQuality>,
) -> Vec<Check> {
    let (bytes, reduction) = (summary.sizes.output_bytes, summary.sizes.reduction_percent);
    let worst_tensor = |limit| {
        let errors =
            tensors.iter().map(|tensor| &tensor.errors).filter(|errors| errors.sqnr_db.is_some());
        let worst =
            errors.max_by(|a, b| a.badness().total_cmp(&b.badness())).unwrap_or(&summary.errors);
        let missing = warnings::below(tensors, limit).into_iter().take(MAX_NAMED_TENSORS);
        let tensors = missing.map(|tensor| tensor.decision.name.clone()).collect();
        Check { tensors, ..Check::of_error("min_tensor_sqnr_db", limit, worst) }
    };
    let is_broken = |quality: &&ModelQuality| quality.grade == Some(Grade::Broken);
    let checks = [
        (quality.filter(is_broken).filter(|_| limits.max_kl_divergence.is_none()))
            .map(|it| Check::new(GRADE, Grade::BROKEN_ABOVE, Some(it.kl_divergence), false)),
        limits
            .max_bytes
            .map(|limit| Check::new("max_bytes", limit as f64, Some(bytes as f64), bytes <= limit)),
        (limits.min_reduction_percent).map(|limit| {
            Check::new("min_reduction_percent", limit, reduction, reduction >= Some(limit))
        }),
        limits.min_sqnr_db.map(|limit| Check::of_error("min_sqnr_db", limit, &summary.errors)),
        limits.min_tensor_sqnr_db.map(worst_tensor),
        limits.max_kl_divergence.map(|limit| {
            let measured = quality.map(|quality| quality.kl_divergence);
            Check::new("max_kl_divergence", limit, measured, measured.is_some_and(|kl| kl <= limit))
        }),
    ];
    checks.into_iter().flatten().collect()
}

pub fn of_embeddings(quality: &EmbeddingQuality) -> Option<Check> {
    let check = Check::new(GRADE, Grade::OUTPUTS_BROKEN_ABOVE, Some(quality.centred_error), false);
    (quality.grade == Grade::Broken).then_some(check)
}

/// A limit fails where the model has no output that it could be measured on.
pub fn of_outputs(limits: &Limits, quality: Option<&OutputQuality>) -> Vec<Check> {
    let Some(quality @ OutputQuality { relative_error, top1_agreement, .. }) = quality else {
        return Vec::new();
    };
    let checks = [
        (quality.grade == Grade::Broken && !limits.bounds_outputs())
            .then(|| Check::new(GRADE, Grade::OUTPUTS_BROKEN_ABOVE, quality.worst_change(), false)),
        limits.max_output_error.map(|limit| {
            Check::new(
                "max_output_error",
                limit,
                *relative_error,
                relative_error.is_some_and(|it| it <= limit),
            )
        }),
        limits.min_top1_agreement.map(|limit| {
            Check::new(
                "min_top1_agreement",
                limit,
                *top1_agreement,
                top1_agreement.is_some_and(|it| it >= limit),
            )
        }),
    ];
    checks.into_iter().flatten().collect()
}

//! What running the model showed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Grade, four_digits};
use crate::engine::base::Warning;
use crate::engine::data_set::DataSetUsed;
use crate::engine::model::Evaluation;
use crate::engine::plan::{EvaluationPlan, finite};

/// Beside the evaluation of its `result`, a calibrated job has the other rounding's KL divergence.
pub enum Judged {
    /// The job was not calibrated.
    Plain(Evaluation),
    Calibrated {
        result: Evaluation,
        plain: f64,
    },
    /// Calibration did harm, so the result is the plainly rounded one.
    Discarded {
        result: Evaluation,
        calibrated: f64,
    },
}

/// How the stored result's predictions of the next token differ from the original's.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ModelQuality {
    /// Reports of older releases have none.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grade: Option<Grade>,
    /// The mean over the tokens, in nats. 0 is no change.
    pub kl_divergence: f64,
    /// How far that mean is likely to lie from the mean over more text of the same kind.
    pub kl_divergence_standard_error: f64,
    /// The mean over the sequence that fares worst. Reports of older releases have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst_sequence_kl_divergence: Option<f64>,
    /// Present if the job calibrated: what the same types come to without calibration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plain_kl_divergence: Option<f64>,
    /// The share of the tokens at which both models favour the same next one.
    pub top1_agreement: f64,
    pub original_perplexity: f64,
    pub quantized_perplexity: f64,
    /// `builtin`, `own` for an `evaluation_text`, or `sampled` for a model that has no tokenizer.
    pub text: String,
    /// Present if that text was a data set.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_set: Option<DataSetUsed>,
    /// How many predictions were compared.
    pub tokens: u64,
    /// The text is run in pieces of this many tokens.
    pub sequence_length: u64,
}

/// What a job was calibrated on.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CalibrationUsed {
    /// `sampled`, `builtin` or `own`.
    pub text: String,
    /// Present if that text was a data set.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_set: Option<DataSetUsed>,
    pub tokens: u64,
    /// Whether an earlier job on the checkpoint spared it some work. The result is the same.
    pub reused_notes: bool,
    /// Present if an attempt that was stopped had finished so many layers. The result is the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_layers: Option<u64>,
    /// Present if the calibrated result was worse than the plain one, and so was not delivered: its KL
    /// divergence, unless that was not finite.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discarded_kl_divergence: Option<f64>,
    /// Present for a model with experts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub experts: Vec<ExpertTokens>,
}

/// How many calibration tokens one layer's router sent to each expert. An expert that got few was
/// also shown tokens that went elsewhere.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ExpertTokens {
    pub layer: u64,
    pub tokens: Vec<u64>,
}

/// One mix that `smallest` made and evaluated. The evaluation text is dealt into two halves, in
/// passages of 64 tokens.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SizeTried {
    pub output_bytes: u64,
    /// On the half that steers the search.
    pub kl_divergence: f64,
    /// On the other half. It is looked at only for a mix that the search has settled on.
    pub held_out_kl_divergence: Option<f64>,
    /// Whether this mix is the result.
    pub chosen: bool,
}

impl ModelQuality {
    pub fn new(evaluation: &Evaluation, planned: &EvaluationPlan) -> Self {
        let [original_perplexity, quantized_perplexity] = evaluation.perplexities;
        let worst = evaluation.sequences.iter().copied().fold(0.0, f64::max);
        Self {
            grade: Some(Grade::of(evaluation.kl_divergence, worst)),
            worst_sequence_kl_divergence: Some(worst),
            plain_kl_divergence: None,
            kl_divergence: evaluation.kl_divergence,
            kl_divergence_standard_error: evaluation.standard_error,
            top1_agreement: evaluation.top1_agreement,
            original_perplexity,
            quantized_perplexity,
            text: planned.source.to_owned(),
            data_set: planned.data_set.clone(),
            tokens: evaluation.predictions as u64,
            sequence_length: planned.length as u64,
        }
    }

    pub(super) fn warning(&self) -> Option<Warning> {
        let message = format!(
            "the result behaves very differently from the original: it favours the same token only {:.0}% of the \
             time. Use more bits{}",
            100.0 * self.top1_agreement,
            if self.plain_kl_divergence.is_some() { "" } else { ", or effort=calibrated" }
        );
        (self.grade == Some(Grade::Broken)).then(|| Warning::new("high_divergence", message))
    }
}

impl Judged {
    pub fn discarded_kl_divergence(&self) -> Option<f64> {
        let Self::Discarded { calibrated, .. } = self else { return None };
        finite(*calibrated)
    }

    pub(super) fn result(&self) -> &Evaluation {
        let (Self::Plain(result)
        | Self::Calibrated { result, .. }
        | Self::Discarded { result, .. }) = self;
        result
    }

    pub(super) fn quality(&self, planned: &EvaluationPlan) -> ModelQuality {
        let plain_kl_divergence = match self {
            Self::Plain(_) => None,
            Self::Calibrated { plain, .. } => finite(*plain),
            Self::Discarded { result, .. } => Some(result.kl_divergence),
        };
        ModelQuality { plain_kl_divergence, ..ModelQuality::new(self.result(), planned) }
    }

    pub(super) fn warning(&self) -> Option<Warning> {
        let Self::Discarded { result, calibrated } = self else { return None };
        let calibrated = four_digits(*calibrated);
        let plain = four_digits(result.kl_divergence);
        let message = format!(
            "calibration made this model worse, with a KL divergence of {calibrated} against {plain}, so \
             the result is rounded plainly"
        );
        Some(Warning::new("calibration_discarded", message))
    }
}

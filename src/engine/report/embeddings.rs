//! What running an embedder or a reranker showed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Grade, ModelQuality};
use crate::engine::base::Warning;
use crate::engine::data_set::DataSetUsed;
use crate::engine::model::embeddings::Agreement;
use crate::engine::plan::EmbeddingPlan;

/// How the stored result's embeddings, or a reranker's scores, differ from the original's.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EmbeddingQuality {
    /// It goes by `centred_error`.
    pub grade: Grade,
    /// The mean over the texts of the cosine between the two models' embeddings. Null for a reranker.
    pub mean_cosine: Option<f64>,
    /// The lowest cosine of any text. Null for a reranker.
    pub worst_cosine: Option<f64>,
    /// The norm of the change in the unit embeddings or the scores, over that of the original's
    /// distances from their mean. 0 is no change.
    pub centred_error: f64,
    /// Spearman's correlation between the two models' rankings of the documents, as a mean over the queries.
    pub rank_correlation: f64,
    /// The share of the queries for which both models put the same document first.
    pub top1_agreement: f64,
    /// `builtin`, or `own` for an `evaluation_text`.
    pub text: String,
    /// Present if that text was a data set.
    #[schema(nullable = false)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_set: Option<DataSetUsed>,
    /// How many texts were embedded, or how many pairs were scored.
    pub inputs: u64,
    pub tokens: u64,
}

/// What a comparison found as it ran two models. A language model that embeds has both.
pub struct PairQuality {
    pub predictions: Option<ModelQuality>,
    pub embeddings: Option<EmbeddingQuality>,
}

impl EmbeddingQuality {
    pub fn new(found: &Agreement, planned: &EmbeddingPlan) -> Self {
        let cosines = || found.cosines.iter().copied();
        Self {
            grade: Grade::of_outputs(found.centred_error),
            mean_cosine: cosines().reduce(|a, b| a + b).map(|sum| sum / cosines().len() as f64),
            worst_cosine: cosines().reduce(f64::min),
            centred_error: found.centred_error,
            rank_correlation: found.rank_correlation,
            top1_agreement: found.top1_agreement,
            text: planned.source.to_owned(),
            data_set: planned.data_set.clone(),
            inputs: planned.inputs.count() as u64,
            tokens: planned.inputs.tokens() as u64,
        }
    }

    pub(super) fn warning(&self) -> Option<Warning> {
        let message = format!(
            "the result differs much from the original: its outputs change by {:.0}% of what tells texts \
             apart. More bits lower what rounding adds to that",
            100.0 * self.centred_error
        );
        (self.grade >= Grade::Poor).then(|| Warning::new("high_divergence", message))
    }
}

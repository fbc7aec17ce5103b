//! How an embedder's or a reranker's result differs from the original, in words and in figures.

use super::Cell;
use super::outputs::agreement;
use crate::engine::report::{EmbeddingQuality, four_digits};

pub const CAVEAT: &str = "The models were compared on a few queries and documents: evaluate the result on your own search too.";

/// States the grade in a sentence, with the figures that it rests on.
pub fn headline(quality: &EmbeddingQuality) -> String {
    let figures = match quality.mean_cosine.zip(quality.worst_cosine) {
        Some((mean, worst)) => {
            format!(
                "Its embeddings have a cosine of {mean:.5} with the original's, and {worst:.5} at worst"
            )
        }
        None => format!(
            "Its rankings have a correlation of {:.3} with the original's",
            quality.rank_correlation
        ),
    };
    let (grade, error) = (quality.grade, four_digits(quality.centred_error));
    format!("Grade {grade}: {}. {figures}. The centred error is {error}.", grade.meaning())
}

/// Returns each figure's name and value, and what it means.
pub fn figures(quality: &EmbeddingQuality) -> Vec<(&'static str, Cell, &'static str)> {
    let cosine = quality.mean_cosine.map(|mean| {
        ("Embedding cosine", Cell::fixed(Some(mean), 5, ""), "with the original's; 1 is no change")
    });
    let kind = if cosine.is_some() { "texts" } else { "pairs" };
    let source =
        quality.data_set.as_ref().map_or(format!("{} text", quality.text), |it| it.describe());
    let others = [
        ("Centred error", Cell::precise(Some(quality.centred_error)), "of what tells texts apart"),
        (
            "Rank correlation",
            Cell::fixed(Some(quality.rank_correlation), 4, ""),
            "of each query's documents",
        ),
        ("Same first document", agreement(Some(quality.top1_agreement)), "of the queries"),
        ("Compared on", Cell::text(format!("{} {kind}, from {source}", quality.inputs)), ""),
    ];
    cosine.into_iter().chain(others).collect()
}

//! How much each token counts when a matrix is calibrated.
//!
//! A trained model gives a few tokens huge activations. They are its attention sinks, and a single
//! matrix makes them. Least squares would serve those tokens alone, so each token's error is taken
//! relative to its own RMS, as the next norm will take it, and is capped.

use crate::engine::base::error::Result;
use crate::engine::math::Math;

/// Where no norm follows, a token's RMS counts only once it is so many times the median.
const LARGE_RMS: f32 = 4.0;
/// A token's relative error counts as at most so many times the median.
const LARGE_ERROR: f32 = 2.0;
/// Keeps the weight of a token whose row is all zeros finite.
const MIN_RMS: f32 = 1e-6;

/// What a token's error is measured against, besides the RMS of its own row.
#[derive(Clone, Copy)]
pub enum Floor<'a> {
    /// A norm of the row follows, or the row is the residual stream.
    None,
    /// Nothing tells how the row is used, so all but the largest rows count alike.
    Typical,
    /// The row is added to a stream whose rows have these sizes.
    Stream(&'a [f32]),
}

/// Weighs the batches that pass one matrix. The first batch is of ordinary text, and sets the medians.
#[derive(Default)]
pub struct TokenWeighter {
    median_rms: Option<f32>,
    median_error: Option<f32>,
}

impl TokenWeighter {
    /// Returns a factor for each row, from the RMS of the original's rows and of their errors.
    pub fn weights(&mut self, sizes: &[f32], errors: &[f32], floor: Floor) -> Vec<f32> {
        let scales = self.scales(sizes, floor);
        let relative =
            Vec::from_iter(errors.iter().zip(&scales).map(|(error, scale)| error / scale));
        let limit = LARGE_ERROR * *self.median_error.get_or_insert_with(|| median(&relative));
        let weight = |(&relative, scale): (&f32, f32)| {
            let bound = if limit > 0.0 && relative > limit { limit / relative } else { 1.0 };
            bound / scale
        };
        relative.iter().zip(scales).map(weight).collect()
    }

    /// Returns what each row's error is divided by.
    pub fn scales(&mut self, sizes: &[f32], floor: Floor) -> Vec<f32> {
        let large = LARGE_RMS * *self.median_rms.get_or_insert_with(|| median(sizes));
        let scale = |(row, size): (usize, &f32)| match floor {
            Floor::None => *size,
            Floor::Typical => size.max(large),
            Floor::Stream(stream) => size.max(stream[row]),
        };
        sizes.iter().enumerate().map(|row| scale(row).max(MIN_RMS)).collect()
    }
}

pub fn median(values: &[f32]) -> f32 {
    let mut values = values.to_vec();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f32::total_cmp).1
}

pub fn row_rms<M: Math>(math: &M, matrix: &M::Matrix, width: usize) -> Result<Vec<f32>> {
    let inverses = math.download(&math.inverse_rms(matrix, width, 0.0)?)?;
    Ok(inverses.into_iter().map(f32::recip).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_token_counts_by_its_relative_error_and_a_huge_error_is_capped() {
        let (sizes, errors) = ([1.0, 2.0, 1.0, 1000.0, 1.0], [0.25, 0.5, 0.25, 250.0, 8.0]);
        let weights = |floor| TokenWeighter::default().weights(&sizes, &errors, floor);
        assert_eq!(weights(Floor::None), [1.0, 0.5, 1.0, 0.001, 0.0625]);
        assert_eq!(weights(Floor::Typical), [0.25, 0.25, 0.25, 0.001, 0.03125]);
        assert_eq!(weights(Floor::Stream(&[2.0; 5])), [0.5, 0.5, 0.5, 0.001, 0.0625]);
    }

    #[test]
    fn a_batch_of_huge_tokens_is_measured_against_the_first_batch() {
        let mut weighter = TokenWeighter::default();
        assert_eq!(weighter.weights(&[1.0; 3], &[0.0; 3], Floor::Typical), [0.25; 3]);
        assert_eq!(weighter.weights(&[512.0; 2], &[1.0; 2], Floor::Typical), [1.0 / 512.0; 2]);
    }
}

//! How much each token counts when a matrix is calibrated.
//!
//! A trained model gives a few tokens huge activations. They are its attention sinks, and a single
//! matrix makes them. Least squares would serve those tokens alone, so each token's error is taken
//! relative to its own size, as the next norm will take it, and no token's miss may pull without bound.

use crate::engine::base::error::Result;
use crate::engine::math::Math;

/// Where no norm follows, a token's size counts only once it is so many times the median.
const LARGE_SIZE: f32 = 4.0;
/// A token whose relative miss is over so many times the median pulls as if it were that large.
const LARGE_MISS: f32 = 2.0;
/// Keeps the weight of a token whose row is all zeros finite.
const LEAST_SIZE: f32 = 1e-6;

/// What is known of one batch's tokens besides their values.
pub struct TokenInfo<T> {
    /// A factor for each token's row.
    pub emphasis: Vec<f32>,
    /// Present for an expert's tokens. It takes the place of `emphasis` at the expert's output.
    pub stream: Option<StreamInfo<T>>,
}

/// The residual stream that an expert's output is added to, in the units of that output.
pub struct StreamInfo<T> {
    pub emphasis: Vec<f32>,
    /// The root mean square of each token's row.
    pub sizes: Vec<f32>,
    /// The part of the stream's drift that this expert is to undo.
    pub drift: T,
}

/// What a token's miss is measured against, besides the size of its own row.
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
pub struct Weigher {
    median_size: Option<f32>,
    median_miss: Option<f32>,
}

impl Weigher {
    /// A factor for each row, from the root mean squares of the wanted rows and of their misses.
    pub fn weights(&mut self, sizes: &[f32], misses: &[f32], floor: Floor) -> Vec<f32> {
        let scales = self.scales(sizes, floor);
        let relative = Vec::from_iter(misses.iter().zip(&scales).map(|(miss, scale)| miss / scale));
        let limit = LARGE_MISS * *self.median_miss.get_or_insert_with(|| median(&relative));
        let weight = |(&relative, scale): (&f32, f32)| {
            let bound = if limit > 0.0 && relative > limit { limit / relative } else { 1.0 };
            bound / scale
        };
        relative.iter().zip(scales).map(weight).collect()
    }

    /// What each row's miss is divided by.
    pub fn scales(&mut self, sizes: &[f32], floor: Floor) -> Vec<f32> {
        let large = LARGE_SIZE * *self.median_size.get_or_insert_with(|| median(sizes));
        let scale = |(row, size): (usize, &f32)| match floor {
            Floor::None => *size,
            Floor::Typical => size.max(large),
            Floor::Stream(stream) => size.max(stream[row]),
        };
        sizes.iter().enumerate().map(|row| scale(row).max(LEAST_SIZE)).collect()
    }
}

fn median(values: &[f32]) -> f32 {
    let mut values = values.to_vec();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f32::total_cmp).1
}

/// The root mean square of each row.
pub fn row_sizes<M: Math>(math: &M, matrix: &M::Matrix, width: usize) -> Result<Vec<f32>> {
    let inverses = math.download(&math.inverse_rms(matrix, width, 0.0)?)?;
    Ok(inverses.into_iter().map(f32::recip).collect())
}

/// The sum of the squares of all values, divided by the width.
pub fn energy<M: Math>(math: &M, matrix: &M::Matrix, width: usize) -> Result<f64> {
    Ok(row_sizes(math, matrix, width)?.into_iter().map(|size| f64::from(size).powi(2)).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_token_counts_by_its_relative_miss_and_a_huge_miss_pulls_no_further_than_the_limit() {
        let (sizes, misses) = ([1.0, 2.0, 1.0, 1000.0, 1.0], [0.25, 0.5, 0.25, 250.0, 8.0]);
        let weights = |floor| Weigher::default().weights(&sizes, &misses, floor);
        assert_eq!(weights(Floor::None), [1.0, 0.5, 1.0, 0.001, 0.0625]);
        assert_eq!(weights(Floor::Typical), [0.25, 0.25, 0.25, 0.001, 0.03125]);
        assert_eq!(weights(Floor::Stream(&[2.0; 5])), [0.5, 0.5, 0.5, 0.001, 0.0625]);
    }

    #[test]
    fn a_batch_of_huge_tokens_is_measured_against_the_first_batch() {
        let mut weigher = Weigher::default();
        assert_eq!(weigher.weights(&[1.0; 3], &[0.0; 3], Floor::Typical), [0.25; 3]);
        assert_eq!(weigher.weights(&[512.0; 2], &[1.0; 2], Floor::Typical), [1.0 / 512.0; 2]);
    }
}

//! Chooses the fixed range of each value around a convolution, for the least squared error.

use std::collections::HashMap;

use crate::engine::base::error::Result;
use crate::engine::inference::{Interpreter, Program, Values};
use crate::engine::targets::onnx::{Network, Ranges};

/// A bin is the top bits of a float: its sign, its exponent and four more. So one pass fills the bins,
/// whatever the values' size.
const DROPPED_BITS: u32 = 19;
const BINS: usize = 1 << (31 - DROPPED_BITS);
const LEVELS: f64 = 255.0;

/// The magnitudes on one side of zero.
#[derive(Clone)]
struct Side {
    counts: Vec<u64>,
    peak: f32,
}

impl Default for Side {
    fn default() -> Self {
        Self { counts: vec![0; BINS], peak: 0.0 }
    }
}

fn lower_edge(bin: usize) -> f32 {
    f32::from_bits((bin as u32) << DROPPED_BITS)
}

impl Side {
    /// Zeros are stored exactly, so their bin does not count.
    fn filled(&self) -> impl Iterator<Item = (usize, f64)> + Clone {
        let bins = self.counts.iter().enumerate().skip(1).filter(|(_, count)| **count > 0);
        bins.map(|(bin, &count)| (bin, count as f64))
    }

    /// Finds where to clip, given the `other` side's reach and the `count` of values on both.
    fn best_reach(&self, other: f32, count: f64) -> f32 {
        let middle = |bin| f64::from(lower_edge(bin).midpoint(lower_edge(bin + 1)).min(self.peak));
        let error = |reach: &f32| {
            let clipped = self
                .filled()
                .map(|(bin, count)| count * (middle(bin) - f64::from(*reach)).max(0.0).powi(2));
            clipped.sum::<f64>() + count * (f64::from(reach + other) / LEVELS).powi(2) / 12.0
        };
        let reaches = self.filled().map(|(bin, _)| lower_edge(bin + 1).min(self.peak));
        reaches.min_by(|a, b| error(a).total_cmp(&error(b))).unwrap_or(0.0)
    }
}

/// The positive side is first.
#[derive(Default)]
struct Histogram([Side; 2]);

impl Histogram {
    fn add(&mut self, values: &[f32]) {
        for value in values.iter().filter(|value| value.is_finite()) {
            let side = &mut self.0[usize::from(value.is_sign_negative())];
            side.counts[(value.abs().to_bits() >> DROPPED_BITS) as usize] += 1;
            side.peak = side.peak.max(value.abs());
        }
    }

    fn range(&self) -> [f32; 2] {
        let [above, below] = &self.0;
        let count = self.0.iter().flat_map(Side::filled).map(|(_, count)| count).sum();
        let high = above.best_reach(below.peak, count);
        [-below.best_reach(high, count), high]
    }
}

/// Runs the original, and counts one unit of progress for each batch.
pub fn measure_ranges(
    interpreter: &mut Interpreter,
    network: &Network,
    wanted: &[String],
    batches: &[Values],
) -> Result<Ranges> {
    let (mut histograms, progress) = (HashMap::<String, Histogram>::new(), interpreter.progress);
    interpreter.run(Program::whole(&network.model), batches, wanted, |values| {
        for (name, array) in values.into_iter().filter(|(_, array)| array.is_float()) {
            histograms.entry(name).or_default().add(&array.floats()?);
        }
        progress.advance(1);
        Ok(())
    })?;
    Ok(histograms.into_iter().map(|(name, histogram)| (name, histogram.range())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(values: impl Iterator<Item = f32>) -> [f32; 2] {
        let mut histogram = Histogram::default();
        histogram.add(&Vec::from_iter(values));
        histogram.range()
    }

    #[test]
    fn a_range_holds_even_values_whole_and_clips_a_lone_outlier() {
        let even = || (0..=1_000_000).map(|step| step as f32 * 6e-6);
        assert_eq!(range(even().chain([0.0, f32::NAN])), [0.0, 6.0]);
        assert_eq!(range(even().map(|value| value - 2.0)), [-2.0, 4.0]);
        assert_eq!(range(even().chain([8.0]))[1], 6.0);
        assert_eq!(range([0.0, -0.0].into_iter()), [0.0, 0.0]);
    }
}

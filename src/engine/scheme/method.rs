//! How a block's scale is chosen.

use super::{Layout, ScaleType, ValueType};
use crate::engine::base::names::named_enum;

/// How many scales `search` tries for each block: one in each lane of a CPU vector.
pub const CANDIDATES: usize = 16;

named_enum! {
    /// How ternary chooses the magnitude that a weight must exceed to stay non-zero.
    pub enum Threshold {
        /// The threshold with the least squared error.
        Optimal = "optimal",
        /// `threshold_value` (0.7) times the row's largest magnitude.
        AbsMax = "absmax",
        /// `threshold_value` (0.7) times the row's mean magnitude.
        AbsMean = "absmean",
        /// The magnitude at percentile `threshold_value` (50) of the row.
        Percentile = "percentile",
        /// The mean magnitude plus `threshold_value` (1) standard deviations.
        MeanStd = "mean_std",
        /// `threshold_value` itself.
        Manual = "manual",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleRule {
    /// The largest magnitude, or with a zero point the span, fills the range of the codes.
    MinMax,
    /// The weight of largest magnitude takes the lowest code, so the scale may be negative.
    SignedPeak,
    /// The mean magnitude fills the range of the codes.
    AbsMean,
    /// The power of two that the MX formats take from the largest magnitude.
    SharedExponent,
    /// The mean of the magnitudes above a threshold. The number is the rule's parameter.
    Ternary(Threshold, f32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Method {
    pub rule: ScaleRule,
    /// Round scales up onto their type, as Burn does, rather than to nearest.
    pub round_up: bool,
    /// Try scales around the rule's, and keep the one with the least squared error.
    pub search: bool,
}

impl Method {
    /// The multiples of the rule's scale that `search` tries. The first is always 1.
    /// With a minimum they are multiples of each end of the block's span, and every pair is tried.
    pub fn search_factors(&self, layout: &Layout) -> Vec<f32> {
        let (value, block_len) = (layout.value, layout.block.iter().product::<u64>());
        if !self.search || matches!(self.rule, ScaleRule::Ternary(..)) {
            return vec![1.0];
        }
        if layout.minimum {
            let clip = 0.64 / (1 << value.bits()) as f32;
            return (0..CANDIDATES.isqrt()).map(|index| 1.0 - clip * index as f32).collect();
        }
        if layout.scale == ScaleType::Ue8m0 || self.rule == ScaleRule::SharedExponent {
            return vec![1.0, 0.5, 2.0];
        }
        // Fewer codes and longer blocks both favour clipping more. Minifloats gain by shifting
        // their uneven grid, so they look above the rule's scale too.
        let (first, last) = match value {
            _ if self.rule == ScaleRule::AbsMean => (0.8, 2.2),
            ValueType::Q8F | ValueType::Q8S | ValueType::Q7S => (0.89, 1.016),
            ValueType::Q6F => (0.94, 1.1),
            ValueType::Q5F => (0.88, 1.1),
            ValueType::Q4F | ValueType::Q4S if block_len > 256 => (0.45, 1.01),
            ValueType::Q4F | ValueType::Q4S => (0.76, 1.11),
            ValueType::Q3F => (0.58, 1.03),
            ValueType::Q2F => (0.33, 1.03),
            ValueType::Q2S => (0.22, 0.92),
            ValueType::E4M3 | ValueType::E5M2 => (0.97, 1.88),
            ValueType::E2M1 => (0.78, 1.69),
        };
        let spacing = (last - first) / (CANDIDATES - 2) as f32;
        let others = (0..CANDIDATES - 1).map(|index| first + spacing * index as f32);
        std::iter::once(1.0).chain(others).collect()
    }
}

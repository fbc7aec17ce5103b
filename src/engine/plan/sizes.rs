//! The definitions of every size figure.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}

/// Size before and after.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Sizes {
    pub original_bytes: u64,
    pub output_bytes: u64,
    /// Negative if the output is the larger.
    pub saved_bytes: i64,
    pub compression_ratio: Option<f64>,
    pub reduction_percent: Option<f64>,
    /// All output bits, scales and headers included, over the number of weights.
    pub bits_per_weight: Option<f64>,
}

impl Sizes {
    pub fn new(original_bytes: u64, output_bytes: u64, weights: u64) -> Self {
        let saved_bytes = original_bytes as i64 - output_bytes as i64;
        Self {
            original_bytes,
            output_bytes,
            saved_bytes,
            compression_ratio: finite(original_bytes as f64 / output_bytes as f64),
            reduction_percent: finite(100.0 * saved_bytes as f64 / original_bytes as f64),
            bits_per_weight: finite(8.0 * output_bytes as f64 / weights as f64),
        }
    }

    /// Leaving a tensor out is not compression, so it saves nothing.
    pub fn dropped(original_bytes: u64) -> Self {
        Self { original_bytes, ..Self::new(0, 0, 0) }
    }
}

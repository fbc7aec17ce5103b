//! The bounds that a pipeline gates on.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{Fields, FromField};
use crate::engine::base::error::Result;

/// Bounds on the result. A job that misses one still succeeds; its verdict fails.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    /// The most that the result's weight files may take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<u64>,
    /// The least by which the weight files must shrink.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_reduction_percent: Option<f64>,
    /// The lowest signal-to-quantization-noise ratio over all quantized weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_sqnr_db: Option<f64>,
    /// The lowest signal-to-quantization-noise ratio of any one tensor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_tensor_sqnr_db: Option<f64>,
    /// The highest mean KL divergence from the original model. It implies `evaluate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_kl_divergence: Option<f64>,
    /// For ONNX with `samples`: the highest relative error of any output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_output_error: Option<f64>,
    /// For ONNX with `samples`: the lowest share of the same answers in any output, from 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_top1_agreement: Option<f64>,
}

impl Limits {
    pub const KEYS: [&str; 7] = [
        "max_bytes",
        "min_reduction_percent",
        "min_sqnr_db",
        "min_tensor_sqnr_db",
        "max_kl_divergence",
        "max_output_error",
        "min_top1_agreement",
    ];

    pub fn bounds_outputs(&self) -> bool {
        self.max_output_error.is_some() || self.min_top1_agreement.is_some()
    }

    /// Returns the largest size that holds both limits on it.
    pub fn most_bytes(&self, original_bytes: u64) -> f64 {
        let reduced = self
            .min_reduction_percent
            .map(|percent| original_bytes as f64 * (1.0 - percent / 100.0));
        reduced
            .into_iter()
            .chain(self.max_bytes.map(|bytes| bytes as f64))
            .fold(f64::INFINITY, f64::min)
    }
}

impl FromField for Limits {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let mut fields = Fields::nested(key, value)?;
        let limits = Self {
            max_bytes: fields.take_size("max_bytes")?,
            min_reduction_percent: fields.take("min_reduction_percent")?,
            min_sqnr_db: fields.take("min_sqnr_db")?,
            min_tensor_sqnr_db: fields.take("min_tensor_sqnr_db")?,
            max_kl_divergence: fields.take("max_kl_divergence")?,
            max_output_error: fields.take("max_output_error")?,
            min_top1_agreement: fields.take("min_top1_agreement")?,
        };
        fields.finish().map(|()| limits)
    }
}

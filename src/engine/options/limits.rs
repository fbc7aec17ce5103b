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
}

impl Limits {
    pub const KEYS: [&str; 5] = [
        "max_bytes",
        "min_reduction_percent",
        "min_sqnr_db",
        "min_tensor_sqnr_db",
        "max_kl_divergence",
    ];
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
        };
        fields.finish().map(|()| limits)
    }
}

//! The definitions of every error figure.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::engine::kernels::ErrorSums;
use crate::engine::plan::finite;

/// How far the decoded weights are from the original ones.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Errors {
    pub mean_abs_error: Option<f64>,
    pub max_abs_error: Option<f64>,
    pub rmse: Option<f64>,
    /// The norm of the error over the norm of the original.
    pub relative_error: Option<f64>,
    /// Signal-to-quantization-noise ratio. Null for an exact result, where it is infinite.
    pub sqnr_db: Option<f64>,
    pub cosine: Option<f64>,
}

impl Errors {
    /// Weights that were copied are not measured, and get these figures.
    pub const UNCHANGED: Self = Self {
        mean_abs_error: Some(0.0),
        max_abs_error: Some(0.0),
        rmse: Some(0.0),
        relative_error: Some(0.0),
        sqnr_db: None,
        cosine: None,
    };

    pub fn of(sums: &ErrorSums) -> Self {
        let count = (sums.count - sums.non_finite) as f64;
        let norms = sums.squared_original.sqrt() * sums.squared_output.sqrt();
        Self {
            mean_abs_error: finite(sums.abs_error / count),
            max_abs_error: Some(sums.max_error),
            rmse: finite((sums.squared_error / count).sqrt()),
            relative_error: finite((sums.squared_error / sums.squared_original).sqrt()),
            sqnr_db: finite(10.0 * (sums.squared_original / sums.squared_error).log10()),
            cosine: finite(sums.product / norms)
                .map(|cosine| if sums.is_exact() { 1.0 } else { cosine.clamp(-1.0, 1.0) }),
        }
    }

    /// Combines the errors of many tensors, except those that are exact.
    pub fn over<'a>(tensors: impl Iterator<Item = &'a ErrorSums>) -> Self {
        let mut total = ErrorSums::default();
        tensors.filter(|sums| !sums.is_exact()).for_each(|sums| total.merge(sums));
        if total.count == 0 {
            Self { cosine: Some(1.0), ..Self::UNCHANGED }
        } else {
            Self::of(&total)
        }
    }

    pub fn is_exact(&self) -> bool {
        self.max_abs_error == Some(0.0)
    }

    /// Orders tensors worst first, with exact ones last.
    pub fn badness(&self) -> f64 {
        self.sqnr_db.map_or(f64::NEG_INFINITY, |decibels| -decibels)
    }
}

/// Formats a figure with four significant digits.
pub fn four_digits(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        size @ 1e-3..1e4 => format!("{value:.*}", (3.0 - size.log10().floor()) as usize),
        _ => format!("{value:.3e}"),
    }
}

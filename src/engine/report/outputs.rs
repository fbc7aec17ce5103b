//! What running an ONNX graph on its samples showed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Grade, four_digits};
use crate::engine::base::Warning;
use crate::engine::inference::{Divergence, OutputSums};
use crate::engine::plan::finite;

/// How the stored result's outputs differ from the original's, on samples that calibration did not see.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct OutputQuality {
    pub grade: Grade,
    /// The highest of any output. Null if all are integers, or if the result computes NaN or infinity.
    pub relative_error: Option<f64>,
    /// The lowest of any output that has one.
    pub top1_agreement: Option<f64>,
    /// Present if the job calibrated: the error of the same types without calibration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plain_relative_error: Option<f64>,
    /// How many samples were compared.
    pub samples: u64,
    /// How many other samples the job calibrated on.
    pub calibration_samples: u64,
    /// In order of name.
    pub outputs: Vec<OutputError>,
    /// Present if the job searched for the `smallest` mix. From the smallest up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mixes_tried: Vec<MixTried>,
}

/// How one of the graph's outputs differs from the original's.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct OutputError {
    pub name: String,
    /// The norm of the difference over the norm of the original, over all samples. Null for integers.
    pub relative_error: Option<f64>,
    /// The same once each row has lost its mean, since only its differences choose a class or an
    /// action. Null for integers, and for floats that have no rows.
    pub centred_error: Option<f64>,
    pub cosine: Option<f64>,
    /// The share of the rows, along the last axis, that have their largest value in the same place.
    /// For integers it is the share that are equal. Null for floats that have no rows.
    pub top1_agreement: Option<f64>,
}

/// One mix that `smallest` made and evaluated.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MixTried {
    pub output_bytes: u64,
    pub relative_error: Option<f64>,
    pub top1_agreement: Option<f64>,
    /// Whether this mix is the result.
    pub chosen: bool,
}

impl OutputError {
    fn new((name, sums): (&String, &OutputSums)) -> Self {
        let cosine = finite(sums.product / (sums.squared_original * sums.squared_result).sqrt());
        Self {
            name: name.clone(),
            relative_error: sums.relative_error().and_then(finite),
            centred_error: sums.centred_error().and_then(finite),
            cosine: cosine.map(|cosine| cosine.clamp(-1.0, 1.0)),
            top1_agreement: sums.agreement(),
        }
    }
}

impl MixTried {
    pub fn new(output_bytes: u64, divergence: &Divergence) -> Self {
        let relative_error = divergence.relative_error().and_then(finite);
        Self { output_bytes, relative_error, top1_agreement: divergence.agreement(), chosen: false }
    }
}

impl OutputQuality {
    pub fn new(divergence: &Divergence, [calibration_samples, samples]: [u64; 2]) -> Self {
        Self {
            grade: Grade::of_outputs(divergence.worst_change()),
            relative_error: divergence.relative_error().and_then(finite),
            top1_agreement: divergence.agreement(),
            plain_relative_error: None,
            samples,
            calibration_samples,
            outputs: divergence.0.iter().map(OutputError::new).collect(),
            mixes_tried: Vec::new(),
        }
    }

    /// Returns the figure that the grade goes by, unless that is not finite.
    pub(super) fn worst_change(&self) -> Option<f64> {
        let changes = self.outputs.iter().flat_map(|it| {
            let of_integers = it.top1_agreement.map(|share| 1.0 - share);
            [it.relative_error.or(of_integers), it.centred_error]
        });
        changes.flatten().reduce(f64::max).filter(|&it| Grade::of_outputs(it) == self.grade)
    }

    pub(super) fn warning(&self) -> Option<Warning> {
        let error =
            self.relative_error.map(|it| format!("a relative error of {}", four_digits(it)));
        let agreement =
            self.top1_agreement.map(|it| format!("{:.0}% of the same answers", 100.0 * it));
        let figures = Vec::from_iter(error.into_iter().chain(agreement)).join(" and ");
        let message = format!(
            "the outputs differ much from the original's, with {figures}. Use more bits, or `smallest` with a limit"
        );
        (self.grade >= Grade::Poor).then(|| Warning::new("high_divergence", message))
    }
}

//! The activations that a server rounds as it runs a result.

use crate::engine::math::{ActivationFormat, Extent};
use crate::engine::model::Peaks;
use crate::engine::spec::Activation;

/// A group of activations that a server quantizes with one format and one stored scale.
#[derive(Clone)]
pub struct Served {
    pub activations: Vec<Activation>,
    pub format: ActivationFormat,
    /// These tensors hold the scale. There are none if the server computes all scales as it runs.
    pub scales: Vec<StoredScale>,
}

/// A tensor of one F32.
#[derive(Clone)]
pub struct StoredScale {
    pub name: String,
    /// The scale goes into the same file as the plan's tensor at this position.
    pub beside: usize,
}

impl Served {
    pub fn scale(&self, peaks: &Peaks) -> f32 {
        let found = self.activations.iter().filter_map(|activation| peaks.get(activation));
        self.format.stored_scale(
            found.copied().fold(Extent { peak: 0.0, small_block: f32::INFINITY }, Extent::with),
        )
    }
}

//! The activations that a server rounds as it runs a result.

use crate::engine::math::ActivationFormat;
use crate::engine::model::Peaks;
use crate::engine::spec::Activation;

/// Activations that are rounded alike.
#[derive(Clone)]
pub struct Served {
    pub activations: Vec<Activation>,
    pub format: ActivationFormat,
    /// Where the result has their scale. Empty if the server finds all scales as it runs.
    pub scales: Vec<StoredScale>,
}

/// A tensor of one F32.
#[derive(Clone)]
pub struct StoredScale {
    pub name: String,
    /// The plan's tensor that it is stored beside.
    pub beside: usize,
}

impl Served {
    pub fn scale(&self, peaks: &Peaks) -> f32 {
        let found = self.activations.iter().filter_map(|activation| peaks.get(activation));
        self.format.stored_scale(found.copied().fold(0.0, f32::max))
    }
}

//! What calibration learns of a model, whatever the scheme.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::statistics::InputStatistics;
use crate::engine::model::Sequences;
use crate::engine::spec::{ModelSpec, WeightId};

/// With the cache of an earlier job on the same checkpoint, text and device, a job gives the same
/// bytes sooner.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CalibrationCache {
    pub sampled: Option<Sequences>,
    /// Each input of a representative weight has an entry, once a size budget has needed them.
    pub(super) inputs: Vec<InputStatistics>,
    /// The keys are the representative weights' names. A size budget fills this too.
    pub(super) sensitivities: BTreeMap<String, f64>,
    /// These figures replace some of the `sensitivities` in a job that has a backward pass.
    pub(super) by_gradients: Option<BTreeMap<String, f64>>,
}

impl CalibrationCache {
    /// Pairs each input's statistics with the weights that multiply that input.
    pub(super) fn statistics<'a>(
        &'a self,
        spec: &'a ModelSpec,
    ) -> impl Iterator<Item = (&'a [WeightId], &'a InputStatistics)> {
        let weights = spec.inputs.iter().map(|input| &input.weights[..]);
        weights.filter(|weights| spec.weights[weights[0]].is_representative()).zip(&self.inputs)
    }

    /// A job that has no backward pass never uses an earlier job's.
    pub(super) fn sensitivity(&self, weight: &str, uses_gradients: bool) -> f64 {
        let refined = self.by_gradients.as_ref().filter(|_| uses_gradients);
        *refined.and_then(|refined| refined.get(weight)).unwrap_or(&self.sensitivities[weight])
    }
}

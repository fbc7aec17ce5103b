//! A layer with its weights on the device.

use std::collections::HashMap;
use std::sync::Arc;

use crate::engine::math::{Math, Segment};
use crate::engine::spec::{Layer, WeightId};

pub struct Loaded<'a, M: Math> {
    pub layer: &'a Layer,
    pub matrices: HashMap<WeightId, Arc<M::Weights>>,
    pub(super) vectors: HashMap<WeightId, Arc<M::Matrix>>,
    /// Where the layer stands for all experts, each of its matrices has the experts' own here, each
    /// with its number of rows.
    pub(super) segments: HashMap<WeightId, Vec<(WeightId, usize)>>,
}

impl<'a, M: Math> Loaded<'a, M> {
    pub fn empty(layer: &'a Layer) -> Self {
        Self { layer, matrices: HashMap::new(), vectors: HashMap::new(), segments: HashMap::new() }
    }

    /// Returns the weights that a step's matrix stands for, with how many of the `rows` each takes.
    pub fn shares(&self, weight: WeightId, rows: usize) -> Vec<(WeightId, usize)> {
        self.segments.get(&weight).cloned().unwrap_or_else(|| vec![(weight, rows)])
    }

    pub(super) fn segments(&self, shares: &[(WeightId, usize)]) -> Vec<Segment<'_, M::Weights>> {
        shares.iter().map(|&(id, rows)| Segment { weights: &*self.matrices[&id], rows }).collect()
    }
}

impl<M: Math> Clone for Loaded<'_, M> {
    fn clone(&self) -> Self {
        let Self { layer, matrices, vectors, segments } = self;
        Self {
            layer,
            matrices: matrices.clone(),
            vectors: vectors.clone(),
            segments: segments.clone(),
        }
    }
}

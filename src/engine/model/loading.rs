//! Brings a layer's weights to the device.

use std::sync::Arc;

use super::{Loaded, Runner};
use crate::engine::base::error::Result;
use crate::engine::math::Math;
use crate::engine::spec::{Layer, Op, Step, WeightId};
use crate::engine::tensor::{FloatReader, Tensor};

/// So many matrices are loaded between two looks at whether the job is cancelled.
const LOADED_AT_ONCE: usize = 32;

impl<M: Math> Runner<'_, M> {
    pub fn load_matrix(&self, tensor: &Tensor) -> Result<Arc<M::Weights>> {
        self.progress.check()?;
        self.math.load_weights(&FloatReader::new(tensor)?, tensor.shape[1] as usize).map(Arc::new)
    }

    fn load_vector(&self, weight: WeightId) -> Result<Arc<M::Matrix>> {
        let tensor = &self.model.weights[weight];
        let cols = self.model.spec().weights[weight].columns();
        let rows = tensor.elements() as usize / cols;
        self.math.load(&FloatReader::new(tensor)?, 0..rows, cols).map(Arc::new)
    }

    /// Loads all but the layer's experts, which are loaded as they are needed.
    pub fn load<'l>(&self, layer: &'l Layer) -> Result<Loaded<'l, M>> {
        self.load_beside(layer, None)
    }

    /// Works like [`Self::load`], but takes from `shared` the weights that are there already.
    pub fn load_beside<'l>(
        &self,
        layer: &'l Layer,
        shared: Option<&Loaded<M>>,
    ) -> Result<Loaded<'l, M>> {
        self.load_steps(layer, layer.steps.iter(), shared)
    }

    /// Loads a layer with its experts, unless they are too many for that.
    pub fn load_whole<'l>(&self, layer: &'l Layer) -> Result<Loaded<'l, M>> {
        match self.model.loads_experts_together(layer) {
            true => self.load_with_experts(layer, None),
            false => self.load(layer),
        }
    }

    pub fn load_with_experts<'l>(
        &self,
        layer: &'l Layer,
        shared: Option<&Loaded<M>>,
    ) -> Result<Loaded<'l, M>> {
        let layers = [layer].into_iter().chain(layer.inner());
        self.load_steps(layer, layers.flat_map(|layer| &layer.steps), shared)
    }

    /// Loads the weights of these `steps`, except those that are in `shared` already.
    pub(super) fn load_steps<'l>(
        &self,
        layer: &'l Layer,
        steps: impl Iterator<Item = &'l Step>,
        shared: Option<&Loaded<M>>,
    ) -> Result<Loaded<'l, M>> {
        let mut loaded = Loaded::empty(layer);
        let (mut missing, mut readers) = (Vec::new(), Vec::new());
        for step in steps {
            if let Some(weight) = step.op.matrix() {
                let tensor = &self.model.weights[weight];
                match shared.and_then(|shared| shared.matrices.get(&weight)) {
                    Some(known) => _ = loaded.matrices.insert(weight, known.clone()),
                    None => {
                        missing.push(weight);
                        readers.push((FloatReader::new(tensor)?, tensor.shape[1] as usize));
                    }
                }
            } else if let Op::Load(weight) = step.op {
                let known = shared.and_then(|shared| shared.vectors.get(&weight)).cloned();
                loaded.vectors.insert(weight, known.map_or_else(|| self.load_vector(weight), Ok)?);
            }
        }
        for (ids, readers) in missing.chunks(LOADED_AT_ONCE).zip(readers.chunks(LOADED_AT_ONCE)) {
            self.progress.check()?;
            let matrices = self.math.load_all_weights(readers)?.into_iter().map(Arc::new);
            loaded.matrices.extend(ids.iter().copied().zip(matrices));
        }
        Ok(loaded)
    }
}

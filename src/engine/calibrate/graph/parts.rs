//! Supplies the codes and the scales of a graph that has not been written.

use std::cell::RefCell;
use std::sync::Arc;

use crate::engine::base::error::Result;
use crate::engine::calibrate::finished::FinishedTensors;
use crate::engine::encode::{Chunk, TensorEncoder};
use crate::engine::io::{Part, Source, window};
use crate::engine::recipe::Action;
use crate::engine::targets::onnx::Network;

pub struct PartSource<'a> {
    network: &'a Network,
    actions: &'a [Action],
    /// A tensor that is not calibrated is rounded plainly, each time that it is needed.
    finished: Option<&'a FinishedTensors<'a>>,
    /// A tensor's scales are asked for right after its codes.
    last: RefCell<Option<(usize, Vec<Chunk>)>>,
}

impl<'a> PartSource<'a> {
    pub fn new(
        network: &'a Network,
        actions: &'a [Action],
        finished: Option<&'a FinishedTensors<'a>>,
    ) -> Self {
        Self { network, actions, finished, last: RefCell::new(None) }
    }

    pub fn get(&self, index: usize, part: Part) -> Result<Arc<dyn Source>> {
        let tensor = &self.network.weights[index].tensor;
        let Action::Quantize(recipe) = &self.actions[index] else {
            let view = tensor.values()?.0;
            return Ok(window(&view.source, view.offset..view.offset + tensor.plain_bytes()));
        };
        let chunks = match (self.last.take(), self.finished.filter(|it| it.expects(index))) {
            (Some((last, chunks)), _) if last == index => chunks,
            (_, Some(finished)) => {
                finished.wait_for(index)?.into_iter().map(|read| read()).collect::<Result<_>>()?
            }
            (_, None) => TensorEncoder::new(tensor, recipe, || Ok(0.0))?.encode_on_cpu()?,
        };
        let pieces = chunks.iter().flat_map(|chunk| &chunk.parts).filter(|found| found.0 == part);
        let bytes = Vec::from_iter(pieces.map(|found| &found.1[..])).concat();
        self.last.replace(Some((index, chunks)));
        Ok(Arc::new(bytes))
    }
}

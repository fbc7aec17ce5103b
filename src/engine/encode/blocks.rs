//! The chunks of a tensor that goes into, or comes out of, GGUF's blocks.

use std::sync::Arc;

use super::{Chunk, Sink};
use crate::engine::base::error::Result;
use crate::engine::io::Span;
use crate::engine::kernels::blocks::{EncodeBlocks, EncodedBlocks};
use crate::engine::recipe::BlockRecipe;
use crate::engine::tensor::{FloatReader, Tensor};

pub fn quantize<'a>(sink: &mut impl Sink<'a>, tensor: &Tensor, recipe: &BlockRecipe) -> Result<()> {
    let BlockRecipe { kind, search, .. } = *recipe;
    let reader = Arc::new(FloatReader::new(tensor)?);
    let cols = tensor.shape[tensor.shape.len() - 1];
    // Each matrix of a stack of experts has an importance of its own.
    let rows = match recipe.importance {
        Some(_) => tensor.shape[tensor.shape.len() - 2],
        None => tensor.elements() / cols,
    };
    for matrix in 0..tensor.elements() / (rows * cols) {
        let importance = recipe.importance.as_ref().map(|importance| importance.row(matrix, cols));
        let importance = Arc::new(importance.transpose()?.unwrap_or_default());
        let rows = matrix * rows..(matrix + 1) * rows;
        for span in Span::covering(rows, cols, (1, kind.weights()), sink.chunk_weights()) {
            let (reader, importance) = (reader.clone(), importance.clone());
            let count = span.elements();
            sink.submit(move |lane| {
                let narrowing = reader.load(lane, span.start(cols), count)?;
                let columns = span.col as usize..(span.col + span.cols) as usize;
                let importance = importance.get(columns).unwrap_or_default();
                let call = EncodeBlocks { kind, search, input: reader.float, count, importance };
                let EncodedBlocks { bytes, errors, scales } = lane.encode_blocks(&call)?;
                let mut chunk = Chunk::of_data(bytes, span, narrowing.added_to(errors));
                chunk.measured.scales = scales;
                Ok(chunk)
            })?;
        }
    }
    Ok(())
}

//! The chunks of a tensor that goes into, or comes out of, GGUF's blocks.

use std::sync::Arc;

use super::convert::chunk_of;
use super::{Chunk, Sink};
use crate::engine::base::error::Result;
use crate::engine::io::{Part, Span, View};
use crate::engine::kernels::Measured;
use crate::engine::kernels::blocks::{DecodeBlocks, EncodeBlocks, EncodedBlocks};
use crate::engine::recipe::BlockRecipe;
use crate::engine::scheme::{BlockType, FloatType};
use crate::engine::tensor::{FloatReader, Tensor};

pub fn quantize<'a>(sink: &mut impl Sink<'a>, tensor: &Tensor, recipe: &BlockRecipe) -> Result<()> {
    let (reader, kind, search) = (Arc::new(FloatReader::new(tensor)?), recipe.kind, recipe.search);
    let cols = tensor.shape[tensor.shape.len() - 1];
    // Each matrix of a stack of experts has an importance of its own.
    let rows = recipe
        .importance
        .as_ref()
        .map_or(tensor.elements() / cols, |_| tensor.shape[tensor.shape.len() - 2]);
    for matrix in 0..tensor.elements() / (rows * cols) {
        let importance = recipe.importance.as_ref().map(|importance| importance.row(matrix, cols));
        let importance = Arc::new(importance.transpose()?.unwrap_or_default());
        for span in Span::covering(
            matrix * rows..(matrix + 1) * rows,
            cols,
            (1, kind.weights()),
            sink.chunk_weights(),
        ) {
            let (reader, importance, count) = (reader.clone(), importance.clone(), span.elements());
            sink.submit(move |lane| {
                let narrowing = reader.load(lane, span.start(cols), count)?;
                let importance = importance
                    .get(span.col as usize..(span.col + span.cols) as usize)
                    .unwrap_or_default();
                let EncodedBlocks { bytes, errors, scales } =
                    lane.encode_blocks(&EncodeBlocks {
                        kind,
                        search,
                        input: reader.float,
                        count,
                        importance,
                    })?;
                let measured =
                    Measured { errors: narrowing.added_to(errors), scales, ..Measured::default() };
                Ok(Chunk { parts: vec![(Part::Data, bytes)], measured, elements: count })
            })?;
        }
    }
    Ok(())
}

pub fn dequantize<'a>(
    sink: &mut impl Sink<'a>,
    tensor: &Tensor,
    kind: BlockType,
    stored: &View,
    output: FloatType,
) -> Result<()> {
    let count = tensor.elements();
    for span in
        Span::covering(0..count.min(1), count.max(1), (1, kind.weights()), sink.chunk_weights())
    {
        let stored = stored.clone();
        sink.submit(move |lane| {
            let bytes =
                stored.read_vec(kind.bytes_for(span.col), kind.bytes_for(span.cols) as usize)?;
            Ok(chunk_of(lane.decode_blocks(&DecodeBlocks { kind, bytes: &bytes, output })?, span))
        })?;
    }
    Ok(())
}

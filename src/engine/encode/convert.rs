//! The chunks of a tensor that is copied, cast or dequantized.

use std::sync::Arc;

use super::{Chunk, Sink};
use crate::engine::base::error::Result;
use crate::engine::io::{Span, View};
use crate::engine::kernels::blocks::DecodeBlocks;
use crate::engine::kernels::{Decode, DecodeInput, Decoded, NonFinite};
use crate::engine::scheme::{BlockType, FloatType};
use crate::engine::tensor::{Decoder, FloatReader, Storage, Tensor};

pub fn copy<'a>(sink: &mut impl Sink<'a>, tensor: &Tensor) -> Result<()> {
    let (view, dtype) = tensor.values()?;
    let view = Arc::new(view);
    for span in Span::flat(view.elements(), sink.chunk_weights()) {
        let view = view.clone();
        sink.submit(move |_| {
            let bytes = view.read_vec(span.col, span.elements())?;
            let passed_on = NonFinite::count(dtype, &bytes);
            let mut chunk = Chunk::of_data(bytes, span, Default::default());
            chunk.measured.passed_on = passed_on;
            Ok(chunk)
        })?;
    }
    Ok(())
}

pub fn convert<'a>(sink: &mut impl Sink<'a>, tensor: &Tensor, output: FloatType) -> Result<()> {
    match &tensor.storage {
        Storage::Blocks(kind, stored) => dequantize_blocks(sink, tensor, *kind, stored, output),
        Storage::Quantized(stored) => {
            dequantize(sink, Arc::new(Decoder::new(stored.clone())), output)
        }
        Storage::Plain(_) | Storage::Decoded(_) | Storage::Rearranged(..) => {
            cast(sink, Arc::new(FloatReader::new(tensor)?), output)
        }
    }
}

fn dequantize<'a>(
    sink: &mut impl Sink<'a>,
    decoder: Arc<Decoder>,
    output: FloatType,
) -> Result<()> {
    let multiples = (1, decoder.column_multiple());
    for span in
        Span::covering(0..decoder.lines(), decoder.columns(), multiples, sink.chunk_weights())
    {
        let decoder = decoder.clone();
        sink.submit(move |lane| {
            let scales = decoder.scales(span)?;
            decoder.read_codes(span, lane.input(scales.code_bytes())?)?;
            let Decoded { values, errors } = lane.decode(&scales.call(output))?;
            Ok(Chunk::of_data(values, span, errors))
        })?;
    }
    Ok(())
}

fn dequantize_blocks<'a>(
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
            let decoded = lane.decode_blocks(&DecodeBlocks { kind, bytes: &bytes, output })?;
            Ok(Chunk::of_data(decoded.values, span, decoded.errors))
        })?;
    }
    Ok(())
}

fn cast<'a>(sink: &mut impl Sink<'a>, reader: Arc<FloatReader>, output: FloatType) -> Result<()> {
    for span in Span::flat(reader.view.elements(), sink.chunk_weights()) {
        let reader = reader.clone();
        sink.submit(move |lane| {
            let narrowing = reader.load(lane, span.col, span.elements())?;
            let input = DecodeInput::Floats(reader.float);
            let Decoded { values, errors } =
                lane.decode(&Decode { input, tiling: span.tiling(1, span.cols), output })?;
            let passed_on =
                (errors.non_finite > 0).then(|| NonFinite::count(output.dtype(), &values));
            let mut chunk = Chunk::of_data(values, span, narrowing.added_to(errors));
            chunk.measured.passed_on = passed_on.unwrap_or_default();
            Ok(chunk)
        })?;
    }
    Ok(())
}

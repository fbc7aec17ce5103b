//! The chunks of a tensor that is quantized.

use std::sync::Arc;

use rayon::prelude::*;

use super::{Chunk, Sink};
use crate::engine::base::error::{Fault, Result};
use crate::engine::io::{Part, Span};
use crate::engine::kernels::cpu::{CpuKernels, CpuLane};
use crate::engine::kernels::cuda::{ResidentChunk, ResidentPool};
use crate::engine::kernels::{BlockScale, CodeFormat, Encode, Encoded, Lane, Quantizer, ScaleSums};
use crate::engine::recipe::{Order, Recipe, Tiles};
use crate::engine::scheme::{GlobalScale, Layout, ScaleType};
use crate::engine::tensor::{FloatReader, Narrowing, Tensor};

pub struct TensorEncoder {
    pub reader: FloatReader,
    pub quantizer: Quantizer,
    pub tiles: Tiles,
    /// The largest magnitude that the global scale covers, if there is one.
    pub global_peak: Option<f32>,
    pub scale_type: ScaleType,
}

/// A span's weights, which wait on the card.
pub struct ResidentSpan(ResidentChunk, Narrowing);

/// `kept` has an entry for each of the encoder's spans, or none at all.
pub fn quantize<'a>(
    sink: &mut impl Sink<'a>,
    encoder: TensorEncoder,
    kept: Vec<Option<ResidentSpan>>,
) -> Result<()> {
    let encoder = Arc::new(encoder);
    if let Some(spans) = encoder.spans(sink.chunk_weights()) {
        let mut kept = kept.into_iter();
        for span in spans {
            let (encoder, kept) = (encoder.clone(), kept.next().flatten());
            sink.submit(move |lane| encoder.encode(lane, span, None, kept))?;
        }
    } else {
        let Tiles { rows, block_rows, .. } = encoder.tiles;
        for top in (0..rows).step_by(block_rows as usize) {
            quantize_large_block(sink, &encoder, top..rows.min(top + block_rows))?;
        }
    }
    sink.push(encoder.global_scale());
    Ok(())
}

/// A block larger than a chunk gets its scale from passes over the source, and is then encoded in
/// chunks. The passes are bound by reading, so the CPU makes them on either device.
fn quantize_large_block<'a>(
    sink: &mut impl Sink<'a>,
    encoder: &Arc<TensorEncoder>,
    rows: std::ops::Range<u64>,
) -> Result<()> {
    let cols = encoder.tiles.cols;
    let progress = sink.progress();
    let chooser = encoder.clone();
    let weights = rows.start * cols..rows.end * cols;
    let choose = move |_: &mut dyn Lane| {
        chooser.reader.stream(weights, progress, |block| {
            CpuKernels::default().choose_scale(&chooser.quantizer, block)
        })
    };
    let scale = sink.pool().submit(choose).wait()?;
    let multiples = (1, Span::column_multiple(cols, cols));
    for span in Span::covering(rows, cols, multiples, sink.chunk_weights()) {
        let encoder = encoder.clone();
        sink.submit(move |lane| encoder.encode(lane, span, Some(scale), None))?;
    }
    let mut chunk = Chunk::default();
    let zero_point = encoder.quantizer.format.zero_point.then_some(scale.zero_point as i8);
    let minimum = encoder.quantizer.format.minimum.then_some(scale.minimum);
    encoder.add_scales(&mut chunk, &[scale.stored], zero_point.as_slice(), minimum.as_slice());
    chunk.measured.scales.floored = scale.floored.into();
    chunk.measured.scales.saturated = scale.saturated.into();
    sink.push(chunk);
    Ok(())
}

impl TensorEncoder {
    /// `peak` gives the largest magnitude that a global scale has to cover.
    pub fn new(
        tensor: &Tensor,
        recipe: &Recipe,
        peak: impl FnOnce() -> Result<f32>,
    ) -> Result<Self> {
        let layout = &recipe.layout;
        let order = Order::of(layout).ok_or_else(|| {
            let Layout { block, shape, .. } = layout;
            Fault::UnsupportedTensor
                .because(format!("unsupported block shape {block:?} for the shape {shape:?}"))
        })?;
        let mut reader = FloatReader::new(tensor)?;
        if let Some(bands) = &recipe.transposed {
            reader.view = bands.transpose(reader.view, [layout.shape[1], layout.shape[0]]);
        }
        reader.view.axes = order.input_axes(layout, &reader.view.axes);
        let packed = CodeFormat::of(layout);
        let format = if order.packs_directly(layout) { packed } else { packed.unpacked() };
        let global_peak = (layout.global != GlobalScale::None).then(peak).transpose()?;
        let quantizer = Quantizer::new(layout, recipe.method, format, global_peak.unwrap_or(0.0));
        Ok(Self { reader, quantizer, tiles: order.tiles(), global_peak, scale_type: layout.scale })
    }

    /// Makes the tensor's last chunk, which is empty if it has no global scale.
    pub fn global_scale(&self) -> Chunk {
        let Quantizer { global_mode, global, .. } = self.quantizer;
        let part = (global_mode != GlobalScale::None).then(|| global.to_le_bytes().to_vec());
        let parts = Vec::from_iter(part.map(|bytes| (Part::GlobalScale, bytes)));
        Chunk { parts, ..Chunk::default() }
    }

    /// Cuts the tensor into the pieces that are encoded. Returns `None` if a block is larger than a
    /// chunk.
    pub fn spans(&self, chunk: u64) -> Option<impl Iterator<Item = Span> + use<>> {
        let Tiles { rows, cols, block_rows, block_cols } = self.tiles;
        let multiples = (block_rows, Span::column_multiple(cols, block_cols));
        (block_cols != cols || block_rows * cols <= chunk)
            .then(|| Span::covering(0..rows, cols, multiples, chunk))
    }

    /// Returns the largest magnitude in a span, and its weights if the lane can keep them on the
    /// card.
    pub fn scan_peak(
        &self,
        lane: &mut dyn Lane,
        span: Span,
        memory: &Arc<ResidentPool>,
    ) -> Result<(f32, Option<ResidentSpan>)> {
        let (start, count) = (span.start(self.tiles.cols), span.elements());
        let Some(lane) = lane.as_cuda() else {
            let flat = Span { row: 0, rows: 1, col: start, cols: count as u64 };
            return Ok((self.reader.peak(flat)?, None));
        };
        let narrowing = self.reader.load(lane, start, count)?;
        let float = self.reader.float;
        Ok(match lane.keep(float, count, memory)? {
            Some((peak, kept)) => (peak, Some(ResidentSpan(kept, narrowing))),
            None => (self.reader.peak_of(lane.input(count * float.bytes())?), None),
        })
    }

    /// Encodes a matrix whose blocks lie within its rows, for a use that needs all of it at once.
    pub fn encode_on_cpu(&self) -> Result<Vec<Chunk>> {
        const CHUNK_WEIGHTS: u64 = 1 << 18;
        let spans =
            Vec::from_iter(self.spans(CHUNK_WEIGHTS.max(self.tiles.cols)).into_iter().flatten());
        spans
            .into_par_iter()
            .map_init(CpuLane::default, |lane, span| self.encode(lane, span, None, None))
            .collect()
    }

    fn encode(
        &self,
        lane: &mut dyn Lane,
        span: Span,
        preset: Option<BlockScale>,
        kept: Option<ResidentSpan>,
    ) -> Result<Chunk> {
        let tiling = span.tiling(self.tiles.block_rows, self.tiles.block_cols);
        let (quantizer, input) = (&self.quantizer, self.reader.float);
        let call = Encode { quantizer, input, tiling, preset, importance: &[] };
        let (narrowing, encoded) = match kept.zip(lane.as_cuda()) {
            Some((ResidentSpan(mut kept, narrowing), lane)) => {
                (narrowing, lane.encode_from(&call, Some(&mut kept))?)
            }
            None => (
                self.reader.load(lane, span.start(self.tiles.cols), span.elements())?,
                lane.encode(&call)?,
            ),
        };
        let encoded = Encoded { errors: narrowing.added_to(encoded.errors), ..encoded };
        Ok(self.chunk(encoded, span, preset.is_none()))
    }

    pub fn chunk(&self, encoded: Encoded, span: Span, with_scales: bool) -> Chunk {
        let mut chunk = Chunk::of_data(encoded.codes, span, encoded.errors);
        if with_scales {
            self.add_scales(&mut chunk, &encoded.scales, &encoded.zero_points, &encoded.minimums);
            chunk.measured.scales.floored = encoded.floored_blocks;
            chunk.measured.scales.saturated = encoded.saturated_blocks;
        }
        chunk
    }

    fn add_scales(&self, chunk: &mut Chunk, scales: &[f32], zero_points: &[i8], minimums: &[f32]) {
        let bias = self.quantizer.format.bias();
        let zero_points =
            zero_points.iter().map(|&zero_point| (i32::from(zero_point) + bias) as u8);
        chunk.parts.push((Part::Scales, self.scale_type.to_bytes(scales)));
        chunk.parts.push((Part::ZeroPoints, zero_points.collect()));
        chunk.parts.push((Part::Minimums, self.scale_type.to_bytes(minimums)));
        chunk.measured.scales = ScaleSums::of(scales, |stored| self.quantizer.step(stored));
    }
}

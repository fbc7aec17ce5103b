//! The chunks of a tensor that keeps a release's codes.
//!
//! The codes are only packed anew. A scale is rounded if the format stores it in a narrower type, so
//! each chunk is decoded again and measured against the release's values. Nothing is searched, and
//! the CPU does this work on either device.

use std::io;
use std::sync::Arc;

use super::{Chunk, Sink};
use crate::engine::base::error::Result;
use crate::engine::containers::gguf::nvfp4;
use crate::engine::io::{Part, Span};
use crate::engine::kernels::blocks::{self, DecodeBlocks};
use crate::engine::kernels::cpu::{CpuKernels, pack_lines, widen};
use crate::engine::kernels::{CodeFormat, Decode, DecodeInput, ErrorSums, ScaleSums};
use crate::engine::scheme::{
    BlockType, E2M1_MAGNITUDES, FloatType, GlobalScale, Group, Layout, Levels, ScaleType,
};
use crate::engine::tensor::{Codes, FloatReader, GroupScale, Tensor};

/// A task holds about 12 bytes for each weight, so it takes fewer than a lane's usual chunk.
const MAX_CHUNK_WEIGHTS: u64 = 1 << 18;

struct Carrier {
    codes: Arc<Codes>,
    values: FloatReader,
    cols: u64,
    /// This is the result's global scale, or 1.
    global: f32,
}

/// The plan has made sure that blocks of this `kind` hold the tensor's codes.
pub fn into_blocks<'a>(sink: &mut impl Sink<'a>, tensor: &Tensor, kind: BlockType) -> Result<()> {
    let carrier = Arc::new(Carrier::new(tensor)?);
    let (rows, chunk) = (tensor.elements() / carrier.cols, chunk_weights(sink));
    for span in Span::covering(0..rows, carrier.cols, (1, kind.weights()), chunk) {
        let carrier = carrier.clone();
        sink.submit(move |_| carrier.blocks(span, kind))?;
    }
    if kind == BlockType::Nvfp4 {
        let Carrier { codes, .. } = &*carrier;
        let factor = |matrix| Ok(codes.coding.global.apply(1.0, codes.global_scale(matrix)?));
        let factors = (0..nvfp4::scale_count(&tensor.shape)).map(factor);
        let bytes = ScaleType::F32.to_bytes(&factors.collect::<Result<Vec<_>>>()?);
        sink.push(Chunk { parts: vec![(Part::GlobalScale, bytes)], ..Chunk::default() });
    }
    Ok(())
}

/// The plan has made sure that this matrix's `layout` holds the tensor's codes.
pub fn into_layout<'a>(
    sink: &mut impl Sink<'a>,
    tensor: &Tensor,
    layout: &'a Layout,
) -> Result<()> {
    let mut carrier = Carrier::new(tensor)?;
    let has_global = layout.global != GlobalScale::None;
    if has_global {
        let stored = carrier.codes.global_scale(0)?;
        let is_alike = layout.global == carrier.codes.coding.global;
        carrier.global = if is_alike { stored } else { stored.recip().min(f32::MAX) };
    }
    let carrier = Arc::new(carrier);
    let multiples = (layout.block[0], Span::column_multiple(carrier.cols, layout.block[1]));
    for span in Span::covering(0..layout.shape[0], carrier.cols, multiples, chunk_weights(sink)) {
        let carrier = carrier.clone();
        sink.submit(move |_| carrier.laid_out(span, layout))?;
    }
    if has_global {
        let parts = vec![(Part::GlobalScale, carrier.global.to_le_bytes().to_vec())];
        sink.push(Chunk { parts, ..Chunk::default() });
    }
    Ok(())
}

fn chunk_weights<'a>(sink: &impl Sink<'a>) -> u64 {
    sink.chunk_weights().min(MAX_CHUNK_WEIGHTS)
}

/// Returns the nearest values of the type.
fn rounded(scale_type: ScaleType, values: impl Iterator<Item = f32>) -> Vec<f32> {
    scale_type.values_of(&scale_type.to_bytes(&Vec::from_iter(values)))
}

/// `stored` has the result's scale for each of the release's `groups`.
fn scale_sums(groups: &[GroupScale], stored: &[f32], step: impl Fn(f32) -> f32) -> ScaleSums {
    let is_lost = |(group, stored): &(&GroupScale, &f32)| group.scale != 0.0 && **stored == 0.0;
    let floored = groups.iter().zip(stored).filter(is_lost).count() as u64;
    ScaleSums { floored, ..ScaleSums::of(stored, step) }
}

impl Carrier {
    fn new(tensor: &Tensor) -> Result<Self> {
        let lacking = || io::Error::other(format!("`{}` has no codes to carry over", tensor.name));
        Ok(Self {
            codes: tensor.codes().ok_or_else(lacking)?,
            values: FloatReader::new(tensor)?,
            cols: tensor.shape[tensor.shape.len() - 1],
            global: 1.0,
        })
    }

    fn zero_point(&self, group: &GroupScale) -> f32 {
        if self.codes.coding.zero_point { group.extra } else { 0.0 }
    }

    /// `decoded` has the F32 values of what is stored for the span.
    fn measure(&self, span: Span, decoded: &[u8]) -> Result<ErrorSums> {
        let (start, mut buffers) = (span.start(self.cols), Default::default());
        let original = self.values.read_f32(start..start + span.elements() as u64, &mut buffers)?;
        Ok(CpuKernels::default().measure(original, widen(FloatType::F32, decoded, &mut Vec::new())))
    }

    fn blocks(&self, span: Span, kind: BlockType) -> Result<Chunk> {
        let shape = kind.shape();
        let scales = self.codes.scales(span, shape.group as u64)?;
        let mut codes = self.codes.levels(span)?;
        let levels: &mut [i8] = bytemuck::cast_slice_mut(&mut codes);
        let lowest = self.codes.coding.value.range().0;
        let mut groups = Vec::with_capacity(scales.len());
        for (levels, group) in levels.chunks_mut(shape.group).zip(&scales) {
            let zero_point = self.zero_point(group);
            let (d, dmin) = if shape.levels == Levels::E2m1 {
                for level in levels {
                    let magnitude = E2M1_MAGNITUDES[(*level & 7) as usize];
                    *level = if *level & 8 == 0 { magnitude } else { -magnitude };
                }
                // GGUF doubles these levels, and halves their scale.
                (group.scale / 2.0, 0.0)
            } else {
                let origin = if shape.levels == Levels::Shifted { lowest } else { zero_point };
                levels.iter_mut().for_each(|level| *level = level.wrapping_sub(origin as i8));
                (group.scale, (zero_point - origin) * group.scale)
            };
            groups.push(Group { d, dmin, scale: 1.0, min: 1.0 });
        }
        let bytes = blocks::pack(kind, levels, &groups);
        let call = DecodeBlocks { kind, bytes: &bytes, output: FloatType::F32 };
        let mut decoded =
            ScaleType::F32.values_of(&CpuKernels::default().decode_blocks(&call).values);
        for (values, group) in decoded.chunks_mut(shape.group).zip(&scales) {
            values.iter_mut().for_each(|it| *it = self.codes.coding.global.apply(*it, group.extra));
        }
        let errors = self.measure(span, bytemuck::cast_slice(&decoded))?;
        let scale_type = if shape.levels == Levels::E2m1 { ScaleType::F32 } else { ScaleType::F16 };
        let steps = rounded(scale_type, groups.iter().map(|group| group.d));
        let mut chunk = Chunk::of_data(bytes, span, errors);
        chunk.measured.scales = scale_sums(&scales, &steps, |step| step);
        Ok(chunk)
    }

    fn laid_out(&self, span: Span, layout: &Layout) -> Result<Chunk> {
        let (format, cols) = (CodeFormat::of(layout), span.cols as usize);
        let with_bias = |level: u8| level.wrapping_add(format.bias() as u8);
        let mut levels = self.codes.levels(span)?;
        levels.iter_mut().for_each(|level| *level = with_bias(*level));
        let mut codes = vec![0; span.rows as usize * format.line_bytes(cols)];
        pack_lines(layout.packing, cols, &levels, &mut codes);

        let groups = self.codes.scales(span, layout.block[1])?;
        let scales = rounded(layout.scale, groups.iter().map(|group| group.scale));
        let only_if = |is_stored: bool| groups.iter().filter(move |_| is_stored);
        let zero_points = only_if(layout.zero_point).map(|group| self.zero_point(group) as i8);
        let zero_points = Vec::from_iter(zero_points);
        // A minimum is the value of the lowest code.
        let minimum =
            |group: &GroupScale| (layout.value.range().0 - self.zero_point(group)) * group.scale;
        let minimums = rounded(layout.scale, only_if(layout.minimum).map(minimum));

        let step = |scale| layout.global.apply(scale, self.global);
        let steps = Vec::from_iter(scales.iter().copied().map(step));
        let input = DecodeInput::Codes {
            format,
            steps: &steps,
            zero_points: &zero_points,
            minimums: &minimums,
        };
        let tiling = span.tiling(1, layout.block[1]);
        let call = Decode { input, tiling, output: FloatType::F32 };
        let errors = self.measure(span, &CpuKernels::default().decode(&call, &codes).values)?;

        let mut chunk = Chunk::of_data(codes, span, errors);
        // A block that spans several chunks has its scale in the first.
        if span.col.is_multiple_of(layout.block[1]) {
            let rows = scales.chunks(tiling.blocks_per_row()).step_by(layout.block[0] as usize);
            let zero_points = zero_points.iter().map(|&it| with_bias(it as u8));
            chunk.parts.extend([
                (Part::Scales, layout.scale.to_bytes(&Vec::from_iter(rows.flatten().copied()))),
                (Part::ZeroPoints, zero_points.collect()),
                (Part::Minimums, layout.scale.to_bytes(&minimums)),
            ]);
            chunk.measured.scales = scale_sums(&groups, &scales, step);
        }
        Ok(chunk)
    }
}

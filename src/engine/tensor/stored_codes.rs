//! Reads [`Codes`] from the layouts in which files store them.

use std::io;
use std::sync::Arc;

use super::codes::{Codes, Coding, GroupScale};
use super::{Decoder, Quantized};
use crate::engine::io::{Source, View};
use crate::engine::kernels::CodeFormat;
use crate::engine::kernels::cpu::unpack;
use crate::engine::scheme::{BlockType, GlobalScale, ScaleType, ValueType};

const SCALE_BYTES: u64 = size_of::<GroupScale>() as u64;
const MXFP4: Coding = Coding {
    value: ValueType::E2M1,
    scale: ScaleType::Ue8m0,
    global: GlobalScale::None,
    zero_point: false,
};
/// GGUF's MXFP4 block is an exponent and 16 bytes. Byte `j` has the codes `j` and `j + 16`.
const BLOCK_BYTES: usize = BlockType::Mxfp4.shape().bytes;
const BLOCK_WEIGHTS: usize = BlockType::Mxfp4.shape().weights;

impl Codes {
    /// Returns `None` for a layout that no release has.
    pub(super) fn of_layout(stored: &Arc<Quantized>, shape: &[u64]) -> Option<Self> {
        let layout = &stored.layout;
        let has_both = layout.global != GlobalScale::None && layout.value.minifloat().is_none();
        if layout.shape != shape || layout.packing.axis != 0 || layout.minimum || has_both {
            return None;
        }
        let [.., band, group] = layout.block[..] else { return None };
        let coding = Coding {
            value: layout.value,
            scale: layout.scale,
            global: layout.global,
            zero_point: layout.zero_point,
        };
        let decoder = Arc::new(Decoder::new(stored.clone()));
        let codes = Self::new(coding, shape, group, Levels(decoder.clone()), Scales(decoder));
        let is_by_matrix = stored.global.as_ref().is_some_and(|view| view.elements() > 1);
        Some(Self { band, global_axes: is_by_matrix.into(), ..codes })
    }

    pub(super) fn of_mxfp4_blocks(bytes: &View, shape: &[u64]) -> Self {
        let (levels, scales) = (BlockLevels(bytes.clone()), BlockScales(bytes.clone()));
        Self::new(MXFP4, shape, BLOCK_WEIGHTS as u64, levels, scales)
    }

    fn new(
        coding: Coding,
        shape: &[u64],
        group: u64,
        levels: impl Source + 'static,
        scales: impl Source + 'static,
    ) -> Self {
        let axis = shape.len() - 1;
        let grid = Self::grid(shape, axis, group);
        Self {
            coding,
            shape: shape.to_vec(),
            axis,
            group,
            band: 1,
            global_axes: 0,
            levels: View::contiguous(Arc::new(levels), 0, 8, shape),
            scales: View::contiguous(Arc::new(scales), 0, 8 * SCALE_BYTES as u32, &grid),
        }
    }
}

struct Levels(Arc<Decoder>);

impl Source for Levels {
    fn size(&self) -> u64 {
        self.0.stored.layout.elements()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let format = CodeFormat::of(&self.0.stored.layout);
        let mask = u8::MAX >> (8 - format.value.bits());
        let mut scratch = Vec::new();
        while !buffer.is_empty() {
            let span = self.0.covering_span(offset, buffer.len() as u64);
            let (cols, line_bytes) = (span.cols as usize, format.line_bytes(span.cols as usize));
            let mut packed = vec![0; span.rows as usize * line_bytes];
            self.0.read_codes(span, &mut packed)?;
            // Only a span within one row begins before the offset.
            let skipped = (offset - span.start(self.0.columns())) as usize;
            for line in packed.chunks(line_bytes) {
                let codes = &unpack(format.packing.bits, line, &mut scratch)[skipped..cols];
                let (now, later) = buffer.split_at_mut(codes.len().min(buffer.len()));
                let pairs = now.iter_mut().zip(codes);
                match format.value.minifloat() {
                    Some(_) => pairs.for_each(|(level, code)| *level = code & mask),
                    None => pairs.for_each(|(level, &code)| *level = format.integer(code) as u8),
                }
                (offset, buffer) = (offset + now.len() as u64, later);
            }
        }
        Ok(())
    }
}

struct Scales(Arc<Decoder>);

impl Source for Scales {
    fn size(&self) -> u64 {
        self.0.lines() * self.0.blocks_per_line() * SCALE_BYTES
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let Quantized { layout, scales, zero_points, .. } = &*self.0.stored;
        let (first, count) = (offset / SCALE_BYTES, buffer.len() / SCALE_BYTES as usize);
        let scales = layout.scale.values_of(&scales.read_vec(first, count)?);
        let mut groups =
            Vec::from_iter(scales.into_iter().map(|scale| GroupScale { scale, extra: 0.0 }));
        if let Some(view) = zero_points {
            let format = CodeFormat::of(layout);
            for (group, code) in groups.iter_mut().zip(view.read_vec(first, count)?) {
                group.extra = format.integer(code).into();
            }
        } else if layout.global != GlobalScale::None {
            let per_line = self.0.blocks_per_line();
            let global_of = self.0.global_scales()?;
            for (place, group) in (first..).zip(&mut groups) {
                group.extra = global_of(place / per_line);
            }
        }
        buffer.copy_from_slice(bytemuck::cast_slice(&groups));
        Ok(())
    }
}

struct BlockLevels(View);

impl Source for BlockLevels {
    fn size(&self) -> u64 {
        self.0.elements() / BLOCK_BYTES as u64 * BLOCK_WEIGHTS as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (first, skipped) = (offset / BLOCK_WEIGHTS as u64, offset as usize % BLOCK_WEIGHTS);
        let count = (skipped + buffer.len()).div_ceil(BLOCK_WEIGHTS);
        let bytes = self.0.read_vec(first * BLOCK_BYTES as u64, count * BLOCK_BYTES)?;
        let codes = bytes.chunks(BLOCK_BYTES).flat_map(|block| {
            let pairs = || block[1..].iter();
            pairs().map(|pair| pair & 15).chain(pairs().map(|pair| pair >> 4))
        });
        buffer.iter_mut().zip(codes.skip(skipped)).for_each(|(level, code)| *level = code);
        Ok(())
    }
}

struct BlockScales(View);

impl Source for BlockScales {
    fn size(&self) -> u64 {
        self.0.elements() / BLOCK_BYTES as u64 * SCALE_BYTES
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (first, count) = (offset / SCALE_BYTES, buffer.len() / SCALE_BYTES as usize);
        let bytes = self.0.read_vec(first * BLOCK_BYTES as u64, count * BLOCK_BYTES)?;
        let exponents = Vec::from_iter(bytes.into_iter().step_by(BLOCK_BYTES));
        let scales = MXFP4.scale.values_of(&exponents).into_iter();
        let groups = Vec::from_iter(scales.map(|scale| GroupScale { scale, extra: 0.0 }));
        buffer.copy_from_slice(bytemuck::cast_slice(&groups));
        Ok(())
    }
}

//! Reads stored codes and scales into the form that the dequantize kernels take.

use std::io;
use std::sync::{Arc, OnceLock};

use super::Quantized;
use crate::engine::io::{Source, Span, Tiling, View};
use crate::engine::kernels::blocks::DecodeBlocks;
use crate::engine::kernels::cpu::CpuKernels;
use crate::engine::kernels::{CodeFormat, Decode, DecodeInput};
use crate::engine::scheme::{BlockType, FloatType, ScaleType};

/// A quantized tensor ready to decode. As a [`Source`] it is the tensor's F32 values.
pub struct Decoder {
    pub(super) stored: Arc<Quantized>,
    /// These are read on first use, since a plan may have only the headers.
    globals: OnceLock<Vec<f32>>,
}

/// All of a kernel's input for one span, except the codes.
pub struct SpanScales {
    format: CodeFormat,
    tiling: Tiling,
    steps: Vec<f32>,
    zero_points: Vec<i8>,
    minimums: Vec<f32>,
}

impl SpanScales {
    pub fn call(&self, output: FloatType) -> Decode<'_> {
        let Self { format, tiling, ref steps, ref zero_points, ref minimums } = *self;
        Decode {
            input: DecodeInput::Codes { format, steps, zero_points, minimums },
            tiling,
            output,
        }
    }

    pub fn code_bytes(&self) -> usize {
        self.tiling.rows * self.format.line_bytes(self.tiling.cols)
    }
}

impl Decoder {
    pub fn new(stored: Arc<Quantized>) -> Self {
        Self { stored, globals: OnceLock::new() }
    }

    /// The result gives the global scale of a line.
    pub(super) fn global_scales(&self) -> io::Result<impl Fn(u64) -> f32> {
        let globals = match (self.globals.get(), &self.stored.global) {
            (Some(known), _) => known.as_slice(),
            (None, None) => &[1.0],
            (None, Some(view)) => {
                let bytes = view.read_vec(0, view.elements() as usize)?;
                self.globals.get_or_init(|| ScaleType::F32.values_of(&bytes)).as_slice()
            }
        };
        let lines_each = self.lines() / globals.len() as u64;
        Ok(move |line: u64| globals[(line / lines_each) as usize])
    }

    pub(super) fn blocks_per_line(&self) -> u64 {
        self.columns().div_ceil(self.stored.layout.block_columns())
    }

    pub fn lines(&self) -> u64 {
        self.stored.layout.elements() / self.columns()
    }

    pub fn columns(&self) -> u64 {
        self.stored.layout.columns()
    }

    /// A span that is part of a line has to start at a multiple of this.
    pub fn column_multiple(&self) -> u64 {
        Span::column_multiple(self.columns(), self.stored.layout.block_columns())
    }

    pub fn scales(&self, span: Span) -> io::Result<SpanScales> {
        let layout = &self.stored.layout;
        let block_cols = layout.block_columns();
        let tiling = span.tiling(1, block_cols);
        let first = span.row * self.blocks_per_line() + span.col / block_cols;
        let mut steps =
            layout.scale.values_of(&self.stored.scales.read_vec(first, tiling.blocks())?);
        let global_of = self.global_scales()?;
        for (line, steps) in (span.row..).zip(steps.chunks_mut(tiling.blocks_per_row())) {
            let global = global_of(line);
            steps.iter_mut().for_each(|step| *step = layout.global.apply(*step, global));
        }
        let packed = CodeFormat::of(layout);
        let read = |part: &Option<View>| match part {
            Some(view) => view.read_vec(first, tiling.blocks()),
            None => Ok(Vec::new()),
        };
        let minimums = layout.scale.values_of(&read(&self.stored.minimums)?);
        let zero_points =
            read(&self.stored.zero_points)?.into_iter().map(|code| packed.integer(code)).collect();
        let format = if layout.packing.axis == 0 { packed } else { packed.unpacked() };
        Ok(SpanScales { format, tiling, steps, zero_points, minimums })
    }

    pub fn read_codes(&self, span: Span, out: &mut [u8]) -> io::Result<()> {
        let Quantized { layout, codes, .. } = &*self.stored;
        let packing = layout.packing;
        if packing.axis == 0 {
            let line = span.row * packing.line_bytes(self.columns());
            return codes.read(line + span.col * u64::from(packing.bits) / 8, out);
        }
        let in_logical_order = View { bits: packing.bits, ..codes.with_axes(layout.code_axes()) };
        in_logical_order.read(span.start(self.columns()), out)
    }

    /// The first span that holds any of `count` weights from `start`. It may begin before them.
    pub(super) fn covering_span(&self, start: u64, count: u64) -> Span {
        let (cols, multiple) = (self.columns(), self.column_multiple());
        let (row, col) = (start / cols, start % cols);
        if col == 0 && count >= cols {
            return Span { row, rows: count / cols, col, cols };
        }
        let (first, end) = (col / multiple * multiple, (col + count).next_multiple_of(multiple));
        Span { row, rows: 1, col: first, cols: end.min(cols) - first }
    }
}

impl Source for Decoder {
    fn size(&self) -> u64 {
        self.stored.layout.elements() * 4
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let mut kernels = CpuKernels::default();
        while !buffer.is_empty() {
            let span = self.covering_span(offset / 4, (buffer.len() as u64).div_ceil(4));
            let scales = self.scales(span)?;
            let mut codes = vec![0; scales.code_bytes()];
            self.read_codes(span, &mut codes)?;
            let values = kernels.decode(&scales.call(FloatType::F32), &codes).values;
            let wanted = &values[(offset - span.start(self.columns()) * 4) as usize..];
            let (now, later) = buffer.split_at_mut(wanted.len().min(buffer.len()));
            now.copy_from_slice(&wanted[..now.len()]);
            (offset, buffer) = (offset + now.len() as u64, later);
        }
        Ok(())
    }
}

/// GGUF's blocks as their F32 values.
pub struct BlockDecoder {
    pub kind: BlockType,
    pub bytes: View,
}

impl Source for BlockDecoder {
    fn size(&self) -> u64 {
        self.bytes.elements() / self.kind.shape().bytes as u64 * self.kind.weights() * 4
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let kind = self.kind;
        let decoded_block = 4 * kind.weights();
        let start = offset / decoded_block * decoded_block;
        let end = (offset + buffer.len() as u64).next_multiple_of(decoded_block);
        let length = kind.bytes_for((end - start) / 4) as usize;
        let bytes = self.bytes.read_vec(kind.bytes_for(start / 4), length)?;
        let call = DecodeBlocks { kind, bytes: &bytes, output: FloatType::F32 };
        let values = CpuKernels::default().decode_blocks(&call).values;
        buffer.copy_from_slice(&values[(offset - start) as usize..][..buffer.len()]);
        Ok(())
    }
}

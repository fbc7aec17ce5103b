//! One stream on a GPU: upload a chunk, run a kernel, download the result.
//!
//! A lane does these in turn. Several lanes on one card overlap them with each other's.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};

use super::buffers::Mirrored;
use super::program::{self, Program};
use super::{Gpu, ResidentChunk, ResidentPool, THREADS};
use crate::engine::base::error::Result;
use crate::engine::io::Tiling;
use crate::engine::kernels::blocks::{self, DecodeBlocks, EncodeBlocks, EncodedBlocks};
use crate::engine::kernels::cpu::CpuKernels;
use crate::engine::kernels::{Decode, DecodeInput, Decoded, Encode, Encoded, ErrorSums, Lane};
use crate::engine::scheme::{FloatType, Group, ScaleRule};

/// With its scale given, a matrix can be cut anyhow. This keeps every thread block busy.
const PRESET_BLOCK_COLS: usize = 1024;
/// A thread looks for the peak among at least this many weights, since each warp ends with an atomic.
const PEAK_RUN: usize = 32;

#[repr(C)]
#[derive(Clone, Copy)]
struct EncodeArguments {
    /// Rows, columns, block rows, block columns, blocks per row, blocks, and bytes per line.
    sizes: [u32; 7],
    global: f32,
    parameter: f32,
    /// Stored scale, step, zero point, threshold and minimum.
    preset: [f32; 5],
}

/// Rows, columns, blocks per row, and bytes per line.
#[repr(C)]
#[derive(Clone, Copy)]
struct DecodeArguments([u32; 4]);

#[repr(C)]
#[derive(Clone, Copy)]
struct BlockArguments {
    groups: u32,
    importance_length: u32,
}

// SAFETY: plain 4-byte fields, in the order of `Arguments` in `blocks.cu`.
unsafe impl DeviceRepr for BlockArguments {}
// SAFETY: plain 4-byte fields, in the order of `Arguments` in `encode.cu`.
unsafe impl DeviceRepr for EncodeArguments {}
// SAFETY: plain 4-byte fields, in the order of `Arguments` in `decode.cu`.
unsafe impl DeviceRepr for DecodeArguments {}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Totals {
    max_error: f64,
    abs_error: f64,
    squared_error: f64,
    squared_original: f64,
    squared_output: f64,
    positive: f64,
    negative: f64,
    floored: f64,
    saturated: f64,
}

impl Totals {
    /// Returns `None` if the totals cannot be trusted. The product is not summed but derived, which
    /// loses its digits when the outputs are far smaller than the originals.
    fn errors(&self, count: usize) -> Option<ErrorSums> {
        let errors = ErrorSums {
            count: count as u64,
            abs_error: self.abs_error,
            max_error: self.max_error,
            squared_error: self.squared_error,
            squared_original: self.squared_original,
            squared_output: self.squared_output,
            product: (self.squared_original + self.squared_output - self.squared_error) / 2.0,
            positive: self.positive as u64,
            negative: self.negative as u64,
            ..ErrorSums::default()
        };
        let comparable = self.squared_output * 1e3 >= self.squared_original;
        (errors.survived_f32() && comparable).then_some(errors)
    }
}

pub struct CudaLane {
    gpu: Arc<Gpu>,
    pub stream: Arc<CudaStream>,
    pub input: Mirrored,
    pub output: Mirrored,
    /// For GGUF's types, this holds the groups.
    scales: Mirrored,
    zero_points: Mirrored,
    minimums: Mirrored,
    totals: Mirrored,
    importance: Mirrored,
    /// Measures again the rare chunk whose error sums did not survive F32.
    cpu: CpuKernels,
}

impl CudaLane {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let stream = gpu.context.new_stream()?;
        Ok(Self {
            gpu: gpu.clone(),
            input: Mirrored::new(&stream)?,
            output: Mirrored::new(&stream)?,
            scales: Mirrored::new(&stream)?,
            zero_points: Mirrored::new(&stream)?,
            minimums: Mirrored::new(&stream)?,
            totals: Mirrored::new(&stream)?,
            importance: Mirrored::new(&stream)?,
            cpu: CpuKernels::default(),
            stream,
        })
    }

    /// Copies the first `count` floats of the lane's input to the card, and returns them with their
    /// largest magnitude. Returns `None` if there is no room for them.
    pub fn keep(
        &mut self,
        float: FloatType,
        count: usize,
        memory: &Arc<ResidentPool>,
    ) -> Result<Option<(f32, ResidentChunk)>> {
        let Some(mut kept) = memory.take(&self.stream, count * float.bytes()) else {
            return Ok(None);
        };
        let queued = self.queue_keep(float, count, &mut kept);
        let peak = f32::from_bits(bytemuck::cast_slice(&[self.finish(queued)?])[0]);
        Ok(Some((peak, kept)))
    }

    fn queue_keep(
        &mut self,
        float: FloatType,
        count: usize,
        kept: &mut ResidentChunk,
    ) -> Result<()> {
        let bytes = count * float.bytes();
        self.input.upload(bytes)?;
        self.launch(&Program::peak(float), &(count as u32), count.div_ceil(PEAK_RUN))?;
        Ok(self.stream.memcpy_dtod(&self.input.device.slice(..bytes), kept.buffer())?)
    }

    /// Takes its input from `kept`, or else from the lane's buffer.
    pub fn encode_from(
        &mut self,
        call: &Encode,
        kept: Option<&mut ResidentChunk>,
    ) -> Result<Encoded> {
        let mut tiling = call.tiling;
        if call.preset.is_some() {
            (tiling.block_rows, tiling.block_cols) = (1, PRESET_BLOCK_COLS);
        }
        let call = &Encode { tiling, ..*call };
        let format = call.quantizer.format;
        let code_bytes = tiling.rows * format.line_bytes(tiling.cols);
        let zero_points = if format.zero_point { tiling.blocks() } else { 0 };
        let minimums = if format.minimum { tiling.blocks() } else { 0 };
        let (input_bytes, is_kept) = (tiling.elements() * call.input.bytes(), kept.is_some());
        let queued = self.queue_input(input_bytes, kept);
        let queued = queued.and_then(|()| self.queue_encode(call, code_bytes, zero_points));
        let totals = self.finish(queued)?;
        if is_kept && totals.errors(tiling.elements()).is_none() {
            self.input.download(input_bytes)?;
            self.stream.synchronize()?;
        }
        let input = self.input.host(input_bytes)?;
        let errors =
            totals.errors(tiling.elements()).unwrap_or_else(|| self.cpu.encode(call, input).errors);
        Ok(Encoded {
            codes: self.output.host(code_bytes)?.to_vec(),
            scales: self.scales.host(tiling.blocks())?.to_vec(),
            zero_points: self.zero_points.host(zero_points)?.to_vec(),
            minimums: self.minimums.host(minimums)?.to_vec(),
            errors,
            floored_blocks: totals.floored as u64,
            saturated_blocks: totals.saturated as u64,
        })
    }

    fn queue_input(&mut self, bytes: usize, kept: Option<&mut ResidentChunk>) -> Result<()> {
        let Some(kept) = kept else { return self.input.upload(bytes) };
        self.gpu.context.bind_to_thread()?;
        self.input.reserve(bytes)?;
        Ok(self.stream.memcpy_dtod(&kept.buffer().slice(..bytes), &mut self.input.device)?)
    }

    /// Queues the quantize kernel on the uploaded input.
    pub fn launch_encode(&mut self, call: &Encode) -> Result<()> {
        let Tiling { rows, cols, block_rows, block_cols } = call.tiling;
        let (format, blocks) = (call.quantizer.format, call.tiling.blocks());
        let line_bytes = format.line_bytes(cols);
        self.output.reserve(rows * line_bytes)?;
        self.scales.reserve(blocks * size_of::<f32>())?;
        self.zero_points.reserve(blocks)?;
        self.minimums.reserve(usize::from(format.minimum) * blocks * size_of::<f32>())?;
        if line_bytes * 8 != cols * format.packing.bits as usize {
            self.output.clear(rows * line_bytes)?;
        }
        let preset = call.preset.unwrap_or_default();
        let per_row = call.tiling.blocks_per_row();
        let arguments = EncodeArguments {
            sizes: [rows, cols, block_rows, block_cols, per_row, blocks, line_bytes]
                .map(|n| n as u32),
            global: call.quantizer.global,
            parameter: match call.quantizer.method.rule {
                ScaleRule::Ternary(_, parameter) => parameter,
                _ => 0.0,
            },
            preset: [
                preset.stored,
                preset.step,
                preset.zero_point,
                preset.threshold,
                preset.minimum,
            ],
        };
        self.launch(&Program::encode(call), &arguments, blocks * program::team_for(call.tiling).0)
    }

    /// Queues the dequantize kernel on the uploaded input and scales.
    pub fn launch_decode(&mut self, call: &Decode) -> Result<()> {
        let Tiling { rows, cols, .. } = call.tiling;
        self.output.reserve(rows * cols * call.output.bytes())?;
        let sizes = [rows, cols, call.tiling.blocks_per_row(), call.input_line_bytes()];
        let arguments = DecodeArguments(sizes.map(|n| n as u32));
        self.launch(
            &Program::decode(call),
            &arguments,
            rows * cols.div_ceil(program::decode_unit(call)),
        )
    }

    fn launch(
        &mut self,
        program: &Program,
        arguments: &impl DeviceRepr,
        threads: usize,
    ) -> Result<()> {
        let kernel = self.gpu.kernel(program)?;
        self.totals.clear(size_of::<Totals>())?;
        let config = LaunchConfig {
            grid_dim: (kernel.resident_blocks.min(threads.div_ceil(THREADS) as u32), 1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let mut launch = self.stream.launch_builder(&kernel.function);
        launch.arg(arguments).arg(&self.input.device).arg(&mut self.output.device);
        launch.arg(&mut self.scales.device).arg(&mut self.zero_points.device);
        launch.arg(&mut self.minimums.device);
        launch.arg(&mut self.totals.device).arg(&self.importance.device);
        // SAFETY: all kernels take these arguments in this order. The callers have sized each
        // buffer for the sizes in `arguments`, which bounds every access.
        unsafe { launch.launch(config) }?;
        Ok(())
    }

    /// Waits for the stream even if queueing failed, so that no copy outlives the call.
    fn finish(&mut self, queued: Result<()>) -> Result<Totals> {
        let queued = queued.and_then(|()| self.totals.download(size_of::<Totals>()));
        self.stream.synchronize()?;
        queued?;
        Ok(self.totals.host(1)?[0])
    }

    fn queue_encode(&mut self, call: &Encode, code_bytes: usize, zero_points: usize) -> Result<()> {
        self.importance.upload_from(call.importance)?;
        self.launch_encode(call)?;
        self.output.download(code_bytes)?;
        self.scales.download(call.tiling.blocks() * size_of::<f32>())?;
        if call.quantizer.format.minimum {
            self.minimums.download(call.tiling.blocks() * size_of::<f32>())?;
        }
        self.zero_points.download(zero_points)
    }

    fn queue_encode_blocks(&mut self, call: &EncodeBlocks, groups: usize) -> Result<()> {
        self.input.upload(call.count * call.input.bytes())?;
        self.importance.upload_from(call.importance)?;
        self.output.reserve(call.count)?;
        self.scales.reserve(groups * size_of::<Group>())?;
        let importance_length = call.importance.len() as u32;
        let arguments = BlockArguments { groups: groups as u32, importance_length };
        self.launch(&Program::encode_blocks(call), &arguments, groups)?;
        self.output.download(call.count)?;
        self.scales.download(groups * size_of::<Group>())
    }

    fn queue_decode_blocks(
        &mut self,
        call: &DecodeBlocks,
        levels: &[i8],
        groups: &[Group],
    ) -> Result<()> {
        self.input.upload_from(levels)?;
        self.scales.upload_from(groups)?;
        self.output.reserve(levels.len() * call.output.bytes())?;
        let arguments = BlockArguments { groups: groups.len() as u32, importance_length: 0 };
        self.launch(&Program::decode_blocks(call), &arguments, levels.len() / 4)?;
        self.output.download(levels.len() * call.output.bytes())
    }

    fn queue_decode(
        &mut self,
        call: &Decode,
        input_bytes: usize,
        output_bytes: usize,
    ) -> Result<()> {
        self.input.upload(input_bytes)?;
        if let DecodeInput::Codes { steps, zero_points, minimums, .. } = call.input {
            self.scales.upload_from(steps)?;
            self.zero_points.upload_from(zero_points)?;
            self.minimums.upload_from(minimums)?;
        }
        self.launch_decode(call)?;
        self.output.download(output_bytes)
    }
}

impl Lane for CudaLane {
    fn input(&mut self, bytes: usize) -> Result<&mut [u8]> {
        self.gpu.context.bind_to_thread()?;
        self.input.host_mut(bytes)
    }

    fn encode(&mut self, call: &Encode) -> Result<Encoded> {
        self.encode_from(call, None)
    }

    fn as_cuda(&mut self) -> Option<&mut Self> {
        Some(self)
    }

    fn encode_blocks(&mut self, call: &EncodeBlocks) -> Result<EncodedBlocks> {
        let groups = call.count / call.kind.shape().group;
        let queued = self.queue_encode_blocks(call, groups);
        let totals = self.finish(queued)?;
        let input = self.input.host(call.count * call.input.bytes())?;
        let errors =
            totals.errors(call.count).unwrap_or_else(|| self.cpu.encode_blocks(call, input).errors);
        Ok(call.finish(self.output.host(call.count)?, self.scales.host(groups)?, errors))
    }

    fn decode_blocks(&mut self, call: &DecodeBlocks) -> Result<Decoded> {
        self.gpu.context.bind_to_thread()?;
        let (levels, groups) = blocks::unpack(call.kind, call.bytes);
        let queued = self.queue_decode_blocks(call, &levels, &groups);
        let errors = self
            .finish(queued)?
            .errors(levels.len())
            .unwrap_or_else(|| self.cpu.decode_blocks(call).errors);
        Ok(Decoded {
            values: self.output.host(levels.len() * call.output.bytes())?.to_vec(),
            errors,
        })
    }

    fn decode(&mut self, call: &Decode) -> Result<Decoded> {
        let input_bytes = call.tiling.rows * call.input_line_bytes();
        let output_bytes = call.tiling.elements() * call.output.bytes();
        let queued = self.queue_decode(call, input_bytes, output_bytes);
        let errors = match self.finish(queued)?.errors(call.tiling.elements()) {
            Some(errors) => errors,
            None => match self.cpu.decode(call, self.input.host(input_bytes)?) {
                // The devices spell NaN differently, and a cast passes it on.
                on_cpu if on_cpu.errors.non_finite > 0 => return Ok(on_cpu),
                on_cpu => on_cpu.errors,
            },
        };
        Ok(Decoded { values: self.output.host(output_bytes)?.to_vec(), errors })
    }
}

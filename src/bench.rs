//! Runs one kernel by itself, for the programs in `benches/`.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use crate::engine::checkpoint::InputFile;
use crate::engine::families::open_checkpoint;
use crate::engine::io::{Span, Tiling};
use crate::engine::kernels::cpu::{self, CpuKernels};
use crate::engine::kernels::cuda::{CudaLane, Gpu};
use crate::engine::kernels::{CodeFormat, Decode, DecodeInput, Encode, Lane, Quantizer};
use crate::engine::options::{Fields, Options};
use crate::engine::plan::Plan;
use crate::engine::scheme::{FloatType, GlobalScale};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One matrix, and the kernel that a job with some options would run on it.
pub struct Case {
    input: Arc<Vec<u8>>,
    float: FloatType,
    quantizer: Quantizer,
    tiling: Tiling,
    /// The size of its codes and scales.
    pub stored_bytes: usize,
}

impl Case {
    /// `options` is a job's JSON. `values` are the little-endian bytes of a `dtype` matrix.
    pub fn new(
        options: &str,
        dtype: &str,
        [rows, cols]: [usize; 2],
        values: Arc<Vec<u8>>,
    ) -> Result<Self> {
        let header = format!(
            r#"{{"w":{{"dtype":"{dtype}","shape":[{rows},{cols}],"data_offsets":[0,{}]}}}}"#,
            values.len()
        );
        // Planning reads the header alone, so the rest can stay untouched zeros.
        let mut file = vec![0; 8 + header.len() + values.len()];
        file[..8].copy_from_slice(&(header.len() as u64).to_le_bytes());
        file[8..][..header.len()].copy_from_slice(header.as_bytes());
        let checkpoint =
            open_checkpoint(vec![InputFile { path: "w".into(), source: Arc::new(file) }], None)?;
        let options = Options::from_fields(Fields::from_json(options.as_bytes())?)?;
        let plan = Plan::new(checkpoint, &options, Default::default())?;
        let planned = &plan.tensors[0];
        let recipe = planned.recipe().ok_or("the matrix is not quantized")?;
        let layout = &recipe.layout;
        let float = FloatType::for_reading(planned.tensor.dtype).ok_or("not a float type")?;
        let mut scratch = Vec::new();
        let runs = values.chunks(1 << 16).filter(|_| layout.global != GlobalScale::None);
        let peak = runs.fold(0f32, |peak, run| {
            let values = cpu::widen(float, run, &mut scratch);
            values.iter().fold(peak, |peak, value| peak.max(value.abs()))
        });
        let whole = Span { row: 0, rows: rows as u64, col: 0, cols: cols as u64 };
        Ok(Self {
            quantizer: Quantizer::new(layout, recipe.method, CodeFormat::of(layout), peak),
            tiling: whole.tiling(layout.block[0], layout.block[1]),
            stored_bytes: planned.output_bytes as usize,
            input: values,
            float,
        })
    }

    fn call(&self) -> Encode<'_> {
        let Self { ref quantizer, float, tiling, .. } = *self;
        Encode { quantizer, input: float, tiling, preset: None, importance: &[] }
    }

    /// Quantizes on this thread, error statistics included. Returns the squared error.
    pub fn quantize_on_cpu(&self) -> f64 {
        let encoded = CpuKernels::default().encode(&self.call(), &self.input);
        std::hint::black_box(encoded).errors.squared_error
    }
}

/// The first GPU. Its methods return the seconds that one repetition takes.
pub struct Card {
    lane: CudaLane,
    /// The card's name.
    pub name: String,
}

impl Card {
    const REPETITIONS: u32 = 20;

    /// Fails if there is no GPU.
    pub fn open() -> Result<Self> {
        let gpu = Gpu::open(0)?;
        Ok(Self { lane: CudaLane::new(&gpu)?, name: gpu.name()? })
    }

    fn time(&mut self, mut queue: impl FnMut(&mut CudaLane) -> Result<()>) -> Result<f64> {
        queue(&mut self.lane)?;
        self.lane.stream.synchronize()?;
        let start = Instant::now();
        (0..Self::REPETITIONS).try_for_each(|_| queue(&mut self.lane))?;
        self.lane.stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(Self::REPETITIONS))
    }

    /// A copy from pinned host memory to the card.
    pub fn upload(&mut self, bytes: usize) -> Result<f64> {
        self.lane.input(bytes)?;
        self.time(|lane| Ok(lane.input.upload(bytes)?))
    }

    /// A copy within the card.
    pub fn copy(&mut self, bytes: usize) -> Result<f64> {
        self.lane.input(bytes)?;
        self.lane.output.reserve(bytes)?;
        self.time(|lane| {
            Ok(lane
                .stream
                .memcpy_dtod(&lane.input.device.slice(..bytes), &mut lane.output.device)?)
        })
    }

    /// The quantize kernel, on input that is on the card already.
    pub fn quantize(&mut self, case: &Case) -> Result<f64> {
        self.lane.input(case.input.len())?.copy_from_slice(&case.input);
        self.lane.input.upload(case.input.len())?;
        self.time(|lane| Ok(lane.launch_encode(&case.call())?))
    }

    /// The dequantize kernel, back to the case's own type, on codes that are on the card already.
    pub fn dequantize(&mut self, case: &Case) -> Result<f64> {
        self.lane.input(case.input.len())?.copy_from_slice(&case.input);
        let encoded = self.lane.encode(&case.call())?;
        let lines = encoded.scales.chunks(case.tiling.blocks_per_row());
        let lines = lines
            .flat_map(|line| std::iter::repeat_n(line, case.tiling.block_rows))
            .take(case.tiling.rows);
        let steps: Vec<f32> = lines.flatten().map(|&stored| case.quantizer.step(stored)).collect();
        let input = DecodeInput::Codes {
            format: case.quantizer.format,
            steps: &steps,
            zero_points: &encoded.zero_points,
            minimums: &encoded.minimums,
        };
        let call =
            Decode { input, tiling: Tiling { block_rows: 1, ..case.tiling }, output: case.float };
        self.lane.input(encoded.codes.len())?.copy_from_slice(&encoded.codes);
        self.lane.decode(&call)?;
        self.time(|lane| Ok(lane.launch_decode(&call)?))
    }
}

//! Runs the engine without a server. Files are written and read by the `safetensors` crate.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use fearless_simd::Level;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::checkpoint::InputFile;
use crate::engine::families::open_checkpoint;
use crate::engine::io::{Destination, Scratch, SourceExt, open_file};
use crate::engine::job::{Device, Work};
use crate::engine::kernels::Lane;
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::options::{Fields, Options};
use crate::engine::plan::{Hardware, Plan};
use crate::engine::report::Report;

pub struct Matrix {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    /// The values are already rounded to `dtype`.
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn new(shape: &[usize], dtype: Dtype, values: impl IntoIterator<Item = f32>) -> Self {
        let round = |value| match dtype {
            Dtype::F16 => f16::from_f32(value).to_f32(),
            Dtype::BF16 => bf16::from_f32(value).to_f32(),
            _ => value,
        };
        Self {
            shape: shape.to_vec(),
            dtype,
            values: values.into_iter().take(shape.iter().product()).map(round).collect(),
        }
    }

    /// A file that holds this as the tensor `w`.
    pub fn file(&self) -> Vec<u8> {
        let bytes: Vec<u8> = (self.values.iter())
            .flat_map(|&value| match self.dtype {
                Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
                Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
                Dtype::F64 => f64::from(value).to_le_bytes().to_vec(),
                _ => value.to_le_bytes().to_vec(),
            })
            .collect();
        let view = TensorView::new(self.dtype, self.shape.clone(), &bytes).unwrap();
        safetensors::serialize([("w", view)], None).unwrap()
    }
}

pub struct Ran {
    pub plan: Plan,
    pub file: Vec<u8>,
    pub report: Report,
}

pub fn cpu(level: Level, threads: usize, chunk: u64) -> Device {
    let lane = |_| Box::new(CpuLane::at_level(level)) as Box<dyn Lane>;
    Device::of_lanes((0..threads).map(lane).collect(), chunk)
}

/// A tiny model without its tokenizer, which only the `quantd` binary can run.
pub fn folder(path: impl AsRef<Path>) -> Vec<InputFile> {
    let source = |name| open_file(&path.as_ref().join(name)).unwrap();
    let open = |name| InputFile { path: String::from(name), source: source(name) };
    ["config.json", "model.safetensors"].map(open).into()
}

pub fn plan_on(hardware: Hardware, files: Vec<InputFile>, options: &Value) -> Result<Plan> {
    let options = Options::from_fields(Fields::from_json(options.to_string().as_bytes())?)?;
    Plan::new(open_checkpoint(files, None)?, &options, hardware)?.runnable()
}

pub fn plan(file: &[u8], options: &Value) -> Result<Plan> {
    let file = InputFile { path: "input".into(), source: Arc::new(file.to_vec()) };
    plan_on(Hardware::default(), vec![file], options)
}

/// The result's files by their paths, and its report.
pub fn run_plan(device: &mut Device, plan: &Plan) -> Result<(BTreeMap<String, Vec<u8>>, Report)> {
    let scratch = std::env::temp_dir();
    let destination = Scratch::new(&scratch);
    let outcome = device.run(Work {
        plan,
        destination: &destination,
        scratch: &scratch,
        progress: &Progress::default(),
        calibration_cache: None,
        layers: None,
        batch_cache: None,
    })?;
    let mut files = BTreeMap::new();
    for file in outcome.files {
        let source = destination.open(&file)?;
        files.insert(file.path, source.read_up_to(0, source.size())?);
    }
    Ok((files, outcome.report))
}

pub fn try_run(device: &mut Device, file: &[u8], options: &Value) -> Result<Ran> {
    let plan = plan(file, options)?;
    let (mut files, report) = run_plan(device, &plan)?;
    let file = files.remove(&plan.files[0].path).unwrap();
    assert_eq!(file.len() as u64, plan.output_bytes(), "{options}");
    Ok(Ran { plan, file, report })
}

pub fn run(file: &[u8], options: &Value) -> Ran {
    try_run(&mut Device::cpu(64), file, options)
        .unwrap_or_else(|error| panic!("{options}: {error}"))
}

/// The values of `w` as the engine decodes them.
pub fn dequantize(file: &[u8]) -> Vec<f32> {
    let plain = run(file, &json!({"scheme": "f32"})).file;
    bytemuck::pod_collect_to_vec(
        SafeTensors::deserialize(&plain).unwrap().tensor("w").unwrap().data(),
    )
}

//! Runs the engine in memory. Files are written and read by the `safetensors` crate.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use fearless_simd::Level;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::checkpoint::{Checkpoint, InputFile};
use crate::engine::io::{Destination, FileSink, Source, WrittenFile, open_file};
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
        safetensors::serialize(
            [("w", TensorView::new(self.dtype, self.shape.clone(), &bytes).unwrap())],
            None,
        )
        .unwrap()
    }
}

#[derive(Default)]
struct Memory(Mutex<BTreeMap<String, Vec<u8>>>);

struct MemoryFile<'a>(&'a Memory, String, Vec<u8>);

impl Destination for Memory {
    fn create(&self, path: &str) -> io::Result<Box<dyn FileSink + '_>> {
        Ok(Box::new(MemoryFile(self, path.to_owned(), Vec::new())))
    }

    fn open(&self, file: &WrittenFile) -> io::Result<Arc<dyn Source>> {
        Ok(Arc::new(self.0.lock().unwrap()[&file.path].clone()))
    }

    fn remove(&self, file: &WrittenFile) -> io::Result<()> {
        self.0.lock().unwrap().remove(&file.path);
        Ok(())
    }
}

impl FileSink for MemoryFile<'_> {
    fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.2.extend(bytes);
        Ok(())
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.0.0.lock().unwrap().insert(self.1, self.2);
        Ok(())
    }
}

pub struct Ran {
    pub plan: Plan,
    pub file: Vec<u8>,
    pub report: Report,
}

pub fn cpu(level: Level, threads: usize, chunk: u64) -> Device {
    Device::of_lanes(
        (0..threads).map(|_| Box::new(CpuLane::at_level(level)) as Box<dyn Lane>).collect(),
        chunk,
    )
}

/// A tiny model without its tokenizer, which only the `quantd` binary can run.
pub fn folder(path: &str) -> Vec<InputFile> {
    let open = |name: &str| InputFile {
        path: name.into(),
        source: open_file(&Path::new(path).join(name)).unwrap(),
    };
    ["config.json", "model.safetensors"].map(open).into()
}

pub fn plan_on(hardware: Hardware, files: Vec<InputFile>, options: &Value) -> Result<Plan> {
    let options = Options::from_fields(Fields::from_json(options.to_string().as_bytes())?)?;
    Plan::new(Checkpoint::open(files)?, &options, hardware)?.runnable()
}

pub fn plan(file: &[u8], options: &Value) -> Result<Plan> {
    plan_on(
        Hardware::default(),
        vec![InputFile { path: "input".into(), source: Arc::new(file.to_vec()) }],
        options,
    )
}

/// The result's files by their paths, and its report.
pub fn run_plan(device: &mut Device, plan: &Plan) -> Result<(BTreeMap<String, Vec<u8>>, Report)> {
    let (memory, scratch) = (Memory::default(), std::env::temp_dir());
    let outcome = device.run(Work {
        plan,
        destination: &memory,
        scratch: &scratch,
        progress: &Progress::default(),
        notes: None,
        layers: None,
        shared: None,
    })?;
    Ok((memory.0.into_inner().unwrap(), outcome.report))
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

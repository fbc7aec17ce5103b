//! Checkpoints built in code, and written by the `safetensors` crate.

use std::collections::HashMap;

use half::{bf16, f16};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Distribution, StandardNormal};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};

#[derive(Default)]
pub struct Model {
    tensors: Vec<(String, Dtype, Vec<usize>, Vec<u8>)>,
    pub metadata: Option<HashMap<String, String>>,
}

impl Model {
    pub fn raw(mut self, name: &str, dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Self {
        self.tensors.push((name.to_owned(), dtype, shape.to_vec(), bytes));
        self
    }

    pub fn floats(self, name: &str, dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let each = values.iter().copied();
        let bytes = match dtype {
            Dtype::F16 => each.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Dtype::BF16 => each.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F64 => each.flat_map(|value| f64::from(value).to_le_bytes()).collect(),
            _ => bytemuck::cast_slice(values).to_vec(),
        };
        self.raw(name, dtype, shape, bytes)
    }

    /// Adds a tensor of draws from N(0, 0.5), which depend on its name alone.
    pub fn random_as(self, name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        self.floats(name, dtype, shape, &gaussian(name, shape.iter().product()))
    }

    pub fn random(self, name: &str, shape: &[usize]) -> Self {
        self.random_as(name, Dtype::F32, shape)
    }

    pub fn file(&self) -> Vec<u8> {
        let views = self.tensors.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, self.metadata.clone()).unwrap()
    }
}

pub fn gaussian(seed: &str, count: usize) -> Vec<f32> {
    let draws = StandardNormal.sample_iter(SmallRng::from_seed(Sha256::digest(seed).into()));
    draws.map(|draw: f32| draw * 0.5).take(count).collect()
}

pub fn small() -> Vec<u8> {
    Model::default().random("fc.weight", &[32, 256]).random("fc.bias", &[32]).file()
}

/// With `scheme=nvfp4`, enough work that a test can act while the job runs.
pub fn slow() -> Vec<u8> {
    let rows = if cfg!(debug_assertions) { 64 } else { 8192 };
    let values = gaussian("slow", 4096).repeat(rows);
    let layer = |model: Model, index| {
        model.floats(&format!("layers.{index}.weight"), Dtype::BF16, &[rows, 4096], &values)
    };
    (0..8).fold(Model::default(), layer).file()
}

/// A file with exactly this header, which no library would write.
pub fn with_header(header: &str, data_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
}

pub fn f32_values(file: &[u8], name: &str) -> Vec<f32> {
    let tensors = SafeTensors::deserialize(file).unwrap();
    assert_eq!(tensors.tensor(name).unwrap().dtype(), Dtype::F32);
    bytemuck::pod_collect_to_vec(tensors.tensor(name).unwrap().data())
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

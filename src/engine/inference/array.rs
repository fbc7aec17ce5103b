//! The values that a graph takes and computes.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::engine::io::{Source, SourceExt};

/// The runtime has only these types. It holds every float as F32, and booleans and wider integers as I32.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Element {
    F32,
    I32,
    I8,
    U8,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ArrayType {
    pub element: Element,
    pub shape: Vec<usize>,
}

/// The bytes are in row-major order, in memory or on disk.
#[derive(Clone)]
pub struct Array {
    pub kind: ArrayType,
    pub bytes: Arc<dyn Source>,
}

/// The values of one batch, by their names in the graph.
pub type Values = BTreeMap<String, Array>;

impl Element {
    pub fn holding(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64 => Self::F32,
            Dtype::I8 => Self::I8,
            Dtype::U8 => Self::U8,
            _ => Self::I32,
        }
    }
}

impl Array {
    pub fn shape(&self) -> &[usize] {
        &self.kind.shape
    }

    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn is_float(&self) -> bool {
        self.kind.element == Element::F32
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        self.bytes.read_up_to(0, self.bytes.size())
    }

    /// Reads the values of an array of floats.
    pub fn floats(&self) -> io::Result<Vec<f32>> {
        let mut values = vec![0.0; self.elements()];
        self.bytes.read_at(0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

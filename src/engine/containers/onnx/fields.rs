//! The numbers that `onnx.proto` gives to fields and to types.

use safetensors::Dtype;

pub mod model {
    pub const IR_VERSION: u32 = 1;
    pub const GRAPH: u32 = 7;
    pub const OPSET_IMPORT: u32 = 8;
    pub const METADATA: u32 = 14;
    pub const TRAINING_INFO: u32 = 20;
    pub const FUNCTIONS: u32 = 25;
}

pub mod graph {
    pub const NODE: u32 = 1;
    pub const NAME: u32 = 2;
    pub const INITIALIZER: u32 = 5;
    pub const INPUT: u32 = 11;
    pub const OUTPUT: u32 = 12;
    pub const SPARSE_INITIALIZER: u32 = 15;
}

pub mod function {
    pub const NODE: u32 = 7;
    pub const ATTRIBUTE: u32 = 11;
}

pub mod node {
    pub const INPUT: u32 = 1;
    pub const OUTPUT: u32 = 2;
    pub const NAME: u32 = 3;
    pub const OP_TYPE: u32 = 4;
    pub const ATTRIBUTE: u32 = 5;
    pub const DOMAIN: u32 = 7;
}

pub mod attribute {
    pub const NAME: u32 = 1;
    pub const FLOAT: u32 = 2;
    pub const INT: u32 = 3;
    pub const TEXT: u32 = 4;
    pub const TENSOR: u32 = 5;
    pub const GRAPH: u32 = 6;
    pub const INTS: u32 = 8;
    pub const TENSORS: u32 = 10;
    pub const GRAPHS: u32 = 11;
    pub const TYPE: u32 = 20;
    pub const SPARSE_TENSOR: u32 = 22;
    pub const SPARSE_TENSORS: u32 = 23;
    /// These are values of `TYPE`.
    pub const OF_INT: u64 = 2;
    pub const OF_INTS: u64 = 7;
}

pub mod tensor {
    pub const DIMS: u32 = 1;
    pub const DATA_TYPE: u32 = 2;
    pub const FLOAT_DATA: u32 = 4;
    pub const INT32_DATA: u32 = 5;
    pub const NAME: u32 = 8;
    pub const RAW_DATA: u32 = 9;
    pub const EXTERNAL_DATA: u32 = 13;
    pub const DATA_LOCATION: u32 = 14;
    /// This is a value of `DATA_LOCATION`.
    pub const EXTERNAL: u64 = 1;
}

/// The fields of an entry of a map, and of an opset's domain and version. A value's name and type,
/// a type's element and shape, and a dimension's size and name are numbered alike.
pub const FIRST: u32 = 1;
pub const SECOND: u32 = 2;

const DATA_TYPES: [(u64, Dtype); 13] = [
    (1, Dtype::F32),
    (2, Dtype::U8),
    (3, Dtype::I8),
    (4, Dtype::U16),
    (5, Dtype::I16),
    (6, Dtype::I32),
    (7, Dtype::I64),
    (9, Dtype::BOOL),
    (10, Dtype::F16),
    (11, Dtype::F64),
    (12, Dtype::U32),
    (13, Dtype::U64),
    (16, Dtype::BF16),
];

/// Returns `None` for text, complex numbers, and the types of under 16 bits that are not bytes.
pub fn dtype_of(data_type: u64) -> Option<Dtype> {
    DATA_TYPES.iter().find(|known| known.0 == data_type).map(|known| known.1)
}

/// Returns 0, which stands for no type, for a type that [`dtype_of`] never gives.
pub fn data_type_of(dtype: Dtype) -> u64 {
    DATA_TYPES.iter().find(|known| known.1 == dtype).map_or(0, |known| known.0)
}

//! What a tensor from a Burnpack file carries along, so that a Burnpack result can keep it.

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    pub param_id: Option<u64>,
    pub dtype: Option<PlainType>,
}

/// The variants have the names of Burn's own types, which serde writes out.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PlainType {
    F64,
    F32,
    Flex32,
    F16,
    #[serde(rename = "BF16")]
    Bf16,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool(BoolStore),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BoolStore {
    Native,
    U8,
    U32,
}

impl PlainType {
    pub fn dtype(self) -> Dtype {
        match self {
            Self::F64 => Dtype::F64,
            Self::F32 | Self::Flex32 => Dtype::F32,
            Self::F16 => Dtype::F16,
            Self::Bf16 => Dtype::BF16,
            Self::I64 => Dtype::I64,
            Self::I32 => Dtype::I32,
            Self::I16 => Dtype::I16,
            Self::I8 => Dtype::I8,
            Self::U64 => Dtype::U64,
            Self::U32 | Self::Bool(BoolStore::U32) => Dtype::U32,
            Self::U16 => Dtype::U16,
            Self::U8 => Dtype::U8,
            Self::Bool(_) => Dtype::BOOL,
        }
    }

    pub fn of(dtype: Dtype) -> Option<Self> {
        use PlainType::{Bf16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        let all =
            [F64, F32, F16, Bf16, I64, I32, I16, I8, U64, U32, U16, U8, Bool(BoolStore::Native)];
        all.into_iter().find(|plain| plain.dtype() == dtype)
    }
}

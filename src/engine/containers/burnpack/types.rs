//! The CBOR metadata. Its names are those of Burn's own types, which serde writes out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::engine::base::names::{self, Named};
use crate::engine::scheme::{ScaleType, ValueType};
use crate::engine::tensor::burn::PlainType;

pub const MAX_BLOCK_RANK: usize = 5;
pub const MAX_BLOCK_EXTENT: u64 = u8::MAX as u64;

/// A named number stored beside the tensors.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Scalar {
    Int(i64),
    UInt(u64),
    Float(f64),
    Bool(bool),
}

#[derive(Serialize, Deserialize)]
pub struct Header<Tensors> {
    pub tensors: Tensors,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scalars: BTreeMap<String, Scalar>,
}

#[derive(Serialize, Deserialize)]
pub struct Descriptor<Type> {
    pub dtype: Type,
    pub shape: Vec<u64>,
    pub data_offsets: (u64, u64),
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub param_id: Option<u64>,
    /// Whatever a later Burn adds may change what the bytes mean, so it is refused by name.
    #[serde(flatten, skip_serializing)]
    pub unknown: BTreeMap<String, serde::de::IgnoredAny>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum DataType {
    QFloat(QuantScheme),
    #[serde(untagged)]
    Plain(PlainType),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuantScheme {
    pub value: Upper<ValueType>,
    pub store: QuantStore,
    pub mode: QuantMode,
    /// If there is a `block`, this is the type of the global scale.
    pub tensor: Option<Upper<ScaleType>>,
    pub block: Option<BlockScale>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum QuantStore {
    Native,
    PackedNative(usize),
    PackedU32(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum QuantMode {
    Symmetric,
    Lookup,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BlockScale {
    pub size: BlockSize,
    pub dtype: Upper<ScaleType>,
}

/// The first `len` extents count, and are aligned to the trailing axes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BlockSize {
    pub storage: [u8; MAX_BLOCK_RANK],
    pub len: u8,
}

/// Burn spells the engine's enums in capitals.
#[derive(Clone, Copy, Debug)]
pub struct Upper<T>(pub T);

impl<T: Named> Serialize for Upper<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.name().to_uppercase())
    }
}

impl<'de, T: Named> Deserialize<'de> for Upper<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        names::parse(&String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

//! `scheme=custom`: any of the schemes that Burn can describe.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{Fields, FromField};
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::names::{self, named_enum};
use crate::engine::scheme::{ScaleType, ValueType};

const MAX_BLOCK_RANK: usize = 5;
const MAX_BLOCK_EXTENT: u64 = 65_536;

named_enum! {
    /// Which magnitude of a block is mapped to the end of the range of the codes.
    pub enum Calibration {
        /// The largest.
        MinMax = "min_max",
        /// The mean, as in BitNet b1.58.
        AbsMean = "abs_mean",
    }
}

named_enum! {
    /// How codes are stored.
    pub enum Store {
        /// Each code takes a byte.
        Native = "native",
        /// Codes are packed into 32-bit words.
        PackedU32 = "packed_u32",
        /// Two `e2m1` codes, or one 8-bit code, to a byte.
        PackedNative = "packed_native",
    }
}

named_enum! {
    /// A block that follows the tensor's shape.
    pub enum WholeBlock {
        Tensor = "tensor",
        Row = "row",
    }
}

/// The weights that share a scale.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum CustomBlock {
    Whole(WholeBlock),
    /// Up to five extents, aligned to the trailing axes.
    Extents(Vec<u64>),
}

impl CustomBlock {
    /// The block's extent along each axis of `shape`, unless it has more axes than that.
    pub fn extents(&self, shape: &[u64]) -> Option<Vec<u64>> {
        let trailing = match self {
            Self::Whole(WholeBlock::Tensor) => shape,
            Self::Whole(WholeBlock::Row) => &shape[1..],
            Self::Extents(extents) => &extents[extents.iter().take_while(|&&e| e == 1).count()..],
        };
        Some([&vec![1; shape.len().checked_sub(trailing.len())?], trailing].concat())
    }

    pub fn is_tensor(&self) -> bool {
        *self == Self::Whole(WholeBlock::Tensor)
    }
}

/// A scheme spelled out. The defaults are Burn's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Custom {
    pub value: ValueType,
    pub block: CustomBlock,
    pub scale_type: ScaleType,
    /// Adds one F32 scale over `f16` or `ue4m3` block scales.
    pub global_scale: bool,
    pub calibration: Calibration,
    pub store: Store,
    /// The axis to pack along, counted from the innermost as in Burn: 0 is the last axis.
    pub packed_axis: u64,
}

impl Default for Custom {
    fn default() -> Self {
        Self {
            value: ValueType::Q8F,
            block: CustomBlock::Whole(WholeBlock::Tensor),
            scale_type: ScaleType::F32,
            global_scale: false,
            calibration: Calibration::MinMax,
            store: Store::PackedU32,
            packed_axis: 0,
        }
    }
}

impl FromField for CustomBlock {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let extents: Vec<u64> = match value {
            Value::String(text) => {
                return names::parse(&text).map(Self::Whole).map_err(|problem| {
                    invalid(key, format!("{problem}, or a list of extents such as [32]"))
                });
            }
            Value::Number(_) => vec![u64::from_field(key, value)?],
            _ => Vec::from_field(key, value)?,
        };
        let in_range = extents.iter().all(|extent| (1..=MAX_BLOCK_EXTENT).contains(extent));
        if !in_range || !(1..=MAX_BLOCK_RANK).contains(&extents.len()) {
            let problem =
                format!("expected 1 to {MAX_BLOCK_RANK} extents from 1 to {MAX_BLOCK_EXTENT}");
            return Err(invalid(key, problem));
        }
        Ok(Self::Extents(extents))
    }
}

impl FromField for Custom {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let mut fields = Fields::nested(key, value)?;
        let default = Self::default();
        let custom = Self {
            value: fields.take("value")?.unwrap_or(default.value),
            block: fields.take("block")?.unwrap_or(default.block),
            scale_type: fields.take("scale_type")?.unwrap_or(default.scale_type),
            global_scale: fields.take("global_scale")?.unwrap_or(default.global_scale),
            calibration: fields.take("calibration")?.unwrap_or(default.calibration),
            store: fields.take("store")?.unwrap_or(default.store),
            packed_axis: fields.take("packed_axis")?.unwrap_or(default.packed_axis),
        };
        fields.finish()?;
        custom.conflict().map_or(Ok(custom.clone()), |problem| Err(invalid(key, problem)))
    }
}

impl Custom {
    fn conflict(&self) -> Option<&'static str> {
        let narrow_integer = self.value.bits() < 8 && self.value.minifloat().is_none();
        if self.global_scale && self.block.is_tensor() {
            Some("a global scale goes over block scales; set `block` too")
        } else if self.global_scale && !matches!(self.scale_type, ScaleType::F16 | ScaleType::Ue4m3)
        {
            Some(
                "a global scale needs `scale_type` f16 or ue4m3; the others have F32's range already",
            )
        } else if self.global_scale && self.calibration == Calibration::AbsMean {
            Some("a global scale needs `calibration` min_max")
        } else if self.store == Store::Native && self.packed_axis != 0 {
            Some("the native store has no packed axis; use `store` packed_u32")
        } else if self.store == Store::PackedNative && narrow_integer {
            Some("integers under 8 bits have no native packing; use `store` packed_u32")
        } else if self.value.straddles_bytes() && self.packed_axis != 0 {
            Some("integers of 3, 5 and 6 bits are packed along the last axis only")
        } else {
            None
        }
    }
}

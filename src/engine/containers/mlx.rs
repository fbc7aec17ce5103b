//! How MLX stores a quantized layer.
//!
//! `MODULE.weight` is U32, and each row is one stream of codes from the low bits up. `MODULE.scales`
//! has one for each group of a row. In the `affine` mode so has `MODULE.biases`, and a weight is
//! `scale * code + bias`. A stack of matrices has its leading axes in all three.

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::engine::io::Part;
use crate::engine::scheme::{GlobalScale, Layout, Packing, ScaleType, ValueType};

/// The sizes of the `affine` mode's groups, the usual one first.
pub const GROUPS: [u64; 3] = [64, 32, 128];

/// `config.json` has these for the whole model, and for each layer that differs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Settings {
    pub group_size: u64,
    pub bits: u64,
    #[serde(default)]
    pub mode: Mode,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Affine,
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

impl Settings {
    pub fn of(layout: &Layout) -> Self {
        let mode = match (layout.scale, layout.value) {
            (ScaleType::Ue4m3, _) => Mode::Nvfp4,
            (ScaleType::Ue8m0, ValueType::E2M1) => Mode::Mxfp4,
            (ScaleType::Ue8m0, _) => Mode::Mxfp8,
            _ => Mode::Affine,
        };
        Self { group_size: layout.block_columns(), bits: layout.value.bits().into(), mode }
    }

    /// `float` is the model's float type. Returns `None` if MLX has no such layout.
    pub fn layout(self, shape: &[u64], float: ScaleType) -> Option<Layout> {
        let (value, scale) = match (self.mode, self.bits, self.group_size) {
            (Mode::Affine, bits, group) if GROUPS.contains(&group) => {
                (ValueType::integer_of(bits)?, float)
            }
            (Mode::Mxfp4, 4, 32) => (ValueType::E2M1, ScaleType::Ue8m0),
            (Mode::Mxfp8, 8, 32) => (ValueType::E4M3, ScaleType::Ue8m0),
            (Mode::Nvfp4, 4, 16) => (ValueType::E2M1, ScaleType::Ue4m3),
            _ => return None,
        };
        let (&cols, rows) = shape.split_last()?;
        let is_affine = self.mode == Mode::Affine;
        let layout = Layout {
            value,
            shape: vec![rows.iter().product(), cols],
            block: vec![1, self.group_size],
            scale,
            global: GlobalScale::None,
            zero_point: false,
            minimum: is_affine,
            packing: Packing { offset_binary: is_affine, ..Packing::dense(value.bits(), 4) },
        };
        (layout.check().is_ok() && layout.blocks_divide()).then_some(layout)
    }
}

/// The arrays that hold a tensor of this shape, each with the last part of its name.
pub fn parts(layout: &Layout, shape: &[u64]) -> Vec<(Part, &'static str, Dtype, Vec<u64>)> {
    let ending_in = |last: u64| [&shape[..shape.len() - 1], &[last]].concat();
    let words = ending_in(layout.packing.line_bytes(layout.columns()) / 4);
    let groups = ending_in(layout.grid()[1]);
    let dtype = if layout.minimum { layout.scale.dtype() } else { Dtype::U8 };
    let mut parts = vec![
        (Part::Data, "weight", Dtype::U32, words),
        (Part::Scales, "scales", dtype, groups.clone()),
    ];
    parts.extend(layout.minimum.then_some((Part::Minimums, "biases", dtype, groups)));
    parts
}

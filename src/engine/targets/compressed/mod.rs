//! compressed-tensors: a Hugging Face folder that vLLM and transformers load.
//!
//! A loader that misreads such a folder usually says nothing and runs with random weights, so most
//! of this module is about knowing what it will do.

mod checks;
mod config;
mod model;

use safetensors::Dtype;

pub use checks::{can_split, check, default_group, suggestion, tensor_parallel_sizes};
pub use config::config_file;
pub use model::{Model, Role, fusion_key, sibling_key};

use crate::engine::containers::safetensors::Array;
use crate::engine::io::{Content, Part};
use crate::engine::scheme::{GlobalScale, Layout, ValueType};

/// The arrays that stand for `MODULE.weight`.
pub fn arrays(index: usize, name: &str, layout: &Layout) -> Vec<Array> {
    let (rows, cols, grid) = (layout.shape[0], layout.shape[1], layout.grid());
    let array = |suffix: &str, dtype, shape, content| Array {
        name: format!("{name}{suffix}"),
        dtype,
        shape,
        content,
    };
    let part = |part| Content::Tensor(index, part);
    let line_bytes = layout.packing.line_bytes(cols);
    let mut arrays = vec![
        match layout.value {
            _ if layout.packing.offset_binary => {
                array("_packed", Dtype::I32, vec![rows, line_bytes / 4], part(Part::Data))
            }
            ValueType::E2M1 => {
                array("_packed", Dtype::U8, vec![rows, line_bytes], part(Part::Data))
            }
            ValueType::E4M3 => array("", Dtype::F8_E4M3, vec![rows, cols], part(Part::Data)),
            _ => array("", Dtype::I8, vec![rows, cols], part(Part::Data)),
        },
        array("_scale", layout.scale.dtype(), grid.clone(), part(Part::Scales)),
    ];
    if layout.zero_point {
        let words = rows.div_ceil(u64::from(32 / layout.value.bits()));
        arrays.push(array("_zero_point", Dtype::I32, vec![words, grid[1]], part(Part::ZeroPoints)));
    }
    if layout.global != GlobalScale::None {
        arrays.push(array("_global_scale", Dtype::F32, vec![1], part(Part::GlobalScale)));
    }
    if layout.packing.offset_binary {
        let shape = [rows.to_le_bytes(), cols.to_le_bytes()].concat();
        arrays.push(array(
            "_shape",
            Dtype::I64,
            vec![2],
            Content::Fixed(std::sync::Arc::new(shape)),
        ));
    }
    arrays
}

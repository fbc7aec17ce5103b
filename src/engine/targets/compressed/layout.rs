//! How compressed-tensors stores a quantized matrix.

use safetensors::Dtype;

use crate::engine::containers::safetensors::Array;
use crate::engine::families::fusion::is_interleaved;
use crate::engine::io::{Content, Part};
use crate::engine::options::{Options, Runtime, Scheme};
use crate::engine::recipe::Recipe;
use crate::engine::recipe::presets::{self, Grouping};
use crate::engine::scheme::{GlobalScale, Layout, Packing, ScaleRule, ScaleType, ValueType};
use crate::engine::tensor::Tensor;

/// `tensor` is a matrix. A group that does not divide its rows stays as it is, to be refused later.
pub fn recipe(
    scheme: Scheme,
    tensor: &Tensor,
    options: &Options,
    default_group: u64,
) -> Option<Recipe> {
    let (mut recipe, grouping) = presets::named(scheme, presets::matrix_shape(tensor), options)?;
    let layout = &mut recipe.layout;
    match grouping {
        Grouping::Default => layout.block[1] = default_group,
        Grouping::Fixed { rows: 1, cols } => layout.block[1] = cols,
        _ => {}
    }
    // Loaders cast these scales to the model's type, so they are chosen in it.
    if matches!(layout.scale, ScaleType::F32 | ScaleType::Bf16) {
        layout.scale = ScaleType::of_float(tensor.dtype);
    }
    if scheme == Scheme::Nvfp4 {
        layout.global = GlobalScale::Divide;
    }
    let may_reach_vllm = options.runtime != Some(Runtime::Transformers);
    // From Hopper on, vLLM quantizes these blocks again with powers of two as scales, which changes
    // nothing if they have such scales already.
    if scheme == Scheme::Fp8Block && options.quantizes_activations(scheme) && may_reach_vllm {
        recipe.method.rule = ScaleRule::SharedExponent;
    }
    if scheme == Scheme::Int8 {
        layout.value = ValueType::Q8F;
        // On Hopper, vLLM rounds a zero point's value to 16 bits, which errs by up to half a step.
        layout.zero_point &= !may_reach_vllm;
    }
    if scheme.is_integer() && !options.quantizes_activations(scheme) {
        layout.packing = Packing { offset_binary: true, ..Packing::dense(layout.value.bits(), 4) };
    }
    Some(recipe)
}

/// Whether an int8 matrix has a scale for each row. An expert's one group may happen to be as long.
pub fn has_row_scales(recipe: &Recipe, is_expert: bool, options: &Options) -> bool {
    let block = recipe.layout.block[1];
    let is_group = is_expert && presets::DEFAULT_GROUPS.contains(&block);
    options.group_size.is_none() && block == recipe.layout.columns() && !is_group
}

/// Returns the arrays that are stored in place of `MODULE.weight`.
pub fn arrays(index: usize, Tensor { name, .. }: &Tensor, layout: &Layout) -> Vec<Array> {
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
        let words = layout.packing.line_bytes(rows) / 4;
        arrays.push(array("_zero_point", Dtype::I32, vec![words, grid[1]], part(Part::ZeroPoints)));
    }
    if layout.global != GlobalScale::None {
        arrays.push(array("_global_scale", Dtype::F32, vec![1], part(Part::GlobalScale)));
    }
    // vLLM would mistake the shape array of an interleaved expert for a stack of weights.
    if layout.packing.offset_binary && !is_interleaved(name) {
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

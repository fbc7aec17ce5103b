//! Turns a named scheme into a layout and a method for one tensor.

use super::{Order, Recipe};
use crate::engine::options::{Calibration, Custom, Effort, Options, Scheme, Store};
use crate::engine::scheme::{
    GlobalScale, Layout, Method, Packing, ScaleRule, ScaleType, Threshold, ValueType,
};
use crate::engine::tensor::Tensor;

pub const DEFAULT_GROUPS: [u64; 3] = [128, 64, 32];

pub struct Fit {
    pub recipe: Recipe,
    /// Whether the block was changed, because the format cannot express the scheme's own.
    pub adjusted: bool,
}

/// The weights that share a scale in a named scheme.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    Row,
    /// The group is the largest of [`DEFAULT_GROUPS`] that divides the row.
    Default,
    Fixed {
        rows: u64,
        cols: u64,
    },
}

/// A named scheme as quantd's own format stores it.
struct Preset {
    value: ValueType,
    grouping: Grouping,
    scale: ScaleType,
    rule: ScaleRule,
}

/// 16-bit scales are BF16, not F16: 8 bits of precision are plenty, and no scale is out of range.
fn preset(scheme: Scheme, options: &Options) -> Option<Preset> {
    use {Grouping::*, ScaleRule::*, ScaleType::*, ValueType::*};
    let group = |cols| Fixed { rows: 1, cols };
    let asked = |default| options.group_size.map_or(default, group);
    let peak = if options.signed_scales == Some(true) { SignedPeak } else { MinMax };
    let threshold = options.threshold.unwrap_or(Threshold::Optimal);
    let ternary = Ternary(threshold, options.threshold_value.unwrap_or(0.0) as f32);
    let (value, grouping, scale, rule) = match scheme {
        Scheme::Int8 => (if options.symmetric { Q8S } else { Q8F }, asked(Row), F32, MinMax),
        Scheme::Int6 => (Q6F, asked(Default), Bf16, peak),
        Scheme::Int5 => (Q5F, asked(Default), Bf16, peak),
        Scheme::Int4 => (Q4F, asked(Default), Bf16, peak),
        Scheme::Int3 => (Q3F, asked(Default), Bf16, peak),
        Scheme::Int2 => (Q2F, asked(Default), Bf16, peak),
        Scheme::Ternary => (Q2S, asked(Row), F32, ternary),
        Scheme::Fp8 => (E4M3, Row, F32, MinMax),
        Scheme::Fp8Block => (E4M3, Fixed { rows: 128, cols: 128 }, F32, MinMax),
        Scheme::Nvfp4 => (E2M1, group(16), Ue4m3, MinMax),
        Scheme::Mxfp4 => (E2M1, group(32), Ue8m0, SharedExponent),
        Scheme::Mxfp8 => (E4M3, group(32), Ue8m0, SharedExponent),
        _ => return None,
    };
    Some(Preset { value, grouping, scale, rule })
}

pub fn value_bits(scheme: Scheme, options: &Options) -> u32 {
    let custom = options.custom.as_ref().map_or(ValueType::Q8F, |custom| custom.value);
    preset(scheme, options).map_or(custom, |preset| preset.value).bits()
}

/// Returns `None` if the scheme does not fit the tensor, which has two axes or more. A named scheme
/// treats it as having the shape `matrix`, and `adapt` fits that recipe to the format.
pub fn fit(
    scheme: Scheme,
    tensor: &Tensor,
    matrix: [u64; 2],
    options: &Options,
    adapt: impl FnOnce(Recipe, Grouping) -> Fit,
) -> Option<Fit> {
    let mut fit = match named(scheme, matrix, options) {
        Some((recipe, grouping)) => adapt(recipe, grouping),
        None => fit_custom(options.custom.as_ref()?, tensor)?,
    };
    fit.recipe.method.search = options.effort != Effort::Fast;
    let layout = &fit.recipe.layout;
    layout.check().ok()?;
    let can_run = matches!(Order::of(layout)?, Order::Tiles(_)) || layout.shape == tensor.shape;
    can_run.then_some(fit)
}

/// Flattens all axes but the first.
pub fn matrix_shape(tensor: &Tensor) -> [u64; 2] {
    [tensor.shape[0], tensor.elements() / tensor.shape[0]]
}

/// Returns `None` for a scheme that has no preset.
pub fn named(scheme: Scheme, shape: [u64; 2], options: &Options) -> Option<(Recipe, Grouping)> {
    let Preset { value, grouping, scale, rule } = preset(scheme, options)?;
    let block = match grouping {
        Grouping::Row => vec![1, shape[1]],
        Grouping::Default => vec![1, default_group(shape[1]).unwrap_or(32).min(shape[1])],
        Grouping::Fixed { rows, cols } => vec![rows.min(shape[0]), cols.min(shape[1])],
    };
    let layout = Layout {
        value,
        shape: shape.to_vec(),
        block,
        scale,
        global: if scheme == Scheme::Nvfp4 { GlobalScale::Multiply } else { GlobalScale::None },
        zero_point: scheme.is_integer() && !options.symmetric,
        minimum: false,
        packing: Packing::dense(value.bits(), 1),
    };
    let method = Method { rule, round_up: false, search: options.effort != Effort::Fast };
    Some((
        Recipe { scheme, layout, method, per_tensor: false, carried: false, transposed: None },
        grouping,
    ))
}

/// Adapts int8 to an embedding or a head, whose logits magnify the error of a few columns.
///
/// On gpt2, short groups more than halve the loss for an eighth of a bit. Searching scales lowers
/// squared error there and yet raises the perplexity.
pub fn adapt_to_logits(Recipe { layout, method, .. }: &mut Recipe, regroup: bool) {
    method.search = false;
    if regroup && layout.block[1] > DEFAULT_GROUPS[0] {
        (layout.block[1], layout.scale) = (DEFAULT_GROUPS[0], ScaleType::Bf16);
    }
}

pub fn default_group(cols: u64) -> Option<u64> {
    DEFAULT_GROUPS.into_iter().find(|&group| cols.is_multiple_of(group))
}

fn fit_custom(custom: &Custom, tensor: &Tensor) -> Option<Fit> {
    let packing = match custom.store {
        Store::Native => Packing::BYTES,
        Store::PackedU32 => Packing::dense(custom.value.bits(), 4),
        Store::PackedNative => Packing::dense(custom.value.bits(), 1),
    };
    let layout = Layout {
        value: custom.value,
        shape: tensor.shape.clone(),
        block: custom.block.extents(&tensor.shape)?,
        scale: custom.scale_type,
        global: if custom.global_scale { GlobalScale::Multiply } else { GlobalScale::None },
        zero_point: false,
        minimum: false,
        packing: Packing { axis: custom.packed_axis as usize, ..packing },
    };
    let rule = match custom.calibration {
        Calibration::MinMax => ScaleRule::MinMax,
        Calibration::AbsMean => ScaleRule::AbsMean,
    };
    let method = Method { rule, round_up: true, search: false };
    let recipe = Recipe {
        scheme: Scheme::Custom,
        layout,
        method,
        per_tensor: custom.block.is_tensor(),
        carried: false,
        transposed: None,
    };
    Some(Fit { recipe, adjusted: false })
}

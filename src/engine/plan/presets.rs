//! Turns a named scheme into a layout and a method for one tensor in one format.

use safetensors::Dtype;

use super::{Order, Recipe};
use crate::engine::containers::burnpack::MAX_BLOCK_EXTENT;
use crate::engine::options::{Calibration, Custom, Effort, Format, Options, Scheme, Store};
use crate::engine::scheme::{
    GlobalScale, Layout, Method, Packing, ScaleRule, ScaleType, Threshold, ValueType,
};
use crate::engine::targets::burnpack;
use crate::engine::tensor::Tensor;

pub const DEFAULT_GROUPS: [u64; 3] = [128, 64, 32];

pub struct Fit {
    pub recipe: Recipe,
    /// The format cannot express the scheme's block, so it has another.
    pub adjusted: bool,
}

/// The weights that share a scale in a named scheme.
#[derive(Clone, Copy, PartialEq)]
enum Grouping {
    Row,
    /// The largest default group that divides the row.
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
        Scheme::Int4 => (Q4F, asked(Default), Bf16, peak),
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

/// `None` if the scheme does not fit the tensor's shape, which has two axes or more.
pub fn fit(scheme: Scheme, tensor: &Tensor, options: &Options) -> Option<Fit> {
    let mut fit = match preset(scheme, options) {
        Some(preset) => fit_preset(scheme, &preset, tensor, options),
        None => fit_custom(options.custom.as_ref()?, tensor)?,
    };
    fit.recipe.method.search = options.effort != Effort::Fast;
    let Recipe { layout, per_tensor, .. } = &fit.recipe;
    layout.check().ok()?;
    let reorderable = layout.shape == tensor.shape;
    let runs = matches!((Order::of(layout)?, reorderable), (Order::Tiles(_), _) | (_, true));
    let burn_reads =
        *per_tensor || (burnpack::can_hold_block(&layout.block) && layout.blocks_divide());
    (runs && (options.format != Format::Burnpack || burn_reads)).then_some(fit)
}

fn fit_preset(scheme: Scheme, preset: &Preset, tensor: &Tensor, options: &Options) -> Fit {
    let Preset { value, grouping, scale, rule } = *preset;
    let shape = vec![tensor.shape[0], tensor.elements() / tensor.shape[0]];
    let block = match grouping {
        Grouping::Row => vec![1, shape[1]],
        Grouping::Default => vec![1, default_group(shape[1]).unwrap_or(32).min(shape[1])],
        Grouping::Fixed { rows, cols } => vec![rows.min(shape[0]), cols.min(shape[1])],
    };
    let layout = Layout {
        value,
        shape,
        block,
        scale,
        global: if scheme == Scheme::Nvfp4 { GlobalScale::Multiply } else { GlobalScale::None },
        zero_point: scheme.is_integer() && !options.symmetric,
        packing: Packing::dense(value.bits(), 1),
    };
    let method = Method { rule, round_up: false, search: false };
    let recipe = Recipe { scheme, layout, method, per_tensor: false };
    match options.format {
        Format::Burnpack => for_burn(recipe, grouping, &tensor.shape),
        _ => Fit { recipe, adjusted: false },
    }
}

/// `tensor` is a matrix. A group that does not divide its rows stays as it is, to be refused later.
pub fn for_compressed_tensors(
    scheme: Scheme,
    tensor: &Tensor,
    options: &Options,
    default_group: Option<u64>,
) -> Option<Recipe> {
    let preset = preset(scheme, options)?;
    let mut recipe = fit_preset(scheme, &preset, tensor, options).recipe;
    let Recipe { layout, method, .. } = &mut recipe;
    method.search = options.effort != Effort::Fast;
    match preset.grouping {
        Grouping::Default => layout.block[1] = default_group.unwrap_or(DEFAULT_GROUPS[0]),
        Grouping::Fixed { rows: 1, cols } => layout.block[1] = cols,
        _ => {}
    }
    // Loaders cast these scales to the model's type, so they are chosen in it.
    if matches!(layout.scale, ScaleType::F32 | ScaleType::Bf16) {
        layout.scale = match tensor.dtype {
            Dtype::F16 => ScaleType::F16,
            Dtype::BF16 => ScaleType::Bf16,
            _ => ScaleType::F32,
        };
    }
    if scheme == Scheme::Nvfp4 {
        layout.global = GlobalScale::Divide;
    }
    if scheme == Scheme::Int8 {
        layout.value = ValueType::Q8F;
    }
    if scheme.is_integer() && !options.quantizes_activations(scheme) {
        layout.packing = Packing { offset_binary: true, ..Packing::dense(layout.value.bits(), 4) };
    }
    Some(recipe)
}

/// Adapts int8 to an embedding or a head, whose logits magnify the error of a few columns.
///
/// On gpt2, short groups more than halve the harm for an eighth of a bit. Searching scales lowers
/// squared error there and yet raises the perplexity.
pub fn protect(Recipe { layout, method, .. }: &mut Recipe, regroup: bool) {
    method.search = false;
    if regroup && layout.block[1] > DEFAULT_GROUPS[0] {
        (layout.block[1], layout.scale) = (DEFAULT_GROUPS[0], ScaleType::Bf16);
    }
}

fn default_group(cols: u64) -> Option<u64> {
    DEFAULT_GROUPS.into_iter().find(|&group| cols.is_multiple_of(group))
}

/// Burn keeps a tensor's axes, and its blocks must divide them in extents of at most 255. A row or
/// default group that it cannot express becomes the longest run that it can, or the whole tensor.
fn for_burn(mut recipe: Recipe, grouping: Grouping, shape: &[u64]) -> Fit {
    const SHORTEST_RUN: u64 = 16;
    let cols = shape[shape.len() - 1];
    let trailing = |extents: &[u64]| [&vec![1; shape.len() - extents.len()], extents].concat();
    let wanted = match grouping {
        Grouping::Row => Some(trailing(&shape[1..])).filter(|row| burnpack::can_hold_block(row)),
        Grouping::Default => default_group(cols).map(|group| trailing(&[group])),
        Grouping::Fixed { rows, cols } => Some(trailing(&[rows, cols])),
    };
    let adjusted = wanted.is_none();
    // Burn's GPU kernels take one scale for each packed word, so runs of whole words come first.
    let per_word = u64::from(32 / recipe.layout.value.bits());
    let runs = (SHORTEST_RUN.min(cols)..=MAX_BLOCK_EXTENT).filter(|&run| cols.is_multiple_of(run));
    let run = runs.max_by_key(|&run| (run.is_multiple_of(per_word), run));
    let block = wanted.or(run.map(|run| trailing(&[run])));
    recipe.per_tensor = block.is_none();
    recipe.layout.block = block.unwrap_or_else(|| shape.to_vec());
    recipe.layout.shape = shape.to_vec();
    // Burn's own NVFP4 preset packs natively, but only packed words run on its GPU backends.
    recipe.layout.packing.word_bytes = 4;
    recipe.method.round_up = true;
    Fit { recipe, adjusted }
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
        packing: Packing { axis: custom.packed_axis as usize, ..packing },
    };
    let rule = match custom.calibration {
        Calibration::MinMax => ScaleRule::MinMax,
        Calibration::AbsMean => ScaleRule::AbsMean,
    };
    let method = Method { rule, round_up: true, search: false };
    let recipe =
        Recipe { scheme: Scheme::Custom, layout, method, per_tensor: custom.block.is_tensor() };
    Some(Fit { recipe, adjusted: false })
}

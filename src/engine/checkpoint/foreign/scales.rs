//! Finds the scales that belong to a tensor of codes, and infers the layout from their shapes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use safetensors::Dtype;
use serde_json::Value;

use super::global_scales::StoredGlobal;
use super::settings::{stated_weights, tile_size};
use super::zero_points;
use crate::engine::base::Reason;
use crate::engine::base::error::Result;
use crate::engine::io::{Axis, SourceExt, View};
use crate::engine::scheme::{GlobalScale, Layout, Packing, ScaleType, ValueType};
use crate::engine::tensor::{Quantized, Storage, Tensor, Transform};

const SCALE_SUFFIXES: [&str; 5] = ["_scale_inv", "_scale", ".scale", "_scales", ".scales"];
const MODULE_SCALE_NAMES: [&str; 3] = ["scale_weight", "scale", "scales"];
const ZERO_POINT_SUFFIXES: [&str; 2] = ["_zero_point", ".zero_point"];
/// Scales for activations mean nothing once the weights are decoded.
const ACTIVATION_ENDINGS: [&str; 13] = [
    "activation_scale",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".input_scale_ub",
    ".k_scale",
    ".v_scale",
    ".input_scale_2",
    "_proj.output_scale",
    ".prob_output_scale",
    "self_attn.q_scale",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
];

#[derive(Default)]
pub struct Joined {
    pub integer: usize,
    pub packed: usize,
    pub mxfp4: usize,
    pub nvfp4: usize,
    /// The first tensor that has scales but no layout that fits them.
    pub undecodable: Option<String>,
}

pub fn join_all(
    tensors: &mut Vec<Tensor>,
    config: Option<&Value>,
    settings: Option<&Value>,
) -> Result<Joined> {
    let by_name: HashMap<_, _> =
        tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let model_dtype = tensors
        .iter()
        .find(|t| t.is_float() && t.name.ends_with(".weight"))
        .map_or(Dtype::BF16, |t| t.dtype);
    let mut joined = Joined::default();
    let mut consumed = HashSet::new();
    let mut decoded = Vec::new();
    for codes in tensors.iter().filter(|tensor| may_be_codes(tensor)) {
        let Some(parts) = StoredParts::of(codes, &by_name) else { continue };
        let Some(tensor) = parts.decode(config, settings)? else {
            joined.undecodable.get_or_insert(codes.name.clone());
            continue;
        };
        match parts.form {
            Form::Packed => joined.packed += 1,
            Form::Nibbles if parts.global.is_some() => joined.nvfp4 += 1,
            Form::Nibbles | Form::Blocks => joined.mxfp4 += 1,
            Form::Bytes if matches!(codes.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2) => {}
            Form::Bytes => joined.integer += 1,
        }
        consumed.extend(parts.members().map(|member| member.name.clone()));
        decoded.push(Tensor { dtype: model_dtype, ..tensor });
    }
    if !decoded.is_empty() {
        tensors.retain(|tensor| !consumed.contains(&tensor.name));
        for tensor in tensors.iter_mut() {
            if ACTIVATION_ENDINGS.iter().any(|ending| tensor.name.ends_with(ending)) {
                tensor.unwanted = Some(Reason::ActivationScale);
            }
        }
        tensors.extend(decoded);
        tensors.sort_by(|a, b| (a.file, &a.name).cmp(&(b.file, &b.name)));
    }
    Ok(joined)
}

/// Indices, masks and counters can have a `scale` beside them too, and are not weights.
pub fn may_be_codes(tensor: &Tensor) -> bool {
    let is_narrow = !tensor.is_float() && !matches!(tensor.dtype, Dtype::I64 | Dtype::BOOL);
    is_narrow && tensor.shape.len() > 1 && tensor.elements() > 0
}

/// A tensor's name, type and scales tell how its codes are stored.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// Each code is one byte.
    Bytes,
    /// Codes share bytes, as compressed-tensors packs them.
    Packed,
    /// Under the weight's own name, each byte has two E2M1 codes, the earlier in its low half.
    Nibbles,
    /// MXFP4 as `[.., outputs, inputs / 32, 16]` such bytes. In floats, transformers has gpt-oss's
    /// stacks as `[experts, inputs, outputs]`.
    Blocks,
}

/// The stored tensors that together make one weight.
struct StoredParts<'a> {
    name: &'a str,
    form: Form,
    codes: &'a Tensor,
    scales: &'a Tensor,
    zero_points: Option<&'a Tensor>,
    global: Option<StoredGlobal<'a>>,
    shape: Option<&'a Tensor>,
}

impl<'a> StoredParts<'a> {
    fn of(codes: &'a Tensor, by_name: &HashMap<&str, &'a Tensor>) -> Option<Self> {
        let has_blocks = codes.shape.len() > 2 && codes.shape.last() == Some(&16);
        let (name, form) = match codes.name.rsplit_once(['_', '.']) {
            Some((name, "packed")) if codes.name.ends_with("_packed") => (name, Form::Packed),
            Some((name, "blocks")) if has_blocks || name.ends_with("_proj") => (name, Form::Blocks),
            _ => (codes.name.as_str(), Form::Bytes),
        };
        let find = |suffix: &str| by_name.get(format!("{name}{suffix}").as_str()).copied();
        let in_module = |scale: &&str| {
            by_name.get(format!("{}{scale}", name.strip_suffix("weight")?).as_str()).copied()
        };
        let scales = SCALE_SUFFIXES.into_iter().find_map(find);
        let scales = scales.or_else(|| MODULE_SCALE_NAMES.iter().find_map(in_module))?;
        let zero_points = ZERO_POINT_SUFFIXES.into_iter().find_map(find);
        let is_fp4 = form == Form::Bytes && zero_points.is_none() && holds_fp4(codes, scales);
        Some(Self {
            name,
            form: if is_fp4 { Form::Nibbles } else { form },
            codes,
            scales,
            zero_points,
            global: StoredGlobal::of(find),
            shape: find("_shape"),
        })
    }

    fn members(&self) -> impl Iterator<Item = &'a Tensor> {
        let globals = self.global.map(StoredGlobal::tensors).unwrap_or_default();
        let others = [Some(self.codes), Some(self.scales), self.zero_points, self.shape];
        others.into_iter().chain(globals).flatten()
    }

    /// Finds the length of a row of packed integers. A release has tens of thousands of matrices, and
    /// a plan may have only its headers, so `weight_shape` is read only if the settings leave a doubt.
    fn packed_cols(&self, config: Option<&Value>, settings: Option<&Value>) -> Result<Option<u64>> {
        let (Dtype::I32, &[_, words], Some(&groups)) =
            (self.codes.dtype, &self.codes.shape[..], self.scales.shape.last())
        else {
            return Ok(None);
        };
        let filling = |weights: &Value| {
            let bits = weights["num_bits"].as_u64()?;
            let cols = (words * 32).checked_div(bits)?;
            let group = weights["group_size"].as_u64().unwrap_or(cols);
            (weights["type"] != "float" && group.checked_mul(groups) == Some(cols)).then_some(cols)
        };
        let stated = BTreeSet::from_iter(stated_weights(settings).filter_map(filling));
        let stated = stated.first().copied().filter(|_| stated.len() == 1);
        let is_pair = |it: &&Tensor| matches!(it.dtype, Dtype::I32 | Dtype::I64) && it.shape == [2];
        let Some(recorded) = self.shape.filter(is_pair).and_then(Tensor::plain_view) else {
            return Ok(self.configured_cols(config).or(stated));
        };
        // The padding of a row that is one group shows only in the recorded shape.
        if stated.is_some() && (groups > 1 || !recorded.source.is_fully_readable()) {
            return Ok(stated);
        }
        let bytes = recorded.read_vec(1, 1)?;
        Ok(Some(bytes.iter().rev().fold(0, |cols, &byte| cols << 8 | u64::from(byte))))
    }

    /// vLLM's form of gpt-oss's experts has no tensor that records their shape.
    fn configured_cols(&self, config: Option<&Value>) -> Option<u64> {
        match self.name.rsplit('.').next()? {
            "w13_weight" => config?["hidden_size"].as_u64(),
            "w2_weight" => config?["intermediate_size"].as_u64(),
            _ => None,
        }
    }

    fn decode(&self, config: Option<&Value>, settings: Option<&Value>) -> Result<Option<Tensor>> {
        let cols = self.packed_cols(config, settings)?;
        let tensor = self.coding(cols, settings).and_then(|(value, packing, shape)| {
            let layout = self.layout(value, packing, &shape, settings)?;
            let storage = Storage::Quantized(Arc::new(self.views(layout)?));
            let stored_bytes = self.members().map(|member| member.stored_bytes).sum();
            let tensor =
                Tensor::new(self.name.to_owned(), shape, Dtype::BF16, storage, stored_bytes);
            Some(Tensor { file: self.codes.file, ..tensor })
        });
        let is_transposed = self.form == Form::Blocks
            && self.name.ends_with("_proj")
            && self.codes.shape.len() == 4;
        let steps = Vec::from_iter(is_transposed.then_some(Transform::Transpose));
        tensor.map(|tensor| tensor.transformed(&steps)).transpose()
    }

    /// The type and packing of the codes, and the shape of the weights.
    fn coding(
        &self,
        recorded_cols: Option<u64>,
        settings: Option<&Value>,
    ) -> Option<(ValueType, Packing, Vec<u64>)> {
        let offset = |packing| Packing { offset_binary: true, ..packing };
        let stored = self.codes.shape.clone();
        match (self.form, self.codes.dtype, &stored[..]) {
            (Form::Nibbles, Dtype::F4, _) => Some((ValueType::E2M1, Packing::dense(4, 1), stored)),
            (Form::Packed, Dtype::U8, [rows @ .., bytes])
            | (Form::Nibbles, _, [rows @ .., bytes]) => {
                Some((ValueType::E2M1, Packing::dense(4, 1), [rows, &[bytes * 2]].concat()))
            }
            (Form::Blocks, Dtype::U8, [rows @ .., blocks, 16])
                if !rows.is_empty() && self.scales.shape == stored[..stored.len() - 1] =>
            {
                Some((ValueType::E2M1, Packing::dense(4, 1), [rows, &[blocks * 32]].concat()))
            }
            (Form::Packed, Dtype::I32, &[rows, words]) => {
                let cols = recorded_cols.filter(|&cols| cols <= words * 16)?;
                let value = packed_integers(cols, words, settings)?;
                Some((value, offset(Packing::dense(value.bits(), 4)), vec![rows, cols]))
            }
            (Form::Bytes, Dtype::I8, [_, ..]) => Some((ValueType::Q8F, Packing::BYTES, stored)),
            (Form::Bytes, Dtype::U8, [_, ..]) if self.zero_points.is_some() => {
                Some((ValueType::Q8F, offset(Packing::BYTES), stored))
            }
            (Form::Bytes, Dtype::F8_E4M3, [_, ..]) => {
                Some((ValueType::E4M3, Packing::BYTES, stored))
            }
            (Form::Bytes, Dtype::F8_E5M2, [_, ..]) => {
                Some((ValueType::E5M2, Packing::BYTES, stored))
            }
            _ => None,
        }
    }

    fn layout(
        &self,
        value: ValueType,
        packing: Packing,
        shape: &[u64],
        settings: Option<&Value>,
    ) -> Option<Layout> {
        let scale = match self.scales.dtype {
            Dtype::F32 => ScaleType::F32,
            Dtype::F16 => ScaleType::F16,
            Dtype::BF16 => ScaleType::Bf16,
            Dtype::U8 | Dtype::F8_E8M0 => ScaleType::Ue8m0,
            Dtype::F8_E4M3 => ScaleType::Ue4m3,
            _ => return None,
        };
        // ModelOpt shapes the scales of tiles as `[down, 1, across, 1]`, to broadcast them.
        let grid = &match (shape, &self.scales.shape[..]) {
            ([_, _], &[down, 1, across, 1]) => vec![down, across],
            (_, grid) => grid.to_vec(),
        };
        let block = match (shape, &grid[..]) {
            _ if self.scales.elements() == 1 => shape.to_vec(),
            ([rows, rest @ ..], [scales]) if rows == scales => [&[1], rest].concat(),
            _ if value.minifloat().is_some() && self.form != Form::Blocks => {
                tiles(shape, grid, tile_size(settings)).or_else(|| even_blocks(shape, grid))?
            }
            _ => even_blocks(shape, grid)?,
        };
        let global = self.global.map_or(GlobalScale::None, StoredGlobal::mode);
        // Such codes come to thousands of times their weights without a global scale.
        if value == ValueType::E2M1 && scale == ScaleType::Ue4m3 && global == GlobalScale::None {
            return None;
        }
        let zero_point = self.zero_points.is_some();
        let shape = shape.to_vec();
        let layout =
            Layout { value, shape, block, scale, global, zero_point, minimum: false, packing };
        layout.check().is_ok().then_some(layout)
    }

    fn views(&self, layout: Layout) -> Option<Quantized> {
        let dense =
            |tensor: &Tensor| tensor.plain_view().filter(|view| view.is_contiguous()).cloned();
        let zero_points = match self.zero_points {
            Some(tensor) => Some(zero_points::view(tensor, dense(tensor)?, &layout)?),
            None => None,
        };
        let global = match self.global {
            Some(stored) => Some(stored.view(&layout.shape)?),
            None => None,
        };
        Some(Quantized {
            scheme: layout.value.to_string(),
            codes: View {
                bits: 8,
                ..dense(self.codes)?.with_axes(Axis::row_major(&[layout.code_bytes()]))
            },
            scales: dense(self.scales)?.with_axes(layout.scale_axes_by_line()),
            zero_points,
            minimums: None,
            global,
            layout,
        })
    }
}

/// Tells FP4 from 8-bit integers by the bytes that share a scale: 16 in MXFP4, and 8 or 16 in NVFP4.
fn holds_fp4(codes: &Tensor, scales: &Tensor) -> bool {
    let (Some((&bytes, rows)), Some((&groups, scaled_rows))) =
        (codes.shape.split_last(), scales.shape.split_last())
    else {
        return false;
    };
    let is_bytes = matches!(codes.dtype, Dtype::U8 | Dtype::I8) && rows == scaled_rows;
    match scales.dtype {
        _ if codes.dtype == Dtype::F4 => bytes.is_multiple_of(2),
        Dtype::U8 | Dtype::F8_E8M0 => is_bytes && bytes == 16 * groups,
        Dtype::F8_E4M3 => is_bytes && [8 * groups, 16 * groups].contains(&bytes),
        _ => false,
    }
}

/// Finds the integer type of which `cols` fill `words`. For a short row several may, and the settings
/// then have to state just one of them.
fn packed_integers(cols: u64, words: u64, settings: Option<&Value>) -> Option<ValueType> {
    let mut widths = Vec::from_iter((1..=8).filter(|bits| (cols * bits).div_ceil(32) == words));
    if widths.len() > 1 {
        widths.retain(|&bits| stated_weights(settings).any(|weights| weights["num_bits"] == bits));
    }
    let &[bits] = &widths[..] else { return None };
    ValueType::integer_of(bits)
}

/// The blocks of a matrix, or of a stack of them, if it has one scale for each tile.
fn tiles(shape: &[u64], grid: &[u64], tile: [u64; 2]) -> Option<Vec<u64>> {
    let ((stack, &[rows, cols]), (stacked, &[down, across])) =
        (shape.split_last_chunk()?, grid.split_last_chunk()?);
    let is_tiled =
        down < rows && [rows.div_ceil(tile[0]), cols.div_ceil(tile[1])] == [down, across];
    (is_tiled && stack == stacked)
        .then(|| [vec![1; stack.len()], vec![tile[0].min(rows), tile[1].min(cols)]].concat())
}

fn even_blocks(shape: &[u64], grid: &[u64]) -> Option<Vec<u64>> {
    let extent =
        |(&len, &count): (&u64, &u64)| (count > 0 && len % count == 0).then(|| len / count);
    (shape.len() == grid.len()).then(|| shape.iter().zip(grid).map(extent).collect())?
}

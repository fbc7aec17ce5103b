//! Finds the scales that belong to a tensor of codes, and infers the layout from their shapes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use safetensors::Dtype;
use serde_json::Value;

use super::zero_points;
use crate::engine::base::Reason;
use crate::engine::base::error::Result;
use crate::engine::io::{Axis, View};
use crate::engine::scheme::{GlobalScale, Layout, Packing, ScaleType, ValueType};
use crate::engine::tensor::{Quantized, Storage, Tensor, Transform};

const SCALE_SUFFIXES: [&str; 5] = ["_scale_inv", "_scale", ".scale", "_scales", ".scales"];
const MODULE_SCALE_NAMES: [&str; 3] = ["scale_weight", "scale", "scales"];
const ZERO_POINT_SUFFIXES: [&str; 2] = ["_zero_point", ".zero_point"];
/// Scales for activations mean nothing once the weights are decoded.
const ACTIVATION_ENDINGS: [&str; 7] = [
    "activation_scale",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".input_scale_ub",
    ".k_scale",
    ".v_scale",
];

#[derive(Default)]
pub struct Joined {
    pub fp8: usize,
    pub integer: usize,
    pub packed: usize,
    pub mxfp4: usize,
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
        *match codes.dtype {
            _ if parts.form == Form::Packed => &mut joined.packed,
            _ if parts.form == Form::Blocks => &mut joined.mxfp4,
            Dtype::F8_E4M3 | Dtype::F8_E5M2 => &mut joined.fp8,
            _ => &mut joined.integer,
        } += 1;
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
fn may_be_codes(tensor: &Tensor) -> bool {
    let is_narrow = !tensor.is_float() && !matches!(tensor.dtype, Dtype::I64 | Dtype::BOOL);
    is_narrow && tensor.shape.len() > 1 && tensor.elements() > 0
}

/// A tensor's name tells how its codes are stored.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// Each code is one byte.
    Bytes,
    /// Codes share bytes, as compressed-tensors packs them.
    Packed,
    /// gpt-oss's MXFP4: `[experts, outputs, inputs / 32, 16]` bytes for a stack that is
    /// `[experts, inputs, outputs]` in floats.
    Blocks,
}

/// The stored tensors that together make one weight.
struct StoredParts<'a> {
    name: &'a str,
    form: Form,
    codes: &'a Tensor,
    scales: &'a Tensor,
    zero_points: Option<&'a Tensor>,
    global: Option<&'a Tensor>,
    shape: Option<&'a Tensor>,
}

impl<'a> StoredParts<'a> {
    fn of(codes: &'a Tensor, by_name: &HashMap<&str, &'a Tensor>) -> Option<Self> {
        let (name, form) = match codes.name.rsplit_once('_') {
            Some((name, "packed")) => (name, Form::Packed),
            Some((name, "blocks")) if name.ends_with("_proj") => (name, Form::Blocks),
            _ => (codes.name.as_str(), Form::Bytes),
        };
        let find = |suffix: &str| by_name.get(format!("{name}{suffix}").as_str()).copied();
        let in_module = |scale: &&str| {
            by_name.get(format!("{}{scale}", name.strip_suffix("weight")?).as_str()).copied()
        };
        Some(Self {
            name,
            form,
            codes,
            scales: SCALE_SUFFIXES
                .into_iter()
                .find_map(find)
                .or_else(|| MODULE_SCALE_NAMES.iter().find_map(in_module))?,
            zero_points: ZERO_POINT_SUFFIXES.into_iter().find_map(find),
            global: find("_global_scale"),
            shape: find("_shape"),
        })
    }

    fn members(&self) -> impl Iterator<Item = &'a Tensor> {
        [Some(self.codes), Some(self.scales), self.zero_points, self.global, self.shape]
            .into_iter()
            .flatten()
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
        let recorded =
            match self.shape.filter(|shape| shape.dtype == Dtype::I64 && shape.shape == [2]) {
                Some(shape) => shape.values()?.0.read_vec(0, 2)?,
                None => Vec::new(),
            };
        let recorded_cols = recorded.as_chunks().0.last().copied().map(u64::from_le_bytes);
        let cols = recorded_cols.or_else(|| self.configured_cols(config));
        let tensor = self.coding(cols, settings).and_then(|(value, packing, shape)| {
            let layout = self.layout(value, packing, &shape, settings)?;
            let storage = Storage::Quantized(Arc::new(self.views(layout)?));
            let stored_bytes = self.members().map(|member| member.stored_bytes).sum();
            let tensor =
                Tensor::new(self.name.to_owned(), shape, Dtype::BF16, storage, stored_bytes);
            Some(Tensor { file: self.codes.file, ..tensor })
        });
        let steps = Vec::from_iter((self.form == Form::Blocks).then_some(Transform::Transpose));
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
            (Form::Packed, Dtype::U8, &[rows, bytes]) => {
                Some((ValueType::E2M1, Packing::dense(4, 1), vec![rows, bytes * 2]))
            }
            (Form::Blocks, Dtype::U8, &[experts, rows, blocks, 16])
                if self.scales.shape == [experts, rows, blocks] =>
            {
                Some((ValueType::E2M1, Packing::dense(4, 1), vec![experts, rows, blocks * 32]))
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
        let grid = &self.scales.shape;
        let block = match (shape, &grid[..]) {
            _ if self.scales.elements() == 1 => shape.to_vec(),
            ([rows, rest @ ..], [scales]) if rows == scales => [&[1], rest].concat(),
            _ if value.minifloat().is_some() && self.form != Form::Blocks => {
                tiles(shape, grid, tile_size(settings)).or_else(|| even_blocks(shape, grid))?
            }
            _ => even_blocks(shape, grid)?,
        };
        let global = self.global.map_or(GlobalScale::None, |_| GlobalScale::Divide);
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
            Some(tensor) => Some(
                dense(tensor).filter(|_| tensor.dtype == Dtype::F32 && tensor.elements() == 1)?,
            ),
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

/// The `weights` of each of compressed-tensors' groups.
fn stated_weights(settings: Option<&Value>) -> impl Iterator<Item = &Value> {
    let groups = settings.and_then(|settings| settings["config_groups"].as_object());
    groups.into_iter().flat_map(|groups| groups.values()).map(|group| &group["weights"])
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

/// The tile of block-wise FP8, wherever the configuration states it.
fn tile_size(settings: Option<&Value>) -> [u64; 2] {
    let in_groups = stated_weights(settings).map(|weights| &weights["block_structure"]);
    let mut places = in_groups.chain(settings.map(|settings| &settings["weight_block_size"]));
    let stated = places.find_map(|size| Some([size[0].as_u64()?, size[1].as_u64()?]));
    stated.filter(|tile| !tile.contains(&0)).unwrap_or([128, 128])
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
